"""Each pass fires where it should, and keeps the results."""

import copy
import ctypes
import math

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from support import (
    assert_as_accurate,
    assert_native_equals_eager,
    kernels_called,
    native,
    only_native_calls,
    resolvers,
)
from torch import nn
from torch.nn import functional

from stoker._kernels.formats.table import Layout
from stoker._kernels.library import PANELS
from stoker._protocol import platform
from stoker._targets.inductor import toolchain, tuning

HOST = platform.host_platforms()[0]
pytestmark = pytest.mark.skipif(HOST not in PANELS, reason="needs AVX2")


@torch.no_grad()
def check(model, *inputs, dynamic=None, **options):
    run, wide = native(model.eval(), options, dynamic=dynamic), copy.deepcopy(model).double()
    for x in inputs:
        with only_native_calls():
            actual, expected = run(x), model(x)
        assert_as_accurate(actual, expected, wide(x.double()))
        torch.testing.assert_close(actual, expected)
        assert actual.stride() == expected.stride()


@given(
    st.sampled_from([1, 2, 3, 4, 7, 13, 50, 257, 301]),
    st.integers(1, 70) | st.integers(220, 600),
    st.sampled_from([1, 3, 8, 17, 64, 255, 530, 4100]),
    st.sampled_from([Layout.BY_OUTPUT, Layout.BY_INPUT, Layout.PACKED]),
)
@example(1, 505, 530, Layout.PACKED)
@example(1, 600, 17, Layout.PACKED)
def test_the_product_at_any_size(m, n, depth, layout):
    multiply = ctypes.CDLL(str(toolchain.timed_library(HOST, False))).stoker_multiply
    # Small whole numbers add up exactly, in any order.
    x, weight = (torch.randint(-9, 9, size).float() for size in ((m, depth), (depth, n)))
    stored = weight if layout == Layout.BY_INPUT else weight.t().contiguous()
    if layout == Layout.PACKED:
        panel = PANELS[HOST]
        stored = (
            functional.pad(stored, (0, 0, 0, -n % panel)).view(-1, panel, depth).mT.contiguous()
        )
    out = torch.full((m + 1, n), 0.5)
    words = (m, n, depth, x.data_ptr(), stored.data_ptr(), layout, 0, out.data_ptr())
    multiply(*map(ctypes.c_int64, words))
    assert torch.equal(out[:m], x @ weight) and (out[m] == 0.5).all()


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(130, n) for n in (130, 141, 130))
        self.by_input = nn.Parameter(torch.randn(130, 133) / 16)

    def forward(self, x):
        a, b, c = (head(x) for head in self.heads)
        return ((a * c).flatten(0, 1) @ self.by_input).relu() + b.flatten(0, 1)[:, :133]


def test_matmuls_take_the_kernel_that_measures_faster(monkeypatch):
    check(Projections(), *(torch.randn(2, rows, 130) for rows in (9, 2, 160)), dynamic=True)
    assert tuning.blas_is_faster(HOST, 18, 130, 130, Layout.BY_OUTPUT) in (True, False)
    assert float((toolchain.kit(HOST) / "timings/32x130x130-BY_OUTPUT-float32").read_text()) > 0
    for verdict, count in ((True, 0), (False, 4)):
        monkeypatch.setattr(tuning, "blas_is_faster", lambda *_, verdict=verdict: verdict)
        assert len(kernels_called([2, 9, 130])["linear"]) == count


def test_projections_are_merged_and_prepacked():
    check(Projections(), torch.randn(2, 9, 130), freeze=True)
    merged, last = kernels_called()["linear"]
    assert (merged.kwargs["n"], last.kwargs["activation"]) == (401, ("clamp", 0, math.inf))
    assert merged.kwargs["layout"] == last.kwargs["layout"] == Layout.PACKED
    assert not kernels_called()["cat"]


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 32, (5, 3), stride=(2, 1), padding=(2, 0), dilation=(1, 2))
        self.point = nn.Conv2d(32, 48, 1, bias=False)
        self.grouped = nn.Conv2d(48, 48, 3, padding=1, groups=48)
        self.square = nn.Conv2d(48, 35, 3, padding=1)
        self.skip = nn.Conv2d(32, 35, 1)
        self.norms = nn.ModuleList([nn.BatchNorm2d(32, affine=False), nn.BatchNorm2d(35)])
        for tensor in self.norms.state_dict().values():
            tensor.copy_(torch.rand(tensor.shape) + 0.5)

    def forward(self, x):
        x = self.norms[0](self.stem(x)).relu()
        return (self.norms[1](self.square(self.grouped(self.point(x)))) + self.skip(x)).relu()


@pytest.mark.parametrize("freeze", [False, True])
def test_convolutions_with_their_epilogues(freeze):
    check(Residual(), torch.randn(2, 3, 21, 17), freeze=freeze)
    called = kernels_called()
    assert (len(called["convolve"]), len(called["depthwise"])) == (4, 1)
    assert not called.keys() & {"convolution", "relu", "_native_batch_norm_legit_no_training"}
    assert bool(called["rsqrt"]) != freeze
    layouts = [node.kwargs.get("layout") for node in called["convolve"]]
    assert (Layout.WINOGRAD in layouts) == freeze


@pytest.mark.slow
def test_convolutions_at_any_size():
    sizes = [(2, 3, 21, 17), (3, 3, 60, 46), (4, 3, 8, 9)]
    check(Residual(), *map(torch.randn, sizes), dynamic=True, freeze=True)


def test_inductors_options_turn_passes_off():
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU())
    check(model, torch.randn(1, 3, 8, 8), epilogue_fusion=False, max_autotune=True)
    assert kernels_called().keys() >= {"relu", "convolve"}


@torch.no_grad()
def test_layouts_stay_where_a_random_draw_would_show_them():
    model, x = nn.Sequential(nn.Conv2d(3, 16, 3), nn.Dropout()), torch.randn(1, 3, 8, 8)
    results = []
    for run in (model, native(model)):
        torch.manual_seed(0)
        results.append(run(x))
    torch.testing.assert_close(*results)
    assert kernels_called()["convolve"]


def test_attention():
    def attend(q, k, v, mask):
        call = functional.scaled_dot_product_attention
        masked = call(q, k, v, attn_mask=mask, scale=0.3, enable_gqa=True)
        return masked, call(q, k, v, is_causal=True, enable_gqa=True)

    def inputs(length, keys):
        mask = torch.rand(3, 1, length, keys) > 0.3
        mask[0, 0, 0] = False
        query = torch.randn(3, length, 4, 20).transpose(1, 2)
        return query, torch.randn(3, 2, keys, 20), torch.randn(3, 2, keys, 20), mask

    calls = [inputs(*sizes) for sizes in ((9, 13), (2, 37), (101, 70), (60, 300), (9, 5))]
    for query, *_ in calls:
        query[1, 1, 1, 1] = math.nan
    assert_native_equals_eager(attend, *calls, dynamic=True)
    last = resolvers()[-1]
    assert len(kernels_called(next(iter(last.variants.table.routes)))["attend"]) == 2


def test_inlined_activations_over_their_whole_range():
    ends = torch.tensor([0, math.inf, math.nan, 3e38])
    x = torch.cat([ends, torch.logspace(-30, 2, 3000), torch.linspace(0, 12, 1092)])
    x = torch.cat([x, -x])
    with only_native_calls():
        tanh, erf = native(lambda x: (x.tanh(), x.erf()))(x)
    torch.testing.assert_close(tanh, x.double().tanh().float(), atol=0, rtol=4e-7, equal_nan=True)
    torch.testing.assert_close(erf, x.erf(), atol=5e-7, rtol=0, equal_nan=True)
    assert torch.equal(tanh.signbit()[x == 0], x.signbit()[x == 0])


class Activations(nn.Module):
    """Each follows a layer that changes nothing."""

    def __init__(self):
        super().__init__()
        kinds = [nn.ReLU(), nn.ReLU6(), nn.Hardtanh(), nn.LeakyReLU(0.2), nn.Sigmoid(), nn.SiLU()]
        self.kinds = nn.ModuleList([*kinds, nn.Hardswish(), nn.GELU(), nn.GELU("tanh")])
        self.same = nn.Conv1d(1, 17, 1, bias=False)
        self.same.weight.data.fill_(1)

    def forward(self, x):
        return [kind(self.same(x)) for kind in self.kinds]


@torch.no_grad()
def test_fused_activations_over_their_whole_range():
    x = torch.cat([torch.logspace(-30, 30, 3000), torch.linspace(0, 12, 3000)])
    x = torch.cat([x, -x, torch.tensor([math.inf, -math.inf, math.nan])])[None, None]
    model = Activations()
    with only_native_calls():
        # Eager's own GELU of an infinity depends on the CPU.
        results = native(model, {"verify": False})(x)
    assert all("activation" in node.kwargs for node in kernels_called()["convolve"])
    for actual, exact in zip(results, model.double()(x.double()), strict=True):
        torch.testing.assert_close(actual, exact.float(), atol=1e-7, rtol=5e-7, equal_nan=True)


class Endings(nn.Module):
    """Residuals and factors that may join a product, beside some that only look so."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(128, 128) for _ in range(6))
        self.factor = nn.Parameter(torch.randn(128))

    def forward(self, x):
        a, b, c, d, e, f = self.layers
        x = x + functional.dropout(a(x), training=False) * self.factor
        x = (x.mT + functional.silu(b(x)).mT).mT
        x = (c(x).mT * self.factor).contiguous()
        x = (d(x).transpose(0, 1) + x.transpose(0, 1)).contiguous()
        x = e(x).view(128, -1, 64) + x.view(128, -1, 64)
        return f(x.view(-1, 128, 128)) + x.view(-1, 128, 128)[:, :1]


@pytest.mark.parametrize("dynamic", [False, True])
def test_what_follows_a_product_joins_it_through_views(dynamic):
    inputs = [torch.randn(n, 128, 128) / 4 for n in (2, 3)[: 1 + dynamic]]
    check(Endings(), *inputs, dynamic=dynamic, freeze=True)
    products = kernels_called([2] * dynamic)["linear"]
    joined = [node.kwargs.keys() & {"scale", "residual"} for node in products]
    assert joined == [{"scale", "residual"}, {"residual"}, set(), {"residual"}, set(), set()]


class Norms(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.groups = nn.LayerNorm(37, eps=1e-12), nn.GroupNorm(5, 20)
        for weight in self.parameters():
            weight.data.normal_()

    def forward(self, x):
        return self.rows(x), functional.silu(self.groups(x))


@torch.no_grad()
def test_norms_of_rows_that_are_level_far_from_zero_or_not_finite():
    model, x = Norms(), torch.randn(4, 20, 9, 37)
    x[0, 0, 0], x[2, 3, 4, 5], x[3, 0, 0, 36] = 10.1, math.nan, math.inf
    with only_native_calls():
        run = native(model)
        torch.testing.assert_close(run(x), model(x), equal_nan=True)
        x = torch.randn_like(x) + 1000
        for results in zip(run(x), model(x), copy.deepcopy(model).double()(x.double())):
            assert_as_accurate(*results)
    assert kernels_called().keys() >= {"layer_norm", "group_norm"}


def test_attention_without_a_mask():
    def attend(q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    def inputs(length, keys, size):
        shapes = (length, 4), (keys, 2), (keys, 2)
        q, k, v = (torch.randn(2, *shape, size).transpose(1, 2) for shape in shapes)
        # Later keys may be far likelier, and earlier sums must then shrink.
        k[0, :, -3:] *= 4
        q[1, 1, 1, 1] = math.nan
        return q, k, v

    for size in (6, 40):
        calls = (inputs(length, keys, size) for length, keys in ((64, 16), (97, 129), (113, 400)))
        assert_native_equals_eager(attend, *calls, dynamic=True)


def test_attention_gives_an_infinite_value_any_weight_that_is_a_normal_number():
    def attend(q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, scale=1)

    q, k, v = torch.ones(1, 1, 16, 16), torch.zeros(1, 1, 16, 16), torch.ones(1, 1, 16, 16)
    k[..., 0, 0], v[..., 0, 0] = -86.5, math.inf
    assert_native_equals_eager(attend, (q, k, v))


class Queries(nn.Module):
    def __init__(self):
        super().__init__()
        self.queries = nn.Parameter(torch.randn(1, 2, 9, 16))

    def forward(self, x):
        return functional.scaled_dot_product_attention(*[self.queries] * 3).sin() + x


def test_attention_that_depends_on_weights_alone_is_prepared():
    check(Queries(), torch.randn(1, 2, 9, 16), freeze=True)
    assert list(kernels_called()) == ["add"]


@pytest.mark.slow
@pytest.mark.parametrize("level", ["x86-64", "x86-64-v4"])
def test_the_kernels_build_for_other_levels(level, monkeypatch):
    monkeypatch.setenv("STOKER_PLATFORM", level)
    check(Residual(), torch.randn(1, 3, 21, 17), freeze=True)
    last = resolvers()[-1]
    assert level in {variant.platform for variant in last.store.variants(last.parts.key)}
