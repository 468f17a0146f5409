"""Make the manual's tables and the README's plot from the results: python -m benchmarks.report

In docs/performance.md, `<!-- NAME -->` stands before a table of the main machine or one that is
worked out here.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean

from benchmarks.results import Row, markdown, names, number, read

PAGE = Path(__file__).parents[1] / "docs/performance.md"
MAIN, ZEN_5, XEON = "AMD Zen 3", "AMD Zen 5", "Intel Xeon"
PEERS = ("stock", "stock freezing", "ONNX Runtime", "OpenVINO")
# What each kind of model is judged by.
_KINDS = {
    "a text encoder, on a ragged batch": ("families", "MiniLM, ragged 8x64"),
    "a text encoder, on one text": ("families", "MPNet 1x64"),
    "a text encoder, on a large batch": ("steady", "MiniLM 16x128 dynamic"),
    "a decoder's step": ("steady", "distilgpt2 decode step"),
    "a vision transformer": ("families", "ViT-S"),
    "a large convolutional network": ("families", "ConvNeXt-T"),
    "a mobile network": ("families", "MobileNetV2"),
    "a diffusion model": ("families", "U-Net 32x32"),
    "a vocoder": ("families", "HiFi-GAN, 0.5 s"),
    "training a transformer": ("training", "LoRA"),
    "training a convolutional network": ("training", "ResNet-18"),
    "training a sparse embedding": ("training", "sparse embedding"),
}
_DECODING = ("distilgpt2 decode step", "SmolLM2 decode step")
_BATCHES = ("MiniLM 4x32", "BERT-base 1x128", "ResNet-50")


def gain(rows: list[Row], ours: str, *theirs: str) -> str:
    """The geometric mean of its speed over that of the fastest of the others in each row."""
    if ours not in rows[0]:
        return ""
    best = (min(number(row[name]) for name in theirs if row.get(name)) for row in rows)
    return f"{geometric_mean(time / number(row[ours]) for time, row in zip(best, rows)):.2f}x"


def _commits(rows: list[Row]) -> str:
    return ", ".join(dict.fromkeys(row["commit"] for row in rows))


def _summary(rows: list[Row]) -> Row:
    return {
        "over eager": gain(rows, "stoker.compile", "eager"),
        "over stock": gain(rows, "stoker.compile", "stock"),
        "`freeze` over the fastest peer": gain(rows, "freeze", *PEERS),
    }


def gains() -> Iterable[Row]:
    for kind, (name, model) in _KINDS.items():
        rows = [row for row in read(MAIN, name) if row["model"] == model]
        yield {"kind": kind, "measured on": model} | _summary(rows)


def steady_means() -> Iterable[Row]:
    shown = ("eager", "stock freezing", "ONNX Runtime", "backend", "stoker.compile", "freeze")
    for machine in (MAIN, ZEN_5, XEON):
        rows = read(machine, "steady")
        yield {"machine": machine, "at": _commits(rows)} | {
            n: gain(rows, n, "stock") for n in shown
        }


def families_means() -> Iterable[Row]:
    for threads in "12":
        rows = [row for row in read(MAIN, "families") if row["threads"] == threads]
        yield {"threads": threads} | _summary(rows)


def precision_means() -> Iterable[Row]:
    for machine, models in (
        (MAIN, _DECODING),
        (MAIN, _BATCHES),
        (f"{ZEN_5} without VNNI", _BATCHES),
        (ZEN_5, _BATCHES),
    ):
        rows = [row for row in read(machine, "precision") if row["model"] in models]
        label = {"machine": machine, "at": _commits(rows)}
        label["bound by"] = "memory" if models == _DECODING else "arithmetic"
        yield label | {f"`{name}`": gain(rows, name, "freeze") for name in ("bfloat16", "int8")}


def main_machine() -> Iterable[Row]:
    yield {"CPU": MAIN, "commits": _commits([r for name in names(MAIN) for r in read(MAIN, name)])}


_DERIVED = {
    each.__name__: each
    for each in (gains, main_machine, steady_means, families_means, precision_means)
}


def _table(marker: re.Match[str]) -> str:
    name = marker["name"]
    return marker["line"] + markdown([*_DERIVED[name]()] if name in _DERIVED else read(MAIN, name))


def filled(page: str) -> str:
    return re.sub(r"(?P<line><!-- (?P<name>\w+) -->\n)(?:\|.*\n)*", _table, page)


def _panels() -> dict[str, Row]:
    def row(name: str, **cells: str) -> Row:
        return next(row for row in read(MAIN, name) if cells.items() <= row.items())

    start = row("start", model="MiniLM 4x32")
    full, int8 = (row("decode", precision=p, threads="2", prompt="128") for p in ("full", "int8"))
    labels = {"eager": "eager", "ONNX Runtime": "ONNX Runtime", "stoker": "stoker.compile"}
    labels["stoker, freeze"] = "freeze"
    fewer = {row["machine"]: row for row in precision_means() if row["bound by"] == "arithmetic"}
    return {
        **{
            f"Speed over torch.compile,\n{means['machine']} at {means['at']}": {
                label: means[name] for label, name in labels.items()
            }
            for means in steady_means()
        },
        "First answer of MiniLM,\nseconds (less is better)": {
            "torch.compile": start["stock cold"],
            "the same, cached": start["stock warm"],
            "stoker": start["cold first answer"],
        },
        "SmolLM2's generate(),\ntokens a second": {
            "eager": full["eager"],
            "llama.cpp, float32": full["llama.cpp"],
            "stoker, float32": full["stoker"],
            "llama.cpp, Q8_0": int8["llama.cpp"],
            "stoker, int8": int8["stoker"],
        },
        f"Fewer bits, over float32\n(Zen 5 at {fewer[ZEN_5]['at']})": {
            f"stoker, {name}, {machine.removeprefix('AMD ')}": fewer[machine][f"`{name}`"]
            for machine in (MAIN, ZEN_5)
            for name in ("bfloat16", "int8")
        },
    }


def draw() -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12.5, 4.4), layout="constrained")
    for axes, (title, cells) in zip(figure.subplots(2, 3).flat, _panels().items(), strict=True):
        colours = ["#d9480f" if "stoker" in name else "#868e96" for name in cells]
        bars = axes.barh(list(cells), [*map(number, cells.values())], color=colours, height=0.65)
        axes.bar_label(bars, padding=3)
        axes.set_title(title, fontsize=10, loc="left")
        axes.set(xticks=[], ylim=(4.5, -0.5), xmargin=0.25)
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(PAGE.with_name("peers.png"), dpi=100)


def main() -> None:
    PAGE.write_text(filled(PAGE.read_text()))
    draw()


if __name__ == "__main__":
    main()
