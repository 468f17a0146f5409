"""What AOTAutograd's wrapper would do around a graph, as data."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from stoker._errors import UnsupportedError
from stoker._native.gradients import Plan
from stoker._native.rerun import Recipe
from stoker._torch import aot, as_python, autograd, mistraced, symbols

_LAZY_VIEWS = ("aten._conj.default", "aten._neg_view.default")


def check(forward: fx.GraphModule, inputs: Sequence[Any], facts: aot.Facts) -> None:
    """Raises UnsupportedError if only AOTAutograd's own wrapper can run the graph."""
    views = set(facts.views.values())
    lazy_bits = any(str(node.target) in _LAZY_VIEWS for node in forward.graph.nodes)
    _refuse(
        (mistraced.found_in(forward), mistraced.REASON.removeprefix("it ")),
        (facts.has_effects, "has operators with side effects"),
        (len(values(forward)) != len(inputs), "writes to inputs that overlap"),
        (facts.reshapes_inputs, "changes an input's shape, or writes to one that has gradients"),
        (facts.changes_grad_mode, "changes the grad mode"),
        (
            views & facts.written or (views and lazy_bits),
            "returns a view of an input that it changes",
        ),
        (facts.returns_subclasses, "returns tensor subclasses"),
    )


def of_gradients(
    module: fx.GraphModule, forward: fx.GraphModule, backward: fx.GraphModule, facts: aot.Facts
) -> Plan:
    """`module` is Dynamo's graph. Raises UnsupportedError as `check` does."""
    found, given, inputs = aot.gradients(), values(backward), values(forward)
    results = _results(forward, "val")
    tangents = dict(zip(found.results, given[len(given) - len(found.results) :]))
    viewed = [(results[view], results[base]) for view, base in found.views.items()]
    viewed += [(results[view], inputs[base]) for view, base in facts.views.items()]
    hidden = {
        b: v for v, b in found.views.items() if b >= facts.outputs and v not in found.detached
    }
    traced = _results(module, "example_value")
    views = found.views.keys() | found.input_views.keys()
    own = {at: traced[at] for at in (*found.results, *views) if at < facts.outputs}
    below = autograd.ancestors(own | {b: autograd.base_of(traced[v]) for b, v in hidden.items()})
    later = sorted((at for at in tangents if below.get(at)), key=lambda at: len(below[at]))
    source = as_python.source_of(module)
    _refuse(
        (later and source is None, "has a higher-order operator, and computes with a result"),
        (_writes(backward), "writes to a tensor in its backward pass"),
        (
            found.unusual or len(given) != len(results) - found.first_saved + len(tangents),
            "saves more than tensors for its backward pass",
        ),
        (
            not all(inputs[base].is_contiguous() for base in found.input_views.values()),
            "returns a view of an input that has gradients and is not contiguous",
        ),
        (
            any(v.dtype != base.dtype or v.is_conj() or v.is_neg() for v, base in viewed),
            "has gradients, and returns a view that reads its memory in another way",
        ),
        (
            any(views & set(below.get(place, ())) for place in tangents),
            "has gradients, and computes with a view that it returns beside another",
        ),
    )
    device = "cuda" if any(getattr(each, "is_cuda", False) for each in inputs) else "cpu"
    operators = (node.target for node in forward.graph.nodes if node.op == "call_function")
    recipe = Recipe(
        source=source,
        written=sorted(facts.written | _writes(forward)),
        draws=any(map(_may_draw, operators)),
        device=device,
        autocast=torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None,
        views=hidden,
    )
    return Plan(
        outputs=facts.outputs,
        first_saved=found.first_saved,
        unchecked=found.unchecked,
        numbers=found.numbers,
        results={place: _memory_order(value) for place, value in tangents.items()},
        ancestors={place: below[place] for place in later},
        inputs=found.inputs,
        result_views=found.views,
        input_views=facts.views,
        returned=facts.returned,
        detached=found.detached,
        likely=frozenset([at for at, value in tangents.items() if not value.dim()] or tangents),
        recipe=recipe,
    )


def values(module: fx.GraphModule) -> list[Any]:
    """Its inputs, as they were traced."""
    return [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]


def _results(module: fx.GraphModule, field: str) -> list[Any]:
    given: Any = module.graph.output_node().args[0]
    return [node.meta.get(field) if isinstance(node, fx.Node) else node for node in given]


def _writes(module: fx.GraphModule) -> set[int]:
    inputs = {node: at for at, node in enumerate(module.graph.find_nodes(op="placeholder"))}
    copies = module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    return {inputs[node.args[0]] for node in copies if node.args[0] in inputs}


def _may_draw(operator: Any) -> bool:
    is_atens = getattr(operator, "namespace", "aten") == "aten"
    return not is_atens or torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())


def _memory_order(tensor: torch.Tensor) -> list[int]:
    return sorted(range(tensor.dim()), key=lambda dim: -symbols.guess(tensor.stride(dim)))


def _refuse(*refusals: tuple[object, str]) -> None:
    for refused, reason in refusals:
        if refused:
            raise UnsupportedError(f"it {reason}")
