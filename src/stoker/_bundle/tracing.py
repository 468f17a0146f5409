"""A model as a Graph, a manifest and named weights."""

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind
from torch.nn.utils.rnn import PackedSequence

from stoker._bundle import programs, trees
from stoker._bundle.manifest import Alias, Items, Leaf, Manifest, Symbol, Tree
from stoker._errors import StokerError, UnsupportedError, describe, require_tuple
from stoker._fx.encode import Encoder
from stoker._fx.sizes import from_sympy
from stoker._graph import model as graphs
from stoker._graph.expr import Apply, Expr, Sym
from stoker._graph.model import Graph
from stoker._settings import Settings
from stoker._torch import export, mistraced
from stoker._torch.symbols import expression
from stoker._torch.tensors import has_parts, pytree


@dataclasses.dataclass
class Traced:
    graph: Graph
    hints: tuple[int, ...]
    manifest: Manifest
    weights: dict[str, torch.Tensor]


def trace(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    shapes: Any,
    settings: Settings,
) -> Traced:
    require_tuple(args)
    module = programs.as_module(model)
    name = getattr(model, "__name__", type(module).__name__)
    try:
        with programs.traced(module, args, kwargs, shapes) as program:
            return _Tracer(program).result(name, module, (args, dict(kwargs)), shapes, settings)
    except StokerError:
        raise
    except Exception as error:
        raise UnsupportedError(f"{name} cannot be exported: {describe(error)}") from error


class _Tracer:
    def __init__(self, program: ExportedProgram) -> None:
        self.program = program
        self.specs = program.graph_signature.input_specs
        self.examples = [
            node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")
        ]
        # The program's inputs that the graph takes. It has every other one built in.
        self.taken = [at for at, value in enumerate(self.examples) if _is_variable(value)]
        results = program.graph.output_node().args[0]
        self.results = [r.meta.get("val") if isinstance(r, torch.fx.Node) else r for r in results]
        inputs = [self.examples[place] for place in self.taken]
        self.module, self.facts, self.shapes = export.functionalised(self._flat(), inputs)
        self.origins = [*map(self._origin, self.module.graph.find_nodes(op="placeholder"))]

    def _flat(self) -> torch.nn.Module:
        """The program as a function from its variable inputs to its variable results."""
        tracer = self

        class Flat(torch.nn.Module):
            def forward(self, *given: Any) -> Any:
                inputs = list(tracer.examples)
                for place, value in zip(tracer.taken, given):
                    inputs[place] = value
                results = torch.fx.Interpreter(tracer.program.graph_module).run(*inputs)
                return [result for result, old in zip(results, tracer.results) if _is_variable(old)]

        return Flat()

    def _origin(self, placeholder: torch.fx.Node) -> tuple[int, str]:
        """Which of the program's inputs an input of the graph is, and which part of it."""
        if origin := export.origin(placeholder):
            place, part = self.taken[origin[0]], origin[1]
            if not part or self.specs[place].kind != InputKind.USER_INPUT:
                return place, part
        raise UnsupportedError(
            "a bundle cannot take a tensor subclass, have operators with side effects, or write to"
            " a weight that shares memory with another"
        )

    def result(
        self, name: str, module: torch.nn.Module, call: Any, shapes: Any, settings: Settings
    ) -> Traced:
        names = {
            at: f"{self.specs[place].target}{part}"
            for at, (place, part) in enumerate(self.origins)
            if self.specs[place].kind != InputKind.USER_INPUT
        }
        if mistraced.found_in(self.module):
            raise UnsupportedError(f"{name} cannot be exported: {mistraced.REASON}")
        encoder = Encoder(self.module)
        graph = encoder.graph(names.keys())
        variables = sum(map(_is_variable, self.results))
        if self.facts.reshapes_inputs or len(graph.outputs) != variables:
            raise UnsupportedError("a bundle cannot resize an input or return a tensor subclass")
        state = dict(_plain(self.program.state_dict.items()))
        constants = {f"constant.{at}": value for at, value in enumerate(encoder.constants)}
        names |= dict(enumerate(constants, len(self.origins)))
        others = dict(_plain([*self.program.constants.items(), *constants.items()]))
        weights = state | {name: others[name] for name in names.values() if name not in state}
        if graphs.device_of(graph) != "cpu":
            raise UnsupportedError("a bundle holds a model for the CPU; move it there first")
        positional, arguments = self._arguments(module, *call)
        sizes = list(encoder.numbers)
        given = settings.given_tolerance
        tolerance = {} if given is None else {"tolerance": str(given)}
        manifest = Manifest(
            name=name,
            positional=positional,
            arguments=arguments,
            results=self._results(),
            weights=tuple(map(names.get, range(len(graph.inputs)))),
            state=tuple(state),
            mutated=tuple(sorted(graphs.mutated_inputs(graph))),
            aliases=tuple(self._aliases(encoder)),
            symbols=self._symbols(sizes, graph, shapes, module, call),
            rules=self._rules(encoder.numbers),
            target=settings.target,
            options=dict(settings.build) | tolerance,
        )
        return Traced(graph, tuple(map(self.shapes.at_hints, sizes)), manifest, weights)

    def _arguments(
        self, module: torch.nn.Module, args: Any, kwargs: Any
    ) -> tuple[tuple[str, ...], dict[str, Tree]]:
        places = {place: at for at, (place, _) in enumerate(self.origins)}
        own = [at for at, spec in enumerate(self.specs) if spec.kind == InputKind.USER_INPUT]
        leaves = [
            Leaf(places[at]) if at in places else trees.spell(value)
            for at, value in zip(own, pytree.tree_leaves((args, kwargs)), strict=True)
        ]
        by_position, by_name = _tree(pytree.tree_structure((args, kwargs)), leaves).items
        parameters = inspect.signature(module.forward).parameters.values()
        positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        positional += [f"args[{at}]" for at in range(len(args) - len(positional))]
        return tuple(positional), dict(
            [*zip(positional, by_position.items), *zip(kwargs, by_name.items)]
        )

    def _results(self) -> Tree:
        places = itertools.count()
        leaves = [Leaf(next(places)) if _is_variable(r) else trees.spell(r) for r in self.results]
        return _tree(self.program.call_spec.out_spec, leaves)  # type: ignore[no-any-return]

    def _aliases(self, encoder: Encoder) -> Iterator[Alias]:
        places = {place: at for at, (place, _) in enumerate(self.origins)}
        merged = list(dict.fromkeys(place for place, _ in self.origins))
        outputs: Any = self.module.graph.output_node().args[0]
        for at, given in sorted((self.facts.returned | self.facts.views).items()):
            source = merged[given]
            base, view = self.examples[source], outputs[at].meta["val"]
            if at in self.facts.returned:
                yield Alias(at, places[source])
                continue
            start = 0 if given in self.facts.written else base.storage_offset()
            layout = encoder.layout(view, offset=encoder.size(view.storage_offset() - start))
            known = None not in (*layout.sizes, *layout.strides, layout.offset)
            # Other views are left to the graph, which makes them of the input as it was.
            if known and view.dtype == base.dtype and not (view.is_conj() or view.is_neg()):
                yield Alias(at, places[source], layout)

    def _symbols(
        self, sizes: Sequence[Any], graph: Graph, shapes: Any, module: Any, call: Any
    ) -> tuple[Symbol, ...]:
        declared = self._declared(shapes, module, call)
        return tuple(
            Symbol(declared.get(size, f"size{number}"), *self.shapes.bounds(size))
            for number, size in enumerate(sizes)
        )

    def _declared(self, shapes: Any, module: Any, call: Any) -> dict[Any, str]:
        """The user's name for each size."""
        if not isinstance(shapes, dict | tuple | list):
            return {}
        # By identity of leaves, since the declaration may list arguments in another order.
        own = [e for e, s in zip(self.examples, self.specs) if s.kind == InputKind.USER_INPUT]
        examples = dict(zip(map(id, pytree.tree_leaves(call)), own))
        names = {}

        def note(value: torch.Tensor, dims: Any) -> None:
            listed = dims.items() if isinstance(dims, dict) else enumerate(dims or ())
            for dim, declared in listed:
                size = examples[id(value)].shape[dim]
                if isinstance(declared, Dim) and isinstance(size, torch.SymInt):
                    names[expression(size)] = declared.__name__

        export.with_declarations(note, shapes, module, *call)
        return names

    def _rules(self, numbers: Mapping[Any, int]) -> tuple[Expr, ...]:
        rules = [from_sympy(fact, numbers) for fact in self.shapes.still_assumed()]
        for size, number in numbers.items():
            # A declared size such as 2 * half, with no input of size half, is one symbol here.
            if not size.is_Symbol and len(size.free_symbols) == 1:
                [root] = size.free_symbols
                step, start = size.coeff(root), size.subs(root, 0)
                if size == step * root + start and step > 1:
                    rest = Apply("mod", (Sym(number), int(step)))
                    rules.append(Apply("eq", (rest, int(start % step))))
        return tuple(dict.fromkeys(rules))


def _is_variable(value: object) -> bool:
    return isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)


def _plain(tensors: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor by name, and a quantised one as the plain tensors that it is made of."""
    for name, tensor in tensors:
        if has_parts(tensor):
            parts = tensor.__tensor_flatten__()[0]
            yield from _plain((f"{name}.{part}", getattr(tensor, part)) for part in parts)
        elif not torch.is_tensor(tensor) or tensor.layout != torch.strided or not tensor.is_cpu:
            raise UnsupportedError(f"a bundle holds only dense tensors on the CPU, unlike {name}")
        else:
            yield name, tensor.detach()


def _name_of(key: Any) -> Any:
    return dataclasses.astuple(key)[0]


def _tree(spec: Any, leaves: Sequence[Tree]) -> Any:
    # Containers may look at what they hold, and none minds a tensor.
    markers = [torch.empty(0) for _ in leaves]
    found = dict(zip(map(id, markers), leaves))

    def describe(value: Any) -> Tree:
        if id(value) in found:
            return found[id(value)]
        if isinstance(value, tuple | list):
            kind: Any = "list" if isinstance(value, list) else "tuple"
            kind = "packed" if isinstance(value, PackedSequence) else kind
            return Items(kind, tuple(map(describe, value)))
        if not isinstance(value, Mapping):
            pairs, _ = pytree.tree_flatten_with_path(value, is_leaf=lambda item: item is not value)
            if not pairs or not pairs[0][0]:
                return trees.spell(value)
            value = {_name_of(path[0]): item for path, item in pairs}
        return Items("dict", tuple(map(describe, value.values())), tuple(map(trees.spell, value)))

    return describe(pytree.tree_unflatten(markers, spec))
