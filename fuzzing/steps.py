"""The kinds of step that a program is made of. Each draws one line of Python."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from fuzzing.builder import Builder, Unfit, Value

Draw = Callable[[Builder], str]


class Kind(NamedTuple):
    draw: Draw
    frequency: float
    accuracy: str
    writes: bool
    # Whether it takes weights, and so is drawn more often for a model.
    is_layer: bool
    # The one of `builder.FEATURES` that has to be asked for.
    feature: str | None


KINDS: list[Kind] = []


def kind(
    frequency: float,
    accuracy: str = "exact",
    writes: bool = False,
    is_layer: bool = False,
    feature: str | None = None,
) -> Callable[[Draw], None]:
    return lambda draw: KINDS.append(Kind(draw, frequency, accuracy, writes, is_layer, feature))


# Views and copies.


def _window(b: Builder, x: Value) -> str:
    parts = (":", ":", "1:", ":-1", "::2", "1::3", "1:3", "-2:", "0", "-1")
    return ", ".join(b.choice(parts) for _ in range(b.randint(1, x.rank)))


@kind(9)
def permuted(b: Builder) -> str:
    x = b.ranked(2)
    return b.one_of(
        f"{x}.permute({b.sample(range(x.rank), x.rank)})", f"{x}.transpose({b.dim(x)}, -1)"
    )


@kind(8)
def reshaped(b: Builder) -> str:
    x = b.ranked()
    return b.one_of(
        f"{x}.reshape(-1)",
        f"{x}.flatten({b.dim(x)})",
        f"{x}.reshape(-1, {x}.shape[{b.dim(x)}])",
        f"{x}.reshape({x}.shape[::-1])",
        f"{x}.unflatten({b.dim(x)}, ({b.one_of(2, 3, 4)}, -1))",
        f"{x}.unsqueeze({b.dim(x)})",
        f"{x}.squeeze({b.dim(x)})",
        f"{x}[None].expand({b.one_of(1, 2, 3)}, *{x}.shape)",
    )


@kind(6)
def sliced(b: Builder) -> str:
    x = b.ranked()
    return b.one_of(
        *[f"{x}[{_window(b, x)}]"] * 3,
        f"{x}.diagonal({b.one_of(0, 1, -1)}, {b.dim(x)}, {b.dim(x)})",
        f"{x}.unfold({b.dim(x)}, {b.one_of(2, 3)}, {b.one_of(1, 2)})",
        f"{x}.chunk({b.one_of(2, 3)}, {b.dim(x)})[{b.one_of(0, -1)}]",
    )


@kind(10)
def rearranged(b: Builder) -> str:
    x = b.ranked()
    return b.one_of(
        *[f"{x}.flip({b.dims(x)})"] * 3,
        f"{x}.roll({b.one_of(1, -2, 5)}, {b.one_of(b.dim(x), ())})",
        f"{x}.repeat({[b.one_of(1, 1, 2, 3) for _ in x.shape]})",
        f"{x}.repeat_interleave({b.one_of(2, 3, 9)}, {b.dim(x)})",
        f"{x}.repeat_interleave({b.one_of(2, 3, 10)})",
        f"{x}.{b.word('tril triu')}({b.one_of(0, 1, -2)})",
    )


@kind(3)
def copied(b: Builder) -> str:
    x = b.pick()
    return b.one_of(f"{x}.clone()", f"{x}.contiguous()", f"{x} * 1", f"{x} + 0", f"{x}.detach()")


@kind(3)
def padded(b: Builder) -> str:
    x, mode = b.ranked(), b.word("constant constant constant reflect replicate circular")
    widths = [b.one_of(0, 0, 1, 2, -1, 15) for _ in range(2 * b.randint(1, min(x.rank, 3)))]
    # A circle that is also cropped copies memory onto itself, which eager does not define.
    widths = [max(width, 0) for width in widths] if mode == "circular" else widths
    return f"F.pad({x}, {widths}, {mode!r}, {b.scalar(x) if mode == 'constant' else None})"


@kind(3)
def joined(b: Builder) -> str:
    x = b.ranked()
    others = [
        str(b.shaped(x.shape, b.one_of(*[x.dtype] * 5, None))) for _ in range(b.randint(1, 2))
    ]
    return f"torch.{b.word('cat cat stack')}([{x}, {', '.join(others)}], {b.dim(x)})"


@kind(5)
def cast(b: Builder) -> str:
    x, dtype = b.pick(), b.dtype_name()
    # C++ does not define what becomes of a float that its integer type cannot hold.
    if x.dtype.is_floating_point and "int" in dtype:
        return f"{x}.nan_to_num().clamp({0 if 'uint' in dtype else -100}, 100).to({dtype})"
    # The float64 form of the program must copy where this does.
    return f"{x}.to({dtype}, copy=True)"


@kind(0.7)
def bits(b: Builder) -> str:
    if b.weights:
        # One such view would switch off the passes for every model in the same build.
        raise Unfit
    x = b.ranked()
    dtype = {1: "int8", 2: "int16", 4: "int32", 8: "int64"}[x.dtype.itemsize]
    # The bits of a NaN are not defined, nor is the sign of every zero.
    plain = f"({x}.nan_to_num() + 0.5)" if x.name[0] == "v" and x.dtype.is_floating_point else x
    return f"{plain}.view(torch.{dtype})"


@kind(3)
def constant(b: Builder) -> str:
    x, dtype = b.ranked(), b.dtype_name()
    return b.one_of(
        f"torch.full({x}.shape, {b.one_of(1, 2, 0.1, True)}, dtype={dtype})",
        f"torch.full({x}.shape, {b.one_of(1, 3)}).cumsum({b.dim(x)}, dtype={dtype})",
        f"torch.full_like({x}, {b.one_of(0, 1, 3)})",
        f"torch.arange({x}.shape[-1]).to({dtype})",
        f"torch.arange({x}.numel()).view({x}.shape) - {b.one_of(0, 5)}",
        f"{x} * {x}.shape[{b.dim(x)}]",
    )


@kind(2.5)
def ranged(b: Builder) -> str:
    x, dtype = b.ranked(), b.dtype_name()
    start, end, count = b.one_of(0, 1, 0.5, 3.7), b.one_of(9, 30, 33.3, 120), x.shape[-1]
    # torch cannot trace a range of integers whose step is below one.
    step = b.one_of(1, 3, 1.5, 2 if "int" in dtype else 0.1)
    return b.one_of(
        f"torch.linspace({start}, {end}, {count}, dtype={dtype})",
        f"torch.logspace({start / 4}, 2, {count}, dtype={dtype})",
        f"torch.arange({start}, {end}, {step}, dtype={dtype})",
        f"torch.arange({x}.shape[-1] * {b.one_of(1, 9)}, 0, {b.one_of(-1, -9)}, dtype={dtype})",
    )


@kind(2)
def of_sizes(b: Builder) -> str:
    x, y = b.ranked(), b.ranked()
    n, m = f"{x}.shape[{b.dim(x)}]", f"{y}.shape[{b.dim(y)}]"
    number = b.one_of(
        f"round({n} * 5, -1)",
        f"round({n} / 2)",
        f"({n} - 2 * {m}) {b.word('// %')} {b.one_of(3, -4)}",
        f"({n} {b.word('& | ^ >> <<')} 3)",
        f"{b.word('int math.ceil math.floor')}(({n} - 9) / 4)",
        f"{b.word('min max')}({n}, {m} + 1)",
        f"abs({n} - {m}) ** 2",
    )
    return f"{x} {b.word('+ *')} ({number})"


# Arithmetic.


@kind(6)
def exact_function(b: Builder) -> str:
    x = b.pick()
    name = b.word(
        "abs neg relu sign floor ceil round trunc frac square isnan isinf isfinite nan_to_num"
        " logical_not bitwise_not"
    )
    # By default it gives the largest float, which is another number in the program's float64 form.
    call = "nan_to_num(0, 6e4, -6e4)" if name == "nan_to_num" else f"{name}()"
    return b.one_of(*[f"{x}.{call}"] * 4, f"{x}.clamp({b.one_of(0, -1)}, {b.one_of(1, 5, None)})")


@kind(7, "rounds")
def smooth_function(b: Builder) -> str:
    x = b.pick()
    method = b.word("sin cos exp tanh sigmoid erf log log1p expm1 sqrt rsqrt reciprocal atan")
    method = b.one_of(method, method, b.word("sinh cosh asinh acosh atanh asin exp2 log2 erfc"))
    activation = b.word("gelu silu softplus elu leaky_relu hardswish hardsigmoid mish logsigmoid")
    power = b.one_of(0, 1, 2, 3, 0.5, -1)
    return b.one_of(*[f"{x}.{method}()"] * 4, *[f"F.{activation}({x})"] * 2, f"{x} ** {power}")


@kind(12)
def binary(b: Builder) -> str:
    x = b.pick()
    other = b.scalar(x) if b.chance(0.35) else b.partner(x)
    # torch cannot trace a shift of bools.
    has_bools = torch.bool in (x.dtype, getattr(other, "dtype", None))
    operator = b.word("+ + + - - * * * / > <= == != & | ^" + " << >>" * (not has_bools))
    return b.one_of(
        *[f"{x} {operator} {other}"] * 6,
        f"{other} - {x}",
        f"torch.{b.word('maximum minimum fmax logical_and logical_xor')}({x}, {other})",
    )


@kind(2, "adds")
def fused_arithmetic(b: Builder) -> str:
    x = b.pick()
    y, z = b.partner(x, same_dtype=True), b.partner(x, same_dtype=True)
    return b.one_of(
        f"{x}.add({y} + {z}, alpha={b.scalar(x)})",
        f"{x}.addcmul({y}, {z}, value={b.scalar(x)})",
        f"{x}.lerp({y}, {z})",
        f"torch.{b.word('hypot logaddexp')}({x}, {y} - {z})",
    )


@kind(4)
def division(b: Builder) -> str:
    x = b.pick(lambda value: not value.dtype.is_floating_point) if b.chance(0.5) else b.pick()
    y = b.scalar(x) if b.chance(0.3) else b.partner(x, values="nonzero")
    return b.one_of(
        f"{x} // {y}",
        f"{x} % {y}",
        f"{x}.fmod({y})",
        f"{x}.div({y}, rounding_mode={b.word('floor trunc')!r})",
    )


@kind(3)
def selected(b: Builder) -> str:
    x = b.pick()
    mask = b.shaped(x.shape, torch.bool) if b.chance(0.5) else f"{x} > {b.scalar(x)}"
    if b.chance(0.5):
        return f"torch.where({mask}, {x}, {b.partner(x)})"
    return f"{x}.masked_fill({mask}, {b.one_of(0, 2, '-inf')})"


# Reductions.


def _over(b: Builder, x: Value) -> str:
    return b.one_of("", f"{b.dim(x)}", f"{b.dim(x)}, keepdim=True", f"{b.dims(x)}")


@kind(6, "adds")
def summed(b: Builder) -> str:
    x = b.ranked()
    return b.one_of(
        *[f"{x}.{b.word('sum sum sum mean mean nansum logsumexp')}({_over(b, x)})"] * 4,
        f"{x}.{b.word('sum cumsum')}({b.dim(x)}, dtype={b.word('f32 f64')})",
        f"{x}.{b.word('cumsum prod cumprod')}({b.dim(x)})",
        f"torch.linalg.vector_norm({x}, {b.one_of(1, 2, 'inf')}, {b.dim(x)})",
    )


@kind(3, "rounds")
def spread(b: Builder) -> str:
    x = b.floating(1)
    name, dims = b.word("var std"), b.one_of(None, b.dim(x), b.dims(x))
    return f"{x}.{name}({dims}, correction={b.one_of(0, 1)})"


@kind(8)
def extreme(b: Builder) -> str:
    x = b.ranked()
    return b.one_of(
        f"{x}.{b.word('amax amin any all count_nonzero')}({_over(b, x)})",
        f"{x}.{b.word('argmax argmin')}()",
        f"{x}.{b.word('argmax argmin')}({b.one_of(None, b.dim(x))}, keepdim={b.chance(0.5)})",
        f"{x}.{b.word('max min')}({b.dim(x)})[{b.one_of(0, 1, 1)}]",
        b.one_of(
            f"{x}.sort(dim={b.dim(x)}, stable=True)[{b.one_of(0, 1)}]",
            f"{x}.cummax({b.dim(x)})[{b.one_of(0, 1)}]",
            f"{x}.topk({b.one_of(1, 2)}, {b.dim(x)})[0]",
        ),
    )


@kind(4, "adds", is_layer=True)
def normalised(b: Builder) -> str:
    x, form = b.floating(1), b.word("softmax softmax layer batch group")
    if form == "softmax":
        return f"{x}.{b.word('softmax log_softmax')}({b.dim(x)})"
    size = x.shape[-1 if form == "layer" else 1]
    affine = f"{b.weight([size], x)}, {b.weight([size], x)}"
    if form == "layer":
        return f"F.layer_norm({x}, {x}.shape[-1:], {affine})"
    if form == "group":
        return f"F.group_norm({x}, {b.one_of(1, 2)}, {affine})"
    training = not b.weights and b.chance(0.6)
    mean, variance = (b.weight([size], x, "positive", needs_gradient=False) for _ in range(2))
    if training and not (_is_writable(mean) and _is_writable(variance)):
        raise Unfit
    return f"F.batch_norm({x}, {mean}, {variance}, {affine}, {training}, eps={b.one_of(1e-5, 0.1)})"


@kind(3, "adds")
def loss(b: Builder) -> str:
    x, form = b.floating(1), b.word("probabilities classes distance")
    reduction = f"reduction={b.word('mean sum none')!r}"
    if form == "classes":
        axis = min(1, x.rank - 1)
        labels = b.index(x.shape[:axis] + x.shape[axis + 1 :], x.shape[axis])
        return f"F.{b.word('cross_entropy nll_loss')}({x}, {labels}, {reduction})"
    target = b.new(x.shape, x.dtype, values="unit", needs_gradient=False)
    if form == "probabilities":
        return f"F.binary_cross_entropy({x}.sigmoid(), {target}, {reduction})"
    name = b.word("mse_loss l1_loss huber_loss binary_cross_entropy_with_logits")
    return f"F.{name}({x}, {target}, {reduction})"


# Products, convolutions and pooling.


@kind(6, "adds", is_layer=True)
def product(b: Builder) -> str:
    x = b.ranked()
    depth, form = x.shape[-1], b.word("matmul linear add add own")
    # stoker's own kernel takes weights of at least 128 x 128 elements.
    n = 2**14 // depth + b.randrange(9) if b.weights and depth > 60 else b.one_of(1, 3, 8, 17, 130)
    if form == "own":
        return b.one_of(f"{x} @ {x}.mT", f"{x}.mT @ {x}")
    if form == "matmul":
        return f"{x} @ {b.weight([*b.one_of((), x.shape[:-2]), depth, n], x)}"
    if form == "linear":
        weight = b.weight([n, depth], x)
        return f"F.linear({x}, {weight}, {b.weight([n], x) if b.chance(0.7) else None})"
    factors = f"beta={b.one_of(0, 0, 1, 1, -2)}, alpha={b.one_of(0, 1, 1, 2, 0.125)}"
    if x.rank == 1:
        return f"torch.addmv({b.new([n], x.dtype)}, {b.weight([n, depth], x)}, {x}, {factors})"
    addend = b.new(b.one_of([n], [*x.shape[:-1], n]), x.dtype)
    name, weight = "addmm" if x.rank == 2 else "baddbmm", b.weight([*x.shape[:-2], depth, n], x)
    return f"torch.{name}({addend}, {x}, {weight}, {factors})"


@kind(1.5, "adds", is_layer=True)
def attention(b: Builder) -> str:
    q = b.floating(3, 4)
    k, v = b.shaped(q.shape, q.dtype), b.shaped(q.shape, q.dtype)
    return b.one_of(
        f"F.scaled_dot_product_attention({q}, {k}, {v}, is_causal={b.chance(0.5)})",
        f"(({q} @ {k}.transpose(-1, -2)) {b.word('* /')} 4.0).softmax(-1) @ {v}",
    )


@kind(2, "adds", is_layer=True)
def convolution(b: Builder) -> str:
    x = b.floating(3, 4)
    filters, groups = b.one_of(2, 16, 34) if b.weights else b.one_of(2, 4), b.one_of(1, 1, 1, 2)
    window = [b.one_of(1, 2, 3, 3)] * (x.rank - 2)
    weight = b.weight([filters, x.shape[1] // groups, *window], x)
    bias = b.weight([filters], x) if b.chance(0.6) else None
    steps = f"{b.one_of(1, 1, 2)}, {b.one_of(0, 1, 2)}, {b.one_of(1, 1, 2)}"
    return f"F.conv{x.rank - 2}d({x}, {weight}, {bias}, {steps}, {groups})"


def _pool(b: Builder, x: Value) -> tuple[int, str]:
    window = f"{b.one_of(2, 2, 3, 3, 6)}, {b.one_of(1, 2, 2, 3)}, {b.one_of(0, 0, 1)}"
    return b.randint(max(1, x.rank - 2), x.rank - 1), f"{window}, ceil_mode={b.chance(0.5)}"


@kind(4, "adds")
def averaged(b: Builder) -> str:
    x = b.floating(2, 4)
    dims, window = _pool(b, x)
    size = [b.one_of(1, 2, 3, 7) for _ in range(dims)]
    return b.one_of(
        *[f"F.avg_pool{dims}d({x}, {window}, count_include_pad={b.chance(0.5)})"] * 4,
        f"F.adaptive_avg_pool{dims}d({x}, {size})",
    )


def _new_size(b: Builder, x: Value) -> str:
    size = [b.one_of(1, 2, 3, 7, old, 2 * old) for old in x.shape[2:]]
    return b.one_of(f"{size}", *[f"scale_factor={b.one_of(2, 2, 3, 1.5, 1.2, 0.7)}"] * 2)


@kind(1.5)
def nearest(b: Builder) -> str:
    x = b.ranked(3, 5)
    return f"F.interpolate({x}, {_new_size(b, x)}, mode={b.word('nearest nearest-exact')!r})"


@kind(1.5, "adds")
def blended(b: Builder) -> str:
    x = b.floating(3, 5)
    mode = b.word({3: "linear", 4: "bilinear bicubic", 5: "trilinear"}[x.rank])
    options = f"align_corners={b.chance(0.4)}, antialias={x.rank == 4 and b.chance(0.2)}"
    return f"F.interpolate({x}, {_new_size(b, x)}, mode={mode!r}, {options})"


@kind(3)
def pooled(b: Builder) -> str:
    x = b.floating(2, 4)
    dims, window = _pool(b, x)
    return b.one_of(
        *[f"F.max_pool{dims}d({x}, {window}, return_indices=True)[{b.one_of(0, 1)}]"] * 3,
        f"F.adaptive_max_pool{dims}d({x}, {b.one_of(1, 2, 3)}, True)[{b.one_of(0, 1)}]",
    )


# Indexing, and writes.


@kind(5)
def gathered(b: Builder) -> str:
    x = b.ranked()
    dim, count = b.randrange(x.rank), b.one_of(1, 3, 18)
    form = b.word("select index gather embedding")
    if form == "gather":
        shape = [*x.shape[:dim], count, *x.shape[dim + 1 :]]
        return f"{x}.gather({dim}, {b.index(shape, x.shape[dim])})"
    if form == "embedding":
        return f"F.embedding({b.index([2, count], x.shape[0])}, {x})"
    index = b.index([count], x.shape[dim])
    return f"{x}.index_select({dim}, {index})" if form == "select" else f"{x}[{':, ' * dim}{index}]"


def _is_writable(x: Value) -> bool:
    """Whether no two of its elements lie in the same place."""
    reach = 1
    for stride, size in sorted(zip(x.tensor.stride(), x.shape)):
        if size > 1 and stride < reach:
            return False
        reach += stride * (size - 1)
    return True


def _target(b: Builder) -> Value:
    """What to write to. An input, or a view of one, is the likeliest to go wrong."""
    inputs = [value for value in b.values if value.name[0] == "x"]
    outer = b.chance(0.6)
    # torch traces a write through these views wrongly, so stoker runs that uncompiled.
    made = (s for s in b.steps if s.name and (".unfold(" in s.text or ".expand(" in s.text))
    unfolded = [Value(s.name, b.scope[s.name]) for s in made]

    def suits(x: Value) -> bool:
        if any(map(x.shares_memory, unfolded)):
            return False
        owners = [each for each in inputs if each.shares_memory(x)]
        return x.rank > 0 and all(map(_is_writable, (x, *owners))) and (bool(owners) or not outer)

    return b.pick(suits)


def _source(b: Builder, target: Value, shape: tuple[int, ...]) -> str:
    """Eager does not define a write that reads the memory which it writes."""
    source = b.shaped(shape, target.dtype)
    return f"{source}.clone()" if source.shares_memory(target) else f"{source}"


def _scatter(b: Builder, x: Value, suffix: str, adds: bool) -> str:
    dim = b.randrange(x.rank)
    count = b.randint(1, max(1, x.shape[dim]))
    shape = (*x.shape[:dim], count, *x.shape[dim + 1 :])
    index, source = b.index([count], x.shape[dim], unique=not adds), _source(b, x, shape)
    spread = f"{index}.view({[-1 if d == dim else 1 for d in range(x.rank)]}).expand_as({source})"
    put = f"{x}.index_put{suffix}(({index},), {source}, accumulate={adds})"
    if adds:
        reduce = f"{b.word('sum amax amin mean')!r}, include_self={b.chance(0.5)}"
        forms = [
            f"index_add{suffix}({dim}, {index}, {source})",
            f"scatter_add{suffix}({dim}, {spread}, {source})",
            f"scatter_reduce{suffix}({dim}, {spread}, {source}, {reduce})",
        ]
    else:
        forms = [
            f"index_copy{suffix}({dim}, {index}, {source})",
            f"scatter{suffix}({dim}, {spread}, {source})",
            f"index_fill{suffix}({dim}, {index}, {source}.numel() % 5)",
        ]
    return put if dim == 0 and b.chance(0.5) else f"{x}.{b.choice(forms)}"


kind(2)(lambda b: _scatter(b, b.ranked(), "", adds=False))
kind(1.5, "adds")(lambda b: _scatter(b, b.ranked(), "", adds=True))
kind(4, writes=True)(lambda b: _scatter(b, _target(b), "_", adds=False))
kind(1.5, "adds", writes=True)(lambda b: _scatter(b, _target(b), "_", adds=True))


@kind(3)
def patched_copy(b: Builder) -> str:
    x = b.pick(lambda value: value.rank and value.name[0] == "x") if b.chance(0.5) else b.ranked()
    # Eager's copy keeps the strides, so its write too would be to elements that overlap.
    if not _is_writable(x) and 0 not in x.tensor.stride():
        raise Unfit
    dim = b.randrange(x.rank)
    if b.chance(0.5):
        row = b.shaped(x.shape[:dim] + x.shape[dim + 1 :], x.dtype)
        return f"{x}.select_scatter({row}, {dim}, {b.one_of(0, 1, -1)})"
    rows = f"{b.shaped(x.shape, x.dtype)}[{':, ' * dim}:-1]"
    return f"{x}.slice_scatter({rows}, {dim}, 1)"


@kind(7, writes=True)
def updated(b: Builder) -> str:
    x = _target(b)
    form = b.word("scalar whole whole tensor own")
    if form == "scalar":
        return f"{x}.{b.word('add_ mul_ fill_ fill_ clamp_min_')}({b.scalar(x)})"
    if form == "whole":
        return f"{x}.copy_({_source(b, x, x.shape)})"
    if form == "own":
        moved = b.one_of(f"flip({b.dim(x)})", f"roll(1, {b.dim(x)})", "mT.clone()")
        return f"{x}.{b.word('copy_ add_')}({x}.{moved})"
    return f"{x}.{b.word('add_ sub_ mul_')}({_source(b, x, x.shape)})"


@kind(7, writes=True)
def assigned(b: Builder) -> str:
    x = _target(b)
    window, lead = _window(b, x), ":, " * b.randrange(x.rank)
    form = b.word("scalar window window shift shift mask")
    if form == "scalar":
        return f"{x}[{window}] {b.word('= += *=')} {b.scalar(x)}"
    if form == "window":
        return f"{x}[{window}] {b.word('= = +=')} {_source(b, x, x.shape)}[{window}]"
    if form == "shift":
        to, start = b.sample(b.one_of(("1:", ":-1"), ("0", "-1")), 2)
        return f"{x}[{lead}{to}] = {x}[{lead}{start}].clone()"
    return f"{x}[{x} > {b.scalar(x)}] = {b.one_of(0, 2)}"


@kind(8, writes=True)
def from_itself(b: Builder) -> str:
    """A write whose values or places are computed from its own target."""
    x = _target(b)
    lead = ":, " * (dim := b.randrange(x.rank))
    new = b.one_of(f"({x} * 2)", f"{x}.clone()", f"{x}.flip({dim})", f"{x}.clamp_min(0)")
    moved = b.one_of(
        f"{x}.roll({b.one_of(1, -2)})",
        f"{new}.flatten().flip(0).view_as({x})",
        f"{new}.transpose(0, -1).reshape_as({x})",
        f"{new}.amax({dim}, True).expand_as({x})",
        f"{new}[{lead}:1].expand_as({x})",
    )
    to, start = b.sample(b.one_of(("1:", ":-1"), ("0", "-1")), 2)
    places = f"({x}.flip({dim}).movedim({dim}, 0).flatten(0)[:3] > 0).long()"
    form = b.word("whole window window places rows")
    if form == "whole":
        return f"{x}.{b.word('copy_ copy_ add_')}({moved})"
    if form == "window":
        return f"{x}[{lead}{to}] {b.word('= = +=')} {b.one_of(new, moved)}[{lead}{start}]"
    if form == "places":
        return f"{x}[{lead}{places}] = {b.one_of(0, 2)}"
    return f"{x}[{lead}{b.index([x.shape[dim]], x.shape[dim], True)}] = {b.one_of(new, moved)}"


# Lists of tensors.


def _foreach(b: Builder, x: Value, y: Value, suffix: str) -> str:
    """Each tensor's partner may be the other one, or its own neighbours."""

    def partner(own: Value, other: Value) -> str:
        fits = (own.shape, own.dtype) == (other.shape, other.dtype) and not own.shares_memory(other)
        given = f"{other}" if fits else _source(b, own, own.shape)
        return b.one_of(given, f"{own}.roll(1, {b.dim(own)})")

    # Eager's gradient counts only one of two writes to the same memory.
    if suffix and b.gradients and x.shares_memory(y):
        raise Unfit
    form = b.word("unary scalar scalars list list")
    if form == "unary":
        return f"torch._foreach_{b.word('neg abs sign floor')}{suffix}([{x}, {y}])"
    name = b.word("add sub mul div maximum clamp_max")
    if form == "list":
        others = f"[{partner(x, y)}, {partner(y, x)}]"
    else:
        others = b.scalar(x) if form == "scalar" else [b.scalar(x), b.scalar(y)]
    return f"torch._foreach_{name}{suffix}([{x}, {y}], {others})"


kind(1.5)(lambda b: f"torch.cat([t.flatten() for t in {_foreach(b, b.ranked(), b.ranked(), '')}])")
kind(2.5, writes=True)(lambda b: _foreach(b, _target(b), _target(b), "_"))


@kind(1.5)
def contained(b: Builder) -> str:
    x = b.ranked()
    y = b.shaped(x.shape, x.dtype)
    return b.one_of(
        f"sum(t * k for k, t in enumerate([{x}, {y}], 1))",
        f"torch.cat([*reversed({{2: {x}, 1: {y}}}.values())])",
        f"torch.stack([t for _, t in sorted(zip((5, 3), ({x}, {y})), key=lambda p: p[0])])",
    )


# Python's state and exceptions.


@kind(12, writes=True, feature="state")
def remembered(b: Builder) -> str:
    value, key = f"{b.pick()}.detach().clone()", b.randrange(4)
    return b.one_of(
        f"s.count += {key}",
        f"s.seen.{b.word('add discard')}({key})",
        f"s.{b.word('items.append window.append window.appendleft')}({value})",
        f"s.items.insert(0, {value})",
        f"s.{b.word('items.reverse window.rotate table.popitem recent.popitem')}()",
        f"s.{b.word('table recent')}[{key}] = {value}",
        f"s.table.setdefault({key}, {value})",
        f"s.{b.word('table recent')}.pop({key}, None)",
        f"s.recent.move_to_end({key}, {b.chance(0.5)})",
    )


@kind(5, feature="state")
def recalled(b: Builder) -> str:
    return b.one_of(
        f"s.{b.word('items window')}[{b.one_of(0, -1)}].clone()",
        f"next(iter(s.{b.word('table recent')}.values())).clone()",
        f"{b.pick()} * (s.count + len(s.{b.word('seen window recent')}))",
    )


@kind(4, feature="exceptions")
def caught(b: Builder) -> str:
    x = b.ranked()
    index = b.index([3], x.shape[0])
    return f"attempt(lambda: {b.one_of(f'{x}[{index}]', f'{x}.index_select(0, {index})')}, {x})"


kind(3, writes=True, feature="exceptions")(lambda b: f"assert {b.pick()}.isfinite().all()")
