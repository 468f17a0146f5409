"""The values behind fake tensors that only keep books: lengths, masks, and an optimizer's step."""

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from stoker._errors import UnsupportedError
from stoker._torch import modes, operators
from stoker._torch.fakes import FakeTensor
from stoker._torch.tensors import pytree

aten: Any = torch.ops.aten
_MOST_ELEMENTS = 1 << 18
_WANT_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_FULL = "Where a size depends on data, its largest value is taken."


class Known:
    def __init__(self, notes: dict[str, None]) -> None:
        self.notes = notes
        self._values: Any = WeakIdKeyDictionary()

    def learn(self, fake: torch.Tensor, real: torch.Tensor) -> None:
        has_values = type(real) in (torch.Tensor, torch.nn.Parameter) and not real.is_meta
        if has_values and _keeps_books(real):
            with modes.for_real():
                self._values[fake] = real.detach().to("cpu", copy=True)

    def call(self, op: Any, args: Any, kwargs: Any) -> Any:
        """The operator's fake result."""
        given = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        for tensor in given:
            if not isinstance(tensor, FakeTensor):
                self.learn(tensor, tensor)
        known = all(tensor in self._values for tensor in given)
        if op.name() == "stoker::sized":
            if not known:
                raise UnsupportedError("packed sequences need their lengths as a real tensor")
            return args[0].new_empty((int(self._for_real(torch.Tensor.item, args, {})), 0))
        if _WANT_VALUES.intersection(op.tags) and not _is_plain_index(op, args):
            if not known:
                return self._assumed(op, args, kwargs)
            real = self._for_real(op, args, kwargs)
            fake = pytree.tree_map_only(torch.Tensor, _like, real)
        else:
            fake = op(*args, **kwargs)
            results = [leaf for leaf in pytree.tree_leaves(fake) if torch.is_tensor(leaf)]
            pure = op.namespace == "aten" and torch.Tag.nondeterministic_seeded not in op.tags
            defined = pure and "empty" not in op.name()
            if not (known and defined and all(map(_keeps_books, results))):
                self._forget_written(op, args, kwargs)
                return fake
            real = self._for_real(op, args, kwargs)
        for stand_in, value in zip(pytree.tree_leaves(fake), pytree.tree_leaves(real)):
            if torch.is_tensor(stand_in):
                self._values[stand_in] = value
        return fake

    def _for_real(self, op: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = pytree.tree_map_only(torch.Tensor, self._values.__getitem__, (args, kwargs))
        with modes.for_real():
            return op(*args, **kwargs)

    def _forget_written(self, op: Any, args: Any, kwargs: Any) -> None:
        if not operators.writes(op):
            return
        for written in pytree.tree_leaves((args[:1], kwargs.get("out"))):
            if torch.is_tensor(written) and written in self._values:
                storage = written.untyped_storage()
                for fake in [f for f in self._values if f.untyped_storage() is storage]:
                    del self._values[fake]

    def _assumed(self, op: Any, args: Any, kwargs: Any) -> Any:
        first = args[0]
        if op is aten._local_scalar_dense.default and first.is_floating_point():
            self.notes["Where a float is read from a tensor, it is taken to be 1."] = None
            return 1.0
        if op is aten.index.Tensor:
            return op(first, [part for index in args[1] for part in self._positions(index)])
        if op in (aten.nonzero.default, aten.masked_select.default):
            self.notes[_FULL] = None
            count = torch.broadcast_shapes(*(tensor.shape for tensor in args)).numel()
            if op is aten.masked_select.default:
                return first.new_empty((count,))
            return first.new_empty((count, first.dim()), dtype=torch.int64)
        # This raises, unless the arguments settle the size.
        return op(*args, **kwargs)

    def _positions(self, index: Any) -> list[Any]:
        if not _is_mask(index):
            return [index]
        if index in self._values:
            count = int(self._for_real(lambda mask: mask.count_nonzero().item(), (index,), {}))
        else:
            count, self.notes[_FULL] = index.numel(), None
        return [index.new_empty((count,), dtype=torch.int64)] * index.dim()


def _keeps_books(tensor: torch.Tensor) -> bool:
    whole = not (tensor.is_floating_point() or tensor.is_complex())
    weight = tensor.dtype in (torch.int8, torch.uint8)
    return tensor.numel() <= (_MOST_ELEMENTS if whole and not weight else 1)


def _is_mask(index: Any) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _is_plain_index(op: Any, args: Any) -> bool:
    return op is aten.index.Tensor and not any(map(_is_mask, args[1]))


def _like(real: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(real.shape, real.stride(), dtype=real.dtype)
