"""One graph's callable: native code where its guards hold, and the ATen graph elsewhere."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from stoker._errors import StokerError, describe
from stoker._graph import codec, model
from stoker._graph.model import Graph, Tensor
from stoker._runtime import forking, mkl, verify
from stoker._runtime.frozen import NotPrepared
from stoker._runtime.slot import Slot, Symbols
from stoker._settings import Settings
from stoker._targets import NativeError, Run

Uncompiled = Callable[[list[Any]], Sequence[Any]]


class Dispatcher:
    """Takes one list of inputs, as AOTAutograd calls a compiled graph."""

    def __init__(
        self,
        name: str,
        graph: Graph,
        constants: list[torch.Tensor],
        settings: Settings,
        uncompiled: Uncompiled,
    ) -> None:
        self.name, self.graph, self.constants, self.settings = name, graph, constants, settings
        # On the instance, because Dynamo's wrappers copy only that.
        self._boxed_call = True
        self.uncompiled = uncompiled
        self.encoded = codec.pack(graph)
        self.read_symbols = symbol_reader(graph)
        self.unverified = verify.CALLS if settings.verify else 0
        # Found at the first call, which gives the sizes to build for.
        self.slot: Slot | None = None

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        if self.constants:
            args += self.constants
        slot = self.slot or self.bind(args)
        symbols = self.read_symbols(args)
        run = slot.routes.get(symbols) or slot.route(symbols)
        if run is not None:
            try:
                if self.unverified:
                    return self._verified(slot, run, args)
                results = run(args)
            except NotPrepared:
                failure = None
            except NativeError as error:
                failure = error
            else:
                if results is not None:
                    slot.native_calls += 1
                    args.clear()
                    return results
                slot.fail("some calls have inputs of another layout or type than was traced")
                return self._eager(slot, args)
            if failure is not None:
                return self._after_error(slot, failure, args)
        elif self.settings.freezes:
            slot.offer({place: args[place] for place in self.weight_places})
        return self._eager(slot, args)

    @functools.cached_property
    def weight_places(self) -> list[int]:
        specs = enumerate(self.graph.inputs)
        return [at for at, spec in specs if isinstance(spec, Tensor) and spec.role != "argument"]

    def bind(self, args: list[Any]) -> Slot:
        forking.install()
        mkl.settle()
        gpu = ""
        if model.device_of(self.graph) == "cuda":
            device = next((a.device for a in args if torch.is_tensor(a) and a.is_cuda), None)
            gpu = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
        self.slot = Slot.shared(self.name, self.graph, self.encoded, self.settings, gpu)
        return self.slot

    def _eager(self, slot: Slot, args: list[Any]) -> Sequence[Any]:
        try:
            slot.count_eager()
            return self.uncompiled(args)
        finally:
            slot.after_eager_call()

    def _after_error(self, slot: Slot, error: NativeError, args: list[Any]) -> Sequence[Any]:
        """Eager's kernels raise the error that the caller expects, with its type and text."""
        slot.eager_calls += 1
        results = self.uncompiled(args)
        slot.set_aside(f"native code failed where eager did not: {describe(error)}")
        if model.mutated_inputs(self.graph):
            raise StokerError(f"{self.name} may have updated its inputs twice: {slot.reason}")
        if slot.strict:
            raise slot.refuse()
        return results

    def _verified(self, slot: Slot, run: Run, args: list[Any]) -> Sequence[Any]:
        results, difference = verify.compare(self.graph, run, self.uncompiled, args)
        self.unverified = max(self.unverified - 1, 0)
        if difference is None:
            slot.native_calls += 1
        else:
            slot.set_aside(f"verify found that native code differs: {difference}")
            slot.count_eager()
        return results


def symbol_reader(graph: Graph) -> Callable[[list[Any]], Symbols]:
    found = model.symbol_sources(graph)
    sources = [found[symbol] for symbol in range(len(graph.symbols))]
    if not sources:
        return lambda _: ()
    if len(sources) > 1 and all(what == "value" for _, what, _ in sources):
        return operator.itemgetter(*(place for place, _, _ in sources))
    return lambda args: tuple([_READ[what](args[place], dim) for place, what, dim in sources])


_READ: dict[str, Callable[[Any, int], int]] = {
    "value": lambda value, _: value,
    "size": torch.Tensor.size,
    "stride": torch.Tensor.stride,
    "offset": lambda tensor, _: tensor.storage_offset(),
}
