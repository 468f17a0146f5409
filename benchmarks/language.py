"""The parts that generate text, beside llama.cpp and CTranslate2."""

import argparse
import collections
import itertools

from benchmarks.harness import Lab, quartiles, table
from benchmarks.models import LARGE


def generate(lab: Lab, options: argparse.Namespace) -> None:
    """generate() beside llama.cpp, with SmolLM2 at 135M and at 1.7B."""
    for size in options.model or ("135M", "1.7B"):
        {"135M": small, "1.7B": large}[size](lab, options)


def small(lab: Lab, options: argparse.Namespace) -> None:
    rows: dict[str, list[dict[str, str]]] = collections.defaultdict(list)
    home = lab.fresh()
    for precision in options.contender or ("full", "bfloat16", "int8"):
        measured = lab.probe("generation.speed", precision, options.repeats, STOKER_HOME=home)
        for threads, found in measured.items():
            start, rates = {"precision": precision, "threads": threads}, found["rates"]
            for part, length in itertools.product(("decode", "prompt"), ("128", "1024")):
                ours = rates[f"stoker {part} {length}"]
                peers = (rates[f"llama.cpp {flash} {part} {length}"] for flash in (False, True))
                peer, eager = max(peers, key=lambda r: r[1]), rates.get(f"eager {part} {length}")
                row = start | {"prompt": length, "eager": _rate(eager) if eager else ""}
                row |= {"llama.cpp": _rate(peer), "stoker": _rate(ours)}
                row["over llama.cpp"] = f"{ours[1] / peer[1]:.2f}x"
                if part == "decode":
                    limit = found["limits"][length]
                    row |= {"limit": f"{limit:.0f}", "of the limit": f"{ours[1] / limit:.0%}"}
                rows[part].append(row)
            batch, one = rates["stoker decode batch"], rates["stoker decode 128"]
            rows["batch"].append(
                start
                | {
                    "tokens a second": _rate(batch),
                    "over a batch of 1": f"{batch[1] / one[1]:.1f}x",
                }
                | {"memory, GB/s": f"{found['memory'] / 1e9:.1f}"}
                | {"stoker": str(found["agrees"]["stoker"])}
                | {"llama.cpp": str(found["agrees"]["llama.cpp False"])}
            )
    for name, found in rows.items():
        table(f"Tokens a second: {name}", found, name)


def _rate(rates: list[float]) -> str:
    return "{1:.0f} ({0:.0f}-{2:.0f})".format(*rates)


def large(lab: Lab, options: argparse.Namespace) -> None:
    speeds, starts, home = [], [], {"STOKER_HOME": lab.fresh()}
    for precision in options.contender or ("int8", "int4"):
        path = lab.probe("large.converted", LARGE, precision, str(lab.folder))
        measured = lab.probe("large.speed", precision, path, options.repeats, **home)
        for (threads, rates), part in itertools.product(measured.items(), ("decode", "prompt")):
            ours, peer = rates[f"stoker {part}"], rates[f"llama.cpp {part}"]
            row = {"precision": precision, "threads": threads, "part": part}
            row |= {"llama.cpp": _rate(peer), "stoker": _rate(ours)}
            speeds.append(row | {"over llama.cpp": f"{ours[1] / peer[1]:.2f}x"})
        # The first brings the checkpoint back into the page cache.
        _, ours = (lab.probe("large.start", precision, **home) for _ in "12")
        peer = lab.probe("large.peers_start", path)
        starts.append(
            {
                "precision": precision,
                "until a prompt is read, s": f"{ours['native']:.1f}, {peer['native']:.1f}",
                "resident, GB": f"{ours['resident']:.2f}, {peer['resident']:.2f}",
                "stoker's peak, GB": f"{ours['peak']:.2f}",
                "`error`": f"{ours['error']:.2f}",
            }
        )
    table("SmolLM2-1.7B, in tokens a second", speeds, "large")
    table("A warm process of stoker, and one of llama.cpp", starts, "large_start")


def int4(lab: Lab, options: argparse.Namespace) -> None:
    """What `int4` costs in accuracy and bytes, beside llama.cpp's Q4_K_M."""
    rows = []
    for name in options.model or (LARGE.replace("1.7B", "360M"), LARGE):
        path = lab.probe("large.converted", name, "int4", str(lab.folder))
        ours, peer = lab.probe("large.accuracy", name, path, 2 if name == LARGE else 4).values()
        row = {n: f"{ours[n]:.4g}, {peer[n]:.4g}, {ours[n] / peer[n]:.2f}x" for n in peer}
        rows.append({"model": name.rpartition("/")[2], **row, "`error`": f"{ours['error']:.2f}"})
    table("`int4`, Q4_K_M and their ratio", rows, "int4")


def speech(lab: Lab, options: argparse.Namespace) -> None:
    """Whisper and T5 beside CTranslate2."""
    rows, home = [], {"STOKER_HOME": lab.fresh()}
    names = options.model or ("openai/whisper-tiny", "openai/whisper-small", "google-t5/t5-small")
    for name, precision in itertools.product(names, options.contender or ("full", "int8")):
        measured = lab.probe("speech.speed", name, precision, options.repeats, **home)
        for (threads, times), beams in itertools.product(measured.items(), "15"):
            found = {each: times[f"{each} {beams}"] for each in ("CTranslate2", "stoker")}
            row = {"model": name.rpartition("/")[2], "precision": precision, "beams": beams}
            row |= {"threads": threads, **quartiles(found, digits=0)}
            rows.append(row | {"speed-up": f"{found['CTranslate2'][1] / found['stoker'][1]:.2f}x"})
    table("A text of 48 tokens, in milliseconds", rows, "speech")
