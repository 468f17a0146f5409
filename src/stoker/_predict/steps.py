"""A call as the operators that it ran, and the life of each piece of memory."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Operand(NamedTuple):
    # A number for its storage.
    place: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    itemsize: int

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """A broadcast element counts once."""
        distinct = (
            size if stride else min(size, 1) for size, stride in zip(self.shape, self.strides)
        )
        return math.prod(distinct) * self.itemsize


@dataclass(eq=False)
class Step:
    # Such as "addmm", or "library.name" for what is not ATen's.
    name: str
    # By the schema's names, with an Operand for each tensor.
    arguments: dict[str, Any]
    reads: list[Operand]
    writes: list[Operand]
    # torch's own tags for it, such as "pointwise".
    tags: frozenset[str]
    # Views and allocations since the last step, which cost only the host's time.
    views: int


@dataclass
class Trace:
    steps: list[Step] = field(default_factory=list)
    # The bytes of each storage.
    sizes: list[int] = field(default_factory=list)
    # How many steps had run when a storage was made, and when it was freed. One that was there
    # before the call has no birth, and one that outlives it has no death.
    born: dict[int, int] = field(default_factory=dict)
    died: dict[int, int] = field(default_factory=dict)
    weights: set[int] = field(default_factory=set)
    notes: dict[str, None] = field(default_factory=dict)
