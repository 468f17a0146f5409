"""transformers' own `generate()`, on small models of each family with random weights."""

import copy

import pytest
import torch
import transformers
from support import (
    assert_as_accurate,
    assert_native_equals_eager,
    generated_code,
    kernels_called,
    only_native_calls,
)

import stoker
from stoker._torch import versions

SIZES = {"vocab_size": 256, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
LLAMA = SIZES | {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
LLAMA |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
# One layer has a window that the longer calls pass, and the other sees everything.
SLIDING = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = LLAMA | SLIDING | {"num_hidden_layers": 2}
T5 = {"d_model": 128, "d_kv": 32, "d_ff": 256, "num_layers": 1, "decoder_start_token_id": 0}
FAMILIES = {
    "llama": LLAMA,
    "qwen3": LLAMA | {"num_key_value_heads": 1},
    "gemma2": GEMMA,
    "gemma3_text": GEMMA,
    "gpt2": SIZES | {"n_embd": 128, "n_layer": 1, "n_head": 4},
    "mixtral": LLAMA | {"intermediate_size": 128},
    "mamba": SIZES | {"hidden_size": 64, "num_hidden_layers": 1},
    "t5": SIZES | T5 | {"num_heads": 4},
}
slow = pytest.mark.slow
# Older versions trace a batch of 1 apart.
GRAPHS = 2 if versions.since(13) else 4


def models(family, dtype=torch.float32, **options):
    kind = "AutoModelForSeq2SeqLM" if family == "t5" else "AutoModelForCausalLM"
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family])
    model = getattr(transformers, kind).from_config(config, dtype=dtype).eval()
    options = {"policy": "sync", "strict": True, "freeze": True, **options}
    return model, stoker.compile(model, options=options)


def prompt(batch, length, padding=2):
    tokens = torch.randint(2, 256, (batch, length))
    tokens[0, :padding] = 0
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long()}


def assert_same_tokens(model, compiled, given, **options):
    def generated(run):
        torch.manual_seed(1)
        wanted = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
        out = run.generate(**given, **wanted | options)
        return out.sequences, torch.stack(out.logits), torch.get_rng_state()

    with only_native_calls():
        torch.testing.assert_close(generated(compiled), generated(model))


@pytest.mark.parametrize(
    "family", ["llama", *(pytest.param(name, marks=slow) for name in ("qwen3", "gpt2"))]
)
def test_two_builds_serve_every_batch_and_length(family, server):
    model, compiled = models(family)
    for sizes in ((1, 7), (3, 12), (2, 90), (8, 4)):
        assert_same_tokens(model, compiled, prompt(*sizes), max_new_tokens=40)
    # From here on, `isin` of a vocabulary is stoker's.
    words = torch.arange(-50, 2000).flip(0)
    for some in ([], [0, 7, 7, 1999, 3000], [-3, 5], [2**40, 5]):
        found = torch.tensor([word in some for word in words.tolist()])
        for invert in (False, True):
            some = torch.as_tensor(some, dtype=torch.int64)
            assert torch.equal(torch.isin(words, some, invert=invert), found != invert)

    class Collector(list):
        put, end = list.append, lambda _: None

    assert_same_tokens(
        model,
        compiled,
        prompt(2, 9),
        do_sample=True,
        top_p=0.9,
        repetition_penalty=1.3,
        logits_processor=[lambda _, scores: scores.index_fill(1, torch.arange(100), -99)],
        stopping_criteria=[lambda tokens, *_: torch.full([2], tokens.shape[1] == 13)],
        streamer=(streamed := Collector()),
    )
    assert len(streamed) == 10 and all(map(torch.equal, streamed[:5], streamed[5:]))
    assert_same_tokens(model, compiled, prompt(2, 9), num_beams=3)
    stats = stoker.stats()
    assert (stats.traces, stats.builds + stats.remote_hits) == (GRAPHS, GRAPHS), stats
    *others, for_prompt, for_step = generated_code(server)
    assert len(others) == GRAPHS - 2
    assert "stoker::attend(" in for_prompt and for_step.count("stoker::append(") == 2


def test_keys_that_come_with_sizes_or_are_saved_for_gradients():
    def attend(x):
        q, k, v = (each.unflatten(-1, (2, 16)).transpose(1, 2) for each in (x, x.sin(), x.cos()))
        k, v = (each.reshape(len(x), 2, x.shape[1], 16).contiguous() for each in (k, v))
        return torch.nn.functional.scaled_dot_product_attention(q, k, v), k, v, 2 * x.shape[1]

    x = torch.randn(1, 9, 32).repeat(3, 1, 1)
    for given in (x, x.clone().requires_grad_()):
        assert_native_equals_eager(attend, (given,), dynamic=True)


def test_the_swap_may_come_in_the_middle_of_a_text():
    model, compiled = models("llama", policy="async", strict=False)
    given, calls = prompt(2, 9), []

    def pause(tokens, *_):
        assert tokens.shape[1] != 14 or stoker.wait(300)
        calls.append(stoker.stats().native_calls)
        return torch.zeros(2, dtype=torch.bool)

    wanted = {"max_new_tokens": 12, "return_dict_in_generate": True, "output_logits": True}
    ours = compiled.generate(**given, **wanted, stopping_criteria=[pause])
    theirs = model.generate(**given, **wanted)
    torch.testing.assert_close((ours.sequences, ours.logits), (theirs.sequences, theirs.logits))
    assert calls[0] == 0 and calls[-1] - calls[-6] == 5, stoker.stats()


@slow
def test_beams_share_what_they_have_of_the_encoder():
    if not versions.since(13):
        pytest.skip("it has no hook for writes to a storage")
    (model, compiled), given = models("t5"), prompt(2, 40)
    assert_same_tokens(model, compiled, given, num_beams=3)
    out = compiled.generate(**given, num_beams=3, max_new_tokens=4, return_dict_in_generate=True)
    keys = out.past_key_values.cross_attention_cache.layers[0].keys
    before = keys.clone()
    for rows, is_shared in (([2, 0, 0, 5, 5, 3], True), ([3, 0, 0, 5, 5, 3], False), ([0], False)):
        chosen = keys.index_select(0, torch.tensor(rows))
        assert (chosen.const_data_ptr() == keys.const_data_ptr()) == is_shared
        assert torch.equal(chosen, before[rows]) and chosen.is_contiguous()
        chosen.zero_()
        assert torch.equal(keys, before)
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        keys.index_select(0, torch.tensor([-1, 0, 0, 5, 5, 3]))
    keys[1] += 1
    assert torch.equal(keys.index_select(0, torch.tensor([1, 1, 1, 3, 3, 3]))[0], before[1] + 1)


class Prompt(torch.nn.Module):
    def forward(self, query, seen):
        keys, values = seen * 2, seen + 1
        return torch.nn.functional.scaled_dot_product_attention(query, keys, values), keys, values


@torch.no_grad()
def test_the_memory_of_beams_is_used_again_only_once_it_is_free():
    if not versions.since(13):
        pytest.skip("it has no hook for writes to a storage")
    run, query = stoker.compile(Prompt(), options={"policy": "sync"}), torch.randn(4, 2, 3, 64)
    texts = [torch.randn(1, 2, 2100, 64).repeat(4, 1, 1, 1) for _ in range(3)]
    with only_native_calls():
        run(query, texts[0])
        held, dropped = (run(query, text) for text in texts[:2])
        addresses = {cache.const_data_ptr() for cache in dropped[1:]}
        del dropped
        # The allocator would give these the same addresses, if it had got them back.
        others = [torch.empty_like(texts[0]) for _ in range(8)]
        again = run(query, texts[2])
    assert addresses.isdisjoint(other.const_data_ptr() for other in others)
    assert addresses & {cache.const_data_ptr() for cache in again[1:]}
    torch.testing.assert_close((held, again), tuple(Prompt()(query, t) for t in texts[::2]))


@slow
def test_a_state_space_model_has_two_graphs():
    model, compiled = models("mamba")
    for length in (7, 12, 30, 5):
        assert_same_tokens(model, compiled, prompt(2, length))
    assert stoker.stats().traces == 2 or not versions.since(13), stoker.stats()


@slow
@pytest.mark.parametrize("options", [{"freeze": False}, {}, {"precision": "int8"}])
@torch.no_grad()
def test_experts_take_the_kernels_and_their_trace_is_saved(options, home):
    model, compiled = models("mixtral", torch.bfloat16, **options)
    # Rounding could otherwise choose other experts.
    model.model.layers[0].mlp.gate.weight.mul_(torch.tensor([0, 0, 50, 0, 0, 50, 0, 0])[:, None])
    tokens = prompt(2, 30, padding=0)["input_ids"]
    compiled(tokens)
    with only_native_calls():
        ours = compiled(tokens).logits.double()
    expected = model(tokens).logits.double()
    assert (ours - expected).norm(dim=-1).median() < 0.03 * expected.norm(dim=-1).median()
    assert len(kernels_called([2, 30])["experts"]) == 2 and [*home.rglob("*.trace")]


@slow
@pytest.mark.parametrize("family", ["gemma2", "gemma3_text", "t5"])
def test_windows_capped_scores_and_an_encoder(family, server):
    if not versions.since(12):
        pytest.skip("it cannot slice a window at any size, and traces T5's steps one by one")
    model, compiled = models(family)
    for sizes in ((2, 7), (3, 12), (2, 40)):
        assert_same_tokens(model, compiled, prompt(*sizes), max_new_tokens=20)
    assert_same_tokens(model, compiled, prompt(5, 9), max_new_tokens=50)
    assert stoker.stats().traces <= (5 if family == "t5" else max(GRAPHS, 3)), stoker.stats()
    codes = generated_code(server)
    assert all("stoker::attend(" in code and "bmm" not in code for code in codes)
    assert any("stoker::append(" in code for code in codes)


@slow
def test_the_static_cache(server):
    model, compiled = models("llama")
    for sizes, new in (((1, 7), 5), ((3, 12), 9), ((2, 30), 80)):
        options = {"cache_implementation": "static", "max_new_tokens": new}
        assert_same_tokens(model, compiled, prompt(*sizes), **options)
    assert stoker.stats().traces == GRAPHS
    # Where a batch of 1 has graphs of its own, they come first, and keep torch's attention.
    assert all("stoker::attend(" in code for code in generated_code(server)[-2:])


@slow
def test_a_cache_that_is_cropped_copied_and_continued():
    model, compiled = models("llama")
    given = prompt(1, 9, padding=0)
    first = compiled.generate(**given, max_new_tokens=8, return_dict_in_generate=True)
    first.past_key_values.crop(-3)
    for _ in range(2):
        tokens = torch.cat([first.sequences[:, :13], prompt(1, 4, padding=0)["input_ids"]], 1)
        with only_native_calls():
            cache = copy.deepcopy(first.past_key_values)
            ours = compiled.generate(tokens, past_key_values=cache, max_new_tokens=8)
        assert torch.equal(ours, model.generate(tokens, max_new_tokens=8))


@slow
@torch.no_grad()
def test_a_bfloat16_cache_is_read_as_it_is(server):
    model, compiled = models("llama", torch.bfloat16)
    tokens = prompt(2, 60, padding=0)["input_ids"]

    def stepped(run):
        cache = run(tokens[:, :40]).past_key_values
        steps = (tokens[:, at : at + 1].clone() for at in range(40, 60))
        return torch.cat([run(each, past_key_values=cache).logits for each in steps], 1)

    with only_native_calls():
        assert_as_accurate(
            stepped(compiled), stepped(model), stepped(copy.deepcopy(model).double())
        )
    assert "stoker::append(" in generated_code(server)[-1]
