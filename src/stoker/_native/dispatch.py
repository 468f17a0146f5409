"""One graph's callable: native code where a variant holds, and the uncompiled graph elsewhere."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from stoker._background import openmp
from stoker._background.tasks import runner
from stoker._errors import StokerError, describe
from stoker._graph import model
from stoker._graph.model import Graph, Tensor
from stoker._log import failed
from stoker._native.frozen import NotPrepared
from stoker._native.variants import MAX_REMEMBERED, OTHER_LAYOUT, Symbols, Variants
from stoker._protocol import gpus
from stoker._report.ledger import Label
from stoker._settings import Settings
from stoker._supply.resolver import Resolver, resolver_for
from stoker._targets import NativeError
from stoker._torch import cuda
from stoker._torch.tensors import uncounted_writes

Uncompiled = Callable[[list[Any]], Sequence[Any]]
# Native code that fails this often in a row where eager does not is set aside.
_STRIKES = 3


class Dispatcher:
    """Takes one list of inputs, as AOTAutograd calls a compiled graph."""

    def __init__(
        self,
        label: Label,
        graph: Graph,
        constants: list[torch.Tensor],
        settings: Settings,
        uncompiled: Uncompiled,
        prepares: bool = False,
    ) -> None:
        """With `prepares`, a call waits for its weights to be prepared, whatever the policy."""
        self.prepares = prepares or settings.waits
        self.label, self.graph, self.constants, self.settings = label, graph, constants, settings
        self.name = label.name
        # On the instance, because Dynamo's wrappers copy only that.
        self._boxed_call = True
        self.uncompiled = uncompiled
        specs = graph.inputs[len(graph.inputs) - len(constants) :]
        # Those that the first call moves to its GPU.
        self._astray = [at for at, s in enumerate(specs) if getattr(s, "device", "") == "cuda"]
        self.read_symbols = symbol_reader(graph)
        # Found at the first call, which says what GPU it is for.
        self.variants: Variants | None = None
        # How often in a row native code has failed where eager did not.
        self._strikes = 0

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        results = self.native(args)
        if results is not None:
            return results
        try:
            self.resolver.row.count_eager()
            return self.uncompiled(args)
        finally:
            runner.start()

    def eagerly(self, args: list[Any]) -> Sequence[Any]:
        """For inputs that native code cannot take."""
        self.variants or self.bind(args)
        self.resolver.row.count_eager()
        return self.uncompiled([*args, *self._constants_for(args)])

    def native(self, args: list[Any]) -> Sequence[Any] | None:
        """The results, or None, with nothing run, if there is no native code for this call yet."""
        if self.constants:
            args += self._constants_for(args)
        variants = self.variants or self.bind(args)
        symbols = self.read_symbols(args)
        run = variants.table.routes.get(symbols)
        try:
            if run is None:
                return self._route(variants, symbols, args)
            results = run(args)
        except NotPrepared:
            return None
        except NativeError as error:
            failure = error
        else:
            if results is None:
                variants.row.fail("layout", OTHER_LAYOUT)
            else:
                variants.row.native_calls += 1
                self._strikes = 0
                args.clear()
            return results
        return self._after_error(variants, failure, args)

    def bind(self, args: Sequence[Any] = (), index: int | None = None) -> Variants:
        """For the GPU that the inputs are on, or else for that of this index."""
        openmp.settle()
        gpu = gpus.REHEARSAL * gpus.rehearsing
        if model.device_of(self.graph) == "cuda":
            indices = (a.device.index for a in args if torch.is_tensor(a) and a.is_cuda)
            gpu = str(gpus.Gpu(*cuda.facts(next(indices, index))))
        return self._use(resolver_for(self.label, self.graph, self.settings, gpu))

    def _constants_for(self, args: Sequence[Any]) -> list[torch.Tensor]:
        if astray := self._astray:
            gpu = next((a.device for a in args if torch.is_tensor(a) and a.is_cuda), "cuda")
            given = enumerate(self.constants)
            with torch.inference_mode(False):
                self.constants = [each.to(gpu) if at in astray else each for at, each in given]
            self._astray = []
        return self.constants

    def _use(self, resolver: Resolver) -> Variants:
        while resolver.successor:
            resolver = resolver.successor
        resolver.users.add(self)
        self.resolver, self.variants = resolver, resolver.variants
        return self.variants

    @functools.cached_property
    def weight_places(self) -> list[int]:
        specs = enumerate(self.graph.inputs)
        return [at for at, spec in specs if isinstance(spec, Tensor) and spec.role != "argument"]

    def _route(self, variants: Variants, symbols: Symbols, args: list[Any]) -> Sequence[Any] | None:
        """The first call of these sizes since the table was swapped, and any without code."""
        resolver = self.resolver
        if resolver.successor or variants is not resolver.variants:
            return self._route(self._use(resolver), symbols, args)
        resolver.find(symbols, wait=self.settings.policy == "sync")
        table, checker = variants.table, resolver.checker
        loaded = table.serving(symbols)
        if loaded is None:
            if self.settings.freezes:
                variants.offer({place: args[place] for place in self.weight_places})
            if (symbols, None) in resolver.downloads:
                checker.expect(symbols, args)
            return None
        if symbols in loaded.slow:
            return None
        runner.start()
        if loaded.trials:
            # A check reads the results, which nobody may do while the user records a CUDA graph.
            if resolver.parts.gpu.startswith("sm_") and torch.cuda.is_current_stream_capturing():
                return None
            return checker.trial(loaded, symbols, args, self.uncompiled, self.prepares)
        if len(table.routes) >= MAX_REMEMBERED:
            table.routes.clear()
        table.routes[symbols] = loaded.run(symbols, self.prepares, checker.sampler(loaded, symbols))
        del args[len(args) - len(self.constants) :]
        return self.native(args)

    def _after_error(
        self, variants: Variants, error: NativeError, args: list[Any]
    ) -> Sequence[Any]:
        """Eager's kernels raise the error that the caller expects, with its type and text."""
        row = variants.row
        row.eager_calls += 1
        results = self.uncompiled(args)
        reason = f"native code failed where eager did not: {describe(error)}"
        self._strikes += not error.lacked_memory
        if self._strikes >= _STRIKES:
            variants.set_aside(reason)
        else:
            failed(
                f"{row.key} failed", f"a call of {self.name} ran uncompiled: {reason}", row.where
            )
        if model.mutated_inputs(self.graph):
            raise StokerError(f"{self.name} may have updated its inputs twice: {reason}")
        row.enforce()
        return results


class Interpreted(Dispatcher):
    """Runs its graph uncompiled, and asks for nothing."""

    def native(self, args: list[Any]) -> Sequence[Any]:
        with uncounted_writes(args[at] for at in model.mutated_inputs(self.graph)):
            return self.uncompiled([*args, *self.constants])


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
