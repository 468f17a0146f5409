"""Writing what a trace assumes as Python, by finding a way to each object that it is about."""

import enum
import functools
import itertools
import re
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import fx

from stoker._errors import UnsupportedError, describe
from stoker._torch.guards import conditions, identity
from stoker._torch.guards.pins import Pins
from stoker._torch.guards.reads import Assumption, Reads
from stoker._torch.guards.writer import Writer
from stoker._torch.tensors import pytree

_MAX_STEPS = 4
# How `operator.iadd`, say, leads to `__iadd__`, `__add__` and `__radd__`.
_SIDES = (("", ""), ("r", ""), ("", "i"), ("r", "i"))
_LIBRARIES = ("torch", "_operator", "operator", "math", "builtins", "einops")


def refuse_unguarded_code(module: fx.GraphModule, casts: bool) -> None:
    """Python that only AOTAutograd runs could be edited without any guard noticing. `casts` says
    whether autocast is on anywhere in the graph."""
    for part in module.modules():
        if not isinstance(part, fx.GraphModule) or [*part.parameters(), *part.buffers()]:
            raise UnsupportedError("its graph holds a module or a tensor by value")
        for node in part.graph.nodes:
            target = getattr(node.target, "default", node.target)
            if node.op == "get_attr" and torch.is_tensor(getattr(part, node.target, None)):
                raise UnsupportedError("its graph holds a tensor by value")
            if isinstance(target, torch._ops.OpOverload):
                unseen = target.namespace != "aten" and _runs_registered_code(target, node, casts)
            else:
                package = str(getattr(target, "__module__", "")).partition(".")[0]
                unseen = isinstance(target, types.FunctionType) and package not in _LIBRARIES
            if unseen:
                raise UnsupportedError(f"Dynamo does not guard the code of {node.target}")


def _runs_registered_code(op: Any, node: fx.Node, casts: bool) -> bool:
    """A custom operator's decomposition, autocast rule or backward becomes part of the graph."""
    keys = ["CompositeImplicitAutograd", *["AutocastCPU", "AutocastCUDA"] * casts]
    if any(op.has_kernel_for_dispatch_key(getattr(torch._C.DispatchKey, key)) for key in keys):
        return True
    results = pytree.tree_leaves(node.meta.get("example_value"))
    return op.namespace != "stoker" and any(torch.is_tensor(r) and r.requires_grad for r in results)


def assume_unpatched(module: fx.GraphModule, reads: Reads) -> None:
    """The graph names torch's functions and methods, and AOTAutograd runs whatever has those names
    by then, as it does for all that they call."""
    operators = {name for name in dir(torch.Tensor) if re.fullmatch("__[a-z]+__", name)}
    everywhere = range(len(conditions.TORCH_NAMESPACES))
    wanted: set[tuple[int, str]] = set()

    def follow(function: Any) -> None:
        if code := getattr(function, "__code__", None):
            wanted.update(itertools.product(everywhere, code.co_names))
            wanted.update((0, name) for name in operators)

    for part in module.modules():
        for node in part.graph.nodes:  # type: ignore[union-attr]
            if node.op == "call_method":
                wanted.add((0, node.target))
            elif node.op == "call_function":
                name = getattr(node.target, "__name__", "")
                stem = name.strip("_")
                wanted.update((0, f"__{side}{stem.removeprefix(cut)}__") for side, cut in _SIDES)
                if getattr(node.target, "__module__", "") != "_operator":
                    wanted.update(itertools.product(everywhere, [name]))
                    follow(node.target)
    seen: set[tuple[int, str]] = set()
    found = []
    while wanted := wanted - seen:
        seen.add(read := wanted.pop())
        owner, name = conditions.TORCH_NAMESPACES[read[0]], read[1]
        value = conditions.member(owner, name) if owner is torch.Tensor else vars(owner).get(name)
        if callable(value) and not isinstance(value, type):
            found.append(read)
            if not identity.is_fixed(value):
                reads.keep_local(f"{owner.__name__}.{name} is patched with code of your own")
            elif not _is_python_only(name):
                follow(value)
    reads.assume("torch_members({})", tuple(sorted(found)), what="torch's own functions")


def _is_python_only(name: str) -> bool:
    return name in ("__repr__", "__deepcopy__", "__reduce_ex__", "__format__", "__dlpack__")


def assume_usual_calls(writer: Writer, reads: Reads) -> None:
    """Dynamo goes straight to a module's `forward` where it finds torch's own call."""
    kinds = [kind for kind in writer.objects if isinstance(kind, type)]
    for kind in (kind for kind in kinds if issubclass(kind, torch.nn.Module)):
        for name in ("__call__", "_call_impl", "__getattr__"):
            reads.assume(f"member({{}}, {name!r})", kind, what=f"the call of {kind.__qualname__}")


class Locator:
    """Expressions that give the same object in another process, once the guards have held."""

    def __init__(self, writer: Writer, reads: Reads, evaluate: Callable[..., Any]) -> None:
        self.writer, self.reads, self.evaluate = writer, reads, evaluate
        self.known = {id(value): f"K[{place}]" for place, value in enumerate(writer.objects)}
        self._frontier, self._steps = list(writer.objects), 0

    def written(self) -> dict[str, bytes]:
        """Adds guards, and gives the fingerprints of the expressions that pins can stand for."""
        found: dict[str, bytes] = {}
        waiting = [a for a in self.reads.assumptions.values() if not self._is_guarded(a)]
        # An object may be found only through another assumption's value, or through a closure.
        while waiting:
            count, waiting = len(waiting), [a for a in waiting if not self._write(a, found)]
            if len(waiting) == count and not self._search():
                what = waiting[0].what
                self.reads.keep_local(f"it reads {what}, which another process cannot look up")
                break
        return found

    def _is_guarded(self, assumption: Assumption) -> bool:
        return assumption.form == "{}" and id(assumption.objects[0]) in self.known

    def _write(self, assumption: Assumption, found: dict[str, bytes]) -> bool:
        paths = [self._path(value) for value in assumption.objects]
        if None in paths:
            return False
        expression = assumption.form.format(*paths)
        try:
            value = self.evaluate(expression)
            if _can_pin(assumption.form, expression) and self._is_pinned(expression):
                found[expression] = identity.fingerprint(value)
            else:
                about = ("value", expression, "")
                self.writer.lines.require(self.writer.unchanged(expression, value), about)
        except Exception as error:
            self.reads.keep_local(f"it reads {assumption.what}, but {describe(error)}")
        else:
            if _can_pin(assumption.form, "") or assumption.form.startswith("{}("):
                self._learn([(expression, value)])
        return True

    def _is_pinned(self, expression: str) -> bool:
        """Not if it is made anew at each read, as a bound method is."""
        self.evaluate(expression, dict(zip(conditions.PINNING, conditions.pinning(pins := Pins()))))
        return pins.hold()

    def _path(self, value: Any) -> str | None:
        if id(value) in self.known:
            return self.known[id(value)]
        if identity.is_literal(value):
            return self.writer.constant(value)
        if isinstance(value, enum.Enum) and (kind := self._path(type(value))):
            return f"{kind}({self._path(value.value)})"
        if found := identity.importable(value):
            module, names = found
            return ".".join((self.writer.module(module), *names))
        if path := self.reads.paths.get(id(value)):
            try:
                if self.evaluate(path) is value:
                    self.writer.note_globals(path)
                    return path
            except Exception:
                # Dynamo's paths may use helpers of its own.
                return None
        return None

    def _learn(self, found: Iterable[tuple[str, Any]]) -> None:
        for path, value in found:
            if id(value) not in self.known and not identity.is_literal(value):
                self.known[id(value)] = path
                self._frontier.append(value)

    def _search(self) -> bool:
        """Look one step further from the objects that are known. False once that is hopeless."""
        self._steps += 1
        frontier, self._frontier = self._frontier, []
        for value in frontier:
            self._learn(_neighbours(self.known[id(value)], value))
        return self._steps <= _MAX_STEPS


def _can_pin(form: str, expression: str) -> bool:
    """What is reached from the call may be another object at each call."""
    return (form == "{}" or form.startswith(conditions.PINNING)) and "L[" not in expression


def _neighbours(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    yield f"type({path})", type(value)
    if isinstance(value, type):
        for place, base in enumerate(value.__mro__):
            yield f"{path}.__mro__[{place}]", base
        if not identity.is_fixed(value):
            yield from ((f"vars({path})[{name!r}]", item) for name, item in vars(value).items())
    elif isinstance(value, types.FunctionType):
        yield f"behaviour({path})", conditions.behaviour(value)
    elif type(value) in (tuple, list):
        yield from ((f"{path}[{place}]", item) for place, item in enumerate(value))
    elif type(value) in (dict, types.MappingProxyType):
        keys = filter(lambda key: type(key) in (str, int), value)
        yield from ((f"{path}[{key!r}]", value[key]) for key in keys)
    elif isinstance(value, property | staticmethod | classmethod | functools.cached_property):
        names = (name for name in ("fget", "fset", "__func__", "func") if hasattr(value, name))
        yield from ((f"{path}.{name}", getattr(value, name)) for name in names)
    elif identity.is_plain_instance(value) and hasattr(value, "__dict__"):
        yield f"vars({path})", vars(value)
