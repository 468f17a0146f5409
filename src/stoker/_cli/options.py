"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

from stoker._paths import typed


def path(text: str) -> Path:
    """A shell leaves the `~` of `--option=~/file` alone."""
    return typed(text)


def existing_file(text: str) -> Path:
    if not (found := typed(text)).exists():
        raise typer.BadParameter(f"the file {found} is missing")
    if found.is_dir():
        raise typer.BadParameter(f"{found} is a folder")
    return found


Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Name = Annotated[str, typer.Argument(metavar="KEY|BUNDLE", help="A key, its start, or a file.")]
Place = Annotated[
    str | None,
    typer.Option(
        "--store",
        envvar="STOKER_STORE",
        help="A folder like STOKER_HOME, which is the default, or s3://BUCKET/PREFIX.",
    ),
]
