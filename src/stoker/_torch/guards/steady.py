"""Which guards a Watch can vouch for: those that follow from what it looks at."""

import collections
import inspect
import re
import types

import torch

from stoker._torch.guards.recording import Value

_DICTS = (dict, collections.OrderedDict, collections.defaultdict)
_IN_DICTS = ("dict_getitem_manager", "getitem_manager", "get_key_manager", "get_value_manager")
_IN_FUNCTIONS = (
    "code_manager",
    "closure_manager",
    "func_defaults_manager",
    "func_kwdefaults_manager",
)
# Attributes that lie in the object itself.
_FIELDS = {
    types.FunctionType: ("__code__", "__closure__", "__defaults__", "__kwdefaults__"),
    types.CellType: ("cell_contents",),
    types.MethodType: ("__self__", "__func__"),
    property: ("fget",),
}
# The guards that look only at which object a value is, and those that look into a container.
_OF_IDENTITY = re.compile(r"add_((type|id|true|false|none)_match|not_none)")
_OF_CONTAINERS = re.compile(r"add_(length_check|dict_length_check|dict_contains)_guard")


def is_stored(value: Value, parent: Value) -> bool:
    """Whether the value is found in its parent without running any code."""
    example, holder = (each.arguments.get("example_value") for each in (value, parent))
    kind, name = type(holder), value.arguments.get("attr")
    if parent.variable == "G":
        # A script's own variables change all the time.
        return getattr(example, "__name__", None) != "__main__"
    if issubclass(kind, torch.Tensor):
        return False
    match value.accessor:
        case "type_manager" | "type_dict_manager" | "type_mro_manager" | "tuple_getitem_manager":
            return True
        case "get_generic_dict_manager":
            return issubclass(kind, torch.nn.Module)
        case "getattr_manager" if kind is types.ModuleType:
            return name in vars(holder) and vars(holder).get("__name__") != "__main__"
        case "getattr_manager" if kind is type:
            found = inspect.getattr_static(holder, str(name), None)
            return found is example and not _is_computed(found)
        case "getattr_manager":
            return name in _FIELDS.get(kind, ())
        case accessor if accessor in _IN_FUNCTIONS:
            return kind is types.FunctionType
    return value.accessor in _IN_DICTS and is_container(holder)


def is_steady(guard: str, example: object) -> bool:
    """Whether a guard holds for as long as its value is the same object, and is seen unchanged."""
    if issubclass(type(example), torch.Tensor):
        # Its class is checked with its sizes, and a mark on a weight changes no result.
        return "dimension_marking" in guard or "dynamic_indices" in guard
    if guard == "add_equals_match_guard":
        return type(example) in (int, float, str, torch.dtype)
    return bool(
        _OF_IDENTITY.match(guard) or (_OF_CONTAINERS.match(guard) and is_container(example))
    )


def is_container(example: object) -> bool:
    """Whether no change to its items could go unseen."""
    return type(example) in (*_DICTS, tuple)


def _is_computed(member: object) -> bool:
    return hasattr(type(member), "__get__") and type(member) is not types.FunctionType
