"""Holding Dynamo to what it replays exactly. All that is on none of these lists is a graph break.

Dynamo runs a call's Python once, on stand-ins. What remains is a graph, and bytecode that rebuilds
the results and repeats the changes to objects. `tests/trace/test_python.py` tries each entry.
"""

import collections
import contextlib
import functools
import itertools
import operator
import sys
import types
from collections.abc import Iterator
from typing import Any, NoReturn
from unittest import mock

import torch
from torch._dynamo import exc, polyfills, utils, variables
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.source import AttrSource, GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import base, builder, functions, higher_order_ops
from torch.autograd import forward_ad

from stoker._torch import modes, tensors, versions
from stoker._torch.dynamo import breaks, encoders, handlers
from stoker._torch.guards import conditions, identity, lookups
from stoker._torch.patches import Patch, applied, patching

# Containers of the caller's whose changes are replayed. So are attributes, cells and globals.
_CHANGED = (list, dict, collections.OrderedDict, collections.defaultdict, collections.deque)
# Python's own types that can be rebuilt as a result. So can torch's, and classes written in Python.
_REBUILT: tuple[type, ...] = (
    *_CHANGED,
    *(object, type, types.NoneType, types.EllipsisType, types.NotImplementedType, types.ModuleType),
    *(bool, int, float, complex, str, bytes, tuple, set, frozenset, slice, range, types.CellType),
    *(types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.CodeType),
    *(functools.partial, types.SimpleNamespace, types.MappingProxyType),
    *(type({}.keys()), type({}.values()), type({}.items())),
)
# numpy's functions that are computed while tracing, where they give one number from Python's own.
_NUMPY = ("ceil", "cos", "exp", "floor", "log", "log2", "log10", "power", "prod", "sin", "sqrt")
_SETTINGS = {
    # Otherwise an `assert` becomes an operator, which raises RuntimeError.
    "rewrite_assert_with_torch_assert": False,
    # Each of these would let a change go unnoticed: a hook, a default, or a thawed parameter.
    "skip_nnmodule_hook_guards": False,
    "skip_guards_on_constant_func_defaults": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
}
# The names by which code can tell whether gradients are on.
_ABOUT_GRADIENTS = {"is_grad_enabled", "inference_mode", "requires_grad", "grad_fn"}
_IMMUTABLE_TYPE = 1 << 8
_EXISTING = (base.ValueMutationExisting, base.AttributeMutationExisting)
_CONTAINERS = (variables.ListVariable, variables.ConstDictVariable, variables.SetVariable)
_IN_PLACE = (
    operator.iadd,
    operator.imul,
    operator.ior,
    operator.iand,
    operator.isub,
    operator.ixor,
)


def _refuse(what: str) -> NoReturn:
    exc.unimplemented(gb_type=breaks.OURS + what, context="", explanation="", hints=[])


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """For the tracing of one frame, and the building of its guards."""
    state = _State()
    items = property(_in_hash_order, lambda variable, new: vars(variable).update(items=new))
    with (
        torch._dynamo.config.patch(_SETTINGS),
        mock.patch.object(variables.SetVariable, "items", items, create=True),
        applied(
            Patch(owner, (name,), functools.partial(_around, hook))
            for owner, name, hook in (
                (OutputGraph, "create_proxy", _operator),
                (OutputGraph, "remove_node", _unless_indexing),
                (OutputGraph, "init_ambient_guards", _guard_orders),
                (variables.NumpyVariable, "call_function", _numpy),
                (SideEffects, "get_variable_cls", _instantiate),
                (variables.BuiltinVariable, "call_function", state.operate),
                (PyCodegen, "__call__", _rebuild),
                (InstructionTranslatorBase, "inline_user_function_return", _inline),
                (variables.AutogradFunctionVariable, "call_apply", _apply),
                (higher_order_ops.AutogradFunctionApplyVariable, "trace_backward_graph", _backward),
                (variables.UserFunctionVariable, "bind_args", _bind),
                (builder.VariableBuilder, "_wrap", _wrap),
                (builder.SourcelessBuilder, "create", state.copy),
                (SideEffects, "mutation", state.change),
                (SideEffects, "store_attr", state.store),
                (functions.WrapperUserFunctionVariable, "call_function", state.cached),
            )
        ),
        applied([_default_text, _default_fields]),
    ):
        yield


@patching(base.VariableTracker, "tp_repr_impl", when=versions.since(14))
def _default_text(_: Any) -> Any:
    """Dynamo writes "0x..." for every address, so that all objects of a class would read alike."""
    return lambda *_: _refuse("the text of an object's address")


@patching(variables.UserDefinedClassVariable, "call_function", when=not versions.since(13))
def _default_fields(stock: Any) -> Any:
    """Dynamo takes a named tuple's defaults from a copy that Python never reads, unguarded."""

    def call(kind: Any, frame: Any, args: Any, kwargs: Any) -> Any:
        is_named_tuple = issubclass(kind.value, tuple) and hasattr(kind.value, "_field_defaults")
        if is_named_tuple and len(args) + len(kwargs) < len(kind.value._fields):
            _refuse(f"a default of the named tuple `{kind.value.__name__}`")
        return stock(kind, frame, args, kwargs)

    return call


def _built_in_type(variable: Any) -> type:
    """Its class, or the first base of that which is written in C."""
    return next(kind for kind in variable.python_type().__mro__ if kind.__flags__ & _IMMUTABLE_TYPE)  # type: ignore[no-any-return]


def _unless_indexing(remove: Any, output: Any, node: torch.fx.Node) -> None:
    """An unused `x[index]` may still be out of range."""
    given = (each.meta.get("example_value") for each in node.all_input_nodes)
    if node.target is not operator.getitem or sum(map(torch.is_tensor, given)) < 2:
        remove(output, node)


def _around(hook: Any, stock: Any) -> Any:
    return lambda *args, **kwargs: hook(stock, *args, **kwargs)


def _operator(stock: Any, output: Any, kind: str, target: Any, *args: Any, **kwargs: Any) -> Any:
    if kind.startswith("call_") and any(map(handlers.catches, output._current_tx)):
        _refuse("an operator whose error a `try` or `with` may catch")
    if target is torch._assert_async and target.__name__ not in output.current_tx.f_code.co_names:
        _refuse("`torch._assert` on a tensor's value")
    if isinstance(target, utils.numpy_method_wrapper | utils.numpy_operator_wrapper):
        arrays = [each.node.meta["example_value"] for each in args[0] if hasattr(each, "node")]
        wide = all(getattr(each, "dtype", torch.float64) is torch.float64 for each in arrays)
        if not wide or isinstance(target, utils.numpy_method_wrapper):
            _refuse(f"numpy's `{target.__name__.removeprefix('wrapped_')}`")
    return stock(output, kind, target, *args, **kwargs)


def _rebuild(stock: Any, writer: Any, value: Any, *args: Any, **kwargs: Any) -> None:
    if issubclass(type(value), base.VariableTracker) and value.source is None:
        with contextlib.suppress(NotImplementedError):
            kind = _built_in_type(value)
            known = kind.__module__.partition(".")[0] in ("torch", "numpy", "typing")
            if not (known or kind in _REBUILT or issubclass(kind, BaseException)):
                _refuse(f"a `{kind.__name__}` that outlives the traced code")
    stock(writer, value, *args, **kwargs)


def _inline(stock: Any, frame: Any, function: Any, args: Any, *rest: Any, **kwargs: Any) -> Any:
    code = function.get_code()
    if code is polyfills.foreach_lerp_inplace.__code__:
        written, ends = ({*map(_storage, each.unpack_var_sequence(frame))} for each in args[:2])
        if written & ends:
            _refuse("a `_foreach_lerp_` towards tensors that it writes to")
    if code is encoders.STOCK.__code__ and frame.f_code is not encoders.forward.__code__:
        # So that a saved trace guards against this method being patched.
        frame.output.tracing_context.traced_code.append(code)
        function = variables.UserFunctionVariable(encoders.forward)  # type: ignore[arg-type]
    return stock(frame, function, args, *rest, **kwargs)


def _storage(variable: Any) -> int:
    return tensors.storage_number(variable.as_proxy().node.meta["example_value"])


def _apply(stock: Any, *args: Any) -> Any:
    """Dynamo would follow the function's `forward`, and differentiate or batch that."""
    if forward_ad._current_level >= 0 or modes.in_transform():
        _refuse("an `autograd.Function` in forward mode or within a transform of torch.func")
    return stock(*args)


def _backward(stock: Any, variable: Any, frame: Any, *args: Any) -> Any:
    """Dynamo traces a hand-written backward with gradients off. A double backward runs it with
    them on, so it must not depend on that."""
    what = "a hand-written `backward` that applies a function or depends on the grad mode"

    @patching(variables.GradModeVariable, "create")
    def modes_of_its_own(create: Any) -> Any:
        return lambda at, *args, **kw: create(at, *args, **kw) if at is frame else _refuse(what)

    @patching(variables.AutogradFunctionVariable, "call_apply")
    def functions_of_its_own(_: Any) -> Any:
        return lambda *_: _refuse(what)

    entered = frame.output.tracing_context.traced_code
    earlier = len(entered)
    with applied([modes_of_its_own, functions_of_its_own]):
        traced = stock(variable, frame, *args)
    if any(_ABOUT_GRADIENTS.intersection(code.co_names) for code in entered[earlier:]):
        _refuse(what)
    return traced


def _bind(stock: Any, variable: Any, frame: Any, *args: Any) -> Any:
    """Dynamo guards the code of a function, but not that of a method."""
    source = variable.get_source()
    if source is not None and not identity.is_dynamos(variable.fn):
        with contextlib.suppress(Exception):
            if lookups.resolved(frame.output, source) is variable.fn:
                install_guard(source.make_guard(GuardBuilder.CLOSURE_MATCH))
    return stock(variable, frame, *args)


def _wrap(stock: Any, maker: Any, value: Any) -> Any:
    """Dynamo overlooks a deque's bound, and guards no default factory."""
    if issubclass(type(value), collections.deque):
        if value.maxlen is not None:
            _refuse("a `deque` with a `maxlen`")
        install_guard(AttrSource(maker.source, "maxlen").make_guard(GuardBuilder.CONSTANT_MATCH))
    elif issubclass(type(value), collections.defaultdict):
        factory = AttrSource(maker.source, "default_factory")
        install_guard(factory.make_guard(GuardBuilder.CLOSURE_MATCH))
    return stock(maker, value)


def _instantiate(stock: Any, effects: Any, kind: type) -> Any:
    if hasattr(kind, "__del__") or issubclass(kind, set):
        _refuse(f"a new `{kind.__name__}`, which has a `__del__` or is a set,")
    return stock(effects, kind)


def _guard_keys(output: Any, variable: Any) -> None:
    """The replay of a change may empty a dictionary and fill it again, with the traced keys."""
    real = lookups.resolved(output, variable.source)
    variable.install_dict_keys_match_guard()
    variable.should_reconstruct_all |= isinstance(real, collections.OrderedDict)
    # Beside a guard on the order, torch's C++ checks no attribute, such as the default factory.
    if variable.should_reconstruct_all or not isinstance(real, collections.defaultdict):
        output.guard_on_key_order.add(variable.source)


def _guard_orders(stock: Any, output: Any) -> None:
    """Dynamo guards the places of keys in the underlying dict, which `move_to_end` leaves."""

    def orders(guards: Any, _: Any) -> None:
        for source in sorted(output.guard_on_key_order, key=lambda source: source.name):
            value, name = lookups.resolved(output, source), source.name
            if isinstance(value, collections.OrderedDict) and len(value) > 1:
                keys = f"map([*dict.keys({name})].__getitem__, {conditions.dict_order(value)})"
                check = [f"[*{name}] == [*{keys}]"]
                guards.add_python_lambda_leaf_guard_to_root(check, check)

    stock(output)
    output.guards.add(GlobalStateSource().make_guard(orders))


def _in_hash_order(variable: Any) -> Any:
    """The items of a set. Dynamo keeps one that it made in the order in which they came."""
    items = vars(variable)["items"]
    if variable.source is None and variable.python_type() is set:
        keys = {vars(key.vt.unwrap()).get("value"): key for key in items}
        if all(isinstance(number, int | float) for number in keys):
            ordered = [keys[number] for number in set(iter(keys))]
            if ordered != list(items):
                items = variable.items = {key: items[key] for key in ordered}
    return items


def _numpy(_: Any, variable: Any, frame: Any, args: Any, kwargs: Any) -> Any:
    """torch's imitation of numpy has other types, other rounding and another random stream."""
    name = variable.value.__name__
    if name in _NUMPY and "random" not in str(getattr(variable.value, "__module__", "")):
        with contextlib.suppress(NotImplementedError, ValueError):
            found = variable.value(*map(_real, args))
            if not kwargs and found.dtype.name in ("float64", "int64") and not found.shape:
                return variables.ConstantVariable.create(found.item())
    _refuse(f"numpy's `{name}`")


class _State:
    """Follows the changes that the traced code makes to objects that were there before."""

    def __init__(self) -> None:
        self.changes = 0
        # Containers that Dynamo has no path to, so that it works on copies, by their variables.
        self.copied: dict[Any, Any] = {}

    def copy(self, stock: Any, frame: Any, value: Any) -> Any:
        if not issubclass(type(value), (*_CHANGED, set)):
            return stock(frame, value)
        if value in frame.output.side_effects:
            return frame.output.side_effects[value]
        variable = stock(frame, value)
        self.copied[variable] = value
        return variable

    def change(self, stock: Any, effects: Any, variable: Any) -> None:
        self._allow(effects, variable)
        stock(effects, variable)

    def operate(self, stock: Any, builtin: Any, frame: Any, args: Any, kwargs: Any) -> Any:
        """Where Dynamo cannot follow `+=` and its like, it applies them to a copy."""
        if builtin.fn in _IN_PLACE and isinstance(args[0].realize(), _CONTAINERS):
            if builtin.fn is operator.imul and args[0].python_type() is list:
                _refuse("`*=` on a list")
            self._allow(frame.output.side_effects, args[0].realize())
        return stock(builtin, frame, args, kwargs)

    def _allow(self, effects: Any, variable: Any) -> None:
        held = effects.id_to_variable
        if self._is_shared(variable) or (
            variable.source and any(held.get(id(real)) is variable for real in self.copied.values())
        ):
            _refuse("a change to a container that Dynamo has no path to")
        if isinstance(variable.mutation_type, _EXISTING):
            self.changes += 1
            if (kind := _built_in_type(variable)) not in _CHANGED:
                _refuse(f"a change to a `{kind.__name__}`")
            if isinstance(variable, variables.ConstDictVariable) and variable.source:
                _guard_keys(effects.output_graph_weakref(), variable)

    def _is_shared(self, variable: Any) -> bool:
        """Dynamo builds its own temporary lists in the same way, and by now only we hold those."""
        alone = {variable: []}  # type: ignore[var-annotated]
        return variable in self.copied and (
            sys.getrefcount(self.copied[variable]) > sys.getrefcount(alone[variable])
        )

    def store(
        self, stock: Any, effects: Any, variable: Any, name: str, *rest: Any, **kw: Any
    ) -> None:
        if isinstance(variable.mutation_type, base.AttributeMutationExisting):
            self.changes += 1
            if isinstance(variable, functions.BaseUserFunctionVariable):
                _refuse("a change to a function's attribute")
            earlier = effects.store_attr_mutations.get(variable, {}).get(name)
            if type(earlier) is variables.DeletedVariable and name != "cell_contents":
                _refuse("an attribute that is deleted and set again")
        stock(effects, variable, name, *rest, **kw)

    def cached(self, stock: Any, variable: Any, frame: Any, args: Any, kwargs: Any) -> Any:
        """Dynamo follows the function behind an `lru_cache` as if there were no cache. That is
        exact if the function does nothing but compute the constant that the cache has."""
        wrapper, output = variable.wrapper_obj, frame.output
        vouched = getattr(functions, "is_lru_cache_wrapper_trace_without_warning_allowed", None)
        if (
            not hasattr(wrapper, "cache_info")
            or identity.is_fixed(wrapper.__wrapped__)
            or (vouched and vouched(wrapper))
        ):
            return stock(variable, frame, args, kwargs)
        before = self.changes, len(output.graph.nodes), len(output.random_calls)
        result = stock(variable, frame, args, kwargs)
        if before == (self.changes, len(output.graph.nodes), len(output.random_calls)):
            with contextlib.suppress(NotImplementedError):
                given = map(_real, itertools.chain(variable.self_args(), args))
                named = {name: _real(each) for name, each in kwargs.items()}
                value = result.as_python_constant()
                fixed = identity.is_literal(value) or isinstance(value, type | types.ModuleType)
                if fixed and repr(wrapper(*given, **named)) == repr(value):
                    return result
        _refuse(f"the cached function `{wrapper.__name__}`")


def _real(variable: Any) -> Any:
    if isinstance(variable, variables.SymNodeVariable):
        return variable.evaluate_expr()
    is_object = isinstance(variable, variables.UserDefinedObjectVariable) and variable.source
    return variable.value if is_object else variable.as_python_constant()
