"""Arguments that several commands take."""

from typing import Annotated

import typer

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
