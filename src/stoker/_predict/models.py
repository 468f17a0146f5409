"""Tracing a model's own Python, so that the operators and the life of each tensor are eager's."""

import contextlib
import os
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from stoker import _settings
from stoker._bundle.bundle import Bundle
from stoker._call import wrappers
from stoker._errors import InputError, UnsupportedError, describe, require_tuple
from stoker._hardware import catalogue
from stoker._hardware.device import Device
from stoker._predict import graphs
from stoker._predict.recorder import Recorder
from stoker._predict.steps import Trace
from stoker._predict.twins import Twins
from stoker._torch.recurrent import tracing as recurrent
from stoker._torch.tensors import pytree

_BACKWARDS = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_CPU = torch.device("cpu")


class _Trains(BaseException):
    """The call turned out to need gradients."""


def device_for(hardware: str | os.PathLike[str] | None, call: Any) -> Device:
    home = _settings.read().home
    if hardware is not None:
        return catalogue.find(hardware, home)
    weights = call[0].parameters() if isinstance(call[0], torch.nn.Module) else ()
    for tensor in (*weights, *filter(torch.is_tensor, pytree.tree_leaves(call[1:]))):
        if tensor.is_cuda and torch.cuda.is_available():
            name = torch.cuda.get_device_name(tensor.device)
            return catalogue.calibrated(name, home, f"stoker calibrate --device {tensor.device}")
    threads = torch.get_num_threads()
    command = f"stoker calibrate --threads {threads}"
    return catalogue.calibrated(catalogue.cpu_name(threads), home, command)


def precision_of(model: Any) -> str:
    if isinstance(model, Bundle):
        return str(model._runner.manifest.options.get("precision", "full"))
    return _settings.read(wrappers.options_of(model)).precision


def trace(
    model: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any], device: Device
) -> Trace:
    require_tuple(args)
    if not callable(model) or isinstance(model, type):
        raise UnsupportedError(f"stoker takes a module or a function, not {model!r:.80}")
    try:
        if isinstance(model, Bundle):
            runner: Any = model._runner
            return graphs.trace(runner.graph, runner.sizes(args, kwargs))
        try:
            return _trace((model, args, dict(kwargs)), device.kind == "gpu", trains=False)
        except _Trains:
            return _trace((model, args, dict(kwargs)), device.kind == "gpu", trains=True)
    except InputError:
        raise
    except Exception as error:
        name = getattr(model, "__name__", type(model).__name__)
        raise UnsupportedError(f"{name} cannot be predicted: {describe(error)}") from error


def _trace(call: Any, on_gpu: bool, trains: bool) -> Trace:
    recorder = Recorder()
    twins = Twins(recorder)
    model, args, kwargs = twins.of(call)
    for group in (group for each in twins.optimizers for group in each.param_groups):
        # As torch chooses for weights that really are on a GPU.
        if on_gpu and group.get("foreach", False) is None and not group.get("fused"):
            group["foreach"] = True
    with recurrent.in_python(), recorder.recording(), _StandIns(twins, on_gpu, trains):
        with torch.set_grad_enabled(trains):
            if trains:
                # Only later steps begin with the optimizer's state in place.
                model(*args, **kwargs)
                recorder.restart()
            results = model(*args, **kwargs)
        found = recorder.finish()
    del results
    return found


class _StandIns(TorchFunctionMode):
    """Keeps real tensors and devices out, and takes the turns that torch takes on a GPU."""

    def __init__(self, twins: Twins, on_gpu: bool, trains: bool) -> None:
        super().__init__()
        self.twins, self.on_gpu, self.trains = twins, on_gpu, trains

    def __torch_function__(
        self, function: Any, _: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function in _BACKWARDS and not self.trains:
            raise _Trains
        args, kwargs = pytree.tree_map(self._stand_in, (args, kwargs or {}))
        if isinstance(getattr(function, "__self__", None), types.GetSetDescriptorType):
            return function(*args, **kwargs)
        if function is torch.Tensor.cuda:
            return args[0]
        if kwargs.get("device") is not None:
            kwargs["device"] = _CPU
        if function is torch.Tensor.to and args[1:] and isinstance(args[1], str | int):
            args = (args[0], _CPU, *args[2:])
        if self.on_gpu and function is functional.scaled_dot_product_attention:
            # A GPU's fused kernel does dropout too, and the CPU's would be passed over for it.
            args, kwargs = (*args[:4], *[0.0] * (len(args) > 4), *args[5:]), dict(kwargs)
            kwargs.pop("dropout_p", None)
        drops = function is functional.dropout and kwargs["training"] and kwargs["p"]
        if self.on_gpu and drops and not kwargs["inplace"]:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        with _as_cuda_autocast():
            return function(*args, **kwargs)

    def _stand_in(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value if _is_traced(value, self.twins) else self.twins.tensor(value)
        return _CPU if isinstance(value, torch.device) else value


def _is_traced(tensor: torch.Tensor, twins: Twins) -> bool:
    """A quantised tensor that the trace made is no FakeTensor itself, but holds some."""
    if not hasattr(tensor, "fake_mode") and hasattr(tensor, "__tensor_flatten__"):
        return _is_traced(getattr(tensor, tensor.__tensor_flatten__()[0][0]), twins)
    return getattr(tensor, "fake_mode", None) is twins.recorder.fake


def _as_cuda_autocast() -> contextlib.AbstractContextManager[Any]:
    if torch.is_autocast_enabled("cuda"):
        return torch.autocast("cpu", torch.get_autocast_dtype("cuda"))
    return contextlib.nullcontext()
