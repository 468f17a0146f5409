"""What a bundle says of its model, as data. docs/bundles.md describes the file."""

from __future__ import annotations

from typing import Annotated, Literal

from msgspec import Meta, Struct

from stoker._graph.expr import Expr
from stoker._graph.model import Tensor
from stoker._protocol.messages import Variant
from stoker._protocol.options import Value

Count = Annotated[int, Meta(ge=0, le=2**62)]


class _Data(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Leaf(_Data, tag="leaf", frozen=True):
    """One of the graph's inputs or outputs."""

    place: Count


class Fixed(_Data, tag="fixed", frozen=True):
    """A Python value that the graph was traced for, as `trees.spell` writes it."""

    kind: Literal["none", "bool", "int", "float", "str"]
    text: str


class Items(_Data, tag="items", frozen=True):
    kind: Literal["tuple", "list", "dict", "packed"]
    items: tuple[Tree, ...]
    keys: tuple[Fixed, ...] = ()


Tree = Leaf | Fixed | Items


class View(_Data, frozen=True):
    """A tensor within one of the file's entries. Offset and strides count elements."""

    entry: str
    dtype: str
    offset: Count
    sizes: tuple[Count, ...]
    strides: tuple[Count, ...]


class Alias(_Data, frozen=True):
    """An output that is an input or, with a layout, a view of it. The offset is from its start."""

    output: Count
    input: Count
    layout: Tensor | None = None


class Symbol(_Data, frozen=True):
    name: str
    least: int | None = None
    most: int | None = None


class Manifest(_Data, frozen=True):
    name: str
    # The names of the parameters that can be given by position, and each argument's structure.
    positional: tuple[str, ...]
    arguments: dict[str, Tree]
    results: Tree
    # The weight that each input of the graph is, if it is one, and those that `state_dict` lists.
    weights: tuple[str | None, ...]
    state: tuple[str, ...]
    mutated: tuple[Count, ...]
    aliases: tuple[Alias, ...]
    # The range of each of the graph's symbols, and what else the trace assumed of them.
    symbols: tuple[Symbol, ...]
    rules: tuple[Expr, ...]
    target: str
    options: dict[str, Value]
    variants: tuple[Variant, ...] = ()
