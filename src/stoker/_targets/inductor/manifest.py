"""What the client must know to call an artifact, as data."""

from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct

from stoker._fx import interpret
from stoker._graph.model import Arg, Node


class Site(Struct, frozen=True):
    """An operator that native code asks the client to run. Its refs number the values passed."""

    node: Node
    # Which leaves of the result go back, in order.
    picks: tuple[int, ...]
    # Whether an empty tensor goes back first, which orders this call before the next.
    token: bool


class Output(Struct, frozen=True, array_like=True):
    """Where one of the graph's outputs comes from."""

    kind: Literal["tensor", "item", "input", "literal"]
    index: int = 0
    literal: Arg = None


class Manifest(Struct, frozen=True):
    sites: tuple[Site, ...]
    outputs: tuple[Output, ...]
    # For each native output, whether eager gives it memory of its own.
    fresh: tuple[bool, ...]
    # The outputs that are a prompt's new caches, and the weights that only preparing reads.
    started: tuple[int, ...] = ()
    unread: tuple[int, ...] = ()


def arranger(manifest: Manifest) -> Callable[[list[Any], list[Any]], list[Any]] | None:
    """Makes the graph's outputs from the native ones. None where they are the same."""
    outputs = manifest.outputs
    if outputs == tuple(Output("tensor", place) for place in range(len(manifest.fresh))):
        return None
    plan = [(out.kind, out.index, interpret.reader(out.literal)(())) for out in outputs]

    def arrange(args: list[Any], results: list[Any]) -> list[Any]:
        return [
            results[index]
            if kind == "tensor"
            else args[index]
            if kind == "input"
            else results[index].item()
            if kind == "item"
            else literal
            for kind, index, literal in plan
        ]

    return arrange
