"""transformers' `generate()` beside llama.cpp, and beside the limit that memory sets."""

import collections
import ctypes
import random
import statistics
import tempfile
import time
import timeit
from pathlib import Path
from typing import Any

import torch

import stoker
from benchmarks import models
from benchmarks.precision import limits, prose
from benchmarks.probes import clock, main

PROMPTS, BATCH = (128, 1024), 8
# The tokens that are decoded after the one that the prompt gives.
STEPS = 32
# With its share of a group's scale.
_BYTES = {"full": 4, "bfloat16": 2, "int8": 34 / 32}


class _Stopwatch:
    """A streamer, which is given the prompt and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: torch.Tensor) -> None:
        self.times.append(clock())

    def end(self) -> None:
        pass


class Generator:
    def __init__(self, model: Any, **options: Any) -> None:
        self.model, self.options = model, options

    def generate(self, prompt: torch.Tensor, count: int) -> tuple[list[int], float]:
        """The first row's new tokens, and the time at which the first was known."""
        stopwatch = _Stopwatch()
        tokens = self.model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=count,
            eos_token_id=None,
            do_sample=False,
            streamer=stopwatch,
            **self.options,
        )
        return tokens[0, -count:].tolist(), stopwatch.times[1]


def prompts() -> dict[str, torch.Tensor]:
    import transformers

    split = transformers.AutoTokenizer.from_pretrained(models.SMOLLM2)
    ids = torch.tensor(split(" ".join(prose()[:100])).input_ids)
    found = {str(length): ids[None, :length].clone() for length in PROMPTS}
    return found | {"batch": ids[: BATCH * PROMPTS[0]].view(BATCH, -1).clone()}


def ready(model: Any, precision: str, texts: list[torch.Tensor], **options: Any) -> Generator:
    given = {"freeze": True, "precision": precision}
    ours = Generator(stoker.compile(model, options=given), **options)
    for prompt in texts:
        for _ in range(8):
            before = stoker.stats().eager_calls
            ours.generate(prompt[:, : PROMPTS[0]], 6)
            if stoker.wait() and stoker.stats().eager_calls == before:
                break
    return ours


def _bytes_a_second(memory: torch.Tensor) -> float:
    """The best of several ways to read it, on torch's threads."""
    read = limits()["read_memory"]
    read.argtypes = (ctypes.c_void_p, ctypes.c_int64, ctypes.c_int)
    ways = (lambda n=n: read(memory.data_ptr(), len(memory), n) for n in (1, 2, 4, 8))
    return memory.nbytes / min(timeit.timeit(way, number=1) for way in ways)


def _step_bytes(model: Any, precision: str, length: int) -> float:
    config = model.config
    layers = (module for module in model.modules() if isinstance(module, torch.nn.Linear))
    cached = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    weights = sum(layer.weight.numel() for layer in layers)
    return weights * _BYTES[precision] + 4 * cached * (length + STEPS / 2)


@torch.no_grad()
def speed(precision: str, rounds: int) -> dict[int, dict[str, Any]]:
    """On 1 and 2 threads: tokens a second by contender and prompt, as their least, median and
    most, and for how many tokens each agrees with eager."""
    from benchmarks import llama

    model, texts = models.load("SmolLM2 generate").model, prompts()
    eager, short = Generator(model), str(PROMPTS[0])
    expected = eager.generate(texts[short], STEPS + 1)[0]
    contenders: dict[str, Any] = {"stoker": ready(model, precision, [*texts.values()])}
    with tempfile.TemporaryDirectory() as folder:
        llama.write(model, llama.FORMATS[precision], path := Path(folder, "model.gguf"))
        contenders |= {f"llama.cpp {flash}": llama.Peer(path, flash) for flash in (False, True)}
    runs = [(name, str(length)) for name in contenders for length in PROMPTS]
    runs += [("stoker", "batch"), *[("eager", short)] * (precision == "full")]
    contenders["eager"], found, before = eager, {}, stoker.stats().eager_calls
    # Memory is timed straight after each of stoker's runs, since its speed drifts as theirs does.
    filler = torch.ones(128 << 20)
    for threads in (1, 2):
        torch.set_num_threads(threads)
        rates, speeds, agrees = collections.defaultdict(list), collections.defaultdict(list), {}
        # The short runs are the noisier, and so are made more often.
        order = [run for run in runs for _ in range(rounds * (3 if run[1] == short else 1))]
        random.Random(0).shuffle(order)
        for name, case in order:
            # The last contender's threads spin for a moment.
            time.sleep(0.005)
            prompt, began = texts[case], clock()
            tokens, first = contenders[name].generate(prompt, STEPS + 1)
            rates[f"{name} decode {case}"].append(len(prompt) * STEPS / (clock() - first))
            rates[f"{name} prompt {case}"].append(prompt.numel() / (first - began))
            if case == short:
                agrees[name] = [*map(int.__eq__, tokens, expected), False].index(False)
            if name == "stoker":
                speeds[case].append(_bytes_a_second(filler))
        memory = {case: statistics.median(each) for case, each in speeds.items()}
        found[threads] = {
            "rates": {n: (min(r), statistics.median(r), max(r)) for n, r in rates.items()},
            "limits": {n: memory[str(n)] / _step_bytes(model, precision, n) for n in PROMPTS},
            "memory": memory[short],
            "agrees": agrees,
        }
    assert stoker.wait() and stoker.stats().eager_calls == before, stoker.stats()
    assert precision != "full" or agrees["stoker"] == len(expected), agrees
    assert all(graph.precision == precision for graph in stoker.stats().graphs if graph.key), (
        stoker.stats()
    )
    return found


if __name__ == "__main__":
    main(globals())
