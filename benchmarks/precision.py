"""Fewer bits: speed beside the peers', the limit of each format, and accuracy on real inputs."""

import copy
import ctypes
import functools
import math
import pydoc_data.topics
import re
import subprocess
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

import stoker
from benchmarks import models, peers
from benchmarks.probes import clock, interleaved, main, until_native
from stoker._kernels import library
from stoker._protocol import platform

OURS = ("freeze", "bfloat16", "int8")
_PEERS = {
    "OpenVINO": peers.openvino,
    "OpenVINO int8": lambda workload: peers.openvino(workload, int8=True),
    "ONNX Runtime int8": lambda workload: peers.onnx_runtime(workload, int8=True),
}
CONTENDERS = ("eager", "eager bfloat16", *_PEERS, *OURS)


def _options(name: str) -> dict[str, Any]:
    return {"freeze": True} if name == "freeze" else {"precision": name}


def _ready(workload: models.Workload, name: str) -> Callable[[], torch.Tensor]:
    if name in _PEERS:
        return _PEERS[name](workload)
    if name == "eager":
        return workload.compiled(lambda model: model)
    if name == "eager bfloat16":
        model = copy.deepcopy(workload.model).bfloat16()
        args = [arg.bfloat16() if arg.is_floating_point() else arg for arg in workload.args]
        return lambda: model(*args)
    call = workload.compiled(lambda model: _compiled(model, name, workload.dynamic))
    call()
    # Three, so that the measuring of their error is over before the timing.
    for _ in range(3):
        until_native(call)
    _require_precision(name)
    return call


def _compiled(model: Any, name: str, dynamic: bool | None) -> Any:
    return stoker.compile(model, dynamic=dynamic, options=_options(name))


def _require_precision(name: str) -> None:
    stats = stoker.stats()
    assert name == "freeze" or any(graph.precision == name for graph in stats.graphs), stats
    assert not any("tolerance" in (graph.reason or "") for graph in stats.graphs), stats


def _lowest_cosine(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float(functional.cosine_similarity(actual.double(), expected.double(), dim=-1).min())


@torch.no_grad()
def steady(name: str, contenders: list[str]) -> dict[int, dict[str, Any]]:
    """Each contender's milliseconds on 1 and 2 threads, and its lowest cosine to eager's result."""
    workload, found = models.load(name), {}
    expected, flops = workload.model(*workload.args), peers.flops(workload)
    calls = {n: _ready(copy.deepcopy(workload), n) for n in contenders if n not in _PEERS}
    for threads in (1, 2):
        torch.set_num_threads(threads)
        calls |= {each: _ready(workload, each) for each in contenders if each in _PEERS}
        calls = {each: calls[each] for each in contenders}
        cosines = {each: _lowest_cosine(call(), expected) for each, call in calls.items()}
        began = clock()
        for call in calls.values():
            call()
        times = interleaved(calls, max(9, min(30, int(15 / (clock() - began)))))
        limits = {form: flops / rate / threads * 1000 for form, rate in rates().items()}
        found[threads] = {"times": times, "cosines": cosines, "limits": limits}
    return found


@functools.cache
def limits() -> ctypes.CDLL:
    level, native = platform.host_platforms()[0], library.ROOT
    with tempfile.TemporaryDirectory() as folder:
        flags = [
            "-std=c++20",
            "-O2",
            "-fopenmp",
            "-shared",
            "-fPIC",
            f"-march={level}",
            f"-I{native}",
        ]
        source = Path(__file__).with_name("limits.cpp")
        subprocess.run([*platform.compiler(), *flags, source, "-o", f"{folder}/l.so"], check=True)
        return ctypes.CDLL(f"{folder}/l.so")


def rates() -> dict[str, float]:
    """The operations a second of one core in each format that it has an instruction for."""
    loops = {name: limits()[f"loop_{name}"] for name in ("float32", "bfloat16", "int16", "int8")}
    return {
        name: 2 * loop() / min(timeit.repeat(loop, number=1, repeat=50))
        for name, loop in loops.items()
        if loop()
    }


def prose() -> list[str]:
    """Sentences of Python's own reference manual, which every installation has."""
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    found = re.findall(r"(?<=\. )[A-Z][A-Za-z ,;'()-]{40,240}\.", text)
    return list(dict.fromkeys(found))


def _native_results(model: Any, name: str, calls: list[tuple[Any, ...]]) -> list[torch.Tensor]:
    run = _compiled(model, name, dynamic=True)
    for args in calls:
        run(*args)
        stoker.wait()
    before = stoker.stats().eager_calls
    results = [run(*args) for args in calls]
    assert stoker.wait() and stoker.stats().eager_calls == before, stoker.stats()
    _require_precision(name)
    return results


class _Embeds(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return (self.model(ids, attention_mask=mask)[0] * mask[..., None]).sum(1)


def _photographs() -> torch.Tensor:
    """Crops of scikit-learn's two sample photographs, scaled as for ImageNet."""
    from sklearn.datasets import load_sample_images

    whole = torch.stack([torch.tensor(image) for image in load_sample_images().images])
    whole = whole.permute(0, 3, 1, 2) / 255
    crops = [whole[..., top : top + 224, at : at + 224] for top in (0, 200) for at in (0, 200, 400)]
    crops.append(functional.interpolate(whole, 224, mode="area"))
    mean, spread = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return ((torch.cat(crops) - mean) / spread).contiguous()


def mean_kl(actual: torch.Tensor, expected: torch.Tensor) -> float:
    ours, theirs = (each.flatten(0, 1).log_softmax(-1) for each in (actual, expected))
    return float(functional.kl_div(ours, theirs, reduction="batchmean", log_target=True))


def prepared_bytes() -> int:
    """Of the latest graph."""
    from stoker._supply import resolver

    [loaded] = list(resolver._shared.values())[-1].variants.table.loaded
    return sum(t.nbytes for p in loaded.frozen._prepared.values() for t in p.tensors)


@torch.no_grad()
def accuracy(name: str) -> dict[str, dict[str, float]]:
    import transformers

    texts = {models.SMOLLM2: (8, 256), models.FEW_TOKENS: (32, 16)}.get(name)
    if name == "ResNet-50":
        model, calls = models.load(name).model, [(each,) for each in _photographs().split(2)]
    elif texts:
        model = models.FirstOutput(models.load("SmolLM2 generate").model, use_cache=False).eval()
        split = transformers.AutoTokenizer.from_pretrained(models.SMOLLM2)
        ids = torch.tensor(split(" ".join(prose()[:300])).input_ids[: math.prod(texts)])
        calls = [(row[None].clone(),) for row in ids.view(texts)]
    else:
        model = _Embeds(transformers.AutoModel.from_pretrained(name)).eval()
        split, sentences = transformers.AutoTokenizer.from_pretrained(name), prose()[:200]
        batches = (sentences[at : at + 8] for at in range(0, 200, 8))
        given = (split(batch, padding=True, return_tensors="pt") for batch in batches)
        calls = [(each.input_ids, each.attention_mask) for each in given]
    expected, found = torch.cat([model(*args) for args in calls]), {}
    for precision in OURS[1:]:
        actual = torch.cat(_native_results(model, precision, calls))
        if texts:
            found[precision] = {"mean KL": mean_kl(actual, expected)}
        else:
            found[precision] = {"lowest cosine": _lowest_cosine(actual, expected)}
        shown = (graph.error for graph in stoker.stats().graphs if graph.precision == precision)
        found[precision]["`error`"] = max(filter(None, shown))
    return found


@torch.no_grad()
def weights(name: str) -> dict[str, float]:
    """The bytes that each precision prepares, over those that `freeze` does."""
    workload, sizes = models.load(name), {}
    for each in OURS:
        call = _ready(workload, each)
        sizes[each] = prepared_bytes()
        del call
    return {each: sizes[each] / sizes["freeze"] for each in OURS[1:]}


if __name__ == "__main__":
    main(globals())
