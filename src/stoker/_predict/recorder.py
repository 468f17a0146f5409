"""Records operators on fake tensors, which are all on the CPU."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from stoker._errors import UnsupportedError
from stoker._fx.interpret import flatten
from stoker._predict.known import Known
from stoker._predict.steps import Operand, Step, Trace
from stoker._torch import fakes, modes, operators
from stoker._torch.tensors import has_parts, pytree, storage_number

_ALLOCATIONS = ("empty", "new_empty")
_CHECKS = ("_assert", "_functional_assert", "sym_", "is_", "_local_scalar_dense", "_has_")
_MOST_STEPS = 2_000_000


class Recorder(modes.DispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.fake = fakes.mode()
        self.trace = Trace()
        self.known = Known(self.trace.notes)
        self._places: dict[int, int] = {}
        self._views = 0
        self._paused = False

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with torch.inference_mode(False), self.fake, self:
            yield

    def restart(self) -> None:
        """Forget the steps so far. What is alive counts as having been there before."""
        trace = self.trace
        for place in trace.died:
            trace.sizes[place] = 0
        trace.steps, trace.born, trace.died, self._views = [], {}, {}, 0

    def finish(self) -> Trace:
        """Call it while the results are alive."""
        now = self.trace
        return Trace(now.steps, now.sizes, now.born, dict(now.died), now.weights, now.notes)

    def given(
        self,
        sizes: Sequence[int],
        strides: Sequence[int],
        dtype: torch.dtype,
        weight: bool,
        within: tuple[torch.Tensor, int] | None = None,
    ) -> torch.Tensor:
        """A tensor from before the call, perhaps at an offset `within` another's memory."""
        with self.paused(), self.fake:
            if within is None:
                tensor = torch.empty_strided(sizes, strides, dtype=dtype, device="cpu")
            else:
                tensor = within[0].view(dtype).as_strided(sizes, strides, within[1]).detach()
        place = self._operand(tensor).place
        self.trace.born.pop(place, None)
        if weight:
            self.trace.weights.add(place)
        return tensor

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            with modes.without_overrides(), torch.inference_mode(False), torch.no_grad():
                yield
        finally:
            self._paused = before

    def opaque(self, name: str, args: Any, results: Any) -> None:
        """A call of an operator that this process does not have."""
        writes = self._operands(results)
        for operand in writes:
            self.trace.born[operand.place] = len(self.trace.steps)
        self._add(name, {}, self._operands(args), writes, frozenset())

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._paused or op.namespace in ("prim", "profiler"):
            return op(*args, **kwargs)
        if any(kind is not fakes.FakeTensor and has_parts(kind) for kind in types):
            return NotImplemented
        # Under inference mode, operators such as `linear` arrive whole.
        if op.namespace == "aten" and operators.is_composite(op):
            with self:
                return op.decompose(*args, **kwargs)
        reads = self._operands((args, kwargs))
        try:
            results = self.known.call(op, args, kwargs)
        except fakes.NEEDS_DATA:
            raise UnsupportedError(f"what follows {op} depends on the data in a tensor") from None
        self._note(op, args, kwargs, reads, results)
        return results

    def _note(self, op: Any, args: Any, kwargs: Any, reads: list[Operand], results: Any) -> None:
        name = op.overloadpacket.__name__
        schema = operators.arguments(op)
        arguments = dict(zip((argument.name for argument in schema), args)) | kwargs
        changed = [arguments.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write]
        old = {operand.place for operand in reads}
        writes = [operand for operand in self._operands(results) if operand.place not in old]
        if torch.Tag.inplace_view not in op.tags:
            writes += self._operands(changed)
        own = op.namespace == "aten"
        nothing = (own and name.startswith(_CHECKS + _ALLOCATIONS)) or name == "sized"
        if nothing or (own and not any(operand.numel for operand in writes)):
            self._views += 1
            return
        arguments = pytree.tree_map_only(torch.Tensor, self._operand, arguments)
        tags = frozenset(tag.name for tag in op.tags)
        self._add(name if own else f"{op.namespace}.{name}", arguments, reads, writes, tags)

    def _add(
        self, name: str, arguments: Any, reads: Any, writes: Any, tags: frozenset[str]
    ) -> None:
        if len(self.trace.steps) >= _MOST_STEPS:
            raise UnsupportedError(f"it runs more than {_MOST_STEPS:,} operators")
        self.trace.steps.append(Step(name, arguments, reads, writes, tags, self._views))
        self._views = 0

    def _operands(self, values: Any) -> list[Operand]:
        leaves = pytree.tree_leaves(flatten(values))
        return [self._operand(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def _operand(self, tensor: torch.Tensor) -> Operand:
        if tensor.layout != torch.strided or tensor.is_nested:
            raise UnsupportedError("sparse and nested tensors are not supported")
        storage, number, trace = tensor.untyped_storage(), storage_number(tensor), self.trace
        place = self._places.get(number)
        if place is None:
            place = self._places[number] = len(trace.sizes)
            trace.sizes.append(0)
            trace.born[place] = len(trace.steps)
            weakref.finalize(storage, self._freed, number).atexit = False
        # An `out=` argument grows.
        trace.sizes[place] = storage.nbytes()
        dtype = str(tensor.dtype).removeprefix("torch.")
        return Operand(place, tuple(tensor.shape), tensor.stride(), dtype, tensor.itemsize)

    def _freed(self, address: int) -> None:
        self.trace.died[self._places.pop(address)] = len(self.trace.steps)
