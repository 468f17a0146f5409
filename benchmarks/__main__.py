"""Measure the tables of docs/performance.md, and keep them in benchmarks/results."""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks import client, emulation, report
from benchmarks.architectures import FAMILIES
from benchmarks.fleet import programs
from benchmarks.harness import Lab, laboratory, median, quartiles, speed_up, spread, table
from benchmarks.language import generate, int4, speech
from benchmarks.models import FEW_TOKENS, MINILM, MPNET, SMOLLM2, SUITE
from benchmarks.programs import PROGRAMS
from benchmarks.training import STEPS

RELEASE = "e6930ed"


def start(lab: Lab, options: argparse.Namespace) -> None:
    """Start-up, through the backend and through stoker.compile."""
    backend, background = [], []
    for name in options.model or (
        *SUITE,
        "plain module",
        "distilgpt2 generate",
        "SmolLM2 generate",
    ):
        runs: dict[str, list[dict[str, float]]] = {}

        def probe(
            label: str, contender: str, name: str = name, runs: dict = runs, **env: str
        ) -> None:
            runs.setdefault(label, []).append(lab.probe("start", name, contender, **env))

        # These two take minutes, so they are run once.
        cache = {"TORCHINDUCTOR_CACHE_DIR": lab.fresh()}
        probe("stock cold", "stock", **cache)
        try:
            for label in ("fill", "precompile"):
                probe(label, "stock", **cache, TORCH_CACHING_PRECOMPILE="1")
        except RuntimeError:
            runs["precompile"] = []
        for _ in range(1 if "generate" in name else options.repeats):
            probe("eager", "eager")
            probe("stock warm", "stock", **cache)
            if name in SUITE:
                probe("aot_eager", "aot_eager")
                lab.empty_the_server()
                home = lab.fresh()
                probe("cold", "backend", STOKER_HOME=home)
                probe("warm", "backend", STOKER_HOME=home)
                probe("hit", "backend")
                assert runs["cold"][-1]["builds"] and not runs["hit"][-1]["builds"]
            lab.empty_the_server()
            home = lab.fresh()
            probe("background cold", "stoker.compile", STOKER_HOME=home)
            probe("background warm", "stoker.compile", STOKER_HOME=home)
            assert not runs["background warm"][-1]["traces"]
        background.append(_background_row(name, runs))
        if name in SUITE:
            backend.append(_backend_row(name, runs))
    if backend:
        table('Start-up of backend="stoker", in seconds', backend, "start_backend")
    table("Start-up of stoker.compile, in seconds", background, "start")


def _ratio(runs: dict, ours: str, theirs: str, figure: str = "first") -> str:
    return f"{median(runs[ours], figure) / median(runs[theirs], figure):.2f}x"


def _backend_row(name: str, runs: dict) -> dict[str, str]:
    cold = runs["cold"][0]
    return {
        "model": name,
        "`aot_eager` first answer": spread(runs["aot_eager"], "first"),
        "cold": f"{spread(runs['cold'], 'first')}, {_ratio(runs, 'cold', 'aot_eager')}",
        "warm": f"{spread(runs['warm'], 'first')}, {_ratio(runs, 'warm', 'aot_eager')}",
        "native after a server hit": spread(runs["hit"], "after first", 3),
        "cold until native, over stock cold": (
            f"{spread(runs['cold'], 'native', 1)}, {_ratio(runs, 'cold', 'stock cold', 'native')}"
        ),
        "sent, of the weights": f"{cold['sent']:,} B, {cold['sent'] / cold['weights']:.4%}",
        "peak memory over stock cold, warm": ", ".join(
            _ratio(runs, state, f"stock {state}", "memory") for state in ("cold", "warm")
        ),
    }


def _background_row(name: str, runs: dict) -> dict[str, str]:
    beyond = median(runs["background cold"], "first") - median(runs["eager"], "first")
    return {
        "model": name,
        "eager first call": spread(runs["eager"], "first"),
        "cold first answer": f"{spread(runs['background cold'], 'first')}, {beyond:+.2f}",
        "cold until native": spread(runs["background cold"], "native", 1),
        "warm until native": spread(runs["background warm"], "native"),
        "over stock warm": _ratio(runs, "background warm", "stock warm", "native"),
        "stock cold": spread(runs["stock cold"], "first", 1),
        "stock warm": spread(runs["stock warm"], "first", 1),
        "stock precompile": spread(runs["precompile"], "first", 1)
        if runs["precompile"]
        else "fails",
    }


def ragged(lab: Lab, options: argparse.Namespace) -> None:
    """500 requests of many sizes from cold, on one thread. Also draws the plot."""
    from matplotlib.figure import Figure

    lab.empty_the_server()
    spans = {"eager": 0, "stock": 0, "stoker.compile": 100}
    timings = {name: lab.probe("ragged", name, span) for name, span in spans.items()}
    slowest = {name: max(seconds for _, seconds in found) for name, found in timings.items()}
    row = {name: f"{seconds:.3f}" for name, seconds in slowest.items()}
    beyond = f"{slowest['stoker.compile'] - slowest['eager']:+.3f}"
    table(
        "Slowest of 500 ragged MiniLM requests, in seconds",
        [row | {"beyond eager": beyond}],
        "ragged",
    )

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.subplots()
    for name, label, colour in (
        ("stock", "torch.compile", "#999"),
        ("stoker.compile",) * 2 + ("#d9480f",),
    ):
        axes.plot(
            [s * 1000 for _, s in timings[name]], ".", color=colour, label=label, markersize=5
        )
    axes.set(yscale="log", xlabel="request, in order from a cold start", ylabel="latency (ms)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(options.plot, dpi=110)


def steady(lab: Lab, options: argparse.Namespace) -> None:
    """Latency once everything is compiled."""
    peers = ["eager", "stock", "stock freezing", "ONNX Runtime"]
    contenders, rows = [*peers, "backend", "stoker.compile", "freeze"], []
    if options.contender:
        contenders = list(dict.fromkeys(["eager", "stock", *options.contender]))
    for name in options.model or (*SUITE, "MiniLM 16x128 dynamic", "distilgpt2 decode step"):
        for threads, times in lab.probe("steady", name, contenders).items():
            rows.append({"model": name, "threads": threads, **quartiles(times)})
    table("Steady latency, in milliseconds", rows, "steady")


def families(lab: Lab, options: argparse.Namespace) -> None:
    """A model of each family, beside each peer at its best float32 setting."""
    peers, rows = report.PEERS, []
    for name in options.model or FAMILIES:
        found = lab.probe("steady", name, ["eager", *peers, "stoker.compile", "freeze"])
        for threads, times in found.items():
            del times["FLOP limit"]
            best = min(times[peer][1] for peer in peers)
            gain = {
                "default over stock": times["stock"][1] / times["stoker.compile"][1],
                "`freeze` over the fastest peer": best / times["freeze"][1],
            }
            cells = quartiles(times) | {what: f"{x:.2f}x" for what, x in gain.items()}
            rows.append({"model": name, "threads": threads} | cells)
    table("Families of models, in milliseconds", rows, "families")


def precision(lab: Lab, options: argparse.Namespace) -> None:
    """Latency with fewer bits, beside the peers'."""
    from benchmarks.precision import CONTENDERS, OURS

    rows, cosines = [], []
    steps = ("distilgpt2 decode step", "SmolLM2 decode step")
    for name in options.model or (*SUITE, "BERT-base 1x128", *steps):
        usual = ("eager", "eager bfloat16", *OURS) if name in steps else CONTENDERS
        contenders = list(dict.fromkeys([*(options.contender or usual), "freeze"]))
        blank = dict.fromkeys(() if options.contender else CONTENDERS, "")
        for threads, found in lab.probe("precision.steady", name, contenders).items():
            limits = {f"{form} limit": f"{ms:.1f}" for form, ms in found["limits"].items()}
            rows.append({"model": name, "threads": threads} | blank | quartiles(found["times"]))
            rows[-1] |= limits
        cosines.append(
            {"model": name} | blank | {n: f"{c:.5f}" for n, c in found["cosines"].items()}
        )
    table("Steady latency with fewer bits, in milliseconds", rows, "precision")
    table("The lowest cosine to eager's result in those runs", cosines, "cosines")


def _accuracy_rows(lab: Lab, options: argparse.Namespace, **env: str) -> list[dict[str, str]]:
    return [
        {"model": name.rpartition("/")[2], "figure": figure}
        | {each: f"{figures[figure]:z.5f}" for each, figures in found.items()}
        for name in options.model or (MINILM, MPNET, SMOLLM2, FEW_TOKENS, "ResNet-50")
        for found in [lab.probe("precision.accuracy", name, **env)]
        for figure in found["int8"]
    ]


def accuracy(lab: Lab, options: argparse.Namespace) -> None:
    """What each precision costs on real inputs, and the memory that it takes."""
    table("Against float32", _accuracy_rows(lab, options), "accuracy")
    sizes = lab.probe("precision.weights", "MiniLM 4x32")
    table(
        "Prepared weights, over `freeze`'s", [{n: f"{s:.3f}x" for n, s in sizes.items()}], "weights"
    )


def emulated(lab: Lab, options: argparse.Namespace) -> None:
    """That cost on the kernels for VNNI and BF16."""
    with laboratory(CXX=emulation.compiler(Path(lab.fresh()))) as other:
        # Code for a target that was chosen runs even if it is slower than eager.
        rows = _accuracy_rows(other, options, STOKER_TARGET="inductor")
    table("Against float32, with VNNI and BF16", rows, "emulated")


def depth(lab: Lab, _: argparse.Namespace) -> None:
    """What a deep model costs to build."""
    few, many = (lab.probe("programs.build_seconds", layers) for layers in (3, 30))
    row = {"3 layers": f"{few:.1f}", "30 layers": f"{many:.1f}", "ratio": f"{many / few:.2f}x"}
    table("A build of SmolLM2, in seconds", [row], "depth")


def targets(lab: Lab, options: argparse.Namespace) -> None:
    """IREE and XLA, through stoker.compile and by themselves, on weights that are aligned."""
    contenders, rows = ["eager", "stoker.compile", "IREE", "bare IREE", "XLA", "bare XLA"], []
    for name in options.model or SUITE:
        for threads, times in lab.probe("steady", name, contenders).items():
            del times["FLOP limit"]
            costs = [f"{times[n][1] / times[f'bare {n}'][1]:.2f}x" for n in ("IREE", "XLA")]
            row = {"model": name, "threads": threads, **quartiles(times)}
            rows.append(row | {"over bare": ", ".join(costs)})
    table("The other targets, in milliseconds", rows, "targets")


def overhead(lab: Lab, options: argparse.Namespace) -> None:
    """What a call costs, and how the client's work grows with the graph."""
    table(
        "Two operators on 8 elements, in microseconds",
        [quartiles(lab.probe("overhead"))],
        "overhead",
    )
    small, large = lab.probe("scaling", 12, 120)
    row = {n: f"{small[n]:.2f}, {large[n]:.2f}, {large[n] / small[n]:.1f}x" for n in small}
    table("12 and 120 layers, in milliseconds", [row], "scaling")


def swap(lab: Lab, options: argparse.Namespace) -> None:
    """What the check before the swap costs the calls around it."""
    rows = []
    for name in options.model or SUITE:
        # The server has the code from here on, so no compiler runs beside the calls.
        lab.probe("start", name, "stoker.compile")
        for threads in (1, 2):
            runs = []
            for _ in range(options.repeats):
                home = {"STOKER_HOME": lab.fresh()}
                arriving = lab.probe("lifetime.swap", name, "stoker.compile", threads, **home)
                known = lab.probe("lifetime.swap", name, "stoker.compile", threads, **home)
                shutil.rmtree(Path(home["STOKER_HOME"], "checks"))
                stored = lab.probe("lifetime.swap", name, "stoker.compile", threads, **home)
                runs.append(
                    {
                        "eager alone": lab.probe("lifetime.swap", name, "eager", threads),
                        "checked in the background": arriving,
                        "first call, with a verdict": known,
                        "first call, which is the check": stored,
                    }
                )
            cells = {label: spread(runs, label) for label in runs[0]}
            rows.append({"model": name, "threads": str(threads), **cells})
    table("The slowest call around a swap, over an eager call", rows, "swap")


def dropped(lab: Lab, options: argparse.Namespace) -> None:
    """What is left of models that were compiled and dropped."""
    rows = []
    for label, given in (("default", {}), ("freeze", {"freeze": True}), ("off", {"policy": "off"})):
        found = zip(("MB", "threads", "open files"), *lab.probe("lifetime.dropped", given))
        rows.append({"options": label} | {name: f"{a:.0f}, {b:.0f}" for name, a, b in found})
    table("After 10 models and after 100", rows, "dropped")


def release(lab: Lab, options: argparse.Namespace) -> None:
    """This code's time over the latest release's. A process of each takes turns with the other."""
    archive = subprocess.run(["git", "archive", RELEASE, "src"], capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", folder := lab.fresh()], input=archive.stdout, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)
    old, rows = {"PYTHONPATH": f"{folder}/src"}, []
    with laboratory(**old) as theirs:
        for name in options.model or (*client.CALLS, *PROGRAMS):
            found = client.in_turns(name, [lab.environment(), theirs.environment(**old)])
            for threads, (ours, released) in found.items():
                cells = quartiles({"this code": ours, "the release": released}, digits=3)
                ratio = f"{ours[1] / released[1]:.2f}x"
                rows.append({"call": name, "threads": str(threads), **cells, "ratio": ratio})
        table("A native call, in milliseconds", rows)
        rows = []
        for name in (name for name in options.model or SUITE if name in SUITE):
            lab.empty_the_server(), theirs.empty_the_server()
            ours, released = (
                side.probe("start", name, "backend", **env)["after first"]
                for side, env in ((lab, {}), (theirs, old))
            )
            cells = {"this code": f"{ours:.1f}", "the release": f"{released:.1f}"}
            rows.append({"model": name, **cells, "ratio": f"{ours / released:.2f}x"})
    if rows:
        table("A build, in seconds", rows)


def cold(lab: Lab, options: argparse.Namespace) -> None:
    """From an empty home and a new embedded server until native, while the program runs."""
    rows = []
    for name in options.model or client.PROGRAMS:
        eager = lab.probe("client.cold", name, "eager")["slowest"]
        idle, busy = (
            lab.probe("client.cold", name, how, STOKER_SERVER="") for how in ("idle", "busy")
        )
        rows.append(
            {
                "program": name,
                "until native: idle, busy": f"{idle['native']:.0f}, {busy['native']:.0f}",
                "busy over idle": f"{busy['native'] / idle['native']:.1f}x",
                "slowest call: eager, cold": f"{eager:.2f}, {busy['slowest']:.2f}",
            }
        )
    table("A cold start on every core, in seconds", rows, "cold")


def lstm(lab: Lab, options: argparse.Namespace) -> None:
    """The packed LSTM on ragged batches."""
    rows = []
    for label, times in lab.probe("lstm").items():
        gains = [f"{times['eager'][1] / times[n][1]:.2f}x" for n in ("stoker.compile", "freeze")]
        row = dict(zip(("batch", "threads"), label.split())) | quartiles(times)
        rows.append(row | {"speed-ups": ", ".join(gains)})
    table("The packed LSTM, in milliseconds", rows, "lstm")


def bundles(lab: Lab, options: argparse.Namespace) -> None:
    """Saving and loading. The file is in the page cache."""
    rows, path = [], lab.folder / "bundle"
    for name in options.model or (*SUITE, "3.3 GB of linear layers"):
        saved = lab.probe("save", name, str(path))
        loads = [lab.probe("load", str(path)) for _ in range(options.repeats)]
        weights = saved["weights"]
        rows.append(
            {
                "model": name,
                "eager first call, s": f"{saved['eager']:.2f}",
                "load to first answer, s": spread(loads, "first"),
                "size beyond the weights": f"{(saved['size'] - weights) / 1e6:.2f} MB",
                "extra memory to save": f"{saved['extra'] / weights:.1%}",
                "extra memory to load": f"{median(loads, 'grown') / weights - 1:.1%}",
            }
        )
    table("Bundles", rows, "bundles")


def training(lab: Lab, options: argparse.Namespace) -> None:
    """Training steps, and the speed-up over the faster of eager and stock."""
    rows = []
    for name in options.model or STEPS:
        for threads, times in lab.probe("training.step", name).items():
            rows.append({"model": name, "threads": threads} | quartiles(times) | speed_up(times))
    table("A training step, in milliseconds", rows, "training")


def server(lab: Lab, options: argparse.Namespace) -> None:
    """One server under load."""
    lab.run("benchmarks.load")


def sandbox(lab: Lab, options: argparse.Namespace) -> None:
    """A build in the sandbox, over one without."""
    lab.run("benchmarks.sandbox")


def predictions(lab: Lab, options: argparse.Namespace) -> None:
    """Calibrates this CPU, and compares predictions with measurements."""
    lab.run("benchmarks.predictions", "cpu")


def main() -> None:
    listed = (
        start,
        ragged,
        steady,
        families,
        precision,
        accuracy,
        emulated,
        generate,
        int4,
        speech,
        programs,
        depth,
        targets,
        overhead,
        swap,
        dropped,
        release,
        cold,
        lstm,
        bundles,
        training,
        server,
        sandbox,
        predictions,
    )
    parts = {part.__name__: part for part in listed}
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--model", action="append", help="only this row, such as 'ResNet-50'")
    parser.add_argument("--contender", action="append", help="for steady, such as 'freeze'")
    parser.add_argument("--repeats", type=int, default=3, help="fresh processes for each figure")
    parser.add_argument("--plot", type=Path, default=Path("docs/latency.png"))
    parser.add_argument("--dry", action="store_true", help="print the tables, and keep none")
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"unknown part {unknown.pop()!r}; the choices are {', '.join(parts)}")
    # A choice of contenders gives only a part of a table.
    if options.dry or options.contender:
        os.environ["BENCH_DRY"] = "1"
    with laboratory() as lab:
        for name in options.parts or parts:
            parts[name](lab, options)
    report.main()


if __name__ == "__main__":
    main()
