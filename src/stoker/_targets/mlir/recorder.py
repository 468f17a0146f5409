"""Turns the ATen calls made on fake tensors into primitives, decomposing those without a rule."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch

from stoker._errors import UnsupportedError
from stoker._fx import interpret, names
from stoker._fx.sizes import from_sympy
from stoker._graph.expr import Expr
from stoker._targets import SCALARS
from stoker._targets.mlir import primitives
from stoker._targets.mlir.primitives import Value
from stoker._targets.symbolic import Examples
from stoker._torch import fakes, modes, operators
from stoker._torch.symbols import expression, surely, symbols_from_data
from stoker._torch.tensors import storage_number

Rule = Callable[..., Any]
# Each takes the recorder and the call's fake result, then its arguments, and gives a Value.
PRIMITIVE: dict[str, Rule] = {}
# Each takes the recorder and the call's arguments, and makes the result by other calls.
COMPOSITE: dict[str, Rule] = {}
_ON_BOOLS = {"add": "or", "max": "or", "mul": "and", "min": "and"}
_SYMPY = {
    **{"Add": "add", "Mul": "mul", "Equality": "eq", "Unequality": "ne", "And": "and", "Or": "or"},
    **{"StrictLessThan": "lt", "LessThan": "le", "StrictGreaterThan": "gt", "GreaterThan": "ge"},
}


def _registrar(table: dict[str, Rule], *ops: str) -> Callable[[Rule], Rule]:
    """An op is named without its namespace if that is aten, and without an overload for all."""

    def register(rule: Rule) -> Rule:
        table.update(dict.fromkeys(" ".join(ops).split(), rule))
        return rule

    return register


primitive = functools.partial(_registrar, PRIMITIVE)
composite = functools.partial(_registrar, COMPOSITE)


def is_one(size: Any) -> bool:
    return surely(size == 1)


def depends_on_data(*sizes: Any) -> bool:
    return any(not isinstance(size, int) and symbols_from_data(size) for size in sizes)


class Recorder(modes.DispatchMode):
    """A size that depends on data is padded to a bound. Reductions mask the padding, and rules
    that would move it elsewhere refuse."""

    def __init__(self, examples: Examples, convolves: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.examples, self.convolves = examples, convolves
        self.body: list[Value] = []
        self.checks: list[Value] = []
        self.numbers: dict[tuple[Expr, str], Value] = {}
        # The value of each symbol that depends on data, and the bound of each that is a size.
        self.unbacked: dict[sympy.Symbol, Value] = {}
        self.bounds: dict[sympy.Symbol, Any] = {}
        self._values: dict[int, tuple[torch.Tensor, Value]] = {}
        self._viewed: set[int] = set()

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, str(op).removeprefix("aten.")
        spellings = (name, name.rpartition(".")[0])
        if op.is_view:
            self._viewed.add(storage_number(args[0]))
        if rule := next(filter(None, map(COMPOSITE.get, spellings)), None):
            with self:
                if (result := rule(self, *args, **kwargs)) is not NotImplemented:
                    return result
        if rule := next(filter(None, map(PRIMITIVE.get, spellings)), None):
            result = op(*args, **kwargs)
            return self.bind(result, rule(self, result, *args, **kwargs))
        if op.namespace == "prim" or name.startswith(("sym_", "is_", "_assert_tensor_metadata")):
            return op(*args, **kwargs)
        with self:
            if operators.writes(op) and spellings[1].endswith("_"):
                return self._in_place(op, *args, **kwargs)
            result = fakes.decomposition(op)(*args, **kwargs)
        if result is NotImplemented:
            raise UnsupportedError(f"no rule or decomposition covers {op}")
        return result

    def _in_place(self, op: Any, target: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Some decompositions update a tensor of their own."""
        if storage_number(target) in self._viewed:
            raise UnsupportedError(f"its decomposition writes to a view, by {op}")
        result = getattr(torch.ops.aten, operators.short_name(op)[:-1])(target, *args, **kwargs)
        return self.bind(target, self.cast(self.value(result), target.dtype))

    def add(self, op: str, operands: Sequence[Value], like: Any, sizes: Any, **more: Any) -> Value:
        """`like` is a dtype, or its name."""
        value = self.parameter(like, sizes)
        value.op, value.operands, value.attributes = op, tuple(operands), more
        self.body.append(value)
        return value

    def parameter(self, dtype: Any, sizes: Any) -> Value:
        name = dtype if isinstance(dtype, str) else names.enum_name(dtype)
        if name not in primitives.FLOATS and name not in primitives.INTS:
            raise UnsupportedError(f"it has no {name}")
        return Value("parameter", (), name, tuple(sizes))

    def bind(self, tensor: torch.Tensor, value: Value) -> torch.Tensor:
        self._values[id(tensor)] = (tensor, value)
        return tensor

    def tensor(self, value: Value) -> torch.Tensor:
        """A fake tensor that stands for the value, for composite rules to go on with."""
        return self.bind(torch.empty(value.sizes, dtype=getattr(torch, value.dtype)), value)

    def value(self, given: Any, dtype: Any = None) -> Value:
        """A tensor's value, or a number's as a 0-d one."""
        if isinstance(given, fakes.FakeTensor):
            found = self._values[id(given)][1]
        elif isinstance(given, torch.SymInt | torch.SymFloat | torch.SymBool):
            found = self._symbolic(expression(given))
        elif type(given).__name__ in SCALARS:
            found = self.add("constant", (), SCALARS[type(given).__name__], (), value=given)
        else:
            raise UnsupportedError(f"it has no constants of type {type(given).__name__}")
        return found if dtype is None else self.cast(found, dtype)

    def _symbolic(self, expr: Any) -> Value:
        if expr in self.unbacked:
            return self.unbacked[expr]
        kind = "int" if getattr(expr, "is_integer", False) else "float"
        dtype = SCALARS[kind if isinstance(expr, sympy.Expr) else "bool"]
        if not symbols_from_data(expr):
            number = from_sympy(expr, self.examples.numbers)
            if type(number).__name__ in SCALARS:
                return self.value(number)
            return self.numbers.setdefault((number, dtype), self.parameter(dtype, ()))
        if type(expr).__name__ not in _SYMPY:
            raise UnsupportedError(f"it cannot compute {type(expr).__name__} of a tensor's item")
        terms = [self._symbolic(arg) for arg in expr.args]
        if any(term.dtype == "float64" for term in terms):
            terms = [self.cast(term, "float64") for term in terms]
        return functools.reduce(functools.partial(self.map, _SYMPY[type(expr).__name__]), terms)

    def cast(self, value: Value, dtype: Any) -> Value:
        dtype = self.parameter(dtype, ()).dtype
        if value.dtype == dtype:
            return value
        if value.op == "constant" and dtype == "float32":
            return self.add("constant", (), dtype, (), value=float(value.attributes["value"]))
        if dtype == "bool":
            return self.map("ne", value, self.value(0, value.dtype))
        if dtype == "uint8" and value.dtype in primitives.FLOATS:
            # Eager wraps around, by way of a wider int.
            value = self.cast(value, "int64")
        return self.add("map", [value], dtype, value.sizes, function="convert")

    def map(self, function: str, *operands: Value) -> Value:
        """Operands have one shape, or are 0-d."""
        sizes, dtype = max((each.sizes for each in operands), key=len), operands[-1].dtype
        function = _ON_BOOLS.get(function, function) if dtype == "bool" else function
        given = [
            each if len(each.sizes) == len(sizes) else self.expand(each, sizes) for each in operands
        ]
        dtype = "bool" if function in primitives.COMPARISONS else dtype
        return self.add("map", given, dtype, sizes, function=function)

    def expand(self, x: Value, sizes: Sequence[Any], dims: Sequence[int] | None = None) -> Value:
        dims = range(len(sizes) - len(x.sizes), len(sizes)) if dims is None else dims
        # Looking at a symbolic size makes a guard, which is needed only if the two differ.
        kept = [
            at
            for at, size in enumerate(x.sizes)
            if surely(size == sizes[dims[at]]) or depends_on_data(size) or size != 1
        ]
        x = self.reshape(x, [x.sizes[at] for at in kept])
        if len(kept) == len(sizes):
            return x
        return self.add("broadcast", [x], x.dtype, sizes, dims=[dims[at] for at in kept])

    def reshape(self, x: Value, sizes: Sequence[Any]) -> Value:
        def same(a: Sequence[Any], b: Sequence[Any]) -> bool:
            return len(a) == len(b) and all(surely(i == j) for i, j in zip(a, b))

        if same(x.sizes, sizes):
            return x
        old, new = ([size for size in each if not is_one(size)] for each in (x.sizes, sizes))
        # Padding stays where it is if only the dimensions after it change.
        kept = max(
            (at + 1 for each in (old, new) for at, n in enumerate(each) if depends_on_data(n)),
            default=0,
        )
        if not same(old[:kept], new[:kept]):
            raise UnsupportedError("it cannot reshape along a size that depends on data")
        return self.add("reshape", [x], x.dtype, sizes)

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        if list(order) == sorted(order):
            return x
        return self.add("transpose", [x], x.dtype, [x.sizes[at] for at in order], order=list(order))

    def reduce(self, function: str, x: Value, dims: Sequence[int]) -> Value:
        function = _ON_BOOLS.get(function, function) if x.dtype == "bool" else function
        for dim in (dim for dim in dims if depends_on_data(x.sizes[dim])):
            places = self.add("iota", (), "int64", [x.sizes[dim]])
            real = self.expand(self.map("lt", places, self.value(x.sizes[dim])), x.sizes, [dim])
            x = self.map(
                "where", real, x, self.value(primitives.identity(function, x.dtype), x.dtype)
            )
        if not dims:
            return x
        sizes = [size for dim, size in enumerate(x.sizes) if dim not in dims]
        return self.add("reduce", [x], x.dtype, sizes, function=function, dims=sorted(dims))

    def require(self, condition: torch.Tensor) -> None:
        """If any element is false, the call fails, and eager then raises its own error."""
        value = self.value(condition, "bool")
        self.checks.append(self.reduce("and", value, range(len(value.sizes))))

    def loop(
        self,
        count: Any,
        first: Sequence[torch.Tensor],
        step: Callable[..., Sequence[torch.Tensor]],
        backwards: bool = False,
    ) -> list[torch.Tensor]:
        """`step` takes the index, for `row` and `update`, and the values that it gives anew."""
        start = [self.value(tensor) for tensor in first]
        index, *carried = (self.parameter(v.dtype, v.sizes) for v in (self.value(0), *start))
        with self._scope() as body:
            last = [self.value(tensor) for tensor in step(index, *map(self.tensor, carried))]
        parts = {"index": index, "carried": carried, "body": body, "last": last}
        loop = self.add("loop", start, "bool", (), count=count, backwards=backwards, **parts)
        return [
            self.tensor(self.add("result", [loop], value.dtype, value.sizes, place=place))
            for place, value in enumerate(start)
        ]

    def row(self, x: torch.Tensor, index: Value) -> torch.Tensor:
        return self.tensor(self.add("row", [self.value(x), index], x.dtype, x.shape[1:]))

    def update(self, x: torch.Tensor, row: torch.Tensor, index: Value) -> torch.Tensor:
        operands = [self.value(x), self.value(row), index]
        return self.tensor(self.add("update", operands, x.dtype, x.shape))

    @contextlib.contextmanager
    def _scope(self) -> Iterator[list[Value]]:
        outer, self.body = self.body, []
        yield self.body
        self.body = outer

    def resolve(self, size: Any) -> Expr:
        """A size, with its bound in place of anything that depends on data."""
        if isinstance(size, int | float):
            return size
        expr = expression(size)
        while padded := symbols_from_data(expr) & self.bounds.keys():
            expr = expr.xreplace({symbol: sympy.sympify(self.bounds[symbol]) for symbol in padded})
        if symbols_from_data(expr):
            raise UnsupportedError("a size depends on data")
        return from_sympy(self.examples.shapes.simplified(expr), self.examples.numbers)


def tensors_in(result: Any) -> list[torch.Tensor]:
    return [leaf for leaf in interpret.flatten(result) if isinstance(leaf, torch.Tensor)]
