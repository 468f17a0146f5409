"""A copy of a model, or of a function with all that it refers to, whose tensors are fake.

`copy.deepcopy` would share functions, and with them the model and optimizer of a training step.
"""

import copy
import enum
import functools
import logging
import os
import sysconfig
import types
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from stoker._predict.recorder import Recorder
from stoker._torch import fakes, modules, operators, symbols
from stoker._torch.tensors import has_parts, storage_number

_SHARED = (
    type,
    types.ModuleType,
    enum.Enum,
    logging.Logger,
    str,
    int,
    float,
    operators.OperatorBase,
)
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    os.path.dirname(torch.__file__),
)


class Twins:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.optimizers: list[torch.optim.Optimizer] = []
        # With the original, so that its id is not used again.
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._storages: dict[int, torch.Tensor] = {}
        self._globals: dict[int, dict[str, Any]] = {}

    def tensor(self, real: torch.Tensor, weight: bool = False) -> torch.Tensor:
        if fakes.belongs_to(self.recorder.fake, real):
            return real
        if id(real) not in self._copies:
            with self.recorder.paused():
                fake = self._fake(real, weight or isinstance(real, torch.nn.Parameter))
                fake.requires_grad_(real.requires_grad)
                if isinstance(real, torch.nn.Parameter):
                    fakes.pass_as_parameter(fake)
                if real.is_leaf and real.grad is not None:
                    fake.grad = self._fake(real.grad, weight=False)
            self._keep(real, fake)
        return self._copies[id(real)][1]  # type: ignore[no-any-return]

    def of(self, value: Any) -> Any:
        if isinstance(value, _SHARED) or value is None:
            return value
        if isinstance(value, torch.Tensor):
            return self.tensor(value)
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if (plain := _uncompiled(value)) is not value:
            return self.of(plain)
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.MethodType):
            return types.MethodType(self.of(value.__func__), self.of(value.__self__))
        if type(value) is functools.partial:
            return functools.partial(
                self.of(value.func), *self.of(value.args), **self.of(value.keywords)
            )
        if type(value) is weakref.ref:
            return value if value() is None else weakref.ref(self.of(value()))
        if isinstance(value, tuple):
            items = [self.of(item) for item in value]
            if all(new is old for new, old in zip(items, value)):
                return value
            return getattr(type(value), "_make", type(value))(items)
        return self._object(value)

    def _object(self, value: Any) -> Any:
        try:
            if isinstance(value, list | dict | set):
                twin = self._keep(value, copy.copy(value))
            elif hasattr(value, "__dict__") and not hasattr(type(value), "__del__"):
                twin = self._keep(value, object.__new__(type(value)))
            else:
                return value
        except TypeError:
            # Its state is not Python's.
            return value
        if isinstance(value, torch.nn.Module):
            for buffer in modules.own_buffers(value):
                self.tensor(buffer, weight=True)
        if isinstance(twin, dict):
            items = [(self.of(key), self.of(item)) for key, item in value.items()]
            twin.clear()
            for key, item in items:
                twin[key] = item
        elif isinstance(twin, list | set):
            twin.clear()
            (twin.extend if isinstance(twin, list) else twin.update)(map(self.of, value))
        for name, item in list(getattr(value, "__dict__", {}).items()):
            vars(twin)[name] = None if name == modules.COMPILED_CALL else self.of(item)
        if isinstance(twin, torch.optim.Optimizer):
            self.optimizers.append(twin)
        return twin

    def _function(self, function: types.FunctionType) -> Any:
        code, names = function.__code__, function.__globals__
        users = not code.co_filename.startswith(_LIBRARIES)
        if not users and not function.__closure__:
            return function
        if users and id(names) not in self._globals:
            self._globals[id(names)] = dict(names)
        own = self._globals[id(names)] if users else names
        old_cells = function.__closure__ or ()
        new = [cell for cell in old_cells if id(cell) not in self._copies]
        for cell in new:
            self._keep(cell, types.CellType())
        cells = tuple(self._copies[id(cell)][1] for cell in old_cells)
        twin = self._keep(function, types.FunctionType(code, own, function.__name__, None, cells))
        for cell in new:
            try:
                contents = cell.cell_contents
            except ValueError:
                continue
            self._copies[id(cell)][1].cell_contents = self.of(contents)
        for name in names.keys() & set(_names_in(code)) if users else ():
            own[name] = self.of(names[name])
        twin.__defaults__ = self.of(function.__defaults__)
        twin.__kwdefaults__ = self.of(function.__kwdefaults__)
        vars(twin).update(vars(function))
        return twin

    def _fake(self, real: Any, weight: bool) -> torch.Tensor:
        if has_parts(real) and not isinstance(real, fakes.FakeTensor):
            names, context = real.__tensor_flatten__()
            parts = {name: self.tensor(getattr(real, name), weight) for name in names}
            with self.recorder.fake:
                return real.__tensor_unflatten__(parts, context, real.shape, real.stride())
        storage, number = real.untyped_storage(), storage_number(real)
        if number not in self._storages:
            whole = -(-symbols.hint(storage.nbytes()) // 16) * 16
            self._storages[number] = self.recorder.given([whole], [1], torch.uint8, weight)
        sizes, strides = ([*map(symbols.hint, each)] for each in (real.shape, real.stride()))
        within = self._storages[number], symbols.hint(real.storage_offset())
        fake = self.recorder.given(sizes, strides, real.dtype, weight, within)
        self.recorder.known.learn(fake, real)
        return fake

    def _keep(self, original: Any, twin: Any) -> Any:
        self._copies[id(original)] = original, twin
        return twin


def _uncompiled(value: Any) -> Any:
    if original := getattr(type(value), "_stoker_original", None):
        return original(value)
    return modules.uncompiled(value)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
