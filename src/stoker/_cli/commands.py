"""The commands."""

import contextlib
import dataclasses
import json
import time
from pathlib import Path
from typing import Annotated, Any

import msgspec
import psutil
import typer

from stoker import _settings
from stoker._cli import checks, diffing, options, predicting, serving, showing, storing, subjects
from stoker._cli.options import Json, Name
from stoker._errors import UnreachableError
from stoker._store import Store
from stoker._supply.http import Client

app = typer.Typer(
    help="A compile service and shared cache for PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(serving.serve)
app.command()(serving.worker)
app.add_typer(storing.app, name="store")
app.command()(predicting.predict)
app.command()(predicting.calibrate)


@app.command(context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})
def run(
    script: Annotated[Path, typer.Argument(parser=options.existing_file, help="A Python script.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="The script's arguments.")] = None,
) -> None:
    """Run a script and wait for all of its builds, to warm STOKER_HOME.

    Exits with the script's status if that is not 0, and with 1 if a graph stays uncompiled.
    """
    from stoker._cli import warming

    raise typer.Exit(warming.run(script, arguments or []))


@app.command()
def status(as_json: Json = False) -> None:
    """Show the server and the local store. Exits with 1 if the server does not answer."""
    settings = _settings.read()
    store = Store(settings.home, settings.max_size)
    server: dict[str, Any] = {"address": settings.server or "embedded"}
    try:
        health = Client(settings, start=False).health()
        server |= {"up": True, **msgspec.structs.asdict(health)}
    except UnreachableError as error:
        server |= {"up": False, "error": str(error)}
    local = {"home": str(settings.home), "variants": store.count(), "bytes": store.size()}
    report = {"server": server, "store": local | {"max_bytes": settings.max_size}}
    if as_json:
        typer.echo(json.dumps(report))
    else:
        for section, facts in report.items():
            typer.echo(section)
            for name, value in facts.items():
                typer.echo(f"  {name:<10} {value}")
    raise typer.Exit(0 if server["up"] else 1)


@app.command()
def show(
    name: Name,
    stage: Annotated[
        str | None, typer.Argument(help=f"For --ir: {', '.join(showing.STAGES)}.")
    ] = None,
    ir: Annotated[
        bool, typer.Option("--ir", help="Print the code of one stage, or of all.")
    ] = False,
    extract: Annotated[
        Path | None, typer.Option(parser=options.path, help="Write the artifacts to this folder.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show a key's parts, its variants with their guards and logs, and what was sent."""
    subject = subjects.find(name, _settings.read())
    found: Any
    if extract:
        found = lines = [str(path) for path in showing.extract(subject, extract)]
    elif ir or stage:
        found = showing.stages(subject, stage)
        lines = [code if stage else f"==== {title}\n{code}" for title, code in found.items()]
    else:
        found = showing.report(subject)
        lines = list(showing.as_lines(found))
    typer.echo(json.dumps(found) if as_json else showing.printable("\n".join(lines)))


@app.command()
def diff(
    a: Name,
    b: Annotated[str | None, typer.Argument(help="By default, the nearest built key.")] = None,
    as_json: Json = False,
) -> None:
    """Say why one key missed where another is stored: the setting or node that differs."""
    settings = _settings.read()
    first = subjects.find(a, settings)
    second = subjects.find(b, settings) if b else diffing.nearest(first, settings)
    keys = {"a": first.parts.key, "b": second.parts.key}
    found = diffing.differences(first, second)
    lines = [f"{side.upper()} is {key}" for side, key in keys.items()]
    lines += diffing.as_lines(found) or [
        "The keys are the same. `stoker show` lists what each variant is for."
    ]
    report = json.dumps(keys | {"differences": found})
    typer.echo(report if as_json else showing.printable("\n".join(lines)))


@app.command()
def stop() -> None:
    """Stop this user's embedded server, and its builds."""
    client = Client(dataclasses.replace(_settings.read(), server=None), start=False)
    try:
        pid = client.health().pid
    except UnreachableError:
        typer.echo("The embedded server is not running.")
        return
    with contextlib.suppress(psutil.NoSuchProcess):
        process, deadline = psutil.Process(pid), time.monotonic() + 10
        process.terminate()
        # psutil's own wait would go on while a container's first process leaves a zombie.
        while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
            time.sleep(0.02)
        process.kill()
    typer.echo("The embedded server has stopped.")


@app.command()
def doctor(as_json: Json = False) -> None:
    """Check torch, the compiler, server, store, platform and sandbox, and say what to fix."""
    findings = checks.run_all()
    if as_json:
        typer.echo(json.dumps({"checks": msgspec.to_builtins(findings)}))
    for finding in () if as_json else findings:
        typer.echo(f"{'ok' if finding.ok else 'FAIL':<5}{finding.name:<10}{finding.detail}")
        if finding.fix:
            typer.echo(f"{'':<15}To fix: {finding.fix}")
    raise typer.Exit(0 if all(finding.ok for finding in findings) else 1)
