"""Division and its relatives, spelled as eager's kernels compute them."""

import math
from typing import Any

import torch

from stoker._targets.inductor.faults.checks import require
from stoker._targets.inductor.faults.remedy import Call
from stoker._torch import operators
from stoker._torch.symbols import surely

aten = torch.ops.aten
NARROW_FLOATS = (torch.float16, torch.bfloat16)
# Taylor's series of erf(x) / x in powers of x squared, to float32's precision below 0.5.
_ERF_SERIES = [
    2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(7)
]


def _kind(call: Call) -> str | None:
    """How the quotient is rounded, or which remainder is taken. None for a true division."""
    name = operators.short_name(call.op)
    return {"div": call["rounding_mode"], "floor_divide": "floor"}.get(name, name)  # type: ignore[no-any-return]


def _dtype(call: Call) -> torch.dtype:
    # Only the kind of a number counts, and a symbolic one has no value to give.
    plain = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}
    return torch.result_type(*(plain.get(type(value), value) for value in call.args[:2]))


def divides_unusual_types(call: Call) -> bool:
    """Eager rounds each step of a float's floor or remainder in its own way, and refuses bools."""
    dtype = _dtype(call)
    return _kind(call) is not None and (dtype.is_floating_point or dtype == torch.bool)


def by_unrounded_scalar(call: Call) -> Any:
    """Eager scales narrow floats by a number, or a tensor of one element, without rounding that."""
    x, factor = call.args[:2]
    if not torch.is_tensor(x) or x.dtype not in NARROW_FLOATS or _dtype(call) != x.dtype:
        return call.run()
    if not torch.is_tensor(factor):
        return call.run(self=x.float()).to(x.dtype)
    if not surely(factor.numel() == 1):
        return call.run()
    return call.run(self=x.float(), other=factor.float()).to(x.dtype)


def scaled_first(call: Call) -> Any:
    """Eager scales the first operand of `addcmul`, so a product that would overflow need not."""
    result = call.run()
    if not result.is_floating_point() or surely(call["value"] == 1):
        return result
    wide = torch.promote_types(result.dtype, torch.float32)
    x, first, second = (each.to(result.dtype).to(wide) for each in call.args[:3])
    return call.op(x, first * call["value"], second).to(result.dtype)


def scales_integers_by_a_float(call: Call) -> bool:
    return type(call["value"]) is float and not any(x.is_floating_point() for x in call.args[:3])


def power(call: Call) -> Any:
    """Eager takes a root here, which differs from `pow` at -0.0 and -inf."""
    is_root = type(call["exponent"]) is float and call["exponent"] == -0.5
    wide = call["self"].dtype in (torch.float32, torch.float64)
    return call["self"].rsqrt() if is_root and wide else call.run()


def is_root_of_halves(call: Call) -> bool:
    """For float16 alone eager takes no root, so minus infinity has one."""
    return call["self"].dtype == torch.float16 and surely(abs(call["exponent"]) == 0.5)


def error_function(call: Call) -> Any:
    """Vector code's `erf` is accurate beside 1, as GELU needs, but not beside a small result."""
    if not call["self"].is_cpu or call["self"].dtype not in (torch.float32, *NARROW_FLOATS):
        return call.run()
    x = call["self"].float()
    square, series = x * x, _ERF_SERIES[-1]
    for coefficient in reversed(_ERF_SERIES[:-1]):
        series = square * series + coefficient
    return torch.where(x.abs() < 0.5, x * series, x.erf()).to(call["self"].dtype)


def division(call: Call) -> Any:
    kind, dtype = _kind(call), _dtype(call)
    if kind is None:
        return by_unrounded_scalar(call)
    device = call.tensors()[0].device
    a, b = (_as_tensor(value, dtype, device) for value in call.args[:2])
    divisor = call.args[1]
    if type(divisor) is int and 0 < divisor <= torch.iinfo(dtype).max and kind != "fmod":
        return call.run()
    return _of_integers(kind, a, b)


def _as_tensor(value: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        value = torch.scalar_tensor(value, dtype=torch.int64, device=device)
    return value.to(dtype)  # type: ignore[no-any-return]


def _of_integers(kind: str, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    # With no element to divide, a zero is no error.
    used = b if surely(a.numel() > 0) else torch.broadcast_tensors(a, b)[1]
    require(used != 0)
    # The processor traps on a zero, which padding also supplies, and on the least integer over -1.
    negates = b == -1 if b.dtype.is_signed else torch.zeros_like(b, dtype=torch.bool)
    safe = torch.where((b == 0) | negates, 1, b)
    quotient = torch.div(a, safe, rounding_mode="trunc")
    rest = a - quotient * safe
    if kind == "fmod":
        return rest
    if kind == "remainder":
        return _signed_as(safe, rest)
    if kind == "floor":
        quotient = torch.where(_has_other_sign(safe, rest), quotient - 1, quotient)
    return torch.where(negates, -a, quotient)


def _has_other_sign(divisor: torch.Tensor, rest: torch.Tensor) -> torch.Tensor:
    return (rest != 0) & ((divisor < 0) != (rest < 0))


def _signed_as(divisor: torch.Tensor, rest: torch.Tensor) -> torch.Tensor:
    return torch.where(_has_other_sign(divisor, rest), rest + divisor, rest)


def has_zero_factor(call: Call) -> bool:
    return any(surely(call[name] == 0) for name in ("alpha", "beta"))


def is_integral(call: Call) -> bool:
    return not any(tensor.is_floating_point() for tensor in call.tensors())


def scales_bools(call: Call) -> bool:
    return all(tensor.dtype == torch.bool for tensor in call.tensors()) and call["alpha"] not in (
        1,
        None,
    )


def is_complex(call: Call) -> bool:
    return any(map(_is_complex, call.values()))


def _is_complex(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_complex()
    return isinstance(value, complex) or (isinstance(value, torch.dtype) and value.is_complex)
