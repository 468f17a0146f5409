"""Samples from torch's OpInfo database, as functions of tensors that can be traced."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree

from fuzzing.program import gradients_of
from fuzzing.tracing import aten_graph, new_source

# Each mode with the dtypes that it takes. An operator is sampled in the first that it supports.
MODES = {
    "float32": (torch.float32,),
    "symbolic": (torch.float32,),
    "integer": (torch.int32, torch.int64),
    "bfloat16": (torch.bfloat16,),
    "gradients": (torch.float32,),
    "errors": (),
}


@dataclass(eq=False)
class Sample:
    op: Any
    given: Any
    mode: str

    def __post_init__(self) -> None:
        self.name: str = self.op.full_name
        call = (self.given.input, self.given.args, self.given.kwargs)
        self.leaves, self.tree = pytree.tree_flatten(call)
        self.tensors = [leaf for leaf in self.leaves if torch.is_tensor(leaf)]

    def arguments(self) -> list[torch.Tensor]:
        return [copy.deepcopy(tensor.detach()) for tensor in self.tensors]

    def __call__(self, *args: torch.Tensor) -> list[Any]:
        """The operator's results or, in the mode for that, its gradients."""
        pairs = zip(args, self.tensors)
        args = [a.detach().requires_grad_() if t.requires_grad else a for a, t in pairs]
        rest = iter(args)
        leaves = [next(rest) if torch.is_tensor(leaf) else leaf for leaf in self.leaves]
        first, more, keywords = pytree.tree_unflatten(leaves, self.tree)
        with torch.enable_grad():
            results = pytree.tree_leaves(self.op.op(first, *more, **keywords))
            results = [result for result in results if torch.is_tensor(result)]
            if self.mode != "gradients":
                return results
            wanted = [arg for arg in args if arg.requires_grad]
            return gradients_of([result for result in results if result.requires_grad], wanted)

    def trace(self, env: ShapeEnv) -> fx.GraphModule:
        mode = FakeTensorMode(shape_env=env, allow_non_fake_inputs=True)
        fixed = self.mode != "symbolic"
        fakes = [
            mode.from_tensor(arg, static_shapes=fixed, source=new_source())
            for arg in self.arguments()
        ]
        return aten_graph(self.__call__, fakes)


def samples(op: Any, mode: str, count: int) -> Iterator[Sample]:
    """`count` samples, evenly spread and ending with the last, or every error input."""
    torch.manual_seed(0)
    if mode == "errors":
        for error in op.error_inputs("cpu") if op.error_inputs_func else ():
            yield Sample(op, error.sample_input, mode)
        return
    dtype = next((each for each in MODES[mode] if each in op.supported_dtypes("cpu")), None)
    if dtype is None or (mode == "gradients" and not op.supports_autograd):
        return
    found = list(op.sample_inputs("cpu", dtype, requires_grad=mode == "gradients"))
    for pick in (
        sorted({(len(found) - 1) * n // count for n in range(1, count + 1)}) if found else ()
    ):
        yield Sample(op, found[pick], mode)
