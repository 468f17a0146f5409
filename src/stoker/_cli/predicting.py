"""`stoker predict` and `stoker calibrate`."""

import dataclasses
import json
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from stoker import _settings
from stoker._cli import options, showing, subjects
from stoker._cli.options import Json, Name
from stoker._errors import SettingError, StokerError, needs_extra
from stoker._graph import codec, expr, text
from stoker._hardware import catalogue
from stoker._hardware.device import encode
from stoker._paths import write_atomically
from stoker._predict.prediction import Prediction
from stoker._units import amount, table


def predict(
    name: Name,
    hardware: Annotated[
        list[str] | None,
        typer.Option(help="A name such as H100, or a file. By default, this machine."),
    ] = None,
    sizes: Annotated[
        list[str] | None, typer.Option("--size", help="A symbolic size, as in batch=32.")
    ] = None,
    eager: Annotated[bool, typer.Option("--eager", help="Without a compiler's fusion.")] = False,
    plot: Annotated[
        Path | None, typer.Option(parser=options.path, help="Draw them in this PNG, SVG or PDF.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Compare a graph's time and memory on devices, without running it."""
    settings = _settings.read()
    devices = [catalogue.find(each, settings.home) for each in _settings.listed(hardware or ())]
    subject = subjects.find(name, settings)
    graph = codec.decode(subject.encoded())
    values = _sizes(subject, graph.symbols, sizes or ())
    from stoker._predict import estimate, graphs, models

    trace = graphs.trace(graph, list(values.values()))
    found = [
        estimate.estimate(trace, device, compiled=not eager)
        for device in devices or [models.device_for(None, (None,))]
    ]
    if plot:
        _draw(found, plot)
    if as_json:
        listed = [dataclasses.asdict(p) | {"extrapolated": p.extrapolated} for p in found]
        typer.echo(json.dumps({"sizes": values, "predictions": listed}))
        return
    at = [f"at {', '.join(f'{n}={v}' for n, v in values.items())}"] if values else []
    body = [_comparison(found), *dict.fromkeys(note for p in found for note in p.notes)]
    typer.echo(showing.printable("\n".join([*at, *(body if found[1:] else [repr(found[0])])])))


def calibrate(
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "cpu",
    threads: Annotated[int | None, typer.Option(min=1, help="By default, torch's.")] = None,
    seconds: Annotated[int, typer.Option(min=1, help="More gives steadier figures.")] = 100,
    output: Annotated[
        Path | None, typer.Option(parser=options.path, help="By default, in STOKER_HOME.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Measure this machine for `predict`. Keep it otherwise idle meanwhile."""
    deadline, home = time.monotonic() + seconds, _settings.read().home
    if not re.fullmatch(r"cpu|cuda(:[0-9]{1,2})?", device := device.strip().lower()):
        raise SettingError(f"the device is {device!r:.80}; the choices are cpu, cuda and cuda:N")
    # Found now, and not once the measuring is over.
    probe = (output or catalogue.profile_path("any", home)).with_name(".stoker-probe")
    _write(probe, b"")
    probe.unlink()
    import torch
    from rich import console, progress

    from stoker._predict import calibration

    where = torch.device(device)
    if where.type == "cuda":
        if (where.index or 0) >= torch.cuda.device_count():
            raise SettingError(f"torch sees no {device} on this machine")
        torch.cuda.set_device(where.index or 0)
    torch.set_num_threads(threads or torch.get_num_threads())
    columns = (*progress.Progress.get_default_columns()[:3], progress.TimeElapsedColumn())
    # Seldom, since drawing it takes a core from the kernels.
    with progress.Progress(
        *columns, console=console.Console(stderr=True), refresh_per_second=1
    ) as bar:
        task = bar.add_task("starting", total=1)
        found = calibration.calibrate(
            where, deadline, lambda what, done: bar.update(task, description=what, completed=done)
        )
    path = output or catalogue.profile_path(found.name, home)
    _write(path, encode(found))
    facts = {"hardware": found.name, "profile": str(path)}
    rates = amount(found.peaks["float32"], "FLOP/s"), amount(found.bandwidth, "B/s")
    told = f"{found.name}: {rates[0]} in float32, {rates[1]}. The profile is {path}"
    typer.echo(json.dumps(facts) if as_json else told)


def _sizes(
    subject: subjects.Subject, lowers: Sequence[int | None], given: Sequence[str]
) -> dict[str, int]:
    """The value of each symbol, by default the one that it was first asked for with."""
    manifest, names = subject.manifest, text.symbol_names(len(lowers))
    ranges: list[tuple[int | None, int | None]] = [(lower, None) for lower in lowers]
    if manifest:
        names = [symbol.name for symbol in manifest.symbols]
        ranges = [(symbol.least, symbol.most) for symbol in manifest.symbols]
    first = subject.request or next(iter(subject.variants), None)
    values = dict(zip(names, first.hints if first else ()))
    for each in _settings.listed(given):
        found = re.fullmatch(r"(\w+)\s*=\s*(-?[0-9]{1,15})", each)
        if not found or found[1] not in names:
            choices = f"the sizes are {', '.join(names)}" if names else "this graph's are all fixed"
            raise SettingError(f"--size is {each!r:.80}; give NAME=NUMBER, where {choices}")
        values[found[1]] = int(found[2])
    for name, (least, most) in zip(names, ranges):
        if name not in values:
            raise SettingError(f"give the size {name}, as in --size {name}=8")
        if least is not None and values[name] < least:
            raise SettingError(f"{name} is {values[name]}, but must be at least {least}")
        if most is not None and values[name] > most:
            raise SettingError(f"{name} is {values[name]}, but must be at most {most}")
    values = {name: values[name] for name in names}
    for rule in manifest.rules if manifest else ():
        if not expr.hold([rule], list(values.values())):
            raise SettingError(f"the sizes break the rule {expr.spell(rule, names)}")
    return values


def _comparison(found: Sequence[Prediction]) -> str:
    rows = [
        [
            each.hardware,
            amount(each.seconds, "s"),
            f"{amount(each.low, 's')} to {amount(each.high, 's')}",
            amount(each.device_seconds, "s"),
            f"{each.extrapolated:.0%}",
            amount(each.peak_bytes, "B") + ", does not fit" * (not each.fits),
        ]
        for each in found
    ]
    return table([["hardware", "time", "likely", "kernels", "extrapolated", "peak memory"], *rows])


def _draw(found: Sequence[Prediction], path: Path) -> None:
    with needs_extra("plot", "--plot"):
        from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 1.2 + 0.5 * len(found)), layout="constrained")
    axes, times = figure.subplots(), [each.seconds * 1000 for each in found]
    errors = [
        [(p.seconds - p.low) * 1000 for p in found],
        [(p.high - p.seconds) * 1000 for p in found],
    ]
    colours = ["#d9480f" if each.fits else "#bbb" for each in found]
    axes.barh(range(len(found)), times, xerr=errors, color=colours, capsize=3)
    labels = [each.hardware + " (does not fit)" * (not each.fits) for each in found]
    axes.set_yticks(range(len(found)), labels, parse_math=False)
    axes.set_xlabel("predicted milliseconds for a call, with the likely range")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    try:
        figure.savefig(path, dpi=120)
    except (OSError, ValueError) as error:
        raise StokerError(f"{path} cannot be written: {error}") from None


def _write(path: Path, data: bytes) -> None:
    try:
        write_atomically(path, data)
    except OSError as error:
        raise StokerError(f"{path.parent} cannot be written to: {error.strerror}") from None
