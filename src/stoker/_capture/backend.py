"""`torch.compile(model, backend="stoker")`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from stoker import _settings
from stoker._errors import describe
from stoker._fx.encode import encode
from stoker._log import count
from stoker._protocol import platform
from stoker._runtime import ledger
from stoker._runtime.dispatch import Dispatcher
from stoker._settings import Settings

Compiled = Callable[..., Any]


def backend(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    options: Mapping[str, object] | None = None,
    mode: str | None = None,
) -> Compiled:
    settings = _settings.read(options, mode)
    count("traces")
    if reason := platform.why_not_here():
        return counted(module.forward, "graph", reason, settings.strict)

    # These use torch's private API, so they wait for the check of its version.
    from stoker._capture import aliasing, dynamo

    name = dynamo.frame_name()
    if settings.policy == "off":
        return counted(module.forward, name, "the policy is off", strict=False, failure=False)
    dynamo.add_missing_guards(module)
    dynamo.watch_recompile_limit(name, settings.strict)

    def forward(settings: Settings, graph: fx.GraphModule, _: Sequence[Any]) -> Compiled:
        return dispatcher(name, graph, dynamo.weight_places(), settings)

    return aliasing.compile_checked(
        module,
        dynamo.as_called(module, inputs),
        forward=functools.partial(forward, settings.unfrozen()),
        backward=lambda graph, _: dispatcher(f"{name} (backward)", graph, (), settings.unfrozen()),
        inference=functools.partial(forward, settings),
        fall_back=lambda reason: counted(module.forward, name, reason, settings.strict),
    )


if not platform.why_not_here():
    # Dynamo imports this module before it traces the first frame for this backend.
    from stoker._capture import recurrent

    recurrent.follow_for(backend)


def dispatcher(
    name: str, module: fx.GraphModule, weights: Sequence[int], settings: Settings
) -> Compiled:
    try:
        graph, constants = encode(module, frozenset(weights))
    except Exception as error:
        run: Any = counted(lambda args: module(*args), name, describe(error), settings.strict)
        run._boxed_call = True
        return run  # type: ignore[no-any-return]
    own = len(graph.inputs) - len(constants)

    def uncompiled(args: list[Any]) -> Any:
        given = args[:own]
        args.clear()
        return module(*given)

    return Dispatcher(name, graph, constants, settings, uncompiled)


def counted(run: Compiled, name: str, reason: str, strict: bool, failure: bool = True) -> Compiled:
    """`run`, as a graph that stays uncompiled and says why."""
    row = ledger.uncompiled(name, reason, strict, failure)

    def call(*args: Any) -> Any:
        row.count_eager()
        return run(*args)

    return call
