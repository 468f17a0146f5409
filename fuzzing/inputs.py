"""A program's inputs: their layouts in memory, and their values."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

_SPECIAL_FLOATS = (0.0, -0.0, 1.0, -1.0, 0.1, 0.5, 2.5, 1e-8, 3e4, torch.inf, -torch.inf, torch.nan)


@dataclass(frozen=True)
class Input:
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    # "normal", "far" (from zero), "unit", "positive", "nonzero", "index" or "unique" (indices).
    values: str = "normal"
    # Indices are below this.
    bound: int = 0
    # The dimensions from the outermost in memory to the innermost. Empty for the usual order.
    order: tuple[int, ...] = ()
    # "gaps" between elements, an "offset" into the storage, or one dimension "expanded".
    quirk: str = ""
    is_weight: bool = False
    needs_gradient: bool = False

    def laid_out(self, sizes: Mapping[int, Any], allocate: Callable[..., Any]) -> torch.Tensor:
        """A tensor with this layout. `sizes` replaces some sizes, by others or by symbols."""
        shape = [sizes.get(size, size) for size in self.shape]
        order = self.order or range(len(shape))
        stored = [shape[dim] for dim in order]
        if not stored or not self.quirk:
            tensor = allocate(stored)
        elif self.quirk == "gaps":
            tensor = allocate([*stored, 2])[..., 0]
        elif self.quirk == "offset":
            tensor = allocate([2, *stored])[1]
        else:
            tensor = allocate([1, *stored[1:]]).expand(stored)
        return tensor.permute([order.index(dim) for dim in range(len(shape))]).detach()

    def make(
        self, seed: int, sizes: Mapping[int, int] = {}, special: bool = False, extreme: bool = False
    ) -> torch.Tensor:
        """With `special`, some values are odd, or of the kind that a kernel refuses. With `extreme`
        too, those of floats are near the ends of their range."""
        generator = torch.Generator().manual_seed(seed * 1000 + int(self.name[1:]))
        bound = sizes.get(self.bound, self.bound)

        def allocate(shape: list[int]) -> torch.Tensor:
            tensor = self._usual(shape, bound, generator).to(self.dtype)
            if special and tensor.numel():
                pool = torch.tensor(self._special(bound, extreme), dtype=self.dtype)
                count = 1 if self.bound else max(1, tensor.numel() // 6)
                places = torch.randperm(tensor.numel(), generator=generator)[:count]
                picks = torch.randint(len(pool), (count,), generator=generator)
                tensor.view(-1)[places] = pool[picks]
                if self.dtype == torch.bool:
                    tensor.view(torch.uint8).mul_(254 + seed % 2)
            return tensor

        return self.laid_out(sizes, allocate)

    def _usual(self, shape: list[int], bound: int, generator: torch.Generator) -> torch.Tensor:
        if self.values == "unique":
            return torch.randperm(bound, generator=generator)[: shape[0]].clone()
        if self.values == "index":
            return torch.randint(bound, shape, generator=generator)
        normal = torch.randn(shape, generator=generator, dtype=torch.float64)
        if self.dtype == torch.bool:
            return normal > 0
        if self.dtype.is_floating_point:
            return {
                "far": normal / 4 + (1e5 if self.dtype.itemsize > 2 else 30),
                "unit": normal.sigmoid(),
                "positive": normal.abs() + 0.5,
            }.get(self.values, normal / 4 if self.is_weight else normal)
        whole = (normal * 9).long()
        if self.values == "far":
            return torch.iinfo(self.dtype).max - whole.abs()
        return whole if self.values == "normal" else torch.where(whole == 0, 3, whole)

    def _special(self, bound: int, extreme: bool) -> tuple[Any, ...]:
        if self.values == "unique":
            # A negative index that is in range could name an element twice.
            return bound, -bound - 1, 2**40
        if self.values == "index":
            return -1, -bound, bound, -bound - 1, 2**30
        if self.dtype == torch.bool:
            return (True,)
        if self.dtype.is_floating_point and extreme:
            most, least = torch.finfo(self.dtype).max, torch.finfo(self.dtype).tiny
            sizes = (most, most / 3, most**0.5 * 2, math.log(most) + 0.3, least, least / 8)
            return (*sizes, *(-size for size in sizes))
        if self.dtype.is_floating_point:
            return _SPECIAL_FLOATS
        limits = torch.iinfo(self.dtype)
        return 0, 1, max(-1, limits.min), limits.max, limits.min + 1, limits.max // 2 + 1
