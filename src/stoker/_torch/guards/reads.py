"""What Dynamo reads of the process while it traces, where its guards would not notice a change.

Dynamo's guards are meant for one process. A value reaches traced code as a constant of the code, a
global, a default, a closure's cell, an attribute, an item or the result of a call. Each of those
ways is watched here, and each read is one of three things: equal in every process by the lists
below, an assumption that is checked, or a reason to keep the trace in its own process.
"""

import abc
import contextlib
import functools
import importlib.metadata
import importlib.util
import inspect
import operator
import os
import re
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._dynamo import exc, symbolic_convert, variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import is_from_skip_guard_source
from torch._dynamo.variables import base, functions, user_defined
from torch._dynamo.variables import torch as torch_variables

from stoker._torch import patches, versions
from stoker._torch.guards import identity

# The kinds of Dynamo's variables whose reads are all watched. Any other keeps a trace local.
# They are torch 2.13's, then those that only older versions have, and then those of newer ones.
# The bare VariableTracker stands for an `object()`.
_KNOWN = frozenset(
    """Constant Set OrderedSet Frozenset DictKeySet ConstDict NNModuleHooksDict DunderDict
    MappingProxy DictKeys DictValues DictItems UserDefinedClass UserDefinedExceptionClass
    UserDefinedObject FrozenDataClass UserDefinedExceptionObject Inspect UserDefinedConstant
    UserDefinedDict OrderedDict DefaultDict UserDefinedSet UserDefinedList UserDefinedTuple
    NamedTuple StructSequence MutableMapping RemovableHandle Tensor NumpyNdarray UnspecializedPython
    FakeItem SymNode AutogradFunctionContext Super FrameSummary Traceback Exception Unknown
    DelayGraphBreak Cell NewGlobal AutogradFunction Lambda GetAttr PythonModule Typing Numpy Null
    Deleted StringFormat Object Debugging IgnoredFunction LoggingLogger ConstantLike NumpyDType
    WeakRef UnspecializedNNModule UnspecializedBuiltinNNModule GenericContextWrapping GradMode
    InferenceMode TorchFunctionDisable AutocastMode NullContext CatchWarningsCtxManager
    ProfilerContext ProfilerRecordFunctionContext RecordFunction SDPAKernel WithEnterFunction
    WithExitFunction DynamoConfigPatch ErrorOnGraphBreak FxTracebackAnnotate PreserveVersionContext
    DisabledSavedTensorsHooks GradInplaceRequiresGradCtxManager JvpIncrementNestingCtxManager
    GradIncrementNestingCtxManager VmapIncrementNestingCtxManager SetFwdGradEnabledContextManager
    DualLevelContextManager FunctorchHigherOrder FunctionalCall TorchFunctionModeStack UserFunction
    InspectSignature UserMethod WrappedUserMethod WrappedUserFunction CollectionsNamedTupleFunction
    PyTreeGetNodeTypeFunction PyTreeTreeIsLeafFunction TreeMapOnlyFunction LocalGeneratorFunction
    FunctionDecoratedByContextlibContextManager NestedUserFunction WrappedNestedUserFunction
    WrapperUserFunction WrapperUserMethod LocalGeneratorObject SkipFunction WrappedSkipFunction
    ContextlibContextManagerLocalGeneratorObject FunctoolsPartial PolyfilledFunction SysFunction
    WrapperDescriptor MethodWrapper MethodDescriptor BoundBuiltinMethod ClassMethodDescriptor
    StaticMethod ClassMethod MemberDescriptor GetSetDescriptor Property TupleGetter CondHigherOrder
    WhileLoopHigherOrder CheckpointHigherOrder WrapHigherOrder AutogradFunctionApply Itertools
    RepeatIterator CountIterator Zip Map Filter DictIterator DictKeysIterator DictValuesIterator
    DictItemsIterator SetIterator ListIterator TupleIterator RangeIterator Range List Deque Tuple
    Size Slice LazyVariableTracker LazyConstant Builtin DictBuiltin IterBuiltin GetAttrBuiltin
    HasAttrBuiltin SetAttrBuiltin ListBuiltin TorchCtxManagerClass TorchInGraphFunction
    DispatchKeySet FakeId

    Enum UserDefinedEnumClass FunctoolsWraps BuiltinMethod TorchVersion ObjectIterator

    StopIteration AttributeError NameError CallMethod Sentinel Chain ZipLongest DequeIterator
    DequeReverseIterator ComputedLazyConstant UserDefinedDeque Descriptor ClassAttrClassMethod
    ListReverseIterator UserDefinedOrderedDict UserDefinedDefaultDict SimpleNamespace IntConstant
    BoolConstant FloatConstant ComplexConstant StrConstant BytesConstant NoneConstant
    EllipsisConstant WrappedMethodDescriptor FunctionWrapper LruCacheWrapper IntBuiltin FloatBuiltin
    ComplexBuiltin BoolBuiltin StrBuiltin BytesBuiltin TupleBuiltin SetBuiltin FrozenSetBuiltin
    UserDefinedInt UserDefinedFloat UserDefinedStr Frame VariableTracker""".split()  # noqa: SIM905
)
# Functions whose results depend on their arguments alone, or on state that Dynamo guards.
_PURE_MODULES = frozenset(
    """builtins math cmath operator _operator itertools functools _functools re _struct
    numpy torch.nn.modules.utils torch.nn._reduction torch.fx.experimental.symbolic_shapes
    torch._prims_common torch.overrides torch.jit""".split()  # noqa: SIM905
)
_PURE_FUNCTIONS = {
    *torch_variables.tracing_state_functions(),
    *(torch.promote_types, torch.result_type, torch.can_cast, torch.broadcast_shapes),
    *(torch.is_tensor, torch.sym_max, torch.sym_min, torch.sym_int, torch.sym_float, torch.sym_not),
    *(torch.is_grad_enabled, torch.get_default_dtype, torch.are_deterministic_algorithms_enabled),
    *(torch._C._is_torch_function_enabled, torch._C._is_torch_function_mode_enabled),
    *(torch._C._is_torch_function_all_disabled, torch._C._len_torch_function_stack),
    *(torch._C._has_torch_function, torch._C._has_torch_function_unary),
    torch._C._has_torch_function_variadic,
}
# torch's functions that only report, so that a check may call them too.
_REPORTS = re.compile(r"(^|_)(is|get|are|has|can|current)_|_enabled$|_count$")
_ABOUT_GPUS = re.compile(r"torch\.(cuda|accelerator|backends\.cudnn|_C\._(cuda|accelerator))")
_ADDRESS = re.compile(r" at 0x[0-9a-f]{6}")
_FOLDING_CALLS = (
    *(variables.TorchInGraphFunctionVariable, variables.SkipFunctionVariable),
    *(variables.NumpyVariable, variables.PolyfilledFunctionVariable),
)
# Builtins that only move values about, or compare them for equality.
_STRUCTURAL = {
    *(operator.getitem, operator.setitem, operator.delitem, operator.contains, operator.not_),
    *(operator.eq, operator.ne, operator.is_, operator.is_not),
    *(bool, dict, isinstance, iter, len, list, next, set, tuple, type),
    *(getattr, setattr, hasattr, delattr),
}
_USES_ID = "it uses the value of id(), which differs in every process"
# Where Dynamo's variables keep the object that they stand for.
_FIELDS = ("value", "fn", "fn_cls", "wrapper_obj", "descriptor")
# What a variable raises when it does not know its type or value.
_NO_ANSWER = (NotImplementedError, exc.Unsupported)
_UNREAL = object()


class Assumption(NamedTuple):
    """A Python expression, in which each `{}` stands for one of the objects."""

    form: str
    objects: tuple[Any, ...]
    # For the user, if an object cannot be found again in another process.
    what: str


class Reads:
    def __init__(self) -> None:
        self.assumptions: dict[tuple[Any, ...], Assumption] = {}
        # Why the trace holds only in this process.
        self.local: str | None = None
        # Dynamo's paths to objects, by their ids.
        self.paths: dict[int, str] = {}
        self.addresses: set[int] = set()
        # The name by which the traced code asked about GPUs.
        self.about_gpus: str | None = None
        # The names of the environment's variables that it read.
        self.environment: list[str] = []
        self._variables: list[Any] = []

    def assume(self, form: str, *objects: Any, what: str) -> None:
        self.assumptions[form, *map(id, objects)] = Assumption(form, objects, what)

    def keep_local(self, reason: str) -> None:
        self.local = self.local or reason

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        every, since = _kinds(base.VariableTracker), versions.since
        builtins = [kind for kind in every if kind.__name__.endswith("BuiltinVariable")]
        sets = _kinds(variables.SetVariable, variables.FrozensetVariable)
        objects = [user_defined.UserDefinedObjectVariable]
        watches: list[tuple[Sequence[Any], str, Callable[..., None]]] = [
            ([base.VariableTracker], "__init__", lambda v, *_, **__: self._variables.append(v)),
            (every, "tp_getattro_impl" if since(14) else "var_getattr", self._attribute),
            (every * since(16), "lookup_tp_getset_member", self._slot),
            (every, "call_obj_hasattr", self._presence),
            (every, "call_method", self._method),
            (every * since(13), "tp_repr_impl" if since(14) else "repr_impl", self._text),
            (_kinds(*_FOLDING_CALLS), "call_function", self._call),
            (builtins, "call_function", self._builtin),
            ([variables.UserFunctionVariable], "bind_args", self._inlined),
            ([variables.FrozensetVariable], "unpack_var_sequence", self._order),
            (sets * since(13), "tp_iter_impl", self._order),
            (objects, "call_tree_map_branch", self._node),
            (objects * since(12), "call_tree_map_with_path_branch", self._node),
            ([symbolic_convert.InliningInstructionTranslator], "_load_global", self._global),
            ([functions], "invoke_and_store_as_constant", self._constant_call),
        ]
        with contextlib.ExitStack() as stack:
            for owners, name, observer in watches:
                # One that inherits the method is watched through its base, if that is watched.
                for owner in owners:
                    if name not in vars(owner) and set(owner.__mro__[1:]).intersection(owners):
                        continue
                    stack.enter_context(watch(owner, name, observer))
            yield
        for variable in self._variables:
            self._value(variable)

    def _value(self, variable: Any) -> None:
        """An object that Dynamo holds without a path to guard it by."""
        kind = type(variable).__name__.removesuffix("Variable")
        if kind not in _KNOWN:
            self.keep_local(f"it uses what Dynamo calls a {kind}, which may differ elsewhere")
        if kind != "Enum" and not issubclass(type(variable), user_defined.UserDefinedVariable):
            return
        value = variable.value
        owner = value if isinstance(value, type) else type(value)
        if not identity.is_fixed(owner):
            self.assume("{}", owner, what=f"the class {owner.__qualname__}")
        if value is owner or _is_guarded(variable) or identity.is_fixed(value):
            return
        if self._real(variable) is not _UNREAL:
            self.assume("{}", value, what=f"a {owner.__qualname__}")

    def _real(self, variable: Any) -> Any:
        """The object behind a variable, unless the traced code made it or it cannot change."""
        if isinstance(variable.mutation_type, base.AttributeMutationNew):
            return _UNREAL
        value = next((vars(variable)[name] for name in _FIELDS if name in vars(variable)), _UNREAL)
        # These never change, and came from a pure call or from a read that is assumed.
        if isinstance(value, tuple | torch.finfo | torch.iinfo | re.Pattern | re.Match):
            return _UNREAL
        if value is os.environ or identity.is_literal(value) or identity.is_dynamos(value):
            return _UNREAL
        if variable.source is not None and value is not _UNREAL:
            self.paths.setdefault(id(value), variable.source.name)
        return value

    def _attribute(self, variable: Any, frame: Any, name: str, *, result: Any) -> None:
        # The class is guarded or assumed, and a dictionary with a path guards its own reads.
        if name == "__class__" or (name == "__dict__" and _is_guarded(variable)):
            return
        unguarded = result is not None and not _is_guarded(result)
        self._member(variable, name, unguarded, always=unguarded or result is None)
        _guard_unhidden(variable, frame, name)
        if result is not None and not unguarded and re.fullmatch(r"_global_\w+_hooks", name):
            # Dynamo asks whether there are hooks for all modules, and does not guard the answer.
            install_guard(result.source.make_guard(GuardBuilder.SEQUENCE_LENGTH))

    def _slot(self, variable: Any, name: str, *, result: Any) -> None:
        """An attribute that the type's C code gives, such as a function's defaults."""
        if result is not None and name not in ("__class__", "__dict__"):
            self._member(variable, name, whole=not _is_guarded(variable), always=True)

    def _presence(self, variable: Any, _: Any, name: str, *, result: Any) -> None:
        self._member(variable, name, whole=False, always=True)

    def _method(self, variable: Any, _: Any, name: str, *args: Any, result: Any, **kw: Any) -> None:
        if name == "__subclasses__" and not _is_guarded(variable):
            self.keep_local("it lists the subclasses of a class")
        if issubclass(type(variable), variables.ConstantVariable):
            self._computed_with(variable, *args[0])
        self._member(variable, name, whole=False, always=False)

    def _member(self, variable: Any, name: str, whole: bool, always: bool) -> None:
        """Dynamo guards what it finds through a path, but not always what it fails to find."""
        form, what = f"{'member' if whole else 'outline'}({{}}, {_quoted(name)})", f"`{name}`"
        with contextlib.suppress(*_NO_ANSWER):
            for kind in _searched(variable):
                if kind.__flags__ & identity.HEAP_TYPE and not identity.is_dynamos(kind):
                    self.assume(form, kind, what=f"{what} of the class {kind.__qualname__}")
        holder = self._real(variable)
        is_instance = isinstance(variable, user_defined.UserDefinedObjectVariable)
        if holder is _UNREAL or (is_instance and _is_guarded(variable)):
            return
        if isinstance(holder, type):
            if holder.__flags__ & identity.HEAP_TYPE:
                self.assume(form, holder, what=f"{what} of the class {holder.__qualname__}")
        elif always and (isinstance(holder, types.ModuleType) or not identity.is_fixed(holder)):
            self.assume(form, holder, what=f"{what} of a {type(holder).__qualname__}")

    def _global(self, frame: Any, instruction: Any, *, result: Any) -> None:
        name, module = instruction.argval, identity.module_of(frame.f_globals)
        if module is None or identity.is_dynamos(module):
            return
        what = f"`{name}` of {module.__name__}"
        if name not in frame.f_globals:
            # Dynamo goes on to the builtins, and does not guard against a global of that name.
            if not identity.is_fixed(module):
                self.assume(f"{_quoted(name)} in vars({{}})", module, what=what)
        elif not _is_guarded(frame.stack[-1]) and frame.f_globals[name] is not os.environ:
            self.assume(f"member({{}}, {_quoted(name)})", module, what=what)

    def _inlined(self, variable: Any, _: Any, args: Any, kwargs: Any, *, result: Any) -> None:
        function = variable.fn
        self._note_gpus(function)
        if function.__qualname__.startswith("_Environ."):
            if function.__name__ == "__getitem__" and args[-1].is_python_constant():
                self.environment.append(args[-1].as_python_constant())
                name = _quoted(self.environment[-1])
                if "CUDA_VISIBLE_DEVICES" in name:
                    self.about_gpus = "CUDA_VISIBLE_DEVICES"
                self.assume(f"environ.get({name})", what=name)
            else:
                self.keep_local("it reads or changes the environment as a whole")
        elif not identity.is_fixed(function) and not _is_path(variable.get_source()):
            what = f"the function {function.__qualname__}"
            self.assume("behaviour({})", function, what=what)

    def _call(self, variable: Any, _: Any, args: Any, kwargs: Any, *, result: Any) -> None:
        """A function that Dynamo calls itself, and does not follow or put in the graph."""
        function = getattr(variable, "fn", None) or variable.value
        given = [*args, *kwargs.values()]
        self._computed_with(*given)
        self._note_gpus(function)
        tensors = (variables.TensorVariable, variables.SymNodeVariable)
        if result is None or any(issubclass(type(v), tensors) for v in _leaves([result, *given])):
            return
        if function in _PURE_FUNCTIONS or getattr(function, "__module__", None) in _PURE_MODULES:
            return
        # Dynamo's stand-ins for the standard library are followed like any code, or are pure.
        if hasattr(variable, "traceable_fn") and identity.is_fixed(function):
            return
        name = getattr(function, "__name__", "a function")
        finds = function in (importlib.util.find_spec, importlib.metadata.version)
        if finds or (identity.is_fixed(function) and _REPORTS.search(name)):
            self._real(variable)
            self._repeat(function, args, kwargs)
        elif not (identity.is_dynamos(function) or result.is_constant_none()):
            self.keep_local(f"it calls {name}, whose result may differ elsewhere")

    def _note_gpus(self, function: Any) -> None:
        name = f"{getattr(function, '__module__', '')}.{getattr(function, '__name__', '')}"
        if _ABOUT_GPUS.match(name):
            self.about_gpus = name

    def _constant_call(self, _: Any, function: Any, *rest: Any, result: Any) -> None:
        # Dynamo looks through a cache, which is what has the name and what eager calls.
        named: Any = getattr(function, "__globals__", {}).get(function.__name__)
        is_cached = hasattr(named, "cache_info") and named.__wrapped__ is function
        self._repeat(named if is_cached else function, rest[1], rest[2])

    def _repeat(self, function: Any, args: Any, kwargs: Any) -> None:
        what = f"the result of {function.__name__}"
        if all(arg.is_python_constant() for arg in (*args, *kwargs.values())):
            values = [arg.as_python_constant() for arg in (*args, *kwargs.values())]
            names = ["{}"] * len(args) + [f"**{{{{{_quoted(name)}: {{}}}}}}" for name in kwargs]
            self.assume(f"{{}}({', '.join(names)})", function, *values, what=what)
        else:
            self.keep_local(f"it takes {what} as a constant")

    def _builtin(self, variable: Any, frame: Any, args: Any, kwargs: Any, *, result: Any) -> None:
        function = variable.as_python_constant()
        self._text(variable, result=result)
        if function not in _STRUCTURAL:
            self._computed_with(*args, *kwargs.values())
        if result is not None and function is id:
            self.addresses.add(result.value)
        elif result is not None and function is hash:
            # Python and torch hash only to tell objects apart.
            if type(vars(args[0].realize()).get("value")) is not int and not identity.is_fixed(
                frame.f_code
            ):
                self.keep_local("it uses hash(), which differs in every process")
        elif function is dir and args:
            self.keep_local("it lists an object's attributes with dir()")
        elif function is isinstance or function is issubclass:
            with contextlib.suppress(*_NO_ANSWER):
                own = args[0].python_type if function is isinstance else args[0].as_python_constant
                self._registered(own(), args[1].as_python_constant())

    def _computed_with(self, *given: Any) -> None:
        """An `id` may tell objects apart, as a key or by `==`. Its value may not matter."""
        if self.addresses and any(
            type(value := vars(each).get("value")) is int and value in self.addresses
            for each in _leaves(given)
        ):
            self.keep_local(_USES_ID)

    def note_output(self, text: str) -> None:
        """The graph, the guards or the bytecode's constants, none of which may hold an `id`."""
        if self.addresses.intersection(map(int, re.findall(r"\d{6,20}", text))):
            self.keep_local(_USES_ID)

    def _registered(self, kind: Any, parents: Any) -> None:
        """A class can be registered with an abstract one, and a metaclass can answer anything."""
        if isinstance(parents, tuple | types.UnionType):
            for parent in parents if isinstance(parents, tuple) else parents.__args__:
                self._registered(kind, parent)
        elif isinstance(parents, type) and parents not in getattr(kind, "__mro__", ()):
            check: Any = type(parents).__instancecheck__
            if identity.is_fixed(kind) and identity.is_fixed(parents):
                return
            if check is abc.ABCMeta.__instancecheck__:
                what = f"whether {kind.__qualname__} is a {parents.__qualname__}"
                self.assume("issubclass({}, {})", kind, parents, what=what)
            elif not identity.is_fixed(check):
                self.keep_local(f"it asks {parents.__qualname__}'s own test for instances")

    def _text(self, *_: Any, result: Any) -> None:
        text = vars(result).get("value") if result is not None else None
        if isinstance(text, str) and _ADDRESS.search(text):
            self.keep_local("it uses the text of an object's address")

    def _order(self, variable: Any, *_: Any, result: Any) -> None:
        """Dynamo guards the order of a set with a path, and keeps its own for one that it made."""
        items = variable.items if isinstance(variable, variables.FrozensetVariable) else ()
        if len(items) > 1 and any(type(vars(item.vt).get("value")) is not int for item in items):
            self.keep_local("it goes through a frozenset, whose order differs in every process")

    def _node(self, variable: Any, *_: Any, result: Any) -> None:
        kind = variable.python_type()
        what = f"whether {kind.__qualname__} is a pytree"
        self.assume("{} in torch.utils._pytree.SUPPORTED_NODES", kind, what=what)


def watch(owner: Any, name: str, observer: Callable[..., None]) -> Any:
    return patches.watching(owner, name, observer, (exc.ObservedException, NotImplementedError))


def _guard_unhidden(variable: Any, frame: Any, name: str) -> None:
    """An instance's own dictionary would hide what its class or its `__getattr__` gave."""
    if not isinstance(variable, user_defined.UserDefinedObjectVariable) or not _is_guarded(
        variable
    ):
        return
    value, effects = variable.value, frame.output.side_effects
    if (
        type(value).__dictoffset__
        and name not in object.__getattribute__(value, "__dict__")
        and not hasattr(type(inspect.getattr_static(type(value), name, None)), "__set__")
        and not effects.has_pending_mutation_of_attr(variable, name)
    ):
        absent = functools.partial(GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr=name)
        install_guard(variable.make_guard(absent))


def _kinds(*roots: type) -> list[type]:
    found = [kind for root in roots for kind in (root, *_kinds(*root.__subclasses__()))]
    return [kind for kind in dict.fromkeys(found) if "Lazy" not in kind.__name__]


def _searched(variable: Any) -> Sequence[type]:
    """The classes in which a lookup of the variable's attributes may start."""
    if type(variable) is not variables.SuperVariable:
        return [variable.python_type()]
    instance: Any = variable.objvar
    own = instance.python_type()
    return list((instance.as_python_constant() if issubclass(own, type) else own).__mro__[1:])


def _is_path(source: Any) -> bool:
    return source is not None and not is_from_skip_guard_source(source)


def _is_guarded(variable: Any) -> bool:
    # Asking a lazy variable for its class would make Dynamo guard it.
    return _is_path(variable.source) and type(variable) is not variables.GetAttrVariable


def _leaves(given: Iterable[Any]) -> Iterator[Any]:
    """The variables that have been used, with the contents of containers in their place."""
    for each in (variable.unwrap() for variable in given if variable.is_realized()):
        items = vars(each).get("items")
        if isinstance(items, dict):
            yield from _leaves([*(key.vt for key in items), *items.values()])
        elif isinstance(items, list):
            yield from _leaves(items)
        else:
            yield each


def _quoted(text: object) -> str:
    return repr(text).replace("{", "{{").replace("}", "}}")
