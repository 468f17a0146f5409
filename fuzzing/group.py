"""Many programs as one module, so that they share one trace and one build."""

import contextlib
import hashlib
import importlib.util
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fuzzing.program import NAMESPACE, Program, Run, results
from fuzzing.state import State


def source(programs: Sequence[Program]) -> str:
    lines, calls = [], []
    for at, program in enumerate(programs):
        names = [each.name for each in program.inputs]
        lines += [f"def program{at}({', '.join(['s', *names])}):"]
        lines += [f"    {step}" for step in program.steps]
        lines += [f"    return [{', '.join(program.outputs)}]"]
        given = [f"{'self.' * x.is_weight}p{at}_{x.name}" for x in program.inputs]
        calls += [f"            program{at}({', '.join([_state(at, program), *given])}),"]
    parameters = ", ".join(["self", *_parameters(programs)])
    lines += ["class Programs(torch.nn.Module):", f"    def forward({parameters}):"]
    return "\n".join([*lines, "        return [", *calls, "        ]\n"])


def _state(at: int, program: Program) -> str:
    return f"s{at}" if program.has_state else "None"


def _parameters(programs: Sequence[Program]) -> list[str]:
    tensors = (
        f"p{at}_{x.name}" for at, p in enumerate(programs) for x in p.inputs if not x.is_weight
    )
    return [*tensors, *(f"s{at}" for at, p in enumerate(programs) if p.has_state)]


class Group:
    def __init__(self, programs: Sequence[Program], module: torch.nn.Module) -> None:
        self.programs, self.module = programs, module

    def __call__(
        self, compiled: Callable[..., Any], inputs: Sequence[Sequence[torch.Tensor]]
    ) -> list[list[torch.Tensor]]:
        """What each program gives, had it been called by itself."""
        args = [self._given(at, tensors) for at, tensors in enumerate(inputs)]
        states = [State() for _ in args]
        plain = [
            arg
            for program, given in zip(self.programs, args)
            for each, arg in zip(program.inputs, given)
            if not each.is_weight
        ]
        with torch.set_grad_enabled(any(program.has_gradients for program in self.programs)):
            outputs = compiled(*plain, *(s for s, p in zip(states, self.programs) if p.has_state))
            return results([*map(Run, self.programs, args, outputs, states)])

    def _given(self, at: int, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        program, args = self.programs[at], []
        for each, arg in zip(program.inputs, program.leaves(tensors)):
            if each.is_weight:
                name = f"p{at}_{each.name}"
                if not (program.freeze and hasattr(self.module, name)):
                    setattr(self.module, name, torch.nn.Parameter(arg, each.needs_gradient))
                arg = getattr(self.module, name)
            else:
                _mark_symbols(arg, each.shape, dict(program.symbolic))
            args.append(arg)
        return args


def _mark_symbols(tensor: torch.Tensor, shape: Sequence[int], symbolic: Mapping[int, int]) -> None:
    for dim in (dim for dim, size in enumerate(shape) if size in symbolic):
        torch._dynamo.maybe_mark_dynamic(tensor, dim)


@contextlib.contextmanager
def imported(programs: Sequence[Program]) -> Iterator[Group]:
    """The source is in a file, as a user's is. Its name keeps its traces apart from others'."""
    text = source(programs)
    name = f"programs_{hashlib.sha256(repr(programs).encode()).hexdigest()[:16]}"
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, f"{name}.py")).write_text(text)
        spec = importlib.util.spec_from_file_location(name, path)
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        vars(module).update(NAMESPACE)
        try:
            spec.loader.exec_module(module)
            yield Group(programs, module.Programs())
        finally:
            del sys.modules[name]
