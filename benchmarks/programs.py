"""Whole programs as people write them: python -m benchmarks.programs FUNCTION ARGS."""

import copy
import functools
import itertools
import tempfile
from collections.abc import Callable
from typing import Any

import torch

from benchmarks import models
from benchmarks.probes import clock, compiler, interleaved, main, until_native

TEXTS = [
    "The ferry leaves at dawn.",
    "Nobody expected the second act to be so much better than the first.",
    "Rain again.",
    "She repaired the old radio with parts from three others, and it has worked ever since.",
]
# A program is made for one contender. A run gives its results, and calls `tick` after each step.
Run = Callable[[Callable[[], object]], Any]


def _one_step(call: Callable[[], Any]) -> Run:
    return lambda tick: (call(), tick())[0]


def encode(contender: str) -> Callable[[], Run]:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(models.MINILM, device="cpu")

    def start() -> Run:
        # Stock is given the network alone, which suits it best.
        if contender == "stock":
            model[0].auto_model.forward = torch.compile(model[0].auto_model.forward)
        run = model.encode if contender == "stock" else compiler(contender)(model.encode)
        return _one_step(lambda: torch.from_numpy(run(TEXTS)))

    return start


def pipeline(contender: str) -> Callable[[], Run]:
    import transformers

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    classify = transformers.pipeline("text-classification", name, device="cpu")

    def start() -> Run:
        if contender == "stock":
            classify.model.forward = torch.compile(classify.model.forward)
        run = classify if contender == "stock" else compiler(contender)(classify)
        return _one_step(lambda: torch.tensor([found["score"] for found in run(TEXTS)]))

    return start


def whisper(contender: str) -> Callable[[], Run]:
    import transformers

    name, seconds = "openai/whisper-tiny", torch.arange(48000) / 16000
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name).eval()
    sound = torch.sin(2000 * seconds + 300 * torch.sin(9 * seconds)).numpy()
    extract = transformers.AutoFeatureExtractor.from_pretrained(name)
    features = extract(sound, sampling_rate=16000, return_tensors="pt").input_features
    options = {"language": "en", "min_new_tokens": 8, "max_new_tokens": 8}

    def start() -> Run:
        if contender == "stock":
            model.model.encoder.compile()
            model.forward = torch.compile(model.forward)
        run = model.generate if contender == "stock" else compiler(contender)(model.generate)
        return _one_step(lambda: run(features, **options))

    return start


def lora(contender: str) -> Callable[[], Run]:
    import peft
    import transformers

    config = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.05, fan_in_fan_out=True)
    base = transformers.AutoModelForCausalLM.from_pretrained(models.DISTILGPT2)
    model, batch = peft.get_peft_model(base, config).train(), models.tokens(2, 32)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    first = copy.deepcopy(weights)

    def train(net: Any, tick: Callable[[], object]) -> torch.Tensor:
        torch.manual_seed(0)
        for weight, value in zip(weights, first):
            weight.data.copy_(value)
        optimizer, losses = torch.optim.SGD(weights, 1e-2), []
        for _ in range(2):
            (loss := net(input_ids=batch, labels=batch, use_cache=False).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
            tick()
        return torch.stack(losses)

    return lambda: functools.partial(train, compiler(contender)(model))


def trainer(contender: str) -> Callable[[], Run]:
    import transformers

    model = transformers.AutoModelForSequenceClassification.from_pretrained(models.MINILM)
    first = copy.deepcopy(model.state_dict())
    # The last batch is short.
    data = [{"input_ids": row, "labels": at % 2} for at, row in enumerate(models.tokens(20, 32))]
    options = {"save_strategy": "no", "logging_steps": 1, "disable_tqdm": True, "use_cpu": True}

    def train(net: Any, tick: Callable[[], object]) -> torch.Tensor:
        class Ticks(transformers.TrainerCallback):
            def on_step_end(self, *_: Any, **__: Any) -> None:
                tick()

        model.load_state_dict(first)
        with tempfile.TemporaryDirectory() as folder:
            arguments = transformers.TrainingArguments(folder, num_train_epochs=1, **options)
            job = transformers.Trainer(net, arguments, train_dataset=data, callbacks=[Ticks()])
            job.train()
        return torch.tensor([row["loss"] for row in job.state.log_history if "loss" in row])

    def start() -> Run:
        # Trainer cannot read the signature of stock's wrapper.
        if contender == "stock":
            model.forward = torch.compile(model.forward)
        return functools.partial(
            train, model if contender == "stock" else compiler(contender)(model)
        )

    return start


def generate(contender: str) -> Callable[[], Run]:
    workload = models.load("SmolLM2 generate")
    return lambda: _one_step(torch.no_grad()(workload.compiled(compiler(contender))))


PROGRAMS = {each.__name__: each for each in (encode, pipeline, whisper, lora, trainer)}


def loaded(name: str, contender: str) -> Callable[[], Run]:
    torch.manual_seed(0)
    return {**PROGRAMS, "generate": generate}[name](contender)


def start(name: str, contender: str) -> dict[str, float]:
    """Runs back to back on one thread: five times, or for stoker until a whole run is native."""
    torch.set_num_threads(1)
    compiled, ticks = loaded(name, contender), [clock()]
    run = functools.partial(compiled(), lambda: ticks.append(clock()))
    figures = {}
    if contender == "stoker.compile":
        import stoker

        for number in itertools.count():
            before = stoker.stats()
            run()
            after = stoker.stats()
            assert not after.failures and clock() - ticks[0] < 900, after
            if after.eager_calls == before.eager_calls and stoker.wait(0):
                figures = {"native": clock() - ticks[0], "traces": after.traces, "runs": number + 1}
                figures["builds"] = after.builds
                break
        assert after.native_calls > before.native_calls, after
    else:
        run()
        figures["native"] = clock() - ticks[0]
        assert contender == "eager" or torch._dynamo.utils.counters["stats"]["unique_graphs"]
        for _ in range(4 * (contender == "eager")):
            run()
    return figures | {"slowest": max(end - began for began, end in itertools.pairwise(ticks))}


def steady(name: str) -> dict[str, list[float]]:
    """The milliseconds of a run on one thread. Stock draws other random numbers than eager."""
    torch.set_num_threads(1)
    contenders = ("eager", "stock", "stoker.compile")
    runs = {each: functools.partial(loaded(name, each)(), lambda: None) for each in contenders}
    for run in (*runs.values(), runs["stock"]):
        run()
    until_native(runs["stoker.compile"])
    torch.testing.assert_close(runs["stoker.compile"](), runs["eager"]())
    return interleaved(runs, 9)


@torch.no_grad()
def build_seconds(layers: int) -> float:
    """From asking for the code of SmolLM2's first layers, once they are traced, to having it."""
    import transformers

    import stoker

    options = {"num_hidden_layers": layers, "dtype": torch.float32}
    model = transformers.AutoModelForCausalLM.from_pretrained(models.SMOLLM2, **options).eval()
    tokens = models.tokens(1, 12)
    torch._dynamo.mark_dynamic(tokens, 1)
    torch.compile(model, backend="stoker", options={"verify": False})(tokens)
    began = clock()
    assert stoker.wait() and stoker.stats().builds == 1, stoker.stats()
    return clock() - began


if __name__ == "__main__":
    main(globals())
