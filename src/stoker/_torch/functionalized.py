"""Graphs that are called under `torch.func.functionalize`, which AOTAutograd refuses to trace."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

Compiled = Callable[..., Any]
_C: Any = torch._C


def is_wrapped(value: object) -> bool:
    return isinstance(value, torch.Tensor) and torch._is_functional_tensor(value)


def on_plain_copies(
    compiled_for: Callable[[Sequence[Any]], Compiled | None], fall_back: Callable[[], Compiled]
) -> Compiled:
    """Runs outside the transform, and then repeats the writes inside it. That cannot keep views, so
    `compiled_for` gives None for a graph that returns one."""

    def call(*args: Any) -> Any:
        wrapped = [place for place, arg in enumerate(args) if is_wrapped(arg)]
        separate = len({_C._storage_address(args[place]) for place in wrapped}) == len(wrapped)
        if not separate or len(_C._functorch.get_interpreter_stack() or ()) != 1:
            return fall_back()(*args)
        level, plain = _C._functorch.maybe_get_level(args[wrapped[0]]), list(args)
        for place in wrapped:
            torch._sync(args[place])
        with temporarily_clear_interpreter_stack():
            for place in wrapped:
                plain[place] = _C._functorch._unwrap_functional_tensor(args[place], True).clone()
            run = compiled_for(plain)
            results = None if run is None else run(*plain)
        if results is None:
            return fall_back()(*args)
        for place in wrapped:
            if plain[place].is_inference() or plain[place]._version:
                args[place].copy_(plain[place])
        return [
            _C._functorch._wrap_functional_tensor(out, level) if torch.is_tensor(out) else out
            for out in results
        ]

    return call
