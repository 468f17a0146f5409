"""`stoker store`."""

import contextlib
import json
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from stoker import _settings
from stoker._cli import options, showing
from stoker._cli.options import Json, Place
from stoker._errors import SettingError, StokerError
from stoker._paths import typed
from stoker._store import Store, archive, open_store, traces, upkeep
from stoker._store.store import digest_in
from stoker._units import parse_size, table

app = typer.Typer(help="Look after a store, also while it is in use.", no_args_is_help=True)
Keys = Annotated[list[str] | None, typer.Argument(help="Keys, or their starts.")]


@app.command("list")
def list_variants(place: Place = None, as_json: Json = False) -> None:
    """List the variants and the shared traces, the most recently used first."""
    store = _open(place)
    sizes = {file.path: file.size for file in store.walk()}
    variants: list[dict[str, Any]] = [
        {
            "key": record.variant.parts.key,
            "target": record.variant.parts.target,
            "platform": record.variant.platform,
            "bytes": record.file.size + sum(sizes.get(path, 0) for path in record.paths),
            "signed": bool(record.variant.signature),
            "used": _time(record.file.used),
        }
        for record in sorted(upkeep.records(store), key=lambda record: -record.file.used)
    ]
    shared: list[dict[str, Any]] = [
        {
            "trace": digest_in(file.path),
            "name": traces.name_in(file.path),
            "bytes": file.size,
            "used": _time(file.used),
        }
        for file in sorted(traces.files(store), reverse=True)
    ]
    total = sum(sizes.values())
    text = f"{_table(variants)}{_table(shared)}{len(variants)} variants and {len(shared)} traces;"
    text += f" {total / 1e6:,.1f} of {store.max_size / 1e6:,.0f} MB"
    _report({"variants": variants, "traces": shared, "bytes": total}, text, as_json)


@app.command()
def verify(
    place: Place = None,
    repair: Annotated[bool, typer.Option("--repair", help="Remove what is bad.")] = False,
    as_json: Json = False,
) -> None:
    """Check every digest, and signatures if STOKER_PUBLIC_KEY is set. Exits with 1 on a fault."""
    store = _open(place)
    faults = upkeep.faults(store, _settings.read().public_keys)
    for path in faults if repair else ():
        store.files.remove(path)
    left = [path for path in faults if store.files.exists(path)]
    lines = [f"{path}: {fault}" for path, fault in faults.items()]
    lines += [f"{len(faults)} faults" + f", {len(faults) - len(left)} removed" * repair]
    _report({"faults": faults, "removed": len(faults) - len(left)}, "\n".join(lines), as_json)
    raise typer.Exit(bool(left))


@app.command()
def collect(
    place: Place = None,
    max_size: Annotated[str | None, typer.Option(help="By default STOKER_MAX_SIZE.")] = None,
    as_json: Json = False,
) -> None:
    """Remove what no variant uses, and the least recently used beyond the cap."""
    store = _open(place)
    if max_size:
        store.max_size = parse_size("--max-size", max_size)
    with _freeing(store, as_json):
        upkeep.collect(store)


@app.command()
def remove(
    keys: Keys = None,
    everything: Annotated[bool, typer.Option("--all", help="Empty the store.")] = False,
    place: Place = None,
    as_json: Json = False,
) -> None:
    """Remove keys with all their variants. They are built again when asked for."""
    if bool(keys) == everything:
        raise SettingError("name the keys to remove, or give --all")
    store = _open(place)
    chosen = _resolved(store, keys) if keys else set()
    with _freeing(store, as_json):
        upkeep.remove(store, chosen)
        for file in list(store.walk()) if everything else ():
            upkeep.discard(store, file.path)
    if left := [f for f in store.walk() if everything or f.path.split("/")[1] in chosen]:
        raise StokerError(f"{len(left)} files are still there, such as {left[0].path}")


@app.command("export")
def export_variants(
    file: Annotated[Path, typer.Argument(parser=options.path, help="The file to write.")],
    keys: Keys = None,
    place: Place = None,
    as_json: Json = False,
) -> None:
    """Write some keys to one file, or all keys and the shared traces."""
    store = _open(place)
    with _naming(f"{file} cannot be written"):
        moved = archive.write(store, file, _resolved(store, keys) if keys else None)
    _report(moved._asdict(), "exported {} variants and {} traces".format(*moved), as_json)


@app.command("import")
def import_variants(
    file: Annotated[Path, typer.Argument(parser=options.existing_file, help="An exported file.")],
    place: Place = None,
    as_json: Json = False,
) -> None:
    """Add what a file holds. With STOKER_PUBLIC_KEY, all its variants must be signed."""
    with _naming(f"{file} cannot be imported"):
        moved = archive.read(_open(place, may_be_new=True), file, _settings.read().public_keys)
    _report(moved._asdict(), "imported {} variants and {} traces".format(*moved), as_json)


def _open(place: str | None, may_be_new: bool = False) -> Store:
    if place and "://" not in place and not may_be_new and not typed(place).is_dir():
        state = "is not a folder" if typed(place).exists() else "is missing"
        raise SettingError(f"the store {typed(place)} {state}")
    settings = _settings.read()
    return open_store(place or settings.home, settings.max_size)


def _resolved(store: Store, starts: list[str]) -> set[str]:
    known, chosen = store.known_keys(), set()
    for start in (start.strip().lower() for start in starts):
        found = [key for key in known if key.startswith(start)]
        if len(found) != 1 or not re.fullmatch("[0-9a-f]+", start):
            raise SettingError(f"{len(found)} keys in {store.files} start with {start!r:.80}")
        chosen.add(found[0])
    return chosen


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


def _table(rows: list[dict[str, Any]]) -> str:
    """With the start of each digest."""
    cells = [[re.sub("(?<=^[0-9a-f]{12}).{52}$", "", str(v)) for v in r.values()] for r in rows]
    return f"{table([list(rows[0]), *cells])}\n" if rows else ""


@contextlib.contextmanager
def _freeing(store: Store, as_json: bool) -> Iterator[None]:
    before = store.size()
    yield
    left = store.size()
    freed = max(before - left, 0)
    text = f"freed {freed / 1e6:,.1f} MB; {left / 1e6:,.1f} MB are left"
    _report({"freed": freed, "bytes": left}, text, as_json)


@contextlib.contextmanager
def _naming(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StokerError(f"{what}: {error.strerror or error}") from None


def _report(facts: dict[str, Any], text: str, as_json: bool) -> None:
    typer.echo(json.dumps(facts) if as_json else showing.printable(text))
