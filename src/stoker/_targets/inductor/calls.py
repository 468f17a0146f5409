"""The C++ for calls that leave generated code: to stoker's kernels, and to the client."""

import struct
from typing import Any

from stoker._errors import UnsupportedError
from stoker._fx import interpret, names
from stoker._graph import ops
from stoker._kernels import library
from stoker._kernels.ops.declare import NAMESPACE
from stoker._targets.inductor import sites
from stoker._targets.inductor.manifest import Site
from stoker._torch import operators
from stoker._torch.inductor import fallbacks


def write_call(call: fallbacks.Fallback) -> None:
    if call.op.namespace == NAMESPACE:
        if operators.short_name(call.op) == "append" and not fallbacks.is_input(call.args[0]):
            raise UnsupportedError("Inductor has assumed the strides of an input that grows")
        arguments = map(_argument, interpret.flatten([call.args, list(call.kwargs.values())]))
        with call.results() as results:
            listed = ", ".join([f"{{{', '.join(arguments)}}}", *results])
            call.write(f"stoker::{operators.short_name(call.op)}({listed});")
        return
    if call.op is sites.CALL:
        number, values = call.args[0], [*call.args[1], *call.args[2]]
    else:
        number, values = len(sites.table), _new_site(call)
    given, own = ", ".join(map(_value, values)), int(not operators.returns_views(call.op))
    with call.results() as results:
        call.write(f"stoker::call_site({number}, {own}, {{{given}}}, {{{', '.join(results)}}});")


def _new_site(call: fallbacks.Fallback) -> list[Any]:
    """Has the client run an operator that Inductor chose. Gives the values to pass to it."""
    name, values = names.op_name(call.op), []
    if not ops.is_allowed(name):
        raise UnsupportedError(f"Inductor needs {name}, which clients do not have")

    def place_of(value: Any) -> int | None:
        if not fallbacks.is_variable(value):
            return None
        values.append(value)
        return len(values) - 1

    node = names.templated(name, call.args, call.kwargs, place_of)
    sites.table.append((Site(node, tuple(call.buffers), token=False), list))
    return values


def _argument(value: Any) -> str:
    if fallbacks.is_tensor(value):
        return fallbacks.handle(value)
    if fallbacks.is_variable(value):
        return f"int64_t({fallbacks.number(value)[1]})"
    if isinstance(value, str):
        return library.constant(value)
    if isinstance(value, float):
        return f"std::bit_cast<double>({int.from_bytes(struct.pack('>d', value))}ull)"
    return "nullptr" if value is None else str(int(value))


def _value(value: Any) -> str:
    if fallbacks.is_tensor(value):
        return f"stoker::tensor({fallbacks.handle(value)})"
    return "stoker::{}({})".format(*fallbacks.number(value))
