"""`torch.compile(model, backend="stoker")`."""

import contextlib
import functools
import gc
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import fx

from stoker import _settings
from stoker._errors import describe
from stoker._log import count
from stoker._protocol import platform
from stoker._report import ledger
from stoker._settings import Settings

Compiled = Callable[..., Any]


def backend(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    options: Mapping[str, object] | None = None,
    mode: str | None = None,
) -> Compiled:
    settings = _settings.for_running(options, mode)
    count("traces")
    if reason := platform.why_not_here():
        return counted(module.forward, "graph", reason, settings.strict)

    name, where, origin = frames.frame_name(), frames.place(), frames.origin(module)
    if settings.policy == "off":
        return counted(frames.runner(module), name, "the policy is off", False, failure=False)
    frames.add_missing_guards(module)
    frames.on_recompile_limit(
        lambda reason: ledger.uncompiled(name, reason, settings.strict, where=where)
    )

    def forward(settings: Settings, graph: fx.GraphModule, _: Sequence[Any]) -> Compiled:
        return dispatcher(
            ledger.Label(name, where, origin=origin), graph, aot.weight_places(), settings
        )

    def backward(graph: fx.GraphModule, _: Sequence[Any]) -> Compiled:
        return dispatcher(ledger.Label(f"{name} (backward)", where), graph, (), settings.unfrozen())

    return aliasing.compile_checked(
        module,
        frames.as_called(module, inputs),
        forward=functools.partial(forward, settings.unfrozen()),
        backward=backward,
        inference=functools.partial(forward, settings),
        fall_back=lambda reason: counted(frames.runner(module), name, reason, settings.strict),
    )


@contextlib.contextmanager
def _while_tracing(code: types.CodeType) -> Iterator[None]:
    # Tracing keeps most of what it allocates, so each pass over the whole heap is time lost.
    thresholds = gc.get_threshold()
    gc.set_threshold(max(thresholds[0], 50_000) if thresholds[0] else 0, *thresholds[1:])
    try:
        with contextlib.nullcontext() if recurrent.is_replaced(code) else recurrent.in_dynamo():
            yield
    finally:
        gc.set_threshold(*thresholds)


def _ran_eagerly(name: str, reason: str) -> None:
    ledger.excused(name, reason).eager_calls += 1


# These use torch's private API, so they wait for the check of its version.
if not platform.why_not_here():
    from stoker._capture import aliasing
    from stoker._fx.encode import encode
    from stoker._native.dispatch import Dispatcher
    from stoker._torch import aot
    from stoker._torch.dynamo import frames
    from stoker._torch.recurrent import tracing as recurrent

    # Dynamo imports this module before it traces the first frame for this backend.
    frames.around_frames_for(backend, _while_tracing, _ran_eagerly)


def dispatcher(
    label: ledger.Label, module: fx.GraphModule, weights: Sequence[int], settings: Settings
) -> Compiled:
    try:
        graph, constants = encode(module, frozenset(weights))
    except Exception as error:
        run: Any = counted(
            lambda args: frames.runner(module)(*args), label.name, describe(error), settings.strict
        )
        run._boxed_call = True
        return run  # type: ignore[no-any-return]
    own = len(graph.inputs) - len(constants)

    def uncompiled(args: list[Any]) -> Any:
        given = args[:own]
        args.clear()
        return frames.runner(module)(*given)

    return Dispatcher(label, graph, constants, settings, uncompiled)


def counted(run: Compiled, name: str, reason: str, strict: bool, failure: bool = True) -> Compiled:
    """`run`, as a graph that stays uncompiled and says why."""
    row = ledger.uncompiled(name, reason, strict, failure)

    def call(*args: Any) -> Any:
        row.count_eager()
        return run(*args)

    return call
