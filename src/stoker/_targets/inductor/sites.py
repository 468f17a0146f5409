"""Operators that the client runs on behalf of native code.

A custom operator is one, since the server has never seen it. So is each random operator, which
keeps the random stream the same before and after a swap. The compiler sees them all as
`stoker_site::call`, so none of a client's names or text reaches generated code.
"""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import torch

from stoker._fx import interpret, names
from stoker._graph import ops
from stoker._graph.model import Int, Node, Result, Scalar, Tensor
from stoker._targets import symbolic
from stoker._targets.inductor.manifest import Site
from stoker._torch import fakes

_library = torch.library.Library("stoker_site", "DEF")
_library.define(
    "call(int site, Tensor[] tensors, Scalar[] numbers) -> Tensor[]",
    tags=(torch.Tag.needs_exact_strides,),
)
CALL = torch.ops.stoker_site.call.default
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

# Each site with its fake kernel, which takes the values passed. They last for one build.
table: list[tuple[Site, Callable[[list[Any]], list[torch.Tensor]]]] = []


def _fake(site: int, tensors: list[torch.Tensor], numbers: list[Any]) -> list[torch.Tensor]:
    return [torch.empty(0, device="cpu"), *table[site][1]([*tensors, *numbers])]


torch.library.register_fake("stoker_site::call", _fake, lib=_library)


class Chain:
    """Makes the sites of one trace. Each takes a token from the last, which fixes their order and
    keeps alive those whose results are unused."""

    def __init__(self, symbols: Sequence[Any]) -> None:
        self.symbols = symbols
        self.tokens: list[torch.Tensor] = []

    def call(self, node: Node, *args: Any, **kwargs: Any) -> Any:
        given = interpret.flatten([args, list(kwargs.values())])
        tensors = [value for value in given if isinstance(value, torch.Tensor)] + self.tokens
        numbers = [value for value in given if isinstance(value, _SYMBOLIC)]
        places = {id(value): place for place, value in enumerate([*tensors, *numbers])}
        call = names.templated(node.op, args, kwargs, lambda value: places.get(id(value)))
        if ops.is_opaque(node.op):
            call = msgspec.structs.replace(call, returns=node.returns)
            shape: Any = node.returns
            leaves = interpret.flatten(shape)
            picks = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor | Scalar)]

            def fake(_: list[Any]) -> list[torch.Tensor]:
                return [self._declared(leaves[pick]) for pick in picks]
        else:
            step = interpret.step(call)
            with fakes.untraced():
                shape = names.resolve(node.op)(*args, **kwargs)
            leaves = interpret.flatten(shape)
            picks = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

            def fake(_: list[Any]) -> list[torch.Tensor]:
                # Inductor passes every symbolic number as though it were an integer.
                pairs = zip(_, [*tensors, *numbers])
                values = [old if isinstance(old, torch.SymFloat) else new for new, old in pairs]
                results = interpret.flatten(step(values))
                return [_like(results[pick]) for pick in picks]

        table.append((Site(call, tuple(picks), token=True), fake))
        token, *results = CALL(len(table) - 1, tensors, numbers)
        self.tokens = [token]
        return self._rebuilt(shape, iter(results))

    def _declared(self, spec: Tensor | Scalar) -> torch.Tensor:
        if isinstance(spec, Scalar):
            return torch.empty((), dtype=symbolic.scalar_dtype(spec.kind))
        if None not in (*spec.sizes, *spec.strides):
            return symbolic.empty(spec, self.symbols)
        sizes = [
            torch.library.get_ctx().new_dynamic_size()
            if size is None
            else symbolic.size_at(size, self.symbols)
            for size in spec.sizes
        ]
        return torch.empty(sizes, dtype=getattr(torch, spec.dtype), device=spec.device)

    def _rebuilt(self, shape: Result | torch.Tensor, results: Any) -> Any:
        if isinstance(shape, list | tuple):
            return [self._rebuilt(item, results) for item in shape]
        if isinstance(shape, Tensor | torch.Tensor):
            return next(results)
        if isinstance(shape, Scalar):
            return next(results).item()
        return symbolic.size_at(shape.value, self.symbols) if isinstance(shape, Int) else shape


def _like(tensor: torch.Tensor) -> torch.Tensor:
    """A site's results never alias its arguments, and are always dense."""
    return torch.empty_like(tensor)
