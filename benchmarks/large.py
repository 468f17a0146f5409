"""A language model of the size that people run, loaded as it is stored, beside llama.cpp."""

import collections
import gc
import random
import re
import statistics
from pathlib import Path
from typing import Any

import torch

import stoker
from benchmarks import generation, models
from benchmarks.probes import clock, main

STEPS = 16


def _model(name: str, dtype: Any = "auto") -> Any:
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()


def _prompt() -> torch.Tensor:
    return generation.prompts()["128"]


def _gigabytes(field: str) -> float:
    return (
        int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9
    )


def converted(name: str, precision: str, folder: str) -> str:
    """The path of llama.cpp's file."""
    from benchmarks import llama

    whole, path = (Path(folder, f"{Path(name).name}-{p}.gguf") for p in ("bfloat16", precision))
    if not whole.exists():
        llama.write(_model(name), "BF16", whole)
    if not path.exists():
        llama.quantize(whole, llama.FORMATS[precision], path)
    return str(path)


@torch.no_grad()
def start(precision: str) -> dict[str, float]:
    """From the call of compile until a prompt has been read natively, and the memory that the
    process holds once its background work is over."""
    prompt, model = _prompt(), _model(models.LARGE)
    began = clock()
    ours = generation.Generator(stoker.compile(model, options={"precision": precision}))
    while True:
        before, first = stoker.stats().eager_calls, ours.generate(prompt, 4)[1]
        if stoker.stats().eager_calls == before:
            break
        assert stoker.wait(), stoker.stats()
    ours.generate(prompt, STEPS)
    assert stoker.wait() and precision in {graph.precision for graph in stoker.stats().graphs}
    gc.collect()
    error = max(graph.error or 0 for graph in stoker.stats().graphs)
    memory = {"resident": _gigabytes("VmRSS"), "peak": _gigabytes("VmHWM")}
    return {"native": first - began, "error": error, **memory}


def peers_start(path: str) -> dict[str, float]:
    """Its memory leaves out Python's and torch's."""
    from benchmarks import llama

    prompt, before, began = _prompt(), _gigabytes("VmRSS"), clock()
    peer = llama.Peer(Path(path), flash_attention=True, positions=256)
    first = peer.generate(prompt, STEPS)[1]
    return {"native": first - began, "resident": _gigabytes("VmRSS") - before}


@torch.no_grad()
def speed(precision: str, path: str, rounds: int) -> dict[int, dict[str, list[float]]]:
    """On 1 and 2 threads: tokens a second, as their least, median and most."""
    from benchmarks import llama

    prompt, found = _prompt(), {}
    contenders: dict[str, Any] = {
        "stoker": generation.ready(_model(models.LARGE), precision, [prompt]),
        "llama.cpp": llama.Peer(Path(path), flash_attention=True, positions=256),
    }
    contenders["llama.cpp"].generate(prompt[:, :4], 2)
    before = stoker.stats().eager_calls
    for threads in (1, 2):
        torch.set_num_threads(threads)
        rates, order = collections.defaultdict(list), [*contenders] * rounds
        random.Random(threads).shuffle(order)
        for name in order:
            # A sample of the error would take a core from the next contender.
            stoker.wait()
            began = clock()
            first = contenders[name].generate(prompt, STEPS + 1)[1]
            rates[f"{name} decode"].append(STEPS / (clock() - first))
            rates[f"{name} prompt"].append(prompt.numel() / (first - began))
        found[threads] = {n: [min(r), statistics.median(r), max(r)] for n, r in rates.items()}
    assert stoker.stats().eager_calls == before, stoker.stats()
    return found


@torch.no_grad()
def accuracy(name: str, path: str, count: int) -> dict[str, dict[str, float]]:
    """`int4` and llama.cpp's file against float32, on `count` texts of 256 tokens."""
    import transformers

    from benchmarks import llama, precision

    ids = transformers.AutoTokenizer.from_pretrained(name)(" ".join(precision.prose()[:300]))
    texts = [row[None].clone() for row in torch.tensor(ids.input_ids[: count * 256]).view(-1, 256)]
    model = models.FirstOutput(_model(name, torch.float32), use_cache=False).eval()
    expected, peer = torch.cat([*map(model, texts)], 1), llama.Peer(Path(path), False)
    run = stoker.compile(model, options={"precision": "int4", "policy": "sync", "strict": True})
    run(texts[0])
    ours, theirs = (torch.cat([*map(each, texts)], 1) for each in (run, peer.logits))
    [graph] = stoker.stats().graphs if stoker.wait() else ()
    assert graph.precision == "int4", graph
    sizes = precision.prepared_bytes(), Path(path).stat().st_size
    found = {
        label: {"mean KL": precision.mean_kl(logits, expected), "MB": size / 1e6}
        for label, logits, size in zip(("int4", "Q4_K_M"), (ours, theirs), sizes)
    }
    found["int4"]["error"] = graph.error
    return found


if __name__ == "__main__":
    main(globals())
