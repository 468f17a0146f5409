"""An error that eager raises is raised after the swap too, and the process lives on."""

import pytest
import torch
import torch.nn.functional as F
from support import native, only_native_calls

TABLE = torch.randn(50, 64)
PROGRAMS = {
    "embedding": lambda i: F.embedding(i, TABLE).relu(),
    "embedding, last row only": lambda i: F.embedding(i, TABLE)[-1] * 2,
    "index_select": lambda i: TABLE.index_select(0, i) + 1,
    "gather": lambda i: TABLE[:, 0].gather(0, i) + 1,
    "scatter_add": lambda i: torch.zeros(50).scatter_add(0, i, torch.ones(len(i))),
    "cross_entropy": lambda i: F.cross_entropy(TABLE[:, 0].expand(len(i), 50), i),
    "one_hot": lambda i: F.one_hot(i, 50),
    "index": lambda i: TABLE[i].sum(1),
    "division": lambda i: 100 // ((i - 50) * (i + 1)) + 100 % (i + 51),
}


def outcome(function, ids):
    try:
        return function(ids)
    except (IndexError, RuntimeError) as error:
        return type(error)


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_bad_index_among_many(name):
    function, ids = PROGRAMS[name], torch.randint(50, (5000,))
    compiled, raised = native(function), 0
    compiled(ids)
    for bad in (50, -1, -51, 2**30):
        wrong = ids.clone()
        wrong[4000] = bad
        expected, actual = outcome(function, wrong), outcome(compiled, wrong)
        if isinstance(expected, type):
            raised += 1
            assert actual is expected
        else:
            torch.testing.assert_close(actual, expected)
    assert raised
    with only_native_calls():
        torch.testing.assert_close(compiled(ids), function(ids))


def all_unused(kind, i, w):
    picked = torch.where(kind == torch.arange(8)[:, None], i, 1)
    w[picked[0]], w.index_select(0, picked[1]), F.embedding(picked[2], w), w.take(picked[3] * 64)
    F.cross_entropy(w[:, :1].T.expand(len(i), 50), picked[4]), 7 // (picked[5] - 50)
    torch.zeros(50).scatter(0, picked[6], 1.0)
    return torch.zeros_like(w.gather(0, picked[7, :, None])) + w.sum()


@pytest.mark.parametrize("gradients", [False, True])
def test_an_operator_whose_result_is_unused(gradients):
    compiled, w = native(all_unused), TABLE.clone().requires_grad_(gradients)
    good, bad = torch.tensor([3, 4]), torch.tensor([3, 50])
    for kind in torch.arange(8):
        with only_native_calls():
            torch.testing.assert_close(result := compiled(kind, good, w), all_unused(kind, good, w))
            if gradients:
                assert (torch.autograd.grad(result.sum(), w)[0] == 2).all()
        expected, actual = (outcome(lambda i: f(kind, i, w), bad) for f in (all_unused, compiled))  # noqa: B023
        assert actual is expected and isinstance(expected, type), kind


def test_an_eager_kernel_that_raises():
    compiled = native(lambda a: torch.linalg.cholesky(a * 2))
    with only_native_calls():
        torch.testing.assert_close(compiled(torch.eye(3) / 2), torch.eye(3))
    with pytest.raises(torch.linalg.LinAlgError, match="not positive-definite"):
        compiled(-torch.eye(3))


def test_loading_native_code_leaves_denormals_alone():
    tiny = torch.full((32,), 1e-40)
    with only_native_calls():
        assert (native(lambda x: x * 2)(tiny) > 0).all()
    assert (tiny * 0.5 > 0).all()
