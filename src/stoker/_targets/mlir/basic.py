"""Rules for the operators that are one primitive, or nearly. torch decomposes the rest to them."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from stoker._errors import UnsupportedError
from stoker._targets.mlir.primitives import Value
from stoker._targets.mlir.recorder import Recorder, composite, depends_on_data, primitive
from stoker._torch.symbols import assume, expression, holds_unless_from_data, surely

aten = torch.ops.aten
# Generated code adds up in one run, which drifts once it is long.
_LONG_SUM = 1024
_MAPS = {
    **{name: name for name in "add sub mul div fmod pow neg abs eq ne lt le gt ge".split()},  # noqa: SIM905
    **{name: name for name in "floor ceil round sqrt rsqrt exp expm1 log log1p".split()},  # noqa: SIM905
    **{name: name for name in ("sin", "cos", "tan", "tanh", "erf", "atan2")},
    **{f"bitwise_{name}": name for name in ("and", "or", "xor", "not")},
    **{"maximum": "max", "minimum": "min"},
}


def _map(function: str, recorder: Recorder, _: Tensor, *args: Any) -> Value:
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    dtype = max(tensors, key=Tensor.dim).dtype
    # Both compilers lack some functions of half floats, and eager computes those in float32.
    half = dtype in (torch.float16, torch.bfloat16)
    values = [recorder.value(arg, torch.float32 if half else dtype) for arg in args]
    if function in ("div", "fmod") and not dtype.is_floating_point:
        with recorder:
            divisor = recorder.tensor(values[1])
            recorder.require(divisor != 0)
            values[1] = recorder.value(torch.where(divisor == 0, 1, divisor))
    if function == "pow" and not dtype.is_floating_point:
        raise UnsupportedError("it has no powers of ints")
    result = recorder.map(function, *values)
    return recorder.cast(result, dtype) if half and result.dtype != "bool" else result


for _name, _function in _MAPS.items():
    primitive(f"prims.{_name}")(functools.partial(_map, _function))

for _name, _formula in {
    "reciprocal": lambda x: torch.ones_like(x) / x,
    "sign": lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    "trunc": lambda x: torch.where(x < 0, x.ceil(), x.floor()),
    "isfinite": lambda x: x.abs() < math.inf,
    "signbit": lambda x: (x < 0) | (1 / x < 0),
    "log2": lambda x: x.log() / math.log(2),
    "log10": lambda x: x.log() / math.log(10),
    "exp2": lambda x: torch.full_like(x, 2) ** x,
    "atan": lambda x: torch.atan2(x, torch.ones_like(x)),
    "asin": lambda x: torch.atan2(x, ((1 - x) * (1 + x)).sqrt()),
    "acos": lambda x: torch.atan2(((1 - x) * (1 + x)).sqrt(), x),
    "sinh": lambda x: (x.expm1() - (-x).expm1()) / 2,
    "cosh": lambda x: (x.exp() + (-x).exp()) / 2,
    "fmax": lambda a, b: torch.where(a.isnan() | (b > a), b, a),
    "fmin": lambda a, b: torch.where(a.isnan() | (b < a), b, a),
    "fma": lambda a, b, c: a * b + c,
}.items():
    composite(f"prims.{_name}")(lambda _, *args, formula=_formula: formula(*args))


@composite("prims.remainder")
def _remainder(_: Recorder, a: Any, b: Any) -> Tensor:
    rest: Tensor = torch.ops.prims.fmod(a, b)
    return torch.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@composite("prims.pow")
def _small_power(_: Recorder, x: Any, power: Any) -> Any:
    if type(power) not in (int, float) or power not in (2, 3, 4):
        return NotImplemented
    return functools.reduce(torch.mul, [x] * int(power))


@primitive("prims.where")
def _where(recorder: Recorder, out: Tensor, condition: Tensor, a: Any, b: Any) -> Value:
    branches = (recorder.value(each, out.dtype) for each in (a, b))
    return recorder.map("where", recorder.value(condition), *branches)


@primitive("_to_copy prims.convert_element_type lift_fresh_copy")
def _convert(recorder: Recorder, out: Tensor, x: Tensor, *_: Any, **__: Any) -> Value:
    return recorder.value(x, out.dtype)


@primitive("copy.default")
def _copy(recorder: Recorder, out: Tensor, _: Tensor, source: Tensor, *__: Any) -> Value:
    return recorder.expand(recorder.value(source, out.dtype), out.shape)


def _filled(
    place: int | None, fill: Any, recorder: Recorder, out: Tensor, *args: Any, **_: Any
) -> Value:
    value = recorder.value(fill if place is None else args[place], out.dtype)
    return recorder.expand(value, out.shape)


for _ops, _place, _fill in (
    ("empty empty_like empty_strided empty_permuted new_empty new_empty_strided", None, 0),
    ("zeros zeros_like new_zeros zero", None, 0),
    ("ones ones_like new_ones", None, 1),
    ("scalar_tensor prims.scalar_tensor", 0, None),
    ("full full_like fill prims.fill", 1, None),
    ("new_full", 2, None),
):
    primitive(_ops)(functools.partial(_filled, _place, _fill))


@primitive("prims.iota")
def _iota(recorder: Recorder, out: Tensor, _: Any, *, start: Any, step: Any, **__: Any) -> Value:
    places = recorder.add("iota", (), "int64", out.shape)
    scaled = recorder.map("mul", places, recorder.value(step))
    return recorder.cast(recorder.map("add", scaled, recorder.value(start)), out.dtype)


@primitive(
    "view.default _unsafe_view _reshape_alias squeeze unsqueeze alias detach clone prims.clone",
    "contiguous prims.copy_strided",
    "prims.reshape prims.view_of prims.squeeze prims.split_dim prims.collapse prims.collapse_view",
)
def _reshape(recorder: Recorder, out: Tensor, x: Tensor, *_: Any, **__: Any) -> Value:
    return recorder.reshape(recorder.value(x), out.shape)


@composite("reshape")
def _any_reshape(_: Recorder, x: Tensor, sizes: Any) -> Tensor:
    """Values have no strides, and torch's own would put guards on them."""
    return x.clone(memory_format=torch.contiguous_format).view(sizes)


@composite("flatten.using_ints")
def _flatten(_: Recorder, x: Tensor, first: int = 0, last: int = -1) -> Tensor:
    first, last = (dim % max(x.dim(), 1) for dim in (first, last))
    return x.reshape([*x.shape[:first], math.prod(x.shape[first : last + 1]), *x.shape[last + 1 :]])


@primitive("expand")
def _expand(recorder: Recorder, out: Tensor, x: Tensor, *_: Any, **__: Any) -> Value:
    return recorder.expand(recorder.value(x), out.shape)


@primitive("prims.broadcast_in_dim")
def _broadcast(recorder: Recorder, out: Tensor, x: Tensor, _: Any, dims: Any) -> Value:
    return recorder.expand(recorder.value(x), out.shape, dims)


@primitive("permute prims.transpose")
def _permute(recorder: Recorder, _: Tensor, x: Tensor, order: Any) -> Value:
    return recorder.transpose(recorder.value(x), [dim % x.dim() for dim in order])


def refuse_padded(*sizes: Any) -> None:
    if depends_on_data(*sizes):
        raise UnsupportedError("it cannot work along a size that depends on data")


@primitive("slice.Tensor")
def _slice(
    recorder: Recorder,
    out: Tensor,
    x: Tensor,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: Any = 1,
) -> Value:
    size, start = x.shape[dim], start or 0
    if surely(out.shape[dim] == size):
        return recorder.value(x)
    refuse_padded(size, start, out.shape[dim])
    start = torch.sym_max(start + size, 0) if start < 0 else torch.sym_min(start, size)
    starts, steps = [0] * x.dim(), [1] * x.dim()
    starts[dim], steps[dim] = start, int(step)
    return recorder.add(
        "slice", [recorder.value(x)], x.dtype, out.shape, starts=starts, steps=steps
    )


@composite("select.int")
def _select(_: Recorder, x: Tensor, dim: int, index: Any) -> Any:
    refuse_padded(x.shape[dim], index)
    start = index + x.shape[dim] if index < 0 else index
    return aten.slice(x, dim, start, start + 1).squeeze(dim)


@composite("split_with_sizes")
def _split(_: Recorder, x: Tensor, sizes: Any, dim: int = 0) -> Any:
    ends = [sum(sizes[: place + 1]) for place in range(len(sizes))]
    return [aten.slice(x, dim, end - size, end) for size, end in zip(sizes, ends)]


@primitive("cat prims.cat")
def _cat(recorder: Recorder, out: Tensor, tensors: Any, dim: int = 0) -> Value:
    refuse_padded(out.shape[dim])
    parts = [
        recorder.value(tensor, out.dtype)
        for tensor in tensors
        if tensor.dim() == out.dim() and tensor.shape[dim] > 0
    ]
    if len(parts) < 2:
        return parts[0] if parts else _filled(None, 0, recorder, out)
    return recorder.add("concat", parts, out.dtype, out.shape, dim=dim % out.dim())


@composite("repeat")
def _repeat(_: Recorder, x: Tensor, counts: Any) -> Tensor:
    sizes = [1] * (len(counts) - x.dim()) + list(x.shape)
    spaced = x.reshape([n for size in sizes for n in (1, size)])
    tiled = spaced.expand([n for pair in zip(counts, sizes) for n in pair])
    return tiled.reshape([count * size for count, size in zip(counts, sizes)])


def spread(recorder: Recorder, x: Tensor, sizes: Any, starts: Any, steps: Any, fill: Any) -> Tensor:
    """A tensor of `fill` with x's elements in it. The arguments are for the last dimensions."""
    lead = x.dim() - len(sizes)
    refuse_padded(*sizes)
    if not all(size > 0 for size in x.shape[lead:]):
        return x.new_full([*x.shape[:lead], *sizes], fill)
    operands = [recorder.value(x), recorder.value(fill, x.dtype)]
    where = {"starts": [0] * lead + list(starts), "steps": [1] * lead + list(steps)}
    return recorder.tensor(
        recorder.add("pad", operands, x.dtype, [*x.shape[:lead], *sizes], **where)
    )


@composite("constant_pad_nd")
def _pad(recorder: Recorder, x: Tensor, pads: Any, fill: Any = 0) -> Tensor:
    sizes, starts = [], []
    for place in reversed(range(len(pads) // 2)):
        (low, high), dim = pads[2 * place : 2 * place + 2], -1 - place
        sizes.append(x.shape[dim] + low + high)
        if low < 0 or high < 0:
            x = aten.slice(x, dim, max(-low, 0), x.shape[dim] + min(high, 0))
        starts.append(max(low, 0))
    if all(holds_unless_from_data(a == b) for a, b in zip(reversed(sizes), reversed(x.shape))):
        return x.clone()
    return spread(recorder, x, sizes, starts, [1] * len(sizes), fill)


def _reduce(
    function: str, recorder: Recorder, out: Tensor, x: Tensor, dims: Any, **_: Any
) -> Value:
    dims = [dim % x.dim() for dim in (range(x.dim()) if dims is None else dims) if x.dim()]
    terms, wide = math.prod(x.shape[dim] for dim in dims), out.dtype
    if function == "add" and x.dtype == torch.float32:
        wide = x.dtype if surely(terms <= _LONG_SUM) else torch.float64
    return recorder.cast(recorder.reduce(function, recorder.value(x, wide), dims), out.dtype)


for _name, _function in {"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}.items():
    primitive(f"prims.{_name}")(functools.partial(_reduce, _function))


@composite("prims.var")
def _variance(_: Recorder, x: Tensor, dims: Any, correction: Any = 1, **__: Any) -> Tensor:
    dims = list(dims or range(x.dim()))
    count, squares = math.prod(x.shape[dim] for dim in dims), (x - x.mean(dims, True)).square()
    freedom = torch.sym_max(count - (1 if correction is None else correction), 0)
    return squares.sum(dims) / freedom  # type: ignore[no-any-return]


@composite("max.default")
def _max(_: Recorder, x: Tensor) -> Tensor:
    return x.amax()


@composite("min.default")
def _min(_: Recorder, x: Tensor) -> Tensor:
    return x.amin()


def first_extreme(reduce: Any, x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The greatest or least along a dimension, and where it first is. NaN beats all."""
    if not x.dim():
        return x.clone(), torch.zeros((), dtype=torch.int64)
    best, size = reduce(x, dim, True), x.shape[dim]
    places = torch.arange(size)[(..., *[None] * (x.dim() - 1 - dim % x.dim()))]
    first = torch.where((x == best) | (x != x), places, size).amin(dim, keepdim)
    return best if keepdim else best.squeeze(dim), first


def _place_of(reduce: Any, _: Recorder, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if dim is not None:
        return first_extreme(reduce, x, dim, keepdim)[1]
    return first_extreme(reduce, x.flatten(), 0)[1].reshape([1] * x.dim() * keepdim)


for _name, _extreme in (("max", torch.amax), ("min", torch.amin)):
    composite(f"{_name}.dim")(lambda _, *args, reduce=_extreme: first_extreme(reduce, *args))
    composite(f"arg{_name}")(functools.partial(_place_of, _extreme))


@composite("cumsum")
def _cumsum(recorder: Recorder, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    dtype = dtype or (x.dtype if x.is_floating_point() else torch.int64)
    if not x.dim() or holds_unless_from_data(x.shape[dim] == 0):
        return x.to(dtype)
    terms = x.to(dtype).movedim(dim, 0).to(torch.float64 if dtype.is_floating_point else dtype)

    def step(index: Value, total: Tensor, totals: Tensor) -> list[Tensor]:
        total = total + recorder.row(terms, index)
        return [total, recorder.update(totals, total, index)]

    first = [terms.new_zeros(terms.shape[1:]), torch.zeros_like(terms)]
    return recorder.loop(terms.shape[0], first, step)[1].movedim(0, dim).to(dtype)


@primitive("mm.default bmm.default")
def _matmul(recorder: Recorder, out: Tensor, a: Tensor, b: Tensor) -> Value:
    refuse_padded(a.shape[-1])
    wide = torch.float32 if a.dtype in (torch.float16, torch.bfloat16) else out.dtype
    operands = [recorder.value(each, wide) for each in (a, b)]
    return recorder.cast(recorder.add("matmul", operands, wide, out.shape), out.dtype)


@composite("_int_mm")
def _int_matmul(_: Recorder, a: Tensor, b: Tensor) -> Tensor:
    return a.int() @ b.int()


@composite("_assert_async")
def _assert_async(recorder: Recorder, condition: Tensor, *_: Any) -> None:
    recorder.require(condition)


@composite("_assert_scalar")
def _assert_scalar(recorder: Recorder, condition: Any, _: str) -> None:
    if depends_on_data(condition):
        recorder.checks.append(recorder.value(condition))
    assume(condition)


@composite("_local_scalar_dense item")
def _item(recorder: Recorder, x: Tensor) -> Any:
    value = recorder.reshape(recorder.value(x), ())
    if x.dtype == torch.bool:
        raise UnsupportedError("it cannot take a bool out of a tensor")
    number = recorder.examples.shapes.from_data(floating=x.is_floating_point())
    wide = torch.float64 if x.is_floating_point() else torch.int64
    recorder.unbacked[expression(number)] = recorder.cast(value, wide)
    return number
