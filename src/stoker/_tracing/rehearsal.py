"""Comparing a new trace with real eager, which shows what Dynamo or AOTAutograd got wrong.

The tracing child holds the process as it was before the call. It forks twice: one twin runs the
function, and the other the trace with its graphs uncompiled. Neither can touch the world.
"""

import contextlib
import math
import os
import pickle
import signal
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from stoker._background import forking, openmp
from stoker._errors import describe
from stoker._native import overlap
from stoker._supply.checks import examples
from stoker._tracing import reach
from stoker._tracing.cases import Call

# Of a larger tensor, this many elements are compared.
_MOST_ELEMENTS = 1 << 18
_DEPTH = 6
Seen = dict[str, Any]
T = TypeVar("T")


class Incomparable(Exception):
    """The plain call fails in the child, as one does that needs the network."""


def difference(
    call: Call, replay: Callable[..., Any], inputs: Sequence[torch.Tensor], threads: bool
) -> str | None:
    """`inputs` are the arguments' tensors, which are overwritten if they prove nothing. `threads`
    says whether the function reads their number."""
    function, args, kwargs = call
    reached = reach.values([function, args, kwargs], _DEPTH)
    state = [*{id(each): each for each in reached if overlap.is_plain(each)}.values()]

    def compared() -> str | None:
        with contextlib.nullcontext() if threads else openmp.one_core():
            expected = in_twin(lambda: _seen(function(*args, **kwargs), call, state))
            if isinstance(expected, str):
                raise Incomparable(expected)
            actual = in_twin(lambda: _seen(replay(*call), call, state))
        if isinstance(actual, str):
            return f"it fails where eager does not ({actual})"
        differing = (name for name in expected if not _agree(actual.get(name, ()), expected[name]))
        return next((f"{name} differs" for name in differing), None)

    inputs = [each for each in inputs if overlap.is_plain(each)]
    found = compared()
    if not found and (others := examples.livelier(inputs, range(len(inputs)))):
        with contextlib.suppress(RuntimeError), torch.inference_mode():
            for tensor, other in zip(inputs, others):
                tensor.data.copy_(other)
        with contextlib.suppress(Incomparable):
            return compared()
    return found


def in_twin(work: Callable[[], T]) -> T | str:
    """What it gives, or else why it failed."""
    openmp.end_pool()
    reading, writing = os.pipe()
    if not (pid := forking.twin()):
        try:
            with open(writing, "wb") as output:
                try:
                    output.write(pickle.dumps(work()))
                except BaseException as error:
                    output.write(pickle.dumps(describe(error)))
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as stream:
        data = stream.read()
    if os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGSEGV:
        # Large tensors in shared memory cannot be written to here.
        return "it crashed"
    if not data:
        raise ChildProcessError("a process that compares the trace with eager was killed")
    return pickle.loads(data)  # type: ignore[no-any-return]


def _seen(result: Any, call: Call, state: list[torch.Tensor]) -> Seen:
    """By name: the result, the arguments and the model's tensors afterwards, and the gradients."""
    outputs = _leaves(result)
    seen: Seen = {"the form of the result": len(outputs)}
    seen |= {f"value {at} of the result": value for at, value in enumerate(outputs)}
    given = _leaves([each for each in (*call[1], *call[2].values()) if not callable(each)])
    seen |= {f"value {at} of the arguments, after the call,": v for at, v in enumerate(given)}
    seen |= {f"a write to tensor {at} of the model": tensor for at, tensor in enumerate(state)}
    seen = {name: _small(value) for name, value in seen.items()}
    losses = [out for out in outputs if overlap.is_plain(out) and out.requires_grad]
    if losses and (leaves := [tensor for tensor in state if tensor.requires_grad]):
        generator = torch.Generator().manual_seed(0)
        weights = [torch.randn(out.shape, dtype=out.dtype, generator=generator) for out in losses]
        found = torch.autograd.grad(losses, leaves, weights, allow_unused=True)
        seen |= {f"the gradient of input {at}": _small(grad) for at, grad in enumerate(found)}
    return seen


def _leaves(value: Any, depth: int = 0) -> list[Any]:
    """Tensors and plain values, in order. Of any other object that cannot be opened, its class."""
    if isinstance(value, torch.Tensor) or type(value) in reach.ATOMS:
        return [value]
    items: Any = ()
    if isinstance(value, dict):
        items = [part for pair in value.items() for part in pair]
    elif isinstance(value, list | tuple):
        items = value
    elif not callable(value) and type(getattr(value, "__dict__", None)) is dict:
        items = [field for _, field in sorted(vars(value).items()) if not callable(field)]
    inner = (leaf for item in items for leaf in _leaves(item, depth + 1)) if depth < _DEPTH else ()
    return [type(value).__qualname__, *inner]


def _small(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_sparse:
        value = value.detach().coalesce().values()
    if not overlap.is_plain(value) or not value.is_cpu or value.is_quantized:
        return str(value.dtype)
    flat = value.detach().flatten()[:: value.numel() // _MOST_ELEMENTS | 1]
    numbers = flat.to(torch.complex128 if flat.is_complex() else torch.float64)
    numbers = flat.long() if not (flat.is_floating_point() or flat.is_complex()) else numbers
    return value.dtype, tuple(value.shape), numbers.resolve_conj().resolve_neg().numpy()


def _agree(actual: Any, expected: Any) -> bool:
    """Both ran torch's own kernels, but a model may pick other ones while it is being traced."""
    if type(actual) is not type(expected):
        return False
    if type(expected) is float:
        return repr(actual) == repr(expected) or math.isclose(actual, expected, rel_tol=1e-4)
    if type(expected) is not tuple or actual[:2] != expected[:2]:
        return bool(type(expected) is not tuple and actual == expected)
    dtype, ours, theirs = expected[0], torch.tensor(actual[2]), torch.tensor(expected[2])
    if not (dtype.is_floating_point or dtype.is_complex):
        return torch.equal(ours, theirs)
    # A mask's "minus infinity" may be the least finite number, which would hide every error.
    usual = theirs.abs() < torch.finfo(dtype).max / 2
    scale = float(theirs[usual].abs().square().mean().sqrt().nan_to_num())
    if dtype.itemsize <= 2 and (ours - theirs)[usual].norm() <= 0.05 * theirs[usual].norm():
        ours = torch.where(usual, theirs, ours)
    # Steps in float32 lie behind many results in float64.
    share = max(math.sqrt(torch.finfo(dtype).eps) / 4, 5e-5)
    return bool(torch.isclose(ours, theirs, share, share * scale + 1e-6, equal_nan=True).all())
