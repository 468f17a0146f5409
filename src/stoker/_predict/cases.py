"""The kernels that calibration times, as small graphs whose one symbol is the batch size.

Their sizes are drawn at random, and are those of no particular model.
"""

import math
import random
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from stoker._graph import codec
from stoker._graph.expr import Apply, Expr, Sym
from stoker._graph.model import Block, Enum, Graph, Lower, Node, Ref, Tensor

ATTENTION = "_scaled_dot_product_flash_attention_for_cpu.default"
_BATCH, _DENSE = -1, "contiguous"


class Input(NamedTuple):
    shape: tuple[int, ...]
    role: Literal["argument", "weight"]
    # The dimensions from the outermost in memory to the innermost.
    order: tuple[int, ...] = ()
    indices: bool = False
    # Tells equal inputs apart.
    mark: float = 0


class Call(NamedTuple):
    op: str
    args: tuple[Any, ...]


def graph_of(cases: Sequence[Call], dtype: str) -> Graph:
    """Each case has its own symbol, which may be 0, so that one build can run any one of them."""
    inputs = [(at, given) for at, case in enumerate(cases) for given in inputs_of(case)]
    nodes: list[Node] = []

    def lowered(at: int, value: Any) -> Any:
        if isinstance(value, Input):
            return Ref(inputs.index((at, value)))
        if not isinstance(value, Call):
            return tuple(lowered(at, item) for item in value) if type(value) is tuple else value
        if value.op == _DENSE:
            layout: dict[str, Any] = {"memory_format": Enum("contiguous_format")}
            nodes.append(Node("aten.clone.default", lowered(at, value.args), layout))
            return Ref(len(inputs) + len(nodes) - 1)
        op = value.op if value.op.startswith(("operator.", "stoker.")) else f"aten.{value.op}"
        nodes.append(Node(op if "." in value.op else f"{op}.default", lowered(at, value.args)))
        return Ref(len(inputs) + len(nodes) - 1)

    outputs = tuple(lowered(at, case) for at, case in enumerate(cases))
    specs = tuple(_spec(given, Sym(at), dtype) for at, given in inputs)
    body = Block(len(inputs), tuple(nodes), outputs)
    lowers = tuple[Lower, ...](0 for _ in cases)
    return Graph(codec.VERSION, "float32", lowers, specs, body, (None,) * len(cases))


def inputs_of(value: Any) -> list[Input]:
    if isinstance(value, Input):
        return [value]
    items = value.args if isinstance(value, Call) else value if type(value) is tuple else ()
    return list(dict.fromkeys(given for item in items for given in inputs_of(item)))


def _spec(given: Input, batch: Sym, dtype: str) -> Tensor:
    order, strides = given.order or range(len(given.shape)), {}
    for place, dim in enumerate(order):
        inner = [given.shape[other] for other in order[place + 1 :]]
        stride = abs(math.prod(inner))
        strides[dim] = Apply("mul", (stride, batch)) if _BATCH in inner else stride
    sizes: tuple[Expr, ...] = tuple(batch if size == _BATCH else size for size in given.shape)
    ordered = tuple(strides[dim] for dim in range(len(sizes)))
    return Tensor("int64" if given.indices else dtype, sizes, ordered, role=given.role)


class Suite:
    def __init__(self, compiled: bool, scale: int) -> None:
        """`scale` widens the layers, for a device that needs more to be busy."""
        self.compiled, self.scale, self.chance = compiled, scale, random.Random(0)

    def cases(self) -> list[Call]:
        some = [*self._products(), *self._convolutions(), *self._attentions(), *self._loops()]
        return some if self.compiled else [*some, *self._eager_only()]

    def _products(self) -> Iterator[Call]:
        for number in range(12):
            k, n = (self._width(192, 3500 * self.scale) for _ in "kn")
            # One of each layout is as wide as a vocabulary.
            k, n = (self._width(400, 900), self._width(20_000, 30_000)) if number < 2 else (k, n)
            weight = _call("t", self._weight(n, k)) if number % 3 else self._weight(k, n)
            yield _call("addmm", self._weight(n), self._rows(k), weight)
        for _ in range(4):
            heads, m, n, k = 8, self._width(16, 400), self._width(16, 400), self._width(32, 200)
            a, b = self._rows(heads, m, k), self._rows(heads, k, n)
            yield _call("bmm", _call("view", a, (-1, m, k)), _call("view", b, (-1, k, n)))

    def _convolutions(self) -> Iterator[Call]:
        yield self._convolution(3, 48, 160, 5, 2)
        yield self._convolution(3, 320, 168, 12, 12)
        for number in range(12):
            channels = self._width(48, 1200 if number % 2 else 560)
            side = max(
                round(self.chance.uniform(2400, 5500) / channels ** (0.9 if number % 2 else 1)), 6
            )
            filters = self._width(channels / 4, channels * 4) if number % 2 else channels
            yield self._convolution(
                channels, filters, min(side, 70), 1 if number % 2 else 3, 1 + (number % 5 == 4)
            )
        for channels, side in ((80, 48), (320, 18)):
            yield self._convolution(channels, channels, side, 3, 1, groups=channels)

    def _convolution(
        self, channels: int, filters: int, side: int, window: int, stride: int, groups: int = 1
    ) -> Call:
        x, weight = (
            self._image(channels, side),
            self._weight(filters, channels // groups, window, window),
        )
        pad = window // 2 if window % 2 else 0
        return _call(
            "convolution", x, weight, None, (stride,) * 2, (pad,) * 2, (1, 1), False, (0, 0), groups
        )

    def _attentions(self) -> Iterator[Call]:
        for length, size, causal in (
            *((20, 48, False), (72, 80, True), (110, 32, False), (230, 64, False)),
            *((450, 64, True), (900 * self.scale, 96, False)),
        ):
            each = (self._rows(6, length, size)._replace(order=(0, 2, 1, 3)) for _ in "qkv")
            yield _first(_call(ATTENTION, *each, 0.0, causal))

    def _loops(self) -> Iterator[Call]:
        def rows() -> Input:
            return self._rows(1000)

        yield _call("add.Tensor", rows(), rows())
        yield _call("mul.Tensor", rows(), 1.5)
        yield _call("relu", rows())
        if self.compiled:
            chain: Any = rows()
            for step in range(4):
                chain = _call("add.Tensor", _call("mul.Tensor", chain, 1.5), step)
            yield chain
        yield _call("mul.Tensor", rows(), self._weight(1000))
        yield _call("add.Tensor", self._rows(40, 24, 24), self._weight(40, 1, 1))
        yield from (_call(op, rows()) for op in ("silu", "gelu", "tanh", "clone"))
        yield _call("sum.dim_IntList", rows(), (1,))
        yield _call("embedding", self._weight(4000, 600), self._rows()._replace(indices=True))
        yield _call("cat", (self._rows(8, 40), self._rows(8, 40)), 2)
        for x in (self._rows(10, 48, 64), self._rows(4, 200, 180)):
            turned = _call("transpose.int", x, *((1, 2) if x.shape[3] == 64 else (2, 3)))
            yield _call(_DENSE, turned)
        for width in (200, 1300):
            x, scale, shift = self._rows(width), self._weight(width), self._weight(width)
            yield _first(_call("native_layer_norm", x, (width,), scale, shift, 1e-5))
            yield _call("_softmax", self._rows(width // 2), 1, False)
        for channels, side in ((48, 60), (400, 12)):
            statistics = (self._weight(channels) for _ in range(4))
            norm = "_native_batch_norm_legit_no_training"
            yield _first(_call(norm, self._image(channels, side), *statistics, 0.1, 1e-5))
        yield _first(_call("max_pool2d_with_indices", self._image(48, 80), (3, 3), (2, 2), (1, 1)))

    def _eager_only(self) -> Iterator[Call]:
        yield _call("bernoulli.p", self._rows(1000), 0.9)
        for channels, side, window in ((80, 40, 3), (320, 12, 3), (400, 20, 1)):
            forward = self._convolution(channels, channels, side, window, 1).args
            grad, mask = self._image(channels, side), (True, True, False)
            yield _call("convolution_backward", grad, *forward[:2], None, *forward[3:], mask)
        for features, hidden in ((100, 96), (300, 400)):
            x = Input((30, _BATCH, features), "argument")
            h, c = (Input((1, _BATCH, hidden), "argument", mark=mark) for mark in (0, 1))
            weights = self._weight(4 * hidden, features), self._weight(4 * hidden, hidden)
            yield _call("stoker.rnn.default", x, None, h, c, weights, "LSTM", False, False)

    def _width(self, least: float, most: float) -> int:
        return max(round(least * (most / least) ** self.chance.random() / 16), 1) * 16

    def _rows(self, *shape: int) -> Input:
        return Input((_BATCH, *shape), "argument", mark=self.chance.random())

    def _weight(self, *shape: int) -> Input:
        return Input(shape, "weight", mark=self.chance.random())

    def _image(self, channels: int, side: int) -> Input:
        # Compiled code keeps its images with channels last.
        order = (0, 2, 3, 1) if self.compiled else ()
        return self._rows(channels, side, side)._replace(order=order)


def _call(op: str, *args: Any) -> Call:
    return Call(op, args)


def _first(call: Call) -> Call:
    return _call("operator.getitem", call, 0)
