"""Dynamo's guards as one Python function that another process can run.

Each recorded check is written out as a line of Python. One that is not known here makes the trace
unsaveable, so no guard is dropped.
"""

import builtins
import contextlib
import dis
import inspect
import math
import re
import types
from collections.abc import Mapping
from typing import Any

import torch

from stoker._errors import CallerOnlyError, UnsupportedError
from stoker._torch.guards import causes, conditions, identity, lookups
from stoker._torch.guards.lines import Lines
from stoker._torch.guards.recording import Recording, Value
from stoker._torch.modules import COMPILED_CALL

_C: Any = torch._C
# In these, {0} is the parent's value and {1} is the accessor's key.
_ACCESSORS = {
    "getattr_manager": "getattr({0}, {1})",
    "generic_getattr_manager": "attribute({0}, {1})",
    "get_generic_dict_manager": "attribute({0}, '__dict__')",
    "dict_getitem_manager": "{0}[{1}]",
    "getitem_manager": "{0}[{1}]",
    "list_getitem_manager": "list.__getitem__({0}, {1})",
    "tuple_getitem_manager": "tuple.__getitem__({0}, {1})",
    "set_getitem_manager": "list({0})[{1}]",
    "get_key_manager": "list(dict.keys({0}))[{1}]",
    "get_value_manager": "list(dict.values({0}))[{1}]",
    "type_manager": "type({0})",
    "type_dict_manager": "referents({0}.__dict__)[0]",
    "type_mro_manager": "{0}.__mro__",
    "code_manager": "{0}.__code__",
    "closure_manager": "{0}.__closure__",
    "func_defaults_manager": "{0}.__defaults__",
    "func_kwdefaults_manager": "{0}.__kwdefaults__",
    "grad_manager": "{0}.grad",
    "weakref_call_manager": "{0}()",
    "call_function_no_args_manager": "{0}()",
}
# Dynamo's lambda accessors, by the names that their code uses.
_LAMBDAS = {
    ("torch", "_as_tensor_fullprec"): "___as_tensor({0})",
    ("item",): "{0}.item()",
    ("_fields",): "{0}._fields",
    ("int",): "int({0})",
    ("dataclass_fields",): "__import__('dataclasses').fields({0})",
}
_NO_HOOKS = "torch._C._autograd._top_saved_tensors_default_hooks(True) is None"
# In these, {0} is the value and {1} is the guard's first argument.
_LEAVES = {
    "add_true_match_guard": "{0} is True",
    "add_false_match_guard": "{0} is False",
    "add_none_match_guard": "{0} is None",
    "add_not_none_guard": "{0} is not None",
    "add_float_is_nan_guard": "type({0}) is float and {0} != {0}",
    "add_complex_is_nan_guard": "type({0}) is complex and {0} != {0}",
    "add_length_check_guard": "len({0}) == {1}",
    "add_dict_length_check_guard": "len({0}) == {1}",
    "add_no_hasattr_guard": "not hasattr({0}, {1})",
    "add_dual_level_match_guard": "torch.autograd.forward_ad._current_level == {1}",
    "add_fake_tensor_match_guard": "torch._C._is_fake_tensor({0}) == {1}",
    "add_autograd_saved_tensors_hooks_guard": _NO_HOOKS,
    "add_dynamic_indices_guard": "getattr({0}, '_dynamo_dynamic_indices', set()) <= {1}",
}
# Dynamo's lambda guards, by a pattern for their text. In these, {1} is the pattern's group.
_CHECKS = {
    r".*top_saved_tensors_hooks ids == (None)": _NO_HOOKS,
    r".*_get_current_annotation\(\) == (None)": "not torch.fx.traceback._get_current_annotation()",
    r"___cow_tensor_matches\(.*, (True|False)\)": "torch._C._is_cow_tensor({0}) is {1}",
    r"___has_no_tangent(\(.*\))": "torch.autograd.forward_ad._current_level < 0",
}
_ABOUT_MODES = ("text", "a mode of torch's, or a hook for saved tensors, differs", None)
_ABOUT_ALIASES = ("text", "one tensor came in two places that had a tensor each", None)
_IS_EMPTY = ("add_dict_length_check_guard", 0)
_SIZE_OF = re.compile(r"\bL(?:\['\w+'\]|\[\d+\]|\.\w+)+(?=\.(?:size|stride)\(\))")
_LOCALS = ("args", "kwargs", "function")


class Writer:
    """Writes the lines of the guards, and collects what they refer to."""

    def __init__(
        self, recording: Recording, traced_code: set[types.CodeType], found: lookups.Lookups
    ) -> None:
        self.recording, self.traced_code, self.lookups = recording, traced_code, found
        self.lines = Lines()
        self.reads_threads = any("get_num_threads" in code.co_names for code in traced_code)
        self.constants: list[Any] = []
        # What the guards hold by identity, and the fingerprint of each.
        self.objects: list[Any] = []
        self.fingerprints: list[bytes] = []
        # Globals of the traced frame that the checks read, and other modules that they name.
        self.globals: set[str] = set()
        self.modules: set[str] = set()
        self._places: dict[int, int] = {}
        self._classes: set[type] = set()
        self._tensors: list[tuple[str, conditions.TensorSpec, str]] = []
        # The variable of each tensor, by its path.
        self._variables: dict[str, str] = {}
        self._any_strides: Mapping[str, torch.Tensor] = {}
        self._in_model = False

    def write(self, extra: list[str], any_strides: Mapping[str, torch.Tensor]) -> None:
        """`any_strides` has the tensors whose strides do not matter, by their paths."""
        root, self._any_strides = self.recording.root, any_strides
        for condition in extra:
            self.lines.require(condition)
        self._leaves(root)
        # Arguments go first, because most often they are what tells two traces apart.
        self._group([value for value in root.children if _is_argument(value)])
        for expression in self.recording.expressions:
            path, _, rest = expression.partition(".stride()")
            if not (path in any_strides and re.match(r"\[\d+\] == ", rest)):
                self._expression(expression)
        self._in_model = True
        self._group([value for value in root.children if not _is_argument(value)])
        for name, args in self.recording.relations:
            self._relation(name, args)

    def constant(self, value: object) -> str:
        is_finite = type(value) is float and math.isfinite(value)
        if is_finite or type(value) in (str, int, bool, type(None)):
            return repr(value)
        self.constants.append(value)
        return f"C[{len(self.constants) - 1}]"

    def unchanged(self, expression: str, value: object) -> str:
        """The condition that the expression still gives the like of this value."""
        if value is None or type(value) is bool:
            return f"({expression}) is {value}"
        is_plain = identity.is_literal(value) and not identity.is_private(value)
        if is_plain and type(value) is tuple and all(type(item) is str for item in value):
            return f"({expression}) == {value!r}"
        if is_plain:
            return f"exactly({expression}, {self.constant(value)})"
        return f"{self.constant(conditions.Unchanged(identity.fingerprint(value)))}({expression})"

    def _quickly(self, check: object, arguments: str) -> str:
        name = self.constant(check)
        return f"{name}.quick({arguments}) or {name}({arguments})"

    def _require(self, condition: str, value: Value) -> None:
        example, source = (value.arguments.get(name) for name in ("example_value", "source"))
        if value.variable:
            is_hidden = type(example) is str and identity.is_private(example)
            about = ("value", str(source), "another text" if is_hidden else causes.brief(example))
            self.lines.require(condition, about, value.variable)
        else:
            self.lines.require(condition, _ABOUT_MODES)

    def _group(self, values: list[Value]) -> None:
        for value in values:
            self._visit(value, self.recording.root)
        if self._tensors:
            variables, specs, paths = zip(*self._tensors)
            condition = self._quickly(conditions.Tensors(specs), ", ".join(variables))
            self.lines.require(condition, ("tensors", paths, specs), *variables)
            self._tensors = []

    def _visit(self, value: Value, parent: Value) -> None:
        example: Any = value.arguments.get("example_value")
        if parent.variable == "G" and inspect.ismodule(example) and identity.is_dynamos(example):
            # Dynamo's stand-ins for builtins, which eager never runs. torch's version covers them.
            return
        if str(value.arguments.get("key")).endswith("_hooks_with_kwargs") and not example:
            # A hook that takes keywords is among the module's hooks too, which are guarded.
            return
        access = self._access(value, parent)
        if "_hooks" in access and [(n, a[0]) for n, a in value.leaves] == [_IS_EMPTY]:
            # Four in ten of a model's guards are these, so they get the quickest form.
            about = ("value", str(value.arguments.get("source")), causes.brief(example))
            self.lines.require(f"not {access}", about, access)
            return
        value.variable = access if access in (*_LOCALS, "G") else self.lines.assign(access)
        if value.arguments["guard_manager_enum"].name == "DICT_GUARD_MANAGER":
            self._same(f"type({value.variable})", type(example), value)
            if not self._by_key(value):
                self._require(f"len({value.variable}) == {len(example)}", value)
        if value.accessor == "code_manager":
            self._same_globals(parent)
        self._leaves(value)
        for child in value.children:
            self._visit(child, value)

    def _by_key(self, value: Value) -> bool:
        """Turns guards on a dictionary's length and places into guards on its keys, if those do."""
        example: Any = value.arguments["example_value"]
        entries = [child for child in value.children if child.accessor == "get_value_manager"]
        if not self.lookups.only_keys_matter(example):
            return False
        keys = [list(dict.keys(example))[entry.arguments["index"]] for entry in entries]
        if not all(map(lookups.is_nameable, keys)):
            return False
        for entry, key in zip(entries, keys):
            entry.accessor, entry.arguments["key"] = "dict_getitem_manager", key
        value.children = [c for c in value.children if c.accessor != "get_key_manager"]
        value.leaves = [leaf for leaf in value.leaves if "length_check" not in leaf[0]]
        return True

    def _access(self, value: Value, parent: Value) -> str:
        given = value.arguments
        if value.accessor == "framelocals_manager":
            return str(given["key"][0])
        if value.accessor == "globals_dict_manager":
            return "G"
        if value.accessor == "lambda_manager":
            function = given["python_lambda"]
            if isinstance(given["example_value"], types.ModuleType) and function.__defaults__:
                return self.module(given["example_value"])
            form = _LAMBDAS.get(function.__code__.co_names)
        else:
            form = _ACCESSORS.get(value.accessor)
        if form is None:
            raise UnsupportedError(f"the guard on {given.get('source')} cannot be saved")
        key = next((given[name] for name in ("attr", "key", "index") if name in given), None)
        if parent.variable == "G":
            self.globals.add(str(key))
        holder = parent.arguments.get("example_value")
        if value.accessor == "get_generic_dict_manager" and _has_usual_lookup(holder):
            form = "{0}.__dict__"
        if value.accessor == "dict_getitem_manager" and isinstance(holder, dict):
            if type(holder).__getitem__ is not dict.__getitem__:
                form = "dict.__getitem__({0}, {1})"
            if hasattr(holder, "__missing__"):
                self._require(f"dict.__contains__({parent.variable}, {self.constant(key)})", parent)
        if type(key) is str and key == COMPILED_CALL:
            form = f"ungated({form})"
        if value.accessor == "getattr_manager" and str(key).isidentifier():
            with contextlib.suppress(SyntaxError):
                compile(f"_.{key}", "", "eval")
                return f"{parent.variable}.{key}"
        return form.format(parent.variable, self.constant(key))

    def module(self, module: types.ModuleType) -> str:
        self.modules.add(module.__name__)
        return f"modules[{module.__name__!r}]"

    def _same_globals(self, holder: Value) -> None:
        """Equal code in another module reads other globals than those that are guarded."""
        scope = getattr(holder.arguments.get("example_value"), "__globals__", {})
        if module := identity.module_of(scope):
            is_same = f"{holder.variable}.__globals__ is {self.module(module)}.__dict__"
            self._require(is_same, holder)

    def _same(self, expression: str, expected: object, value: Value | str) -> None:
        """`value` is the one that it is about, or else the name of a method."""
        if id(expected) not in self._places:
            self._places[id(expected)] = len(self.fingerprints)
            self.objects.append(expected)
            self.fingerprints.append(identity.fingerprint(expected))
        place = self._places[id(expected)]
        condition = f"{expression} is K[{place}] or bind({place}, {expression})"
        if isinstance(value, str):
            self.lines.require(condition, ("value", value, ""))
        else:
            self._require(condition, value)
        if isinstance(expected, type) and expected not in self._classes:
            self._classes.add(expected)
            self._same_methods(f"K[{place}]", expected)

    def _same_methods(self, expression: str, kind: type) -> None:
        """Dynamo does not guard every method that it follows against being patched."""
        seen: set[str] = set()
        for base in kind.__mro__:
            for name, function in identity.methods(base):
                if name not in seen and function.__code__ in self.traced_code:
                    plain = isinstance(vars(base)[name], types.FunctionType)
                    form = "getattr({}, {!r})" if plain else "class_member({}, {!r})"
                    method = form.format(expression, name)
                    named = f"{kind.__qualname__}.{name}"
                    self._same(f"{method}.__code__", function.__code__, named)
            seen.update(vars(base))

    def _leaves(self, value: Value) -> None:
        for name, args in value.leaves:
            if condition := self._leaf(value, name, args):
                source = str(value.arguments.get("source"))
                if "_contains_" in name:
                    key = args[1] if type(args[1]) in (str, int) else "a key"
                    self.lines.require(condition, ("key", source, (bool(args[0]), key)))
                elif name == "add_global_state_guard":
                    self.lines.require(condition, ("state", "", args[0].__getstate__()))
                else:
                    self._require(condition, value)

    def _leaf(self, value: Value, name: str, args: tuple[Any, ...]) -> str | None:
        variable, first, example = value.variable, args[0], value.arguments.get("example_value")
        if self._in_model and re.search("dimension_marking|dynamic_indices", name):
            # A mark on a weight changes no result.
            return None
        if name in _LEAVES:
            return _LEAVES[name].format(variable, repr(first))
        for pattern, form in _CHECKS.items() if name == "add_lambda_guard" else ():
            if found := re.match(pattern, args[1][0]):
                return form.format(variable, found[1])
        match name.removeprefix("add_").removesuffix("_guard"):
            case "type_match":
                self._same(f"type({variable})", _with_id(first, type(example)), value)
            case "id_match":
                self._same(variable, _with_id(first, example), value)
            case "equals_match" if identity.is_private(first):
                return self.unchanged(variable, first)
            case "equals_match" if type(first) in (int, str):
                return f"type({variable}) is {type(first).__name__} and {variable} == {first!r}"
            case "equals_match" if type(first) is float and first:
                return f"type({variable}) is float and {variable} == {self.constant(first)}"
            case "equals_match" if type(first) in (tuple, list) and {*map(type, first)} == {int}:
                # A convolution has four of these.
                is_whole = f"INTS.issuperset(map(type, {variable}))"
                is_alike = f"type({variable}) is {type(first).__name__} and {is_whole}"
                return f"{is_alike} and {variable} == {self.constant(first)}"
            case "equals_match":
                return f"exactly({variable}, {self.constant(first)})"
            case "dict_contains" if type(example) is dict:
                return f"{self.constant(args[1])} {'in' if first else 'not in'} {variable}"
            case "dict_contains" | "set_contains":
                holds = "dict.__contains__" if "dict" in name else f"type({variable}).__contains__"
                return f"{holds}({variable}, {self.constant(args[1])}) is {bool(first)}"
            case "mapping_keys":
                return f"list({variable}.keys()) == {self.constant(list(first.keys()))}"
            case "dict_version":
                return self.unchanged(variable, first)
            case "dispatch_key_set":
                return f"dispatch_keys({variable}) == {conditions.dispatch_keys(first)}"
            case "tensor_match":
                self._tensor(value, *args)
            case "dimension_marking":
                marks = ", ".join(
                    self.constant(each) if each else "{}" for each in (first, args[2])
                )
                marked = f"marks_fit({variable}, {marks})"
                return f"MARKS.isdisjoint({variable}.__dict__) or {marked}"
            case "global_state":
                return self._quickly(
                    conditions.GlobalState(first.__getstate__(), not self.reads_threads), ""
                )
            case "torch_function_mode_stack" | "default_device":
                if _C._len_torch_function_stack():
                    raise CallerOnlyError("a torch function mode or default device is active")
                return "not torch._C._len_torch_function_stack()"
            case "ordered_dict_order":
                return f"dict_order({variable}) == {tuple(first)}"
            case _:
                text = next((arg[0] for arg in args if isinstance(arg, list) and arg), name)
                raise UnsupportedError(f"the guard {str(text).partition('#')[0]} cannot be saved")
        return None

    def _tensor(
        self, value: Value, tensor: torch.Tensor, sizes: Any, strides: Any, *rest: Any
    ) -> None:
        # A later flag lets the tensor be on any rank's GPU. Asking for the traced one is stricter.
        (kind, keys), variable = rest[3:5], value.variable
        self._same(f"type({variable})", kind, value)
        if any(tensor is other for other in self._any_strides.values()):
            strides = [None] * len(strides)
        facts = (str(tensor.dtype), str(tensor.device), tensor.requires_grad)
        spec = (*facts, conditions.dispatch_keys(keys), tuple(sizes), tuple(strides))
        if all(variable != known for known, *_ in self._tensors):
            self._tensors.append((variable, spec, path := str(value.arguments.get("source"))))
            self._variables[path] = variable

    def _expression(self, expression: str) -> None:
        code = compile(expression, "", "eval")
        names = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_NAME"}
        if names - {"L", "G", *conditions.NAMESPACE, *vars(builtins)}:
            raise UnsupportedError(f"the guard {expression} cannot be saved")
        self.note_globals(expression)
        # Going down a tensor's path again for each of its sizes would be most of the cost.
        quick = _SIZE_OF.sub(lambda path: self._variables.get(path[0], path[0]), expression)
        self.lines.require(quick, ("condition", expression, None))

    def note_globals(self, expression: str) -> None:
        self.globals.update(re.findall(r"\bG\['(\w+)'\]", expression))

    def _relation(self, name: str, args: tuple[Any, ...]) -> None:
        managers = args[:2] if name == "object_aliasing" else args[0]
        values = [self.recording.value_of(manager) for manager in managers]
        variables = [value.variable for value in values]
        if name == "object_aliasing":
            # A value without a variable is Dynamo's own.
            if all(variables):
                same = " is ".join(str(value.arguments.get("source")) for value in values)
                self.lines.require(" is ".join(variables), ("condition", same, None))
        elif name == "no_tensor_aliasing":
            distinct = ", ".join(f"id({variable})" for variable in set(variables))
            self.lines.require(f"len({{{distinct}}}) == {len(set(variables))}", _ABOUT_ALIASES)
        else:
            raise UnsupportedError(f"a {name.replace('_', ' ')} guard cannot be saved")


def _is_argument(value: Value) -> bool:
    return value.accessor == "framelocals_manager" and value.arguments["key"][0] != "function"


def _has_usual_lookup(holder: object) -> bool:
    return isinstance(holder, torch.nn.Module) and (
        type(holder).__getattribute__ is object.__getattribute__
    )


def _with_id(address: int, example: Any) -> Any:
    """The object that a guard names by its address. Dynamo has just read it from a live value."""
    candidates = (example, type(example), getattr(example, "__func__", None))
    for found in candidates:
        if id(found) == address:
            return found
    raise UnsupportedError("a guard names an object by nothing but its address")
