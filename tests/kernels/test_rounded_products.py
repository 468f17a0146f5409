"""Products with weights of fewer bits: this host's kernels, and every other one by emulation."""

import ctypes
import functools
import math
import os
import shutil
import subprocess
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from stoker._kernels import library
from stoker._kernels.formats import table
from stoker._kernels.formats.table import Layout
from stoker._kernels.library import PANELS
from stoker._protocol import platform
from stoker._targets.inductor import toolchain

HOST = platform.host_platforms()[0]
FORMATS = {name: number for number, name in enumerate(table.FORMATS)}
# The relative error of rounding normally distributed weights.
NARROW = {"int6": 0.019, "int5": 0.036, "int4": 0.073}
pytestmark = pytest.mark.skipif(HOST not in PANELS, reason="needs AVX2")


@pytest.fixture(scope="module")
def emulated(tmp_path_factory):
    @functools.cache
    def built(lanes):
        folder = shutil.copytree(library.ROOT, tmp_path_factory.mktemp("emulated") / "kernels")
        portable, pretends = folder / "arch/portable.h", 'return getenv("EMULATE_VNNI_AND_BF16")'
        text = portable.read_text().replace("return false", pretends)
        portable.write_text(f"#include <cstdlib>\n{text}")
        flags = f"-std=c++20 -O1 -w -fopenmp -fPIC -fvisibility=hidden -DSTOKER_LANES={lanes}"
        sources = {Path(name).stem: name for name in library.SOURCES if name.endswith(".cpp")}
        files = " ".join(sources[name] for name in library.PRODUCT + library.ROUNDED)
        subprocess.run(
            f"g++ {flags} -I. {files} -shared -o kernels.so".split(), cwd=folder, check=True
        )
        return folder / "kernels.so"

    return built


@pytest.fixture(
    scope="module",
    params=[
        "this host",
        "AVX-512",
        "AVX-512 with VNNI and BF16",
        pytest.param("AVX2", marks=pytest.mark.slow),
        pytest.param("AVX2 with VNNI and BF16", marks=pytest.mark.slow),
    ],
)
def multiply(request, emulated):
    name, panel = request.param, PANELS[HOST]
    if name == "this host":
        path = toolchain.timed_library(HOST, True)
    else:
        panel = 32 if "512" in name else 16
        path = emulated(panel // 2)
    kernels = ctypes.CDLL(str(path))

    def packed(weight, precision):
        n, depth = weight.shape
        size = -(-n // panel) * table.panel_bytes(depth, 1, panel, precision)
        stored = torch.full([size + 1], 7, dtype=torch.uint8)
        source = (n, depth, 1, weight.data_ptr(), depth, Layout.BY_OUTPUT, FORMATS["float32"])
        words = (*source, FORMATS[precision], stored.data_ptr())
        assert kernels.stoker_pack(*map(ctypes.c_int64, words)) == size and stored[size] == 7
        return stored

    def run(x, weight, precision, layout=Layout.PACKED):
        (m, depth), n = x.shape, len(weight)
        if layout == Layout.PACKED:
            stored = packed(weight, precision)
        else:
            stored = (weight if layout == Layout.BY_OUTPUT else weight.t()).contiguous().bfloat16()
        out = torch.full((m + 1, n), 0.5)
        words = (m, n, depth, x.data_ptr(), stored.data_ptr(), layout, FORMATS[precision])
        kernels.stoker_multiply(*map(ctypes.c_int64, (*words, out.data_ptr())))
        assert (out[m] == 0.5).all()
        return out[:m]

    has_vnni = "avx512_vnni" in Path("/proc/cpuinfo").read_text()
    # AVX-512 without VNNI multiplies bytes however many rows there are.
    run.halves_bytes = panel == 32 and not (has_vnni if name == "this host" else "VNNI" in name)
    with patch.dict(os.environ, {"EMULATE_VNNI_AND_BF16": "1"} if "VNNI" in name else {}):
        yield run


def whole_multiples(rows, depth):
    """Each group's largest is 127 of its step, which is a power of two. So int8 holds it whole."""
    groups = -(-depth // 32)
    values = torch.randint(-127, 128, (rows, groups, 32)).float()
    values[..., 0] = 127 * (2 * torch.randint(2, (rows, groups)) - 1)
    values *= 2.0 ** torch.randint(-3, 3, (rows, groups, 1))
    return values.flatten(1)[:, :depth].contiguous()


@settings(max_examples=40)
@given(
    st.sampled_from([1, 2, 3, 4, 7, 13, 17, 50, 301]),
    st.integers(1, 70) | st.integers(120, 300),
    st.sampled_from([1, 3, 17, 32, 64, 100, 255]),
    st.sampled_from(["int8", Layout.PACKED, Layout.BY_OUTPUT, Layout.BY_INPUT]),
)
@example(1, 290, 100, "int8")
@example(1, 290, 100, Layout.PACKED)
@example(301, 300, 255, "int8")
@example(50, 130, 64, "int8")
@example(50, 130, 64, Layout.PACKED)
def test_what_a_format_holds_exactly_is_multiplied_exactly(multiply, m, n, depth, kind):
    x, weight = whole_multiples(m, depth), whole_multiples(n, depth)
    if kind == "int8" and m > 3 and (m <= 32 or multiply.halves_bytes):
        # Without VNNI, bytes then hold x only if its neighbours' sums are no larger than itself.
        x[:, 1::2] = -x[:, 1::2].copysign(x[:, : depth - 1 : 2])
    actual = (
        multiply(x, weight, "int8") if kind == "int8" else multiply(x, weight, "bfloat16", kind)
    )
    # Without VNNI, x has 16 bits and steps that are no powers of two. For many rows, AVX2 then
    # gives neighbouring groups one step, and the weights 12 bits.
    allowed = (x.abs() @ weight.abs().t()) * 2 ** (-14 if kind == "int8" else -20)
    if kind == "int8" and m > 24:
        allowed += x.abs().sum(1, True) * weight.abs().amax(1) * 2**-12
    assert ((actual - x.double() @ weight.double().t()).abs() <= allowed).all()


@pytest.mark.parametrize("m", [1, 5, 40])
@pytest.mark.parametrize(("precision", "most"), [("bfloat16", 0.003), ("int8", 0.01)])
def test_an_outlier_spoils_only_its_neighbours(multiply, precision, most, m):
    x, weight = torch.randn(m, 512), torch.randn(160, 512)
    x[:, :128], weight[:, :128] = x[:, :128] * 1000, weight[:, :128] / 1000
    exact = x.double() @ weight.double().t()
    assert 1e-4 < (multiply(x, weight, precision) - exact).norm() / exact.norm() < most


@pytest.mark.parametrize("m", [1, 40])
@pytest.mark.parametrize("sign", [1, -1])
def test_sums_do_not_saturate(multiply, m, sign):
    x, weight = torch.full((m, 8192), 127.0 * sign), torch.full((128, 8192), 127.0)
    weight[::2] *= -1
    actual = multiply(x, weight, "int8")
    # Where two neighbours have to fit a byte together, each is 63.5 steps, and is rounded up.
    held = x / 127 * 128 if m > 3 and multiply.halves_bytes else x
    expected = held.double() @ weight.double().t()
    torch.testing.assert_close(actual, expected.float(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("pair", [(127, 0), (64, 63), (127, -127), (63.5, 63.5)])
def test_neighbours_do_not_saturate_in_a_small_batch(multiply, pair, sign):
    x = sign * torch.tensor([127.0, 0, *pair * 15]).repeat(8, 4)
    weight = torch.tensor([[127.0, 127], [127, -127], [-127, -127], [0, 127]]).repeat(16, 64)
    actual = multiply(x, weight, "int8")
    # Halves are rounded up, which gives the largest sum that can occur.
    torch.testing.assert_close(actual, x.round() @ weight.t())


@pytest.mark.parametrize("m", [1, 5, 40])
@pytest.mark.parametrize("precision", ["bfloat16", "int8", *NARROW])
def test_what_is_not_finite_stays_so(multiply, precision, m):
    for value in (math.nan, math.inf, -math.inf):
        x, weight = torch.randn(m, 100), torch.randn(130, 100)
        x[-1, 97], weight[5, 40], weight[6] = value, value, 0
        assert torch.equal(multiply(x, weight, precision).isfinite(), (x @ weight.t()).isfinite())


@settings(max_examples=12)
@given(st.sampled_from([2, 5, 30]), st.integers(1, 300), st.sampled_from([17, 64, 100, 256]))
@example(30, 290, 256)
@pytest.mark.parametrize("precision", NARROW)
def test_one_row_and_many_meet_the_same_narrow_weights(multiply, precision, m, n, depth):
    x, weight = whole_multiples(m, depth), torch.randn(n, depth)
    x[:, 1::2] = -x[:, 1::2].copysign(x[:, : depth - 1 : 2])
    together = multiply(x, weight, precision)
    apart = torch.cat([multiply(row, weight, precision) for row in x.split(1)])
    assert (together - apart).norm() <= 2e-3 * apart.norm()


@pytest.mark.parametrize("precision", NARROW)
def test_narrow_weights_of_any_size_and_sign(multiply, precision):
    weight = torch.randn(6, 128, 64) * torch.tensor([1, 1e-9, 1e3, 1, 1, 0])[:, None, None]
    weight[3], weight[4] = weight[3].abs(), -3
    held = multiply(torch.eye(64), weight.flatten(0, 1), precision).t().view_as(weight)
    errors = (held - weight).norm(dim=(1, 2)) / (weight.norm(dim=(1, 2)) + 1e-9)
    assert (errors <= NARROW[precision] * 1.05).all() and errors[0] > NARROW[precision] * 0.9
    # What no unit can reach is not clipped, which could go unnoticed.
    assert not multiply(torch.ones(1, 64), weight[0] * 1e9, precision).isfinite().any()


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_zeros_and_far_magnitudes(multiply, precision):
    x, weight = torch.randn(40, 64), torch.randn(128, 64)
    x *= torch.tensor([0, 1e-25, 1e30, 1] * 10)[:, None]
    exact = x.double() @ weight.double().t()
    assert ((multiply(x, weight, precision) - exact).norm(dim=1) <= 0.02 * exact.norm(dim=1)).all()


def test_the_assembly_takes_its_operands_as_the_intrinsics_do(tmp_path):
    """Emulation replaces these lines, so the compiler vouches for them."""
    bodies = {
        "add_bytes((Bits&)s, (Bits)a, (Bits)b)": "s = (Vec)_mm512_dpbusd_epi32((I)s, (I)a, (I)b)",
        "add_pairs(s, a, b)": "s = _mm512_dpbf16_ps(s, (__m512bh)a, (__m512bh)b)",
        "s = narrowed(a, b)": "s = (Vec)_mm512_cvtne2ps_pbh(b, a)",
    }
    lines = ['#include <immintrin.h>\n#include "arch/x86.h"\nusing namespace stoker;']
    lines.append("using I = __m512i;")
    for at, body in enumerate([*bodies, *bodies.values()]):
        lines.append(f"Vec f{at}(Vec s, Vec a, Vec b) {{ {body}; return s; }}")
    command = f"g++ -std=c++20 -O2 -march=cooperlake -I{library.ROOT} -S -o - -xc++ -".split()
    text = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True).stdout
    found = [line.split() for line in text.splitlines() if "%zmm" in line]
    assert len(found) == 6 and found[:3] == found[3:], text
