"""Draw the README's plot from the tables of docs/performance.md: python -m benchmarks.plot"""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
OURS, THEIRS = "#d9480f", "#868e96"


def row(**wanted: str) -> dict[str, str]:
    """The first row of any table that has these cells. A cell of "" only has to be there."""
    for lines in re.findall(r"(?:^\|.*\n)+", (DOCS / "performance.md").read_text(), re.MULTILINE):
        head, _, *rows = ([c.strip() for c in line.split("|")[1:-1]] for line in lines.splitlines())
        names = [re.sub(r"\W+", "_", name) for name in head]
        for cells in (dict(zip(names, each)) for each in rows):
            if all(name in cells and text in ("", cells[name]) for name, text in wanted.items()):
                return cells
    raise LookupError(wanted)


def number(cell: str) -> float:
    return float(re.match(r"[\d.]+", cell)[0])


def main() -> None:
    start, steady = row(model="MiniLM 4x32", stock_cold=""), row(machine="Zen 3", freeze="")
    decoding = {
        name: row(precision=name, threads="2", prompt="128", limit="") for name in ("full", "int8")
    }
    panels = {
        "First answer of MiniLM,\nseconds (less is better)": {
            "torch.compile": start["stock_cold"],
            "the same, cached": start["stock_warm"],
            "stoker": start["cold_first_answer"],
        },
        "Steady speed of three models,\nover torch.compile": {
            "eager": steady["eager"],
            "ONNX Runtime": steady["ONNX_Runtime"],
            "stoker": steady["stoker_compile"],
            "stoker, freeze": steady["freeze"],
        },
        "SmolLM2's generate(),\ntokens a second": {
            "eager": decoding["full"]["eager"],
            "llama.cpp, float32": decoding["full"]["llama_cpp"],
            "stoker, float32": decoding["full"]["stoker"],
            "llama.cpp, Q8_0": decoding["int8"]["llama_cpp"],
            "stoker, int8": decoding["int8"]["stoker"],
        },
    }
    figure = Figure(figsize=(10, 2.3), layout="constrained")
    for axes, (title, cells) in zip(figure.subplots(1, len(panels)), panels.items()):
        colours = [OURS if "stoker" in name else THEIRS for name in cells]
        bars = axes.barh(list(cells), [*map(number, cells.values())], color=colours, height=0.65)
        axes.bar_label(bars, padding=3)
        axes.set_title(title, fontsize=10, loc="left")
        axes.set(xticks=[], ylim=(4.5, -0.5), xmargin=0.2)
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(DOCS / "peers.png", dpi=110)


if __name__ == "__main__":
    main()
