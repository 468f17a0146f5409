"""Nested arguments and results, by the structure that a manifest records. Imports no torch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from stoker._bundle.manifest import Fixed, Items, Leaf, Manifest, Tree
from stoker._errors import FormatError, InputError, UnsupportedError

_READERS: dict[str, Callable[[str], Any]] = {
    "none": lambda _: None,
    "bool": lambda text: text == "True",
    "int": int,
    "float": float,
    "str": str,
}


def spell(value: object) -> Fixed:
    """As text, because JSON has no NaN and does not tell 1.0 from 1."""
    kind: Any = "none" if value is None else type(value).__name__
    if kind not in _READERS:
        raise UnsupportedError(f"a bundle cannot take or return a {kind}")
    return Fixed(kind, str(value))


def value_of(fixed: Fixed) -> Any:
    try:
        return _READERS[fixed.kind](fixed.text)
    except ValueError:
        raise FormatError(f"{fixed.text!r:.80} is not a valid {fixed.kind}") from None


def leaves(tree: Tree, path: str) -> Iterator[tuple[int, str]]:
    """Each place in the tree, with the way to it as a user would write it."""
    if isinstance(tree, Leaf):
        yield tree.place, path
    elif isinstance(tree, Items):
        for key, item in zip(_keys(tree), tree.items, strict=True):
            yield from leaves(item, f"{path}[{key!r}]")
    else:
        value_of(tree)


def bind(
    manifest: Manifest, args: Sequence[Any], kwargs: Mapping[str, Any], inputs: list[Any]
) -> None:
    """Put a call's tensors and ints into their places among the graph's inputs."""
    given = dict(zip(manifest.positional, args)) | dict(kwargs)
    if len(given) != len(args) + len(kwargs) or given.keys() != manifest.arguments.keys():
        got = [f"{len(args)} by position"] * bool(args) + list(kwargs)
        wanted = {
            n: None for n in (*manifest.positional, *manifest.arguments) if n in manifest.arguments
        }
        raise InputError(
            f"{manifest.name} takes the arguments ({', '.join(wanted)}), but got ({', '.join(got)})"
        )
    for name, tree in manifest.arguments.items():
        _fill(tree, given[name], name, inputs)


def _fill(tree: Tree, value: Any, path: str, inputs: list[Any]) -> None:
    if isinstance(tree, Leaf):
        inputs[tree.place] = value
    elif isinstance(tree, Fixed):
        expected = value_of(tree)
        if type(value) is not type(expected) or str(value) != tree.text:
            raise InputError(f"{path} is {value!r:.80}, but the bundle is for {expected!r:.80}")
    else:
        keys = _keys(tree)
        if tree.kind != "dict":
            if not isinstance(value, tuple | list) or len(value) != len(keys):
                raise InputError(f"{path} must be a tuple or list of {len(keys)}")
        else:
            value = value if isinstance(value, Mapping) else getattr(value, "__dict__", None)
            if value is None or set(value) != set(keys):
                raise InputError(f"{path} must be a dict with the keys {list(keys)}")
        for key, item in zip(keys, tree.items):
            _fill(item, value[key], f"{path}[{key!r}]", inputs)


def build(tree: Tree, outputs: Sequence[Any], packed: Callable[[list[Any]], Any]) -> Any:
    """`packed` makes a PackedSequence of its four fields."""
    if isinstance(tree, Leaf):
        return outputs[tree.place]
    if isinstance(tree, Fixed):
        return value_of(tree)
    items = [build(item, outputs, packed) for item in tree.items]
    if tree.kind == "dict":
        return dict(zip(_keys(tree), items))
    return items if tree.kind == "list" else packed(items) if tree.kind == "packed" else (*items,)


def _keys(tree: Items) -> Sequence[Any]:
    return [value_of(key) for key in tree.keys] if tree.kind == "dict" else range(len(tree.items))
