"""`stoker.predict` on modules, functions and training steps."""

import copy
import itertools

import pytest
import torch
from support import Tagger, resnet18, tagger_inputs
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import stoker


def eager(model, *args, hardware="H100"):
    return stoker.predict(model, args, hardware=hardware, compiled=False)


def half(*shape):
    return torch.empty(shape, dtype=torch.float16, device="meta")


def perceptron():
    return nn.Sequential(nn.Linear(64, 256), nn.BatchNorm1d(256), nn.GELU(), nn.Linear(256, 8))


def test_each_operator_has_its_flops_bytes_and_bound():
    found = eager(lambda x, w: functional.linear(x, w).relu(), half(8192, 4096), half(2048, 4096))
    assert [(op.name, op.flops, op.bytes, op.bound, op.extrapolated) for op in found.ops] == [
        (
            "mm",
            2 * 8192 * 4096 * 2048,
            2 * (8192 * 4096 + 2048 * 4096 + 8192 * 2048),
            "compute",
            False,
        ),
        ("relu", 8192 * 2048, 4 * 8192 * 2048, "memory", False),
    ]
    assert found.peak_bytes == 2 * (8192 * 4096 + 2048 * 4096 + 2 * 8192 * 2048)
    assert found.device_seconds == sum(op.seconds for op in found.ops)
    assert found.low < found.seconds < found.high and found.extrapolated == 0
    assert found.ops[0].flops / 989e12 < found.ops[0].seconds < 2 * found.ops[0].flops / 989e12


def test_a_gpu_waits_for_the_host_or_the_host_for_it():
    def chain(x):
        for _ in range(100):
            x = x.relu()
        return x

    small, large = eager(chain, half(8)), eager(chain, half(10**8))
    assert small.seconds == pytest.approx(small.launch_seconds, rel=0.02)
    assert large.seconds == pytest.approx(large.device_seconds, rel=0.02)


@pytest.mark.slow
def test_flops_agree_with_torchs_counter():
    model, x = resnet18().eval(), torch.randn(2, 3, 64, 64)
    with FlopCounterMode(display=False) as counter:
        model(x)
    ops = eager(model, x).ops
    counted = sum(op.flops for op in ops if op.name in ("convolution", "addmm"))
    assert counted == counter.get_total_flops()
    assert all(op.extrapolated for op in ops)


def test_real_meta_and_fake_tensors_give_the_same():
    def asked():
        return eager(perceptron().eval(), torch.empty(32, 64))

    with torch.device("meta"):
        on_meta = perceptron().eval(), torch.empty(32, 64)
    with FakeTensorMode():
        fake = perceptron().eval(), torch.empty(32, 64)
        inside = asked()
    with torch.inference_mode():
        inferring = asked()
    assert asked() == eager(*on_meta) == eager(*fake) == inside == inferring


def test_a_model_too_large_for_any_machine():
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(50_000, 50_000, bias=False) for _ in range(10))).half()
    small, large = (eager(model, half(1, 50_000), hardware=name) for name in ("L4", "H100"))
    assert large.peak_bytes == pytest.approx(50e9, rel=1e-4)
    assert (small.fits, large.fits, "does not fit" in str(small)) == (False, True, True)
    assert 50e9 / 300e9 < small.seconds < 2 * 50e9 / 300e9


def test_compiling_fuses_loops_and_drops_what_is_unused():
    def function(x):
        x.exp()
        return ((x * 2 + 1).relu() * x) @ x

    x = half(4096, 4096)
    apart, fused = eager(function, x), stoker.predict(function, (x,), hardware="H100")
    assert [(op.name, op.bytes) for op in fused.ops] == [
        ("mul+add+relu", 2 * x.nbytes),
        ("mm", 3 * x.nbytes),
    ]
    assert len(apart.ops) == 6 and fused.seconds < apart.seconds


def test_a_training_step_is_predicted_and_changes_nothing():
    model, x, losses = perceptron(), torch.randn(32, 64), []
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)

    def step(x):
        loss = functional.dropout(model(x)).square().mean()
        loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    def state():
        grads = [weight.grad for weight in model.parameters()]
        return (
            model.state_dict(),
            optimizer.state_dict()["state"],
            grads,
            losses,
            schedule.last_epoch,
            torch.get_rng_state(),
        )

    found = []
    for _ in range(2):
        before = copy.deepcopy(state())
        found.append(eager(step, x))
        torch.testing.assert_close(state(), before, rtol=0, atol=0)
        step(x)
    products = sum(op.flops for op in found[0].ops if op.name in ("mm", "addmm"))
    # The first layer needs no gradient for its input.
    assert products == 2 * 32 * (2 * 64 * 256 + 3 * 256 * 8)
    assert found[0].ops == found[1].ops
    assert found[0].peak_bytes > 4 * sum(weight.nbytes for weight in model.parameters())


@pytest.mark.parametrize("trains", [False, True])
def test_peak_memory_is_what_torch_allocates(trains, tmp_path):
    layers = (
        layer for _ in range(3) for layer in (nn.Linear(256, 256), nn.GELU(), nn.LayerNorm(256))
    )
    model, x = nn.Sequential(*layers), torch.randn(2048, 256)

    def step(x):
        with torch.set_grad_enabled(trains):
            loss = (x + model(x)).sum()
        if trains:
            loss.backward()
            model.zero_grad()

    (tmp_path / "cpu.toml").write_text(
        'kind="cpu"\nmemory="8GB"\nbandwidth_gb_per_s=20\nfloat32_tflops=0.1'
    )
    with torch.profiler.profile(profile_memory=True) as profile:
        step(x)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    grown = max(
        itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]")
    )
    held = x.nbytes + sum(weight.nbytes for weight in model.parameters())
    assert eager(step, x, hardware=tmp_path / "cpu.toml").peak_bytes == pytest.approx(
        held + grown, rel=0.02
    )


def test_a_cache_and_a_counter_stay_as_they_were():
    import transformers

    class Counting(nn.Module):
        calls = 0

        def forward(self, tokens, cache):
            self.calls += 1
            return self.gpt(tokens, past_key_values=cache).logits

    model, cache = Counting(), transformers.DynamicCache()
    model.gpt = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=48)).eval()
    found = eager(stoker.compile(model), torch.ones(1, 5, dtype=torch.long), cache)
    assert (model.calls, cache.get_seq_length(), stoker.stats().traces) == (0, 0, 0)
    assert any("attention" in op.name for op in found.ops)


def test_packed_sequences_count_their_real_lengths():
    found = eager(Tagger().eval(), *tagger_inputs(9, [9, 2, 4]))
    flops = [op.flops for op in found.ops if op.name == "stoker.rnn"]
    assert flops == [2 * 15 * 2 * 512 * (width + 128) for width in (384, 256)]


def test_what_is_unknown_or_assumed_is_said():
    @torch.library.custom_op("predict_test::mystery", mutates_args=())
    def mystery(x: torch.Tensor) -> torch.Tensor:
        raise AssertionError("it must not run")

    mystery.register_fake(torch.empty_like)
    found = eager(lambda x: torch.sort(mystery(x)[x > 0])[0], half(1000, 1000))
    assert [op.name for op in found.ops] == ["predict_test.mystery", "gt", "index", "sort"]
    assert found.extrapolated == 1 and "largest value" in found.notes[0]
    assert "predict_test.mystery, sort. They count for" in str(found)
    with pytest.raises(stoker.StokerError, match="depends on the data"):
        eager(lambda x: x if x.sum() > 0 else -x, half(4))
    with pytest.raises(stoker.StokerError, match="must be a tuple"):
        stoker.predict(torch.relu, half(4), hardware="L4")


def test_quantised_weights_count_as_what_they_are_made_of():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model, x = nn.Sequential(nn.Linear(512, 512, bias=False)), torch.ones(1, 512)
    quantize_(model, Int8WeightOnlyConfig())
    assert 2 * 512 * 512 in [op.flops for op in eager(model, x).ops]


def test_a_bundle_at_other_sizes():
    model, shapes = perceptron().eval(), ({0: torch.export.Dim("batch", max=4096)},)
    bundle = stoker.export(
        model, (torch.ones(4, 64),), dynamic_shapes=shapes, options={"policy": "off"}
    )
    x = torch.empty(1000, 64, device="meta")
    ours, theirs = (
        [(op.flops, op.bytes) for op in eager(m, x).ops if op.name == "addmm"]
        for m in (bundle, model)
    )
    assert ours == theirs != []
    with pytest.raises(stoker.StokerError, match="at most 4096"):
        eager(bundle, torch.empty(5000, 64, device="meta"))


def test_it_prints_as_a_table_and_names_stay_text(tmp_path):
    (tmp_path / "d.toml").write_text(
        'name="<b>x"\nmemory="8GB"\nbandwidth_gb_per_s=20\nfloat32_tflops=1'
    )
    found = eager(torch.relu, half(1000), hardware=str(tmp_path / "d.toml"))
    assert str(found).splitlines()[3].split()[:3] == ["relu", "*", "1"]
    assert "&lt;b&gt;x" in found._repr_html_() and "<td>relu *</td>" in found._repr_html_()
