"""A function as the ATen graph that the backend would send. Dynamo is skipped, for speed."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.source import ConstantSource
from torch._functorch.aot_autograd import aot_function

from stoker._torch import lost_checks

_numbers = itertools.count()


class _Done(BaseException):
    """Leaves AOTAutograd with its graph."""


def aten_graph(function: Callable[..., Any], fakes: Sequence[Any]) -> fx.GraphModule:
    def stop(module: fx.GraphModule, _: Any) -> None:
        raise _Done(module)

    try:
        with torch.no_grad(), lost_checks.kept():
            aot_function(function, stop, keep_inference_input_mutations=True)(*fakes)
    except _Done as done:
        return done.args[0]
    raise RuntimeError("AOTAutograd made no graph")


def new_source() -> ConstantSource:
    """Symbols are named after their sources, and those of joined graphs must differ."""
    return ConstantSource(f"size{next(_numbers)}")
