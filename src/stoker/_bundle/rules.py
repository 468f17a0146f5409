"""What a bundle's inputs must be, checked with errors that name the argument. Imports no torch."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from stoker._bundle import trees
from stoker._bundle.manifest import Manifest
from stoker._errors import FormatError, InputError
from stoker._graph import expr, model
from stoker._graph.expr import Apply, Expr, Sym
from stoker._graph.model import Graph, Int, Tensor


class Rules:
    def __init__(self, manifest: Manifest, graph: Graph) -> None:
        self.manifest, self.graph = manifest, graph
        arguments = manifest.arguments.items()
        self.paths = dict(leaf for name, tree in arguments for leaf in trees.leaves(tree, name))
        found = model.symbol_sources(graph)
        self._sources = [found[symbol] for symbol in range(len(graph.symbols))]
        self._names = [symbol.name for symbol in manifest.symbols]
        self._check_manifest()

    def symbols(self, inputs: Sequence[Any], tensor_type: type) -> tuple[int, ...]:
        """The values of the graph's symbols, if every argument keeps the rules."""
        for place, path in self.paths.items():
            _check_kind(inputs[place], self.graph.inputs[place], path, tensor_type)
        values = tuple(
            int(inputs[place] if what == "value" else inputs[place].shape[dim])
            for place, what, dim in self._sources
        )
        for number, (value, symbol) in enumerate(zip(values, self.manifest.symbols)):
            low = symbol.least is not None and value < symbol.least
            if low or (symbol.most is not None and value > symbol.most):
                bound = f"at least {symbol.least}" if low else f"at most {symbol.most}"
                raise InputError(
                    f"{self._source(number, values)}, but {symbol.name} must be {bound}"
                )
        for place in self.paths:
            spec, given = self.graph.inputs[place], inputs[place]
            pairs = zip(spec.sizes, given.shape) if isinstance(spec, Tensor) else ()
            for dim, (wanted, size) in enumerate(
                [(spec.value, given)] if isinstance(spec, Int) else pairs
            ):
                if wanted != size and expr.evaluate(wanted or 0, values) != size:
                    must = self._explained(wanted or 0, values)
                    raise InputError(f"{self._place(place, dim)} is {size}, but must be {must}")
        for rule in self.manifest.rules:
            if not expr.hold([rule], values):
                raise InputError(f"the sizes break the rule {self._explained(rule, values)}")
        return values

    def check_separate(self, inputs: Sequence[Any], overlap: Callable[[Any, Any], bool]) -> None:
        for place in self.manifest.mutated:
            # Weights were checked against each other when they were traced.
            for other in range(len(inputs)) if place in self.paths else self.paths:
                if other != place and overlap(inputs[place], inputs[other]):
                    a, b = (self.paths.get(at, "a weight") for at in (place, other))
                    raise InputError(f"{a} is written to, so it may not share memory with {b}")

    def _place(self, place: int, dim: int) -> str:
        path = self.paths[place]
        return (
            f"dimension {dim} of {path}" if isinstance(self.graph.inputs[place], Tensor) else path
        )

    def _source(self, symbol: int, values: Sequence[int]) -> str:
        place, _, dim = self._sources[symbol]
        return f"{self._place(place, dim)} is {values[symbol]}"

    def _explained(self, rule: Expr, values: Sequence[int]) -> str:
        facts = [
            f"{self._names[symbol]}: {self._source(symbol, values)}"
            for symbol in sorted(set(_symbols_in(rule)))
        ]
        return expr.spell(rule, self._names) + (f" ({'; '.join(facts)})" if facts else "")

    def _check_manifest(self) -> None:
        manifest, graph = self.manifest, self.graph
        inputs, outputs = range(len(graph.inputs)), range(len(graph.outputs))
        for rule in manifest.rules:
            expr.validate(rule, len(graph.symbols))
        if not (
            [not name for name in manifest.weights] == [at in self.paths for at in inputs]
            and all(place in inputs for place in self.paths)
            and all(place in outputs for place, _ in trees.leaves(manifest.results, ""))
            and all(a.output in outputs and a.input in inputs for a in manifest.aliases)
            and set(manifest.mutated) == model.mutated_inputs(graph)
            and len(manifest.symbols) == len(graph.symbols)
            and all(at in self.paths and what in ("value", "size") for at, what, _ in self._sources)
        ):
            raise FormatError("the manifest does not fit the graph")


def _check_kind(value: Any, spec: model.Input, path: str, tensor_type: type) -> None:
    if not isinstance(spec, Tensor):
        if type(value) is not int:
            raise InputError(f"{path} must be an int, not {type(value).__name__}")
        return
    if not isinstance(value, tensor_type):
        raise InputError(f"{path} must be a tensor, not {type(value).__name__}")
    tensor: Any = value
    for what, given, wanted in (
        ("dtype", str(tensor.dtype).removeprefix("torch."), spec.dtype),
        ("device", str(getattr(tensor, "device", "cpu")), spec.device),
        ("number of dimensions", tensor.ndim, len(spec.sizes)),
    ):
        if given != wanted:
            raise InputError(f"the {what} of {path} is {given}, but must be {wanted}")


def _symbols_in(rule: Expr) -> Iterator[int]:
    if isinstance(rule, Sym):
        yield rule.index
    for arg in rule.args if isinstance(rule, Apply) else ():
        yield from _symbols_in(arg)
