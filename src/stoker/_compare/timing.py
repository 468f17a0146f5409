"""Building each contender of `stoker.compare`, and timing them in turns."""

import contextlib
import copy
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from stoker import _settings
from stoker._call import wrappers
from stoker._compare.comparison import Comparison, ComparisonRow
from stoker._errors import require_tuple
from stoker._report import ledger
from stoker._supply.checks.errors import error_of
from stoker._torch.tensors import pytree

_CONTENDERS: dict[str, dict[str, object]] = {
    "default": {"freeze": False, "precision": "full"},
    "freeze": {"freeze": True, "precision": "full"},
    "bfloat16": {"freeze": True, "precision": "bfloat16"},
    "int8": {"freeze": True, "precision": "int8"},
}
# Calls before the timing, which find graph breaks and have the new code checked.
_WARM_CALLS = 5
# Timing takes this many seconds, within these numbers of rounds.
_SECONDS, _FEWEST_ROUNDS, _MOST_ROUNDS = 3, 5, 200


def compare(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    options: dict[str, Any],
) -> Comparison:
    require_tuple(args)
    _settings.read(options)
    options = {name: value for name, value in options.items() if name != "freezing"}
    model = wrappers.original(model)
    # No tolerance, so that each row shows the error of its own precision.
    given = {"policy": "sync", **options, "tolerance": math.inf}
    runs = {
        name: wrappers.wrap(model, {"options": given | own}) for name, own in _CONTENDERS.items()
    }

    def call(run: Callable[..., Any]) -> tuple[float, list[torch.Tensor]]:
        own_args, own_kwargs = _copied((args, kwargs))
        # Equal draws, or a model that samples would show them as its error.
        with torch.random.fork_rng(devices=[]):
            began = _now()
            result = run(*own_args, **own_kwargs)
            return _now() - began, _tensors(result)

    with torch.no_grad(), _in_eval_mode(model):
        expected, errors, reasons = call(model)[1], {"eager": 0.0}, {}
        for number, (name, run) in enumerate(runs.items(), 1):
            _tell(f"building {name} ({number} of {len(runs)})")
            for _ in range(_WARM_CALLS):
                call(run)
                ledger.wait()
            with _watching() as used:
                errors[name] = error_of(call(run)[1], expected)
            reasons[name] = _shortfall(used, str(_CONTENDERS[name]["precision"]))
        _tell("timing")
        times: dict[str, list[float]] = {name: [] for name in errors}
        began = time.monotonic()
        for turn in range(_MOST_ROUNDS):
            if turn >= _FEWEST_ROUNDS and time.monotonic() - began > _SECONDS:
                break
            for name, run in {"eager": model, **runs}.items():
                # The first call brings this contender's weights back into the cache.
                times[name].append([call(run)[0] for _ in range(2)][1])
    seconds = {name: statistics.median(found) for name, found in times.items()}
    return Comparison(
        tuple(
            ComparisonRow(name, each, seconds["eager"] / each, errors[name], reasons.get(name))
            for name, each in seconds.items()
        )
    )


def _tell(progress: str) -> None:
    print(f"stoker: {progress}", file=sys.stderr, flush=True)


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _copied(value: Any) -> Any:
    """`deepcopy` alone refuses a tensor that was computed with gradients on."""
    computed = (tensor for tensor in _tensors(value) if not tensor.is_leaf)
    return copy.deepcopy(value, {id(tensor): tensor.detach().clone() for tensor in computed})


def _tensors(value: Any, depth: int = 4) -> list[torch.Tensor]:
    """Also those in the attributes of plain objects, such as a dataclass or a cache."""
    found = []
    for leaf in pytree.tree_leaves(value):
        if torch.is_tensor(leaf):
            found.append(leaf)
        elif depth and not callable(leaf):
            found += _tensors(getattr(leaf, "__dict__", {}), depth - 1)
    return found


@contextlib.contextmanager
def _in_eval_mode(model: Any) -> Iterator[None]:
    """Or hundreds of calls would change a BatchNorm's statistics."""
    owner = getattr(model, "__self__", model)
    modules = owner.modules() if isinstance(owner, torch.nn.Module) else ()
    training = [module for module in modules if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


@contextlib.contextmanager
def _watching() -> Iterator[list[ledger.Row]]:
    """Afterwards the list has the rows whose graphs were called."""
    before = {row: row.native_calls + row.eager_calls for row in list(ledger.rows)}
    used: list[ledger.Row] = []
    yield used
    used += [r for r in list(ledger.rows) if r.native_calls + r.eager_calls > before.get(r, 0)]


def _shortfall(used: list[ledger.Row], precision: str) -> str | None:
    if uncompiled := [row for row in used if row.state != "native"]:
        return f"{uncompiled[0].name} ran uncompiled: {uncompiled[0].reason}"
    if all(row.precision != precision for row in used):
        return next((row.note for row in used if row.note), "nothing was compiled")
    return None
