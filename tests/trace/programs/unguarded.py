"""Functions that read what Dynamo does not guard. Each gives `x * K`, where K is set by argv.

The source is the same in every process, so that its digest notices nothing.
"""

import abc
import collections
import contextlib
import dataclasses
import enum
import functools
import importlib.util
import inspect
import json
import os
import sys
import tempfile
import threading
import types
import typing
from pathlib import Path
from unittest.mock import patch

import torch
import torch._dynamo
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils import _pytree as pytree

import stoker

K = int(sys.argv[1])
OTHER = K == 3
CASES, PATCHES = {}, collections.defaultdict(contextlib.nullcontext)
dist.init_process_group("fake", rank=K - 2, world_size=K, store=FakeStore())
os.environ["APP_GAIN"] = str(K)
settings = sys.modules["app_settings"] = types.ModuleType("app_settings")
folder = tempfile.TemporaryDirectory()
sys.path.append(folder.name)


@dataclasses.dataclass
class Config:
    scale: int = K


@dataclasses.dataclass
class Made:
    scales: list = dataclasses.field(default_factory=lambda k=K: [k])


class Pair(typing.NamedTuple):
    scale: int = K


class Plain:
    scale = K

    def __init__(self, *, gain=K):
        self.gain = gain

    def method(self, gain=K):
        return gain

    @staticmethod
    def static(gain=K):
        return gain


def closing(k):
    return lambda self: k


class Closed:
    gain = property(closing(K))


class Derived(Plain):
    scale = 0

    def inherited(self):
        return super().scale


class Scaling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain=K):
        return x * gain


class Empty:
    pass


class Marker(abc.ABC):  # noqa: B024
    pass


class Judge(type):
    def __instancecheck__(cls, _):
        return OTHER


class Judged(metaclass=Judge):
    pass


class Registry(dict):
    pass


class Box:
    def __init__(self, item):
        self.item = item


Scale = enum.Enum("Scale", {"LARGE": K})
Sizes = enum.Enum("Sizes", "A B C"[: 2 * K - 1])
EMPTY, TABLE, REGISTRY = Empty(), {}, Registry(first=1)
WORDS = frozenset("abcdefghijklmnop")


def plain(gain=K):
    return gain


def signed(*args):
    pass


parameter = inspect.Parameter("gain", inspect.Parameter.KEYWORD_ONLY, default=K)
signed.__signature__ = inspect.Signature([parameter])
plain.gain = K


@torch.compiler.assume_constant_result
def assumed(offset):
    return int(os.environ["APP_GAIN"]) + offset


@functools.cache
def cached():
    return int(os.getenv("APP_GAIN"))


LOCAL, PARTIAL = threading.local(), functools.partial(plain, K)


def attempt(read):
    try:
        return read()
    except (AttributeError, KeyError):
        return 2


def kept(value):
    holder = Plain()
    holder.value = value
    return holder.value


if OTHER:
    os.environ["APP_FLAG"] = "1"
    LOCAL.scale = settings.SCALE = Empty.scale = TABLE["scale"] = REGISTRY["scale"] = (
        plain.extra
    ) = 3
    TABLE[id(EMPTY)] = 3
    Marker.register(Empty)
    Path(folder.name, "app_extra.py").touch()
    pytree.register_pytree_node(Box, lambda box: ([box.item, 0], None), lambda items, _: Box(1))
    globals()["round"] = lambda _: 3
    PATCHES["tensor method"] = patch.object(torch.Tensor, "mul", lambda x, _: x * 3)
    PATCHES["tensor operator"] = patch.object(torch.Tensor, "__mul__", lambda x, _: x.mul(3))
    PATCHES["aliased method"] = patch.object(torch.Tensor, "mul", torch.Tensor.add)
    PATCHES["inner function"] = patch.object(torch, "relu", lambda x: x * 1.5)
    PATCHES["standard function"] = patch.object(os, "getenv", lambda *_: "3")
    PATCHES["torch setting"] = torch.autocast("cpu", torch.float16, enabled=False)

FACTORS = {
    "rank": lambda: dist.get_rank() + 2,
    "world size": lambda: dist.get_world_size(),
    "ranks of a group": lambda: len(dist.get_process_group_ranks(dist.group.WORLD)),
    "unset variable": lambda: 3 if os.getenv("APP_FLAG") else 2,
    "variable in environ": lambda: 3 if "APP_FLAG" in os.environ else 2,
    "variable through getenv": lambda: int(os.getenv("APP_GAIN")),
    "cached variable": lambda: cached(),
    "standard function": lambda: int(os.getenv("APP_NONE", "2")),
    "hash": lambda: hash("user") % 1000,
    "id": lambda: id(EMPTY) // 16 % 1000,
    "id as text": lambda: int(f"{id(EMPTY)}"[-5:]),
    "id as a key": lambda: {id(EMPTY): K, id(Plain): 0}[id(EMPTY)],
    "id as a kept key": lambda: kept({id(EMPTY): K})[id(EMPTY)],
    "kept id": lambda: kept(id(EMPTY)) // 16 % 1000,
    "id in a table": lambda: TABLE.get(id(EMPTY), 2),
    "address": lambda: int(repr(EMPTY)[-6:-2], 16),
    "set order": lambda: ord(next(iter(WORDS))),
    "assumed constant": lambda: assumed(0),
    "dataclass default": lambda: Config().scale,
    "default factory": lambda: Made().scales[0],
    "dataclass fields": lambda: dataclasses.fields(Config(0))[0].default,
    "named tuple default": lambda: Pair().scale,
    "class attribute": lambda: Plain().scale,
    "keyword default": lambda: Plain().gain,
    "method default": lambda: Plain().method(),
    "static default": lambda: Plain.static(),
    "property closure": lambda: Closed().gain,
    "through super": lambda: Derived().inherited(),
    "thread's own": lambda: getattr(LOCAL, "scale", 2),
    "arguments": lambda: int(sys.argv[1]),
    "partial": lambda: PARTIAL(),
    "function attribute": lambda: plain.gain,
    "missing function attribute": lambda: getattr(plain, "extra", 2),
    "signature": lambda: inspect.signature(plain).parameters["gain"].default,
    "given signature": lambda: inspect.signature(signed).parameters["gain"].default,
    "enum by name": lambda: Scale["LARGE"].value,
    "enum members": lambda: len(list(Sizes)),
    "hasattr of a module": lambda: settings.SCALE if hasattr(settings, "SCALE") else 2,
    "module attribute error": lambda: attempt(lambda: settings.SCALE),
    "class attribute error": lambda: attempt(lambda: Empty.scale),
    "instance attribute error": lambda: attempt(lambda: EMPTY.scale),
    "new instance": lambda: getattr(Empty(), "scale", 2),
    "key error": lambda: attempt(lambda: TABLE["scale"]),
    "registry key error": lambda: attempt(lambda: REGISTRY["scale"]),
    "registry lookup": lambda: REGISTRY.get("scale", 2),
    "registry has": lambda: 3 if "scale" in REGISTRY else 2,
    "registry length": lambda: len(REGISTRY) + 1,
    "registry keys": lambda: len([*REGISTRY]) + 1,
    "registry values": lambda: len([*REGISTRY.values()]) + 1,
    "registry unpacked": lambda: len({**REGISTRY}) + 1,
    "registry copied": lambda: len(dict(REGISTRY)) + 1,
    "registry compared": lambda: 2 if REGISTRY == {"first": 1} else 3,
    "shadowed builtin": lambda: round(2.2),
    "dir": lambda: 3 if "scale" in dir(Empty) else 2,
    "abstract class": lambda: 3 if isinstance(EMPTY, Marker) else 2,
    "metaclass": lambda: 3 if isinstance(EMPTY, Judged) else 2,
    "installed package": lambda: 2 if importlib.util.find_spec("app_extra") is None else 3,
    "pytree": lambda: len(pytree.tree_leaves([Box(1), 1])),
    "torch setting": lambda: 2 if torch.get_autocast_dtype("cpu") == torch.bfloat16 else 3,
}
CASES = {name: lambda x, factor=factor: x * factor() for name, factor in FACTORS.items()}
CASES |= {
    "tensor method": lambda x: x.mul(2),
    "aliased method": lambda x: x.mul(2),
    "autograd default": lambda x: Scaling.apply(x),
    "tensor operator": lambda x: x * 2,
    "inner function": lambda x: F.relu(x) * 2,
}

found, x = {}, torch.arange(4.0)
for name in sys.argv[2:] or CASES:
    CASES[name].__qualname__ = name
    before = stoker.stats()
    with PATCHES[name]:
        run = stoker.compile(CASES[name], options={"policy": "sync"})
        right = torch.equal(run(x), CASES[name](x))
    after = stoker.stats()
    found[name] = {
        "right": right,
        "native": after.native_calls > before.native_calls,
        "traces": after.traces - before.traces,
        "reason": next((g.reason for g in after.graphs if g.name == name and g.reason), None),
    }
print(json.dumps(found))
