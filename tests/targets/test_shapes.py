import contextlib
import itertools

import pytest
import torch
import torch.nn.functional as F
from support import assert_native_equals_eager, assert_same_story, native, only_native_calls
from torch.fx.experimental import _config as shapes_config

import stoker
from stoker._protocol import options


def test_ints_that_no_tensor_gives():
    calls = [(torch.arange(4.0), k) for k in (5, -3, 0, 1, 2**40, -(2**40), 7)]
    assert_native_equals_eager(lambda x, k: (x * k, k // 3, k % 4), *calls, dynamic=True)
    assert stoker.stats().builds <= 2


def test_symbolic_outputs_come_back_as_python_values():
    def measure(x, k):
        n = x.shape[0]
        return x[(n + 1) // 2 :] * (n / 8), torch.zeros(k), None, n * k, n / 4, n > k

    def story(compile):
        run = compile(measure, dynamic=True)
        for n, k in ((9, 3), (4, 12)):
            results = run(torch.randn(n), k)
            yield results, [type(value) is kind for value, kind in zip(results[3:], (int, float))]

    assert_same_story(story)


def test_sizes_that_depend_on_data():
    def pick(x, floor):
        kept = x[x > floor]
        count = (x > floor).sum().item()
        return kept * 2, kept.sum(), (x > floor).nonzero(), torch.ones(count)

    calls = [(torch.arange(6.0), torch.tensor(floor)) for floor in (1.5, 4.5, 99.0)]
    assert_native_equals_eager(pick, *calls, fullgraph=True)


def test_empty_and_single_sizes():
    shapes = ((8, 4), (2, 5), (0, 0), (6, 1))
    calls = [(torch.randn(n), torch.randn(rows, 2)) for n, rows in shapes]
    assert_native_equals_eager(lambda v, m: (v.view(-1, 2) * m).sum(0), *calls, dynamic=True)


def test_every_layout_gives_eagers_values_and_strides():
    def story(compile):
        run, x = compile(lambda x: (x.cos() * 2, x.flatten(1).sum(1)), dynamic=False), torch.randn
        for tensor in (
            x(2, 3, 4, 5).to(memory_format=torch.channels_last),
            x(5, 4, 3, 2).permute(3, 2, 1, 0),
            x(2, 3, 4, 16)[..., 1::3],
            x(5).expand(2, 3, 4, 5),
            x(2, 3, 4, 5, dtype=torch.complex64).conj().imag,
        ):
            yield (results := run(tensor)), results[0].stride()

    assert_same_story(story)


def test_a_sum_built_small_is_right_at_a_large_size():
    total = native(lambda x: x.sum(), dynamic=True)
    total(torch.ones(8, 9))
    large = torch.full((4096, 8000), 0.1)
    with only_native_calls():
        torch.testing.assert_close(total(large), large.sum())
    assert (stoker.stats().traces, stoker.stats().builds) == (1, 1)


def test_a_guard_on_the_length_of_a_reduction_leads_to_a_second_variant():
    calls = [[torch.randn(3, n)] for n in (10, 100, 50_000)]
    assert_native_equals_eager(lambda x: x.log_softmax(1), *calls, dynamic=True)
    assert (stoker.stats().traces, stoker.stats().builds) == (1, 2)


@pytest.mark.slow
def test_guards_added_by_the_server_and_the_cap_on_variants():
    def pool(x):
        return F.adaptive_avg_pool2d(x, (3, 3)), F.max_pool2d(x, 2)

    run, cap = native(pool, {"strict": False}, dynamic=True), options.TARGETS["inductor"]
    for side in range(6, 6 + 3 * (cap + 1), 3):
        x = torch.randn(1, 2, side, side + 30)
        torch.testing.assert_close(run(x), pool(x))
    stats = stoker.stats()
    assert (stats.native_calls, stats.eager_calls) == (cap, 1)
    assert f"{cap} variants" in stats.graphs[0].reason


ROWS = ((1, 32), (32, 1), (32, 32), (1, 1))
BROADCASTS = {"expand": lambda u, i: u.expand_as(i) * i, "mul": lambda u, i: u * i}


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("name", BROADCASTS)
@pytest.mark.slow
def test_broadcasting_in_any_order(name, dynamic):
    function = BROADCASTS[name]
    for order in list(itertools.permutations(ROWS))[::5]:
        torch._dynamo.reset()
        run = native(function, dynamic=dynamic)
        for rows in order:
            user, items = (torch.randn(n, 1024) for n in rows)
            if name == "expand" and rows == (32, 1):
                with pytest.raises(RuntimeError, match="expand"):
                    run(user, items)
            else:
                with only_native_calls():
                    torch.testing.assert_close(run(user, items), function(user, items))


@pytest.mark.parametrize("how", ["oblivious", "unbacked"])
def test_one_artifact_serves_every_batch_when_traced_at_one(how):
    layer = torch.nn.Linear(16, 8).requires_grad_(False)

    def score(x):
        return layer(x).relu().softmax(1)

    run = native(score, dynamic=how == "oblivious" or None)
    with shapes_config.patch(backed_size_oblivious=how == "oblivious"), only_native_calls():
        for batch in (1, 2, 33, 1, 500):
            x = torch.randn(batch, 16)
            if how == "unbacked":
                torch._dynamo.decorators.mark_unbacked(x, 0)
            torch.testing.assert_close(run(x), score(x))
    stats = stoker.stats()
    assert (stats.traces, stats.builds + stats.remote_hits) == (1, 1)


@pytest.mark.parametrize("how", ["oblivious", "unbacked"])
def test_an_artifact_traced_without_broadcasting_never_runs_on_inputs_that_broadcast(how):
    def pair(*rows):
        tensors = [torch.randn(n, 1024) for n in rows]
        for tensor in tensors if how == "unbacked" else ():
            torch._dynamo.decorators.mark_unbacked(tensor, 0)
        return tensors

    run = native(BROADCASTS["mul"], dynamic=how == "oblivious" or None)
    with shapes_config.patch(backed_size_oblivious=how == "oblivious"):
        for user, items in (pair(32, 32), pair(1, 1)):
            with only_native_calls():
                torch.testing.assert_close(run(user, items), user * items)
        before = stoker.stats().native_calls
        for rows in ((1, 32), (32, 1)):
            # What torch refuses to trace runs eagerly. An unbacked graph has a check of its own.
            user, items = pair(*rows)
            refused = pytest.raises((RuntimeError, AssertionError))
            with refused if how == "unbacked" else contextlib.nullcontext():
                torch.testing.assert_close(run(user, items), user * items)
        assert stoker.stats().native_calls == before
