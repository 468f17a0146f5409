"""Python objects that a program changes, and that its caller looks at afterwards."""

import collections
from collections.abc import Callable

import torch


class State:
    def __init__(self) -> None:
        self.count = 0
        self.seen = {1}
        self.items = [torch.ones(2)]
        self.window = collections.deque([torch.zeros(2)], maxlen=2)
        self.table = {0: torch.ones(3), 1: torch.zeros(1)}
        self.recent = collections.OrderedDict((key, torch.ones(key)) for key in (1, 2, 3))

    def tensors(self) -> list[torch.Tensor]:
        """All that it holds, with the keys in their order."""
        keys = ([self.count], sorted(self.seen), [*self.table], [*self.recent])
        held = (*self.items, *self.window, *self.table.values(), *self.recent.values())
        return [*(torch.tensor(each, dtype=torch.int64) for each in keys), *held]


def attempt(work: Callable[[], torch.Tensor], instead: torch.Tensor) -> torch.Tensor:
    try:
        return work()
    except (IndexError, RuntimeError):
        return instead.clone()
