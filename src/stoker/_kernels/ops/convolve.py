"""Convolutions of every kind, and their gradients. Their images have channels last."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from stoker._kernels.formats.table import Layout
from stoker._kernels.ops.declare import (
    ACTIVATION,
    ENDING,
    LAYER,
    NO_ACTIVATION,
    WINDOW,
    declare,
    dense,
    ending,
    layer,
    named,
    native,
    require,
)
from stoker._kernels.ops.turn import contiguous
from stoker._torch.symbols import is_surely_contiguous


class Axis(NamedTuple):
    """As in kernels.h. A window is the fields of two of them."""

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return self.dilation * (self.taps - 1) + 1


POINT = (*Axis(), *Axis())


def axes(window: Sequence[int]) -> tuple[Axis, Axis]:
    return Axis(*window[:5]), Axis(*window[5:])


def result_shape(image: Sequence[Any], window: Sequence[int], n: int) -> tuple[Any, ...]:
    pairs = zip(image[1:3], axes(window))
    sizes = (
        (size + axis.before + axis.after - axis.span) // axis.stride + 1 for size, axis in pairs
    )
    return (image[0], *sizes, n)


def _taps(window: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis.taps for axis in axes(window))


@declare("convolve", f"Tensor {ACTIVATION} int {WINDOW} {LAYER}")
def _convolve_result(x: Tensor, *fields: Any) -> Tensor:
    return x.new_empty(result_shape(x.shape, fields[4], fields[8]))


@declare("depthwise", f"Tensor {LAYER} Tensor {WINDOW} {ENDING} {LAYER}")
def _depthwise_result(x: Tensor, *fields: Any) -> Tensor:
    each = len(LAYER.split())
    return x.new_empty(result_shape(x.shape, fields[each + 1], fields[3 - each]))


@declare("overlap", f"Tensor int SymInt SymInt {WINDOW} {ENDING}")
def _overlap_result(x: Tensor, _: int, height: int, width: int, window: Any, *__: Any) -> Tensor:
    return x.new_empty((x.shape[0], height, width, x.shape[3] // math.prod(_taps(window))))


@declare("filter_gradient", f"Tensor Tensor int {WINDOW}")
def _filter_gradient_result(x: Tensor, gradient: Tensor, groups: int, window: Any) -> Tensor:
    depth = math.prod(_taps(window)) * (x.shape[3] // groups)
    return x.new_empty((gradient.shape[1], depth))


def _as_layer(weight: Tensor, facts: Mapping[str, Any], shape: tuple[Any, ...]) -> tuple[Any, ...]:
    """The weight is a filter as torch keeps it, unless its `layout` says otherwise."""
    layout, groups = facts.get("layout", Layout.BY_OUTPUT), facts["groups"]
    n, channels, taps = facts["n"], facts["channels"], _taps(facts["window"])
    if layout in (Layout.BY_OUTPUT, Layout.MIRRORED):
        sizes = (n, channels) if layout == Layout.BY_OUTPUT else (groups * channels, n // groups)
        require(weight.shape == (*sizes, *taps))
        turned = weight.transpose(0, 1) if layout == Layout.BY_OUTPUT else weight
        if (groups, taps) == (1, (1, 1)) and is_surely_contiguous(turned):
            weight, layout = turned, Layout.BY_INPUT
    return layer(weight, layout, facts, shape)


def _convolve(x: Tensor, weight: Tensor, **facts: Any) -> Any:
    groups, window = facts["groups"], facts["window"]
    require(x.shape[3] == groups * facts["channels"])
    own = _as_layer(weight, facts, result_shape(x.shape, window, facts["n"]))
    return native.convolve(contiguous(x), *facts.get("first", NO_ACTIVATION), groups, window, *own)


def _depthwise(x: Tensor, weight: Tensor, **facts: Any) -> Any:
    """The facts of the 1x1 convolutions around it begin with "expand_" and "project_"."""
    window, c = facts["window"], facts["n"]
    require(weight.shape == (*_taps(window), facts["channels"], c))
    require(x.shape[3] == facts.get("expand_channels", c))

    def neighbour(prefix: str, shape: tuple[Any, ...]) -> tuple[Any, ...]:
        own = {name.removeprefix(prefix): facts[name] for name in facts if name.startswith(prefix)}
        return _as_layer(own["weight"], own, shape) if own else layer(None, 0, {}, shape)

    return native.depthwise(
        contiguous(x),
        *neighbour("expand_", (*x.shape[:3], c)),
        *(dense(weight), window, *ending(facts, result_shape(x.shape, window, c))),
        *neighbour("project_", result_shape(x.shape, window, facts.get("project_n", c))),
    )


def _overlap(patches: Tensor, like: Tensor | None = None, **facts: Any) -> Any:
    """The result has the pixels of `like`, or all that the patches cover but for the padding."""
    window = facts["window"]
    pairs = zip(patches.shape[1:3], axes(window))
    covered = [(size - 1) * a.stride + a.span - a.before - a.after for size, a in pairs]
    sizes = covered if like is None else like.shape[1:3]
    own = ending(facts, (patches.shape[0], *sizes, facts["n"]))
    return native.overlap(dense(patches), facts["groups"], *sizes, window, *own)


def _filter_gradient(x: Tensor, gradient: Tensor, groups: int, window: Any, like: Tensor) -> Any:
    """The gradient has its channels first. The result is [n, height, width, channels]."""
    n, channels, *taps = like.shape
    require(gradient.permute(0, 2, 3, 1).shape == result_shape(x.shape, window, n))
    require(x.shape[3] == groups * channels and tuple(taps) == _taps(window))
    result = native.filter_gradient(contiguous(x), dense(gradient), groups, window)
    return result.view(n, *taps, channels)


CONVOLVE, DEPTHWISE, OVERLAP = named(_convolve), named(_depthwise), named(_overlap)
FILTER_GRADIENT = named(_filter_gradient)
