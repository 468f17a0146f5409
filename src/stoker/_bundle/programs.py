"""A model as a torch.export program that is right for as many sizes as can be had."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from stoker._errors import UnsupportedError
from stoker._torch import modules, symbols
from stoker._torch.recurrent import tracing as recurrent
from stoker._torch.tensors import pytree


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        owner = getattr(function, "__self__", None)
        if isinstance(owner, torch.nn.Module):
            self.model = owner
        self.forward = function


def as_module(model: Any) -> torch.nn.Module:
    model = getattr(type(model), "_stoker_original", lambda _: model)(model)
    model = modules.uncompiled(model)
    if not callable(model) or isinstance(model, type):
        raise UnsupportedError(f"stoker takes a module or a function, not {model!r:.80}")
    module = model if isinstance(model, torch.nn.Module) else _Function(model)
    for name, part in module.named_modules():
        if type(part).__module__.startswith("torch.ao.nn.quantized"):
            raise UnsupportedError(
                f"{name or 'the model'} was made by torch.ao.quantization, whose packed weights"
                " cannot be traced. Use torchao.quantization.quantize_(model,"
                " Int8DynamicActivationInt8WeightConfig()) instead"
            )
    return module


@contextlib.contextmanager
def traced(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], shapes: Any
) -> Iterator[ExportedProgram]:
    """The program, and the settings under which it may be traced further."""
    # Stand-ins, so that no two examples share memory and each has a plain layout.
    args, kwargs = pytree.tree_map_only(torch.Tensor, _example, (args, dict(kwargs)))

    def attempt(shapes: Any, oblivious: bool) -> tuple[ExportedProgram, bool]:
        with symbols.size_oblivious(oblivious), recurrent.in_python():
            program = torch.export.export(module, args, kwargs, dynamic_shapes=shapes)
        return program, oblivious

    with torch.inference_mode(False), torch.no_grad():
        try:
            # Otherwise torch assumes that no dynamic size is 0 or 1.
            program, oblivious = attempt(shapes, shapes is not None)
        except Exception:
            if shapes is None:
                raise
            # The model treats some size of 1 apart. The declaration has to hold from 2 on, and
            # then only what the model really assumes becomes a rule.
            program, oblivious = attempt(shapes, False)
            with contextlib.suppress(Exception):
                program, oblivious = attempt(pytree.tree_map(_loosened, shapes), True)
        with symbols.size_oblivious(oblivious):
            yield program


def _example(tensor: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode(False):
        return tensor.detach().clone()


def _loosened(dim: Any) -> Any:
    if not isinstance(dim, Dim):
        return dim
    return Dim.DYNAMIC(min=dim.min, max=dim.max if isinstance(dim.max, int) else None)
