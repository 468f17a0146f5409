"""Each row of the table of faults, with programs that go wrong without it.

A test's programs are one function, and so one build.
"""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from support import native, only_native_calls
from torch import nn

import stoker
from stoker._targets.inductor.faults.table import FAULTS

NAN, INF = torch.nan, torch.inf


def unchecked(function, **kwargs):
    return native(function, {"verify": False}, **kwargs)


def assert_same(function, *calls, **kwargs):
    """The results, and the inputs as they are left."""
    compiled = unchecked(function, **kwargs)
    for args in calls:
        ours, eager = copy.deepcopy(args), copy.deepcopy(args)
        with only_native_calls():
            actual = compiled(*ours)
        torch.testing.assert_close((actual, ours), (function(*eager), eager), equal_nan=True)
    return compiled


def assert_refuses(function, good, changes):
    """Each change is an input's place, and a value that eager refuses at that input's end."""
    compiled = assert_same(function, good)
    for place, value in changes:
        bad = copy.deepcopy(good)
        bad[place].view(-1)[-1] = value
        with pytest.raises((IndexError, RuntimeError)) as eager:
            function(*bad)
        with pytest.raises(eager.type):
            compiled(*bad)
    with only_native_calls():
        compiled(*good)


def with_gradient(function):
    """The function's results, and the gradient for its first input, as one graph."""

    def both(x):
        results, pull_back = torch.func.vjp(function, x)
        return results, pull_back([torch.ones_like(each).cumsum(-1) for each in results])

    return both


def test_every_fault_has_a_test():
    assert [fault.test for fault in FAULTS if f"test_{fault.test}" not in globals()] == []


def test_copies_of_written_inputs():
    def swap(a, b, c):
        old = a.clone()
        a.copy_(b)
        b.copy_(old)
        c[1:] = c[:-1].clone()

    assert_same(swap, [torch.randn(5, 20) for _ in range(3)])


def test_scatters_in_place():
    def scatters(a, b, c, rows, at):
        patched, put = a.slice_scatter(rows, 0, 1, 3), b.index_put((at,), rows)
        a.zero_()
        b.add_(1)
        part = c.index_add(0, at, rows)
        joined = torch.cat([c @ c.T @ c, part, c], 1)
        bits = (c + 1).view(torch.int32).index_fill_(0, at, 7).view(torch.float32)
        return bits, patched, put, joined, part.index_put((at,), rows, accumulate=True)

    tensors = [torch.randn(rows, 20) / 4 for rows in (4, 4, 4, 2)]
    assert_same(scatters, [*tensors, torch.tensor([3, 0])])


def test_a_scatter_into_a_concatenation_leaves_its_parts_alone():
    def joined(x, at):
        part = x.add_(1)
        whole = torch.cat([x.erf(), part, part], 1).index_fill(0, at, 4)
        return part.diagonal(), whole.roll(1, 1)

    assert_same(joined, [torch.randn(2, 128), torch.tensor([1])])


def test_a_scatter_into_an_expanded_tensor_gives_each_element_its_own_place():
    def expanded(x, at, rows):
        return (x @ x)[None].expand(3, 4, 4).index_copy(2, at, rows)

    assert_same(expanded, [torch.randn(4, 4), torch.tensor([1, 3]), torch.randn(3, 4, 2)])


def test_values_from_the_target():
    def shifts(at, a, b, c, d, e, f, g):
        a.copy_(a.roll(2))
        b[1:] = (b * 2)[:-1]
        c.copy_(c.flatten().flip(0).view(6, 5))
        d[d.flip(0)[:, 0].long().abs() % 6] = 7
        e.scatter_add_(0, at[:, None].expand(6, 5), e * 2)
        f.index_copy_(0, at, f + 1)
        own = g @ g.T
        own[1:] = (own * 2)[:-1]
        return own

    rows = [torch.randint(-9, 9, (6, 5)).float() for _ in range(7)]
    assert_same(shifts, [torch.tensor([3, 0, 5, 1, 2, 4]), *rows])


def test_second_writes():
    def twice(a, b, at, rows):
        a[at] = rows
        a[:-1] = a[1:] * 2
        b[at] = rows
        b.copy_(b.roll(1, 0))

    assert_same(
        twice, [torch.randn(7, 3), torch.randn(7, 3), torch.tensor([5, 1]), torch.ones(2, 3)]
    )


def test_reshaped_readers():
    def chosen(x, at, new, mask):
        at = at.expand_as(new)
        return with_gradient(lambda x: [x.scatter(2, at, new).where(mask, x)])(x)

    x, new = torch.randn(2, 3, 130), torch.randn(2, 3, 2)
    assert_same(chosen, [x, torch.tensor([99, 3]), new, torch.rand(x.shape) > 0.2])


def test_whole_writes():
    def masked(x, at, rows):
        x.scatter_(0, at[:, None].expand_as(rows), rows)
        x[x > 0] = 2

    assert_same(masked, [torch.randn(9, 5), torch.tensor([4, 0, 7]), torch.randn(3, 5)])


def test_writes_after_errors():
    def counted(steps, table, at):
        seen = steps * 2
        rows = table.softmax(1)[at + steps[:1].long()]
        steps.add_(1)
        return seen, rows

    steps, table = torch.zeros(40), torch.randn(3, 4)
    compiled = assert_same(counted, [steps, table, torch.tensor([0, 2])])
    with pytest.raises(IndexError):
        compiled(steps, table, torch.tensor([0, 3]))
    assert not steps.any()


def test_a_check_that_follows_a_scatter_meets_the_same_error_again():
    def counted(counts, cache, at, table):
        counts.index_put_((at,), torch.ones_like(at), accumulate=True)
        cache.index_copy_(0, at, table[:1])
        return 12 // (counts - 2), cache[counts]

    args = [
        torch.zeros(3, dtype=torch.long),
        torch.zeros(3, 4),
        torch.tensor([1]),
        torch.ones(2, 4),
    ]
    compiled = assert_same(counted, args)
    args[0][1] = 1
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(*args)


def test_lists_of_tensors():
    def spread(a, b, c, n):
        torch._foreach_add_([a, b], [a.roll(1, 0), b.flip(1)], alpha=0.25)
        torch._foreach_mul_([b, c, c], [c, b, a])
        torch._foreach_addcmul_([a], [a.T.clone()], [b], [0.5])
        return (
            torch._foreach_div([n, a], 2),
            torch._foreach_pow([a, c], [2, 3]),
            torch._foreach_maximum([a, n], [b, -n]),
            torch._foreach_lerp([a], [b], 0.3),
            torch._foreach_norm([a, b], 1),
            torch._foreach_max([n]),
        )

    assert_same(spread, [*(torch.randn(5, 5) / 2 for _ in range(3)), torch.arange(-4, 5)])


def test_clamped_indices():
    assert_same(lambda x: F.pad(x.repeat(2, 2), (2, -1), "replicate"), [torch.randn(6, 7)])


def test_flat_positions():
    def positions(x):
        turned = x.transpose(0, 2)
        return turned.abs().argmin(), (turned + 1).argmax(keepdim=True), (turned * 9).int().argmax()

    assert_same(positions, [torch.randn(4, 6, 9)], [torch.randn(5, 3, 18)], dynamic=True)


def test_positions_in_windows():
    def pools(x):
        return (
            F.max_pool2d(x, 2, padding=1, return_indices=True),
            F.max_pool2d(x.mT + 1, 6, 1, return_indices=True),
            F.max_pool2d(x, 3),
            F.adaptive_max_pool2d(x.mT * 2, 1, return_indices=True),
        )

    x = torch.randn(3, 8, 8)
    x[0], x[1, :2] = -INF, NAN
    assert_same(pools, [x])


def test_reversed_indices():
    def backwards(x):
        return (x.T + 1).flatten().repeat_interleave(3).flip(0)

    assert_same(backwards, [torch.randn(4, 4)], [torch.randn(7, 7)], dynamic=True)


def test_uneven_splits():
    def stretched(x, y):
        return x.repeat_interleave(12, 1)[:, :30] + y

    assert_same(stretched, [torch.randn(4, 3), torch.randn(4, 30)])


def test_square_tiles():
    def tiled(x):
        return (x.permute(2, 1, 0) * x).sum(1), (x.permute(2, 1, 0) + x).argmax(2)

    assert_same(tiled, [torch.randn(19, 3, 19)])


def test_indexed_tiles():
    x, at = torch.randn(2, 6, 20, 20), torch.randint(6, (2, 1, 20, 20))
    assert_same(lambda x, at: x.transpose(2, 3).gather(1, at), [x, at])


def test_later_writers():
    def cleared(x):
        shares = x.softmax(1).to(torch.float32, copy=True)
        x[x > 0.0] = 0
        return shares.unsqueeze(-2)

    assert_same(cleared, [torch.randn(12, 12, dtype=torch.float64)])


def test_accumulating_stores():
    def added(x, at, rows, y):
        one_place = at[:1].expand(22)
        return x.log_softmax(2).index_add(2, at, rows), y.index_add(0, one_place, rows[0, 0])

    x, rows = torch.randn(130, 2, 3).permute(1, 2, 0), torch.randn(3, 22, 2).permute(2, 0, 1)
    assert_same(added, [x, torch.randint(130, (22,)), rows, torch.randn(130)])

    def wide(x, at, rows):
        return x.index_put((at,), rows, accumulate=True) + x.index_add(0, at[0] % 9, rows[0])

    assert_same(wide, [torch.randn(9, 4, 5), torch.randint(-9, 9, (3, 7)), torch.randn(3, 7, 4, 5)])


def test_reduced_bytes():
    def extremes(x):
        negative = -x.char()
        return x.argmin(), x.amin(1), negative.max(1), (x // 3).argmin(0), x.char().sign().argmax()

    assert_same(extremes, [torch.randint(1, 99, (12, 37), dtype=torch.uint8)])
    assert_same(lambda x: x.cumprod(-1).isfinite().max(0)[0], [torch.randn(33, 5).exp() * 1e9])


def test_patterns():
    def matched(x, bias):
        counted = torch.full((3, 5), 2, dtype=torch.int16).cumsum(0, dtype=torch.float64)
        return counted, x.half().float(), x @ x + bias

    assert_same(matched, [torch.randn(6, 6), torch.randn(6, dtype=torch.float64)])


def test_neutral_constants():
    def neutral(x):
        return x * torch.zeros_like(x), 1 / (x + torch.zeros_like(x))

    assert_same(neutral, [torch.tensor([NAN, INF, -0.0, 1.0])])


def test_sums_of_zeros():
    def sums(x):
        pools = F.avg_pool1d(x[0], 2, 1), F.avg_pool3d(x[None], 1), F.adaptive_avg_pool2d(x, 2)
        short = x.sum(0), x.mean(1), x.half().sum(2), torch.mv(x[0], torch.ones(4))
        return [1 / each for each in (*pools, *short)]

    assert_same(sums, [-torch.zeros(1, 4, 4)])


def test_overflowing_products():
    x = torch.full((40, 40), 1e5).fill_diagonal_(0)
    assert_same(lambda x: (x.prod(1), x.bfloat16().prod(1), x.prod(0)), [x])


def test_overhanging_windows():
    def pools(x):
        whole = F.avg_pool2d(x, 4000, ceil_mode=True)
        return [
            F.avg_pool2d(x, 3, 2, ceil_mode=True),
            F.avg_pool3d(x, 2, 3, 1, ceil_mode=True),
            whole,
        ]

    assert_same(with_gradient(pools), [torch.randn(2, 4, 6, 8)])


def test_zero_factors():
    def products(bad, x):
        return (
            torch.addmm(bad[:1], x[:1], x, beta=0),
            torch.addmv(bad[0], x, x[0], beta=0),
            torch.baddbmm(bad, x[None], x[None], beta=0),
            torch.addmm(x[:1], bad[:1], x, alpha=0),
        )

    assert_same(products, [torch.full((3, 3), NAN), torch.randn(3, 3)])


def test_other_strides():
    def viewed(x):
        return F.group_norm(x.transpose(1, 2), 1).view(-1), torch.tensor([1.0, 2.0]).add_(x.sum())

    assert_same(viewed, [torch.randn(2, 3, 4)])


def test_the_uncompiled_graph_has_the_traced_strides():
    def viewed(x):
        turned = x.transpose(0, 1)
        loss = F.binary_cross_entropy(turned, turned.contiguous(), reduction="none")
        normed = F.batch_norm(turned, x[0, :, 0], x[0, :, 1])
        results = loss, normed, F.logsigmoid(turned), turned.contiguous() // turned
        return [(each.reshape(-1), each.transpose(0, 1).reshape(-1)) for each in results]

    x = torch.rand(3, 3, 4)
    uncompiled = torch.compile(viewed, backend="stoker", options={"policy": "offline"})
    with pytest.warns(match="offline"):
        torch.testing.assert_close(uncompiled(x), viewed(x))
        stoker.wait()
    assert_same(viewed, [x])


def test_complex_numbers():
    assert_same(lambda z: (z.conj() * z + 1j, z.conj().imag + 1), [torch.randn(9) * (1 + 2j)])


def test_long_sums():
    def totals(x):
        return x.sum(0), x.mean(), F.huber_loss(x[:, 0] * 9, -x[:, 1], reduction="sum")

    assert_same(totals, [torch.full((4000, 3), 0.1)])


def test_cancelling_infinities():
    x = torch.ones(64, 64)
    x[0], x[32] = INF, -INF
    assert_same(lambda x: (x.nansum(), x.nansum(0), x.T.nansum(1)), [x])


def test_variances():
    def spreads(x, mean, variance):
        F.batch_norm(x.T, mean, variance, training=True, momentum=1.0)
        return x.var(1), torch.std_mean(x.T, 0, correction=0), x.std(), x[:, :1].var(1)

    assert_same(spreads, [3e4 + torch.randn(3, 500) / 8, torch.zeros(3), torch.ones(3)])


def test_narrow_floats():
    assert_same(lambda x: (x + 256) - 256, [torch.randn(40, dtype=torch.bfloat16)])


def test_converted_scalars():
    def shifted(x):
        scaled = x * torch.tensor(0.3) - 0.1, x * 0.1 - 0.03, x / 0.3 - 1
        return (
            scaled,
            x + 0.3,
            0.3 - x,
            torch.full_like(x, 0.3).float(),
            F.pad(x, (1, 1), value=0.3).float(),
        )

    x = torch.linspace(-0.4, 0.4, 50).half()
    assert_same(shifted, [x])
    with pytest.raises(RuntimeError, match="overflow"):
        unchecked(lambda x: x.masked_fill(x > 0, -1e9))(x)


def test_unread_elements():
    def sampled(x):
        outside = torch.full((1, 1, 2, 2), 3.0)
        loss = F.nll_loss(x, torch.arange(3), reduction="none") * INF
        return [loss, F.grid_sample(x.detach()[None, None], outside, align_corners=True)]

    assert_same(with_gradient(sampled), [torch.full((3, 4), INF)])


def test_infinite_gradients():
    def normed(x, weight):
        return with_gradient(lambda x: [F.layer_norm(x, [9], weight) * x[0].detach().exp()])(x)

    x = torch.randn(6, 9)
    x[0, 3] = 200
    assert_same(normed, [x, torch.randn(9)])


def test_small_arguments():
    assert_same(
        lambda x: (x.expm1() / x, x.atanh() / x, x.erf() / x, (x * 4e5).erf(), (x * 0) ** -0.5),
        [torch.randn(40) * 1e-6],
    )


def test_large_arguments():
    def grown(x, near):
        scaled = x.addcmul(x, near * 1e7, value=1e-3), x // 1e-30
        return (
            x.asinh(),
            x.abs().acosh(),
            (x.double() ** 6).acosh(),
            near.cosh(),
            near.sinh(),
            scaled,
        )

    def at_the_end(half, wide):
        return half.round(decimals=2), half**0.5, wide.std(1)

    assert_same(grown, [torch.randn(40) * 1e30, torch.linspace(88, 89.4, 40)])
    assert_same(at_the_end, [torch.tensor([3e4, -INF]).half(), torch.ones(2, 2).double() * 1e308])


def test_ranges():
    def ranges(x):
        n = x.shape[0]
        return (
            x[torch.linspace(0.1 * n, 0.9 * n, 8, dtype=torch.long)],
            torch.linspace(-1, 1, 300, dtype=torch.bfloat16).float(),
            torch.arange(0, 30, 0.1, dtype=torch.bfloat16).float(),
            torch.arange(3, 99 * n, 3, dtype=torch.float16).float(),
            torch.logspace(0.3, 2.1, 9, dtype=torch.int32),
            torch.hann_window(50, dtype=torch.bfloat16),
        )

    assert_same(ranges, [torch.randn(37)], [torch.randn(52)], dynamic=True)


def test_resizing():
    modes = ("nearest", "nearest-exact", "bilinear", "bicubic")

    def resized(x):
        return [F.interpolate(x, scale_factor=s, mode=mode) for s in (1.2, 2) for mode in modes]

    x, y = torch.randn(2, 2, 4, 10), torch.randn(2, 2, 3, 11)
    x[0, 0, 1, 1] = INF
    assert_same(with_gradient(resized), [x])
    assert_same(lambda x: (resized(x), F.interpolate(x, None, 1.2, "area")), [x], [y], dynamic=True)


def test_the_gradient_of_smoothed_resizing_at_any_size():
    def smoothed(x):
        return F.interpolate(x, scale_factor=3, mode="bicubic", antialias=True)

    x = torch.randn(2, 3, 4, 5, requires_grad=True)
    with only_native_calls():
        actual = torch.autograd.grad(unchecked(smoothed, dynamic=True)(x).square().sum(), x)
    torch.testing.assert_close(actual, torch.autograd.grad(smoothed(x).square().sum(), x))


def test_polynomials():
    def polynomials(x):
        return torch.special.hermite_polynomial_h(x, 9), torch.special.laguerre_polynomial_l(x, 9)

    assert_same(polynomials, [torch.randn(40) * 4])


def test_divisions():
    def divisions(n, a, b, c, d, x):
        integers = (
            n // a,
            n % b,
            n.fmod(c),
            n.int().div(d, rounding_mode="trunc"),
            F.pad(n // a, (3, 3)),
        )
        return integers, n.fmod(7), x.div(0.1, rounding_mode="floor"), x * 1e6 % 0.3, x // -0.7

    divisors = [torch.randint(1, 9, (5001,)) * (-1) ** torch.arange(5001) for _ in range(4)]
    good = [torch.randint(-(2**62), 2**62, (5001,)), *divisors, torch.arange(-20.0, 20)]
    assert_refuses(divisions, good, [(place, 0) for place in range(1, 5)])


def test_overflow():
    def wrapped(n, small):
        counted = torch.arange(5, dtype=torch.int32) * 2**30
        return (n * 3).long(), n + 9 > n, small.abs().int(), counted.long(), counted // 4

    assert_same(wrapped, [torch.tensor([2**31 - 2]).int(), torch.tensor([-128], dtype=torch.int8)])


def test_arithmetic_on_sizes():
    def numbers(x):
        n, one = x.shape[0], x[0].double()
        whole = round(n, -1), round(n - 60, -1), (7 - n) // 3 // -2, 2**n, 3 ** (n % 9), 99 >> n
        return [one * each for each in (*whole, round(n * 0.005, 2))]

    calls = [[torch.ones(n)] for n in (20, 25, 35, 45)]
    assert_same(numbers, *calls, dynamic=True)
    assert stoker.stats().traces == 1
    assert_same(lambda x: (x + len(x) % 2.5, x + len(x) // 0.1), *calls[:2], dynamic=True)


def test_whole_zeros():
    assert_same(lambda x: x.to(torch.int16).float().reciprocal(), [torch.tensor(-0.3)])


def test_integer_results():
    def products(n):
        return (
            n[:1] @ n[:, :1],
            n.addcmul(n, n),
            2**n,
            (n > 3).add(n < 2, alpha=7),
            n.sum(0, dtype=torch.bool),
            torch.addmm(n, n, n, beta=-2, alpha=0.5),
        )

    assert_same(products, [torch.randint(9, (4, 4), dtype=torch.int32)])


def test_compared_bools():
    def compared(n, mask):
        ones = torch.ones_like(n)
        return (
            torch.fmax(n > 0, mask),
            (n > 1) <= mask,
            (ones < 0) != (ones > 0),
            torch.maximum(mask.isinf(), mask.isinf().roll(1)),
            F.pad(n.int() > 0, (20, 3)),
        )

    assert_same(compared, [torch.randint(-3, 3, (70,), dtype=torch.int8), torch.rand(70) > 0.5])

    def written(mask, w):
        empty = torch.full_like(mask, 0)
        product = F.linear(empty * 32, w)
        empty[1:, 1:3] = mask[1:, 1:3]
        return empty, product

    assert_same(written, [torch.rand(32, 4) > 0.5, torch.ones(8, 4, dtype=torch.int64)])


def test_bytes_of_bools():
    def masked(x, mask, raw, at):
        seen = raw.view(torch.bool)
        return (
            (~mask, mask.sum(), mask.float() + x, x.where(mask.T, 0), mask[at] ^ mask[0, 0]),
            (mask.short(), mask == (x > 0), mask.cumsum(1), mask.view(torch.uint8) + 0),
            (~seen, seen.int(), seen & mask, seen.view(torch.uint8) + 0),
        )

    raw = (torch.randint(256, (20, 20)) * (torch.rand(20, 20) > 0.4)).byte()
    raw[0, 0] = 254
    args = torch.randn(20, 20), raw.flip(1).view(torch.bool), raw, torch.tensor([3, 1])
    with only_native_calls():
        torch.testing.assert_close(unchecked(masked)(*args), masked(*args))


def test_the_bytes_of_bools_that_come_from_a_mask_are_viewed_in_eager():
    def chosen(mask, at):
        return mask[0].index_select(0, at).view(torch.int8)

    args = torch.full((2, 3), 254).byte().view(torch.bool), torch.tensor([2, 0])
    run = native(chosen, {"verify": False, "strict": False})
    assert run(*args).tolist() == chosen(*args).tolist() == [-2, -2]
    assert "views the bytes of bools" in repr(stoker.stats())


def test_bad_indices():
    def indexed(x, a, b, c, d, e):
        return (
            x[a][0] + 1,
            x.index_fill(0, b, 1)[0],
            x.take(c),
            x.put(d, x[0, :3]),
            x.gather(1, e)[0],
        )

    good = [torch.randn(4, 4), *(torch.tensor([0, 1, 2]) for _ in range(4)), torch.eye(2).long()]
    assert_refuses(indexed, good, [(1, 4), (1, -5), (2, 4), (3, 16), (4, -17), (5, -1)])


def test_indexing_nothing():
    def indexed(x, at):
        return x.index_fill(1, at, 1), x.index_select(1, at[:1])

    assert_same(indexed, [torch.randn(0, 4), torch.tensor([1, 9])])


def test_bad_targets():
    def losses(x, p, target, a, b):
        margin = F.multi_margin_loss(x, b)
        return F.binary_cross_entropy(p, target), F.nll_loss(x, a, reduction="none")[0], margin

    good = [torch.randn(3, 4), torch.rand(5), torch.rand(5), torch.arange(3), torch.arange(3)]
    assert_refuses(losses, good, [(1, 1.5), (1, NAN), (2, -0.1), (3, -1), (3, 4), (4, -1)])


def test_refused_decompositions():
    def step(x, whole):
        return x.t().index_fill(0, whole[:2], 3), whole.addcmul(whole, whole, value=2.0)

    assert_same(step, [torch.randn(3, 4), torch.arange(4)])


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def test_unwritten_memory():
    with deterministic():
        assert_same(lambda x: (torch.empty_like(x) + x, x.new_empty(3).long()[:0]), [torch.ones(9)])


def test_deterministic_algorithms_have_a_key_and_code_of_their_own():
    def added(at, x):
        return torch.zeros(3).index_add(0, at, x)

    compiled, args = unchecked(added), (torch.randint(3, (200_000,)), torch.randn(200_000))
    compiled(*args)
    with deterministic(), only_native_calls():
        assert all(torch.equal(compiled(*args), added(*args)) for _ in range(5))
    assert len({graph.key for graph in stoker.stats().graphs}) == 2


def test_a_lower_precision_for_products_is_followed():
    layer, x = nn.Linear(256, 256).requires_grad_(False), torch.randn(64, 256)
    torch.set_float32_matmul_precision("medium")
    try:
        with only_native_calls():
            frozen = native(layer, {"verify": False, "freeze": True})
            torch.testing.assert_close(frozen(x), layer(x))
    finally:
        torch.set_float32_matmul_precision("highest")
        # That leaves these at "ieee", and later traces would not fit a new process.
        torch.backends.cuda.matmul.fp32_precision = "none"
        torch.backends.mkldnn.matmul.fp32_precision = "none"
