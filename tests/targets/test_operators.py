"""Control flow, odd scalars, random numbers and operators that the server has never seen."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import assert_native_equals_eager, assert_same_story, halving, native
from torch import nn
from torch._higher_order_ops import while_loop
from torch.nn.utils import rnn

import stoker

TEXT = '"); abort(); /* \\ \n'
KEPT = torch.ones(4)


@torch.library.custom_op("stoker_tests::spread", mutates_args=())
def spread(x: torch.Tensor, n: int, label: str) -> tuple[torch.Tensor, torch.Tensor]:
    if x.isnan().any():
        raise KeyError(label)
    # The first result has other strides than the fake kernel declares.
    return x.repeat(n, 1).t().contiguous().t(), x[x > 0] * len(label)


@spread.register_fake
def _(x, n, label):
    return x.new_empty(n, x.shape[0]), x.new_empty(torch.library.get_ctx().new_dynamic_size())


@torch.library.custom_op("stoker_tests::bump", mutates_args=("counter",))
def bump(counter: torch.Tensor, by: torch.Tensor) -> None:
    counter += by


@torch.library.custom_op("stoker_tests::kept", mutates_args=())
def kept(x: torch.Tensor) -> torch.Tensor:
    return KEPT


kept.register_fake(lambda x: torch.empty_like(x))


def test_a_custom_operator_with_text_symbols_and_data_dependent_results():
    def use(x):
        tiled, positive = spread(x.sin(), x.shape[0] + 1, TEXT)
        return tiled.cumsum(1) + 1, positive.sum()

    assert_native_equals_eager(
        use, [torch.randn(3)], [torch.randn(8)], dynamic=True, fullgraph=True
    )
    with pytest.raises(KeyError, match="abort"):
        native(use, dynamic=True, fullgraph=True)(torch.full((3,), math.nan))


def test_a_custom_operator_that_writes():
    def count(counter, x):
        bump(counter[1:], x * 2)
        return counter.sum()

    def story(compile):
        run, counter = compile(count), torch.zeros(4)
        for _ in range(2):
            yield run(counter, torch.randn(3)), counter

    assert_same_story(story)


def test_a_tensor_that_a_custom_operator_keeps_is_not_overwritten():
    assert_native_equals_eager(lambda x: (kept(x) + x).exp() @ x, [torch.randn(4)])
    assert torch.equal(KEPT, torch.ones(4))


def test_a_custom_operator_redefined_with_another_backward():
    def story(compile):
        for slope in (2.0, -7.0):
            half = halving("half", slope)
            x = torch.randn(3, requires_grad=True)
            yield torch.autograd.grad(compile(lambda x, op=half: op(x).exp().sum())(x), x)

    assert_same_story(story)


@pytest.mark.parametrize("other", [torch.tanh, torch.exp])
def test_cond(other):
    def choose(x, w):
        return torch.cond(x.mean() > 0, lambda x: x @ w, lambda x: other(x), (x,))

    calls = [(sign * torch.rand(n, 4), torch.randn(4, 4)) for n in (3, 6) for sign in (1, -1)]
    assert_native_equals_eager(choose, *calls, dynamic=True, fullgraph=True)


def test_cond_whose_branches_give_different_sizes():
    def choose(x, w):
        wide, tall = torch.cond(
            x.mean() > 0,
            lambda x: (x @ w, (x @ w).t() + 1),
            lambda x: (x.cos(), x.t() * 2),
            (x,),
        )
        return wide * 2, tall

    calls = [(sign * torch.rand(n, 4), torch.randn(4, 7)) for n in (3, 6) for sign in (1, -1)]
    assert_native_equals_eager(choose, *calls, dynamic=True, fullgraph=True)


def test_while_loop():
    def grow(x, steps):
        start = (torch.zeros((), dtype=torch.int64), x)
        return while_loop(lambda i, _: i < steps, lambda i, x: (i + 1, x * 1.5 + i), start)

    calls = [(torch.randn(5), torch.tensor(steps)) for steps in (3, 0, 7)]
    assert_native_equals_eager(grow, *calls, fullgraph=True)


def test_complex_numbers_and_lazy_conjugates():
    def turn(z):
        w = z.conj() * (1 - 3j) + torch.tensor([2j, 1, -1j])
        return w, w.abs() + z.imag, torch.fft.ifft(w).real * 2

    z = torch.randn(2, 3, dtype=torch.complex64)
    assert_native_equals_eager(turn, [z], [z.conj()])


def test_scalars_that_are_not_finite():
    def mask(x):
        low = x.masked_fill(x < 0, -math.inf)
        return low.softmax(0), torch.where(x < 0, math.nan, x), low * 0, x.bfloat16() + math.inf

    assert_native_equals_eager(mask, [torch.linspace(-1, 1, 9)])


def test_the_random_stream_is_eagers():
    def draw(x):
        torch.rand(3)
        first, second = F.dropout(x, 0.3), torch.randn_like(x)
        return torch.randint(9, (5,)), second, F.dropout(x, 0.3), first, torch.randperm(6)

    def story(compile):
        run = compile(draw)
        for _ in range(2):
            yield run(torch.ones(64)), torch.get_rng_state()

    assert_same_story(story)


@pytest.mark.filterwarnings("ignore")
def test_code_around_legacy_quantized_modules():
    def story(compile):
        run = compile(lambda net, x: net(x + 1).sigmoid())
        for _ in range(2):
            net = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(3, 2)))
            yield run(net, torch.randn(2, 3))

    assert_same_story(story)


@pytest.mark.slow
def test_code_around_a_packed_rnn():
    def story(compile):
        gru = nn.GRU(2, 3)

        def encode(x, lengths):
            steps = x.relu()
            packed = rnn.pack_padded_sequence(steps, lengths, enforce_sorted=False)
            states, last = gru(packed)
            return rnn.pad_packed_sequence(states)[0].mean(0) + last

        run = compile(encode)
        for lengths in ([2, 5], [5, 1, 3]):
            yield run(torch.randn(5, len(lengths), 2), torch.tensor(lengths))

    assert_same_story(story)


def test_verify_accepts_equal_results_and_runs_writes_once():
    def step(state):
        state.add_(F.dropout(torch.ones(40), 0.5))
        return state.sum()

    def story(compile):
        run, state = compile(step, options={"verify": True}), torch.zeros(40)
        for _ in range(5):
            yield run(state), state

    assert_same_story(story)


def test_verify_puts_aside_native_code_that_differs():
    # Native code goes first.
    answers = iter([2.0])

    @torch.library.custom_op("stoker_tests::fickle", mutates_args=())
    def fickle(x: torch.Tensor) -> torch.Tensor:
        return x * next(answers, 1.0)

    fickle.register_fake(lambda x: torch.empty_like(x))
    run = native(lambda x: fickle(x) + 1, {"verify": True, "strict": False})
    for _ in range(2):
        torch.testing.assert_close(run(torch.ones(3)), torch.full((3,), 2.0))
    stats = stoker.stats()
    assert (stats.native_calls, stats.eager_calls, stats.failures) == (0, 2, 1)
    assert "verify" in stats.graphs[0].reason
