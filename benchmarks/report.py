"""Make the manual's tables and the README's plot from the results: python -m benchmarks.report

In docs/performance.md, `<!-- NAME: MACHINE -->` stands before a table that was measured, and
`<!-- NAME -->` before one that is worked out here.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean

from benchmarks.results import Row, markdown, number, read

PAGE = Path(__file__).parents[1] / "docs/performance.md"
ZEN_3, ZEN_5, XEON = "AMD Zen 3", "AMD Zen 5", "Intel Xeon"
PEERS = ("stock", "stock freezing", "ONNX Runtime", "OpenVINO")
# What each kind of model is judged by.
_KINDS = {
    "a text encoder, on a ragged batch": (ZEN_5, "families", "MiniLM, ragged 8x64"),
    "a text encoder, on one text": (ZEN_5, "families", "MPNet 1x64"),
    "a text encoder, on a large batch": (ZEN_5, "steady", "MiniLM 16x128 dynamic"),
    "the same, on Intel": (XEON, "steady", "MiniLM 16x128 dynamic"),
    "a decoder's step": (ZEN_5, "steady", "distilgpt2 decode step"),
    "a vision transformer": (ZEN_5, "families", "ViT-S"),
    "a large convolutional network": (ZEN_5, "families", "ConvNeXt-T"),
    "a mobile network": (ZEN_5, "families", "MobileNetV2"),
    "a diffusion model": (ZEN_5, "families", "U-Net 32x32"),
    "a vocoder": (ZEN_5, "families", "HiFi-GAN, 0.5 s"),
    "training a transformer": (ZEN_5, "training", "LoRA"),
    "training a convolutional network": (ZEN_5, "training", "ResNet-18"),
    "training a sparse embedding": (ZEN_5, "training", "sparse embedding"),
}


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
    for kind, (machine, name, model) in _KINDS.items():
        rows = [row for row in read(machine, name) if row["model"] == model]
        yield {"kind": kind, "measured on": model, "machine": machine} | _summary(rows)


def steady_means() -> Iterable[Row]:
    names = ("eager", "stock freezing", "ONNX Runtime", "backend", "stoker.compile", "freeze")
    for machine in (ZEN_5, ZEN_3, XEON):
        rows = read(machine, "steady")
        yield {"machine": machine, "at": _commits(rows)} | {
            n: gain(rows, n, "stock") for n in names
        }


def families_means() -> Iterable[Row]:
    for threads in "12":
        rows = [row for row in read(ZEN_5, "families") if row["threads"] == threads]
        yield {"threads": threads} | _summary(rows)


def precision_means() -> Iterable[Row]:
    for machine, bound in (
        (ZEN_5, "arithmetic"),
        (f"{ZEN_5} without VNNI", "arithmetic"),
        (ZEN_3, "arithmetic"),
        (ZEN_3, "memory"),
    ):
        rows = read(machine, "precision")
        rows = [row for row in rows if ("decode" in row["model"]) == (bound == "memory")]
        label = {"machine": machine, "bound by": bound}
        yield label | {f"`{name}`": gain(rows, name, "freeze") for name in ("bfloat16", "int8")}


_DERIVED = {each.__name__: each for each in (gains, steady_means, families_means, precision_means)}


def _table(marker: re.Match[str]) -> str:
    name, machine = marker["name"], marker["machine"]
    if not machine:
        return f"{marker['line']}{markdown([*_DERIVED[name]()])}"
    rows = read(machine, name)
    return f"{marker['line']}{markdown(rows)}\n*{machine}, at {_commits(rows)}.*\n"


def filled(page: str) -> str:
    line = r"(?P<line><!-- (?P<name>\w+)(?:: (?P<machine>.*))? -->\n)"
    return re.sub(rf"{line}(?:\|.*\n)*(?:\n\*.*\*\n)?", _table, page)


def draw() -> None:
    from matplotlib.figure import Figure

    def row(name: str, **cells: str) -> Row:
        return next(row for row in read(ZEN_3, name) if cells.items() <= row.items())

    start = row("start", model="MiniLM 4x32")
    full, int8 = (row("decode", precision=p, threads="2", prompt="128") for p in ("full", "int8"))
    labels = {"eager": "eager", "ONNX Runtime": "ONNX Runtime", "stoker": "stoker.compile"}
    labels["stoker, freeze"] = "freeze"
    panels = {
        "First answer of MiniLM,\nseconds (less is better)": {
            "torch.compile": start["stock cold"],
            "the same, cached": start["stock warm"],
            "stoker": start["cold first answer"],
        },
        **{
            f"Speed over torch.compile,\n{means['machine']}": {
                label: means[name] for label, name in labels.items()
            }
            for means in steady_means()
            if means["machine"] != ZEN_3
        },
        "SmolLM2's generate(),\ntokens a second": {
            "eager": full["eager"],
            "llama.cpp, float32": full["llama.cpp"],
            "stoker, float32": full["stoker"],
            "llama.cpp, Q8_0": int8["llama.cpp"],
            "stoker, int8": int8["stoker"],
        },
    }
    figure = Figure(figsize=(12.5, 2.3), layout="constrained")
    for axes, (title, cells) in zip(figure.subplots(1, len(panels)), panels.items()):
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
