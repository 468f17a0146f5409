"""Real models, natively and with eager's results."""

import copy
import itertools
import runpy
import sys
from pathlib import Path

import pytest
import torch
from support import assert_as_accurate, native, only_native_calls, resnet18, run_script

import stoker

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[1] / "examples"


SUITE = ["sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2", "microsoft/resnet-50"]


@pytest.mark.parametrize(
    ("name", "target"),
    [
        *itertools.product(SUITE, ["inductor", "iree", "xla"]),
        ("google/vit-base-patch16-224", "inductor"),
        ("ResNet-18", "inductor"),
    ],
)
@torch.no_grad()
def test_as_accurate_as_eager_and_built_once(name, target):
    import transformers

    load = transformers.AutoModel.from_pretrained
    model = (resnet18() if name == "ResNet-18" else load(name)).eval()
    sees = model.main_input_name == "pixel_values"
    x = torch.randn(1, 3, 224, 224) if sees else torch.randint(1000, 9000, (4, 32))
    exact = copy.deepcopy(model).double()(x.double() if sees else x)[0]
    run = native(model, {"target": target})
    run(x)
    before = stoker.stats()
    with only_native_calls():
        assert_as_accurate(run(x)[0], model(x)[0], exact)
    after = stoker.stats()
    assert (after.traces, after.builds, after.bytes_sent) == (1, before.builds, before.bytes_sent)


@pytest.mark.parametrize(
    "command",
    [
        "embed.py",
        "generate.py",
        "generate.py --static",
        "transcribe.py",
        "classify.py microsoft/resnet-50",
        "finetune.py",
    ],
)
def test_example(command, monkeypatch):
    monkeypatch.setattr(sys, "argv", command.split())
    runpy.run_path(str(EXAMPLES / sys.argv[0]))
    assert stoker.stats().native_calls and not stoker.stats().failures
    assert not any(graph.reason for graph in stoker.stats().graphs)
    if command != "finetune.py":
        again = f"""
            import runpy, stoker, sys
            sys.argv = {sys.argv!r}
            runpy.run_path({str(EXAMPLES / sys.argv[0])!r})
            found = stoker.stats()
            print(json.dumps([found.traces, found.eager_calls, repr(found)]))
        """
        *counts, shown = run_script(again)
        assert counts == [0, 0], shown


@torch.no_grad()
def test_smollm2_is_traced_in_the_background_despite_its_local_class():
    import transformers

    # Two of its thirty layers have every kind of guard.
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct", num_hidden_layers=2, dtype=torch.float32
    )
    prompt = torch.randint(1000, 9000, (1, 6))
    expected = model.generate(prompt, max_new_tokens=6, do_sample=False)
    model.forward = stoker.compile(model.forward, options={"policy": "sync"})
    with only_native_calls():
        assert torch.equal(model.generate(prompt, max_new_tokens=6, do_sample=False), expected)
    assert not any(graph.reason for graph in stoker.stats().graphs)


def test_a_growing_static_cache_sends_steps_back_to_eager_once():
    import transformers

    sizes = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 48}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=4, **sizes)
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.randint(3, 99, (1, 5))
    plain, run = copy.deepcopy(model), stoker.compile(model)

    def generate(net, count):
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        return net.generate(prompt, cache_implementation="static", do_sample=False, **lengths)

    for count in (4, 8):
        generate(run, count)
        assert stoker.wait()
    for count in (12, 20):
        with only_native_calls():
            assert torch.equal(generate(run, count), generate(plain, count))
