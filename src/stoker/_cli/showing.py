"""`stoker show`: all that is known of a key's builds."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from stoker._cli.subjects import Subject
from stoker._errors import SettingError, StokerError
from stoker._graph import codec, expr, model, text
from stoker._paths import write_atomically
from stoker._protocol import messages
from stoker._protocol.messages import BuildRequest, Variant

# The ATen graph, and then the notes that targets keep.
STAGES = ("aten", "cpp", "mlir", "stablehlo", "hlo")


def report(subject: Subject) -> dict[str, Any]:
    encoded = subject.encoded()
    graph = codec.decode(encoded)
    names = text.symbol_names(len(graph.symbols))
    first: Any = subject.request or next(iter(subject.variants), None)
    sent = first and BuildRequest(subject.parts, encoded, first.hints, first.platform)
    return {
        "key": subject.parts.key,
        "parts": msgspec.to_builtins(subject.parts),
        "variants": [
            {
                "platform": variant.platform,
                "built for": dict(zip(names, variant.hints)),
                "guards": [expr.spell(guard, names) for guard in variant.guards],
                "needs": variant.needs,
                "seconds": variant.seconds,
                "log": _note(subject, variant, "log"),
            }
            for variant in subject.variants
        ],
        "sent": {
            "bytes": sent and len(messages.encode_request(sent)),
            "platform": sent and sent.platform,
            "sizes": sent and dict(zip(names, sent.hints)),
            "nodes": sum(1 for _ in model.walk(graph.body)),
            "graph": text.lines(graph),
        },
    }


def as_lines(found: dict[str, Any]) -> Iterator[str]:
    def row(name: str, value: Any) -> str:
        if isinstance(value, dict):
            value = [f"{key}={item}" for key, item in value.items()]
        shown = ", ".join(value) if isinstance(value, list | tuple) else value
        return f"  {name:<10} {shown or '-'}"

    yield f"key {found['key']}"
    yield from (row(*part) for part in found["parts"].items())
    for number, variant in enumerate(found["variants"], 1):
        yield f"\nvariant {number}"
        yield from (row(name, value) for name, value in variant.items() if name != "log")
        yield row("log", "\n             ".join(variant["log"].splitlines()))
    if not found["variants"]:
        yield "\nno variant has been built"
    yield "\nsent: the parts above, and only this"
    yield from (row(name, value) for name, value in found["sent"].items() if name != "graph")
    yield from (f"    {line}" for line in found["sent"]["graph"])


def stages(subject: Subject, wanted: str | None) -> dict[str, str]:
    """The text of one stage, or of all that the key has."""
    found = {"aten": "\n".join(text.lines(codec.decode(subject.encoded())))}
    for variant in subject.variants:
        for name in (name for name in STAGES if name in variant.notes and wanted in (None, name)):
            # Each variant has its own.
            found[name] = found.get(name, "") + _note(subject, variant, name)
    if wanted is not None and wanted not in found:
        has = {"aten", *(name for variant in subject.variants for name in variant.notes)}
        choices = ", ".join(name for name in STAGES if name in has)
        raise SettingError(f"the stage is {wanted!r:.80}; for this key the choices are {choices}")
    return {wanted: found[wanted]} if wanted else found


def extract(subject: Subject, folder: Path) -> Iterator[Path]:
    for number, variant in enumerate(subject.variants, 1):
        for name, data in variant.read(subject.blob).items():
            # The names come from a server or a file, and may not lead out of the folder.
            path = folder / re.sub(r"[^\w.-]", "_", f"{number}-{variant.platform}-{name}")
            try:
                write_atomically(path, data)
            except OSError as error:
                raise StokerError(f"{path} cannot be written: {error.strerror}") from None
            yield path


def printable(line: str) -> str:
    """Without the control characters by which a log could drive a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", line)


def _note(subject: Subject, variant: Variant, name: str) -> str:
    try:
        return (
            subject.blob(variant.notes[name]).decode(errors="replace")
            if name in variant.notes
            else ""
        )
    except StokerError as error:
        return f"(the {name} is out of reach: {error})\n"
