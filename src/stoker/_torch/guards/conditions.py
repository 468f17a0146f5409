"""What the guards and assumptions of a saved trace call."""

import collections
import contextlib
import functools
import gc
import json
import math
import os
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from stoker._torch.guards import identity
from stoker._torch.guards.identity import fingerprint
from stoker._torch.guards.pins import ABSENT, UNPINNED, Pins
from stoker._torch.module_calls import ungated

_C: Any = torch._C
_guards = _C._dynamo.guards
UNBOUND = object()
PINNING = ("member", "outline", "behaviour", "torch_members")
TORCH_NAMESPACES: tuple[Any, ...] = (
    *(torch.Tensor, torch, torch.nn.functional),
    *(torch.linalg, torch.special, torch.fft),
)
_READABLE = (types.FunctionType, property, staticmethod, classmethod, types.MethodDescriptorType)
# What `mark_dynamic` and its relatives leave on a tensor.
MARKS = frozenset(
    f"_dynamo_{name}_indices"
    for name in ("dynamic", "weak_dynamic", "unbacked", "strict_unbacked", "static")
)
_UNSET = {"ieee": "none"}
TensorSpec = tuple[str, str, bool, int, tuple[int | None, ...], tuple[int | None, ...]]


class Identities:
    """Each identity guard is checked once by fingerprint, and from then on by `is`."""

    def __init__(self, fingerprints: Sequence[bytes]) -> None:
        self.fingerprints = fingerprints
        self.objects: list[object] = [UNBOUND] * len(fingerprints)
        # Whether a guard has met another object with the right fingerprint.
        self.met_twin = False
        self._bound: set[int] = set()
        # The last object that failed each guard, so that it is not fingerprinted at each call.
        self._unlike: dict[int, Callable[[], object]] = {}

    def bind(self, place: int, value: object) -> bool:
        if place in self._unlike and self._unlike[place]() is value:
            return False
        if fingerprint(value) != self.fingerprints[place]:
            with contextlib.suppress(TypeError):
                self._unlike[place] = weakref.ref(value)
            return False
        # Objects that were distinct for the trace, as two sentinels are, have to stay so.
        if self.objects[place] is UNBOUND and id(value) not in self._bound:
            self._bound.add(id(value))
            self.objects[place] = value
        self.met_twin |= self.objects[place] is not value
        return self.objects[place] is value


class Unchanged:
    """Whether a value has a fingerprint. That is worked out only when something in it is new."""

    def __init__(self, expected: bytes) -> None:
        self.expected = expected
        self._known: tuple[object, Pins] = UNBOUND, UNPINNED

    def __call__(self, value: object) -> bool:
        known, pins = self._known
        if value is known and pins.hold():
            return True
        if is_same := fingerprint(value, pins := Pins()) == self.expected:
            self._known = value, pins
        return is_same


def dispatch_keys(keys: Any) -> int:
    """As this thread's modes, such as autocast, modify them."""
    included, excluded = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
    return int(((keys | included) - excluded).raw_repr())


def _unset(*_: object) -> bool:
    return False


class Tensors:
    """Checks tensors against the trace in Python once. From then on, `quick` checks them in C++
    against those that passed."""

    def __init__(self, specs: Sequence[TensorSpec]) -> None:
        self.specs = specs
        self.kinds: list[type] = []
        self.quick: Callable[..., bool] = _unset

    def __call__(self, *tensors: torch.Tensor) -> bool:
        kinds = [*map(type, tensors)]
        if kinds != (self.kinds or kinds) or not all(map(fits, tensors, self.specs)):
            return False
        if self.quick is _unset:
            self.kinds = kinds
            self.quick = _guards.TensorGuards(
                *tensors,
                dynamic_dims_sizes=[list(spec[4]) for spec in self.specs],
                dynamic_dims_strides=[list(spec[5]) for spec in self.specs],
            ).check
        return True


def fits(tensor: torch.Tensor, spec: TensorSpec) -> bool:
    dtype, device, requires_grad, keys, sizes, strides = spec
    return (
        tensor.dim() == len(sizes)
        and all(
            a is None or a == b for a, b in zip(sizes + strides, tensor.shape + tensor.stride())
        )
        and (str(tensor.dtype), str(tensor.device)) == (dtype, device)
        and tensor.requires_grad == requires_grad
        and dispatch_keys(_C._dispatch_keys(tensor)) == keys
    )


class GlobalState:
    """Grad mode, autocast, the default dtype and so on. The thread count is left out unless the
    traced code reads it, so that a trace serves a machine with another number of cores."""

    def __init__(self, state: str, any_threads: bool) -> None:
        self.state, self.any_threads = json.loads(state), any_threads
        # The check for the thread count of the latest call.
        self.quick: Callable[[], bool] = _unset

    def __call__(self) -> bool:
        threads = torch.get_num_threads() if self.any_threads else self.state["num_threads"]
        self.quick = _global_state_check(json.dumps({**self.state, "num_threads": threads}))
        return self.quick()


@functools.lru_cache(maxsize=64)
def _global_state_check(state: str) -> Callable[[], bool]:
    guard = _guards.GlobalStateGuard.__new__(_guards.GlobalStateGuard)
    guard.__setstate__(state)
    return guard.check  # type: ignore[no-any-return]


def marks_fit(
    tensor: torch.Tensor, expected: dict[str, set[int]], details: dict[str, tuple[Any, str]]
) -> bool:
    """`details` has the value of each further attribute, which counts if another is there."""
    given = vars(tensor)
    return all(
        name in expected and given[name] <= expected[name] for name in MARKS & given.keys()
    ) and all(given.get(name) == value for name, (value, gate) in details.items() if gate in given)


def dict_order(value: collections.OrderedDict[Any, Any]) -> tuple[int, ...]:
    """Where each key lies in the underlying dict, which `move_to_end` leaves as it was."""
    places = {key: place for place, key in enumerate(dict.keys(value))}
    return tuple(map(places.__getitem__, collections.OrderedDict.keys(value)))


def exactly(value: object, expected: object) -> bool:
    """Equality that tells -0.0 from 0.0, and 1 from 1.0 and True, inside containers too."""
    if type(value) is not type(expected):
        return False
    if isinstance(value, tuple | list) and isinstance(expected, tuple | list):
        return len(value) == len(expected) and all(map(exactly, value, expected))
    if isinstance(value, float | complex):
        return repr(value) == repr(expected)
    return bool(value == expected)


def class_member(kind: type, name: str) -> Any:
    """The function that `name` is for instances of the class."""
    for base in kind.__mro__:
        if (member := vars(base).get(name, ABSENT)) is not ABSENT:
            break
    function: Any = member.fget if isinstance(member, property) else getattr(kind, name)
    return getattr(function, "__func__", function)


def member(holder: Any, name: str, pins: Pins = UNPINNED) -> Any:
    """An attribute, or ABSENT. That of a class is taken as it was written, and is not run."""
    if not isinstance(holder, type):
        return pins.attribute(holder, name)
    found = ungated(pins.inherited(holder, name))
    if type(found) is types.FunctionType and identity.is_fixed(found):
        # Importing Dynamo swaps some of torch's methods for others of its own.
        return found if name not in ("__init__", "__setstate__") else "torch's"
    opaque = hasattr(type(found), "__get__") and not isinstance(found, _READABLE)
    return type(found) if opaque else found


def outline(holder: Any, name: str, pins: Pins = UNPINNED) -> Any:
    """The same, but only the type of a value, which has a guard of its own or was not used."""
    found = member(holder, name, pins)
    return found if found is ABSENT or isinstance(found, _READABLE) else type(found).__qualname__


def behaviour(function: types.FunctionType, pins: Pins = UNPINNED) -> tuple[Any, ...]:
    defaults = (pins.attribute(function, name) for name in ("__defaults__", "__kwdefaults__"))
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):
            pins.attribute(cell, "cell_contents")
    return function, *defaults, identity.cells(function)


def torch_members(names: Sequence[tuple[int, str]], pins: Pins = UNPINNED) -> str:
    found = (member(TORCH_NAMESPACES[place], name, pins) for place, name in names)
    return repr([(identity.is_fixed(each), getattr(each, "__name__", "")) for each in found])


def pinning(pins: Pins) -> list[Callable[..., Any]]:
    """In the order of PINNING."""
    return [functools.partial(NAMESPACE[name], pins=pins) for name in PINNING]


def precisions() -> tuple[str, ...]:
    """Those of the switches that Dynamo does not guard, read quickly."""
    read = _C._get_fp32_precision_getter
    found = read("mkldnn", "matmul"), read("mkldnn", "conv"), read("mkldnn", "rnn")
    # Asking for full precision changes nothing.
    same = [_UNSET.get(each, each) for each in found]
    return *same, str(_C._get_deterministic_fill_uninitialized_memory())


def gpu_settings(index: int) -> tuple[object, ...]:
    """What decides the kernels in a GPU's graph, and Dynamo does not guard."""
    return (
        _capability(index),
        # A bare "cuda" in the traced code was this one.
        _C._cuda_getDevice(),
        _C._get_flash_sdp_enabled(),
        _C._get_mem_efficient_sdp_enabled(),
        _C._get_cudnn_sdp_enabled(),
        _C._get_math_sdp_enabled(),
        _C._get_math_sdp_allow_fp16_bf16_reduction(),
        _C._get_cudnn_enabled(),
    )


_capability = functools.cache(torch.cuda.get_device_capability)


def namespace(
    scope: dict[str, Any], constants: list[Any], identities: Identities
) -> dict[str, Any]:
    """The globals of a trace's guards."""
    return {
        **NAMESPACE,
        "G": scope,
        "C": constants,
        "K": identities.objects,
        "bind": identities.bind,
    }


NAMESPACE: dict[str, Any] = {
    "modules": sys.modules,
    "environ": os.environ,
    "fingerprint": fingerprint,
    "member": member,
    "outline": outline,
    "ungated": ungated,
    "behaviour": behaviour,
    "torch_members": torch_members,
    "precisions": precisions,
    "gpu_settings": gpu_settings,
    "torch": torch,
    "math": math,
    "inf": math.inf,
    "MARKS": MARKS,
    "marks_fit": marks_fit,
    "exactly": exactly,
    "INTS": frozenset([int]),
    "dict_order": dict_order,
    "class_member": class_member,
    "dispatch_keys": dispatch_keys,
    # Gives the dictionary behind a class's read-only view of it.
    "referents": gc.get_referents,
    "attribute": object.__getattribute__,
    "___as_tensor": torch._as_tensor_fullprec,
    "___dict_contains": lambda key, value: dict.__contains__(value, key),
    "__math_isnan": math.isnan,
}
