"""Giving the stand-in's launches to Triton's interpreter, with the host code's own arguments."""

import contextlib
import ctypes
import dataclasses
import functools
import os
import runpy
import tempfile
from unittest import mock

os.environ["TRITON_INTERPRET"] = "1"


import numpy
import torch
import triton.language as tl
from gpu import artifacts
from gpu.programs import servers_store
from torch._inductor.runtime import triton_helpers
from torch.utils._pytree import tree_map_only
from triton.runtime import interpreter

from stoker._fx import interpret
from stoker._supply import resolver

DRIVER, RUNTIME = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL("libcudart.so.standin")
IMPORTS = """
import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_helpers import libdevice, math as tl_math
"""
NUMBERS = {"i1": ctypes.c_bool, "i32": ctypes.c_int32, "i64": ctypes.c_int64}
NUMBERS |= {"fp32": ctypes.c_float, "fp64": ctypes.c_double}
# The interpreter lacks NVIDIA's library of functions, so torch's stand in.
LIBRARY = {"nearbyint": "round", "llrint": "round", "mul_rn": "mul", "div_rn": "div"}
for name in "exp exp2 expm1 log log1p log2 erf tanh atanh sqrt rsqrt pow sin cos".split():  # noqa: SIM905
    LIBRARY[name] = name
for name in "floor ceil trunc fmod isnan isinf signbit".split():  # noqa: SIM905
    LIBRARY[name] = name


def from_torch(function, *given):
    first = next(each for each in given if isinstance(each, tl.tensor))
    values = (each.handle.data if isinstance(each, tl.tensor) else each for each in given)
    result = function(*map(torch.tensor, values)).numpy()
    kind = tl.int1 if result.dtype == bool else first.dtype
    result = result if result.dtype == bool else result.astype(first.handle.data.dtype)
    is_block = any(getattr(each, "shape", None) for each in given)
    whole = tl.block_type(kind, list(result.shape)) if is_block else kind
    return tl.tensor(interpreter.TensorHandle(result, kind), whole)


for name, same in LIBRARY.items():
    setattr(triton_helpers.libdevice, name, functools.partial(from_torch, getattr(torch, same)))


def patch_tensors(kind, scope, stock=interpreter._patch_lang_tensor):
    """Triton 3.6 takes a vector of one element for a number, which a newer numpy refuses."""
    stock(kind, scope)
    scope.set_attr(kind, "__index__", lambda tensor: int(tensor.handle.data.item()))


interpreter._patch_lang_tensor = patch_tensors
builder = interpreter.interpreter_builder
# As Inductor compiles its kernels.
builder.options = dataclasses.replace(builder.options, debug=True, sanitize_overflow=False)


def argument(kind, address):
    number = ctypes.c_uint64 if kind[0] == "*" else NUMBERS[kind]
    value, kind = (
        numpy.array([number.from_address(address).value], number),
        tl.str_to_ty(kind, None),
    )
    return tl.tensor(interpreter.TensorHandle(value, kind), kind)


def launch_of(image):
    image = ctypes.string_at(image, artifacts.size_of(ctypes.string_at(image, artifacts.HEADER)))
    store = servers_store()
    variants = (v for each in resolver._shared.values() for v in store.variants(each.parts.key))
    found = (
        each for v in variants for each in artifacts.launches(store.get(v.notes["cpp"]).decode())
    )
    return next(each for each in found if each.file == artifacts.file_of(image))


def run(image, sizes, addresses):
    launch, addresses = launch_of(image), iter(addresses)
    arguments = {
        name: launch.constants[name] if kind == "constexpr" else argument(kind, next(addresses))
        for name, kind in launch.signature.items()
    }
    with tempfile.NamedTemporaryFile("w", suffix=".py") as file:
        file.write(IMPORTS + launch.source)
        file.flush()
        with numpy.errstate(all="ignore"):
            runpy.run_path(file.name)[launch.name][tuple(sizes[:3])](**arguments)


def to_host(tensor):
    """Without a kernel, which torch would take for some layouts."""
    memory = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    return laid_out(memory.cpu(), tensor)


def to_gpu(tensor):
    return laid_out(torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).cuda(), tensor)


def laid_out(memory, like):
    layout = like.storage_offset(), like.shape, like.stride()
    return memory.new_empty(0, dtype=like.dtype).set_(memory.untyped_storage(), *layout)


def moved(move, values):
    return tree_map_only(torch.Tensor, move, values)


def eager_launches():
    return ctypes.c_long.in_dll(RUNTIME, "eager_launches").value


@dataclasses.dataclass
class Seen:
    streams: list = dataclasses.field(default_factory=list)
    errors: list = dataclasses.field(default_factory=list)


@contextlib.contextmanager
def interpreting():
    """The operators that generated code leaves to the client run on the CPU meanwhile."""
    seen, pointer, step = Seen(), ctypes.c_void_p, interpret.step
    kinds = (pointer, pointer, ctypes.POINTER(ctypes.c_uint), pointer, ctypes.POINTER(pointer))

    @ctypes.CFUNCTYPE(ctypes.c_int, *kinds)
    def on_launch(image, _, sizes, stream, addresses):
        seen.streams.append(stream or 0)
        try:
            run(image, sizes, addresses)
        except Exception as error:
            seen.errors.append(error)
        return 0

    def on_the_cpu(node, *rest):
        call = step(node, *rest)
        return lambda values: moved(to_gpu, call(moved(to_host, values)))

    hook = pointer.in_dll(DRIVER, "on_launch")
    hook.value = ctypes.cast(on_launch, pointer).value
    try:
        with mock.patch("stoker._targets.inductor.load.interpret") as used:
            used.step, used.flatten = on_the_cpu, interpret.flatten
            yield seen
    finally:
        hook.value = None
