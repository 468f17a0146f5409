"""The program of a seed."""

import re
from collections.abc import Collection
from typing import NamedTuple

import torch

from fuzzing.builder import Builder, Unfit
from fuzzing.program import Program, Step
from fuzzing.state import State
from fuzzing.steps import KINDS

# Programs in a row that have the same flavour, and so can share a build.
GROUP = 25


# A variable whose values are read, and not only its shape.
_READ = re.compile(r"(?<!_like\()\bv\d+\b(?!\.shape|\.numel)")


class Flavour(NamedTuple):
    symbolic: bool = False
    weights: bool = False
    freeze: bool = False
    gradients: bool = False
    # Whether outputs may be views of inputs, which `stoker.compile` may trace a second time.
    views: bool = False


_PLAIN, _SYMBOLIC, _TRAINED = Flavour(), Flavour(symbolic=True), Flavour(gradients=True)
_MODEL, _FROZEN = Flavour(weights=True), Flavour(weights=True, freeze=True)
_VIEWS = Flavour(views=True)
_USUAL = (_PLAIN, _TRAINED, _PLAIN, _FROZEN, _PLAIN, _PLAIN, _MODEL, _PLAIN)
# Symbols make a program four times as costly, so only every tenth group has them.
_FLAVOURS = (
    *(_PLAIN, _SYMBOLIC, _FROZEN, _TRAINED, _PLAIN, _MODEL, _PLAIN, _VIEWS, _PLAIN, _PLAIN),
    *(*_USUAL, _MODEL._replace(gradients=True), _FROZEN._replace(symbolic=True)),
    *(*_USUAL, _VIEWS, _SYMBOLIC),
    *(*_USUAL, _PLAIN, _TRAINED._replace(symbolic=True)),
)


def generate(seed: int, features: Collection[str] = ()) -> Program:
    flavour = _FLAVOURS[seed // GROUP % len(_FLAVOURS)]
    b = Builder(seed, flavour.gradients, flavour.weights)
    while True:
        try:
            program = _drawn(b, flavour, features)
            # Autograd may refuse a write only once it needs the value that was overwritten.
            program(*program.arguments())
            return program
        except (Unfit, RuntimeError, LookupError):
            b.inputs, b.steps, b.values, b.scope["s"] = [], [], [], State()


def _drawn(b: Builder, flavour: Flavour, features: Collection[str]) -> Program:
    if flavour.weights:
        shape = b.one_of((b.randint(1, 9), 128), (2, 3, 130), (2, b.one_of(3, 32), 7, 8))
        b.values.append(b.new(shape, torch.float32))
    else:
        b.values.append(b.new(b.shape(b.one_of(0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4, 4))))
    # Each program favours a few kinds, so that those meet each other often.
    frequencies = [
        kind.frequency * b.one_of(0.3, 1, 1, 4) * (5 if kind.is_layer and flavour.weights else 1)
        if kind.feature in (None, *features)
        else 0
        for kind in KINDS
    ]
    length = min(b.randint(3, 12), b.randint(3, 12))
    while len(b.steps) < length:
        [kind] = b.choices(KINDS, frequencies)
        b.attempt(kind.draw, kind.accuracy, kind.writes)
    used = {name for step in b.steps for name in _READ.findall(step.text)}
    # A result that nothing uses could be wrong unnoticed, so all of that is returned.
    outputs = [s.name for s in b.steps if s.name and (s.name not in used or b.chance(0.1))]
    outputs += [s.operands()[0] for s in b.steps if not s.name and s.text[0] == "v"]
    lists = [s.text.partition("]")[0] for s in b.steps if s.text.startswith("torch._foreach")]
    outputs += _READ.findall(" ".join(lists))
    outputs = [*dict.fromkeys(outputs or ["x0"])]
    if flavour.weights:
        # Outputs that share memory would switch off the passes for the whole build.
        outputs = [*{b.scope[n].untyped_storage()._cdata: n for n in outputs}.values()]
    if not flavour.views:
        outputs = [_apart_from_inputs(b, name) for name in outputs]
        if any(b.scope[each.name].requires_grad != each.needs_gradient for each in b.inputs):
            raise Unfit
    fixed = {0, 1, *(size for each in b.inputs if each.is_weight for size in each.shape)}
    sizes = sorted({size for each in b.inputs for size in each.shape} - fixed)
    chosen = b.sample(sizes, min(len(sizes), 2)) if flavour.symbolic else []
    symbolic = tuple((size, size + b.one_of(1, 2, 12, size)) for size in chosen)

    def some(feature: str) -> tuple[str, ...]:
        return (*(n for n in outputs if b.gradients and feature in features and b.chance(0.4)),)

    twice = b.gradients and "double-backward" in features and b.chance(0.3)
    gradients = some("partial-losses"), some("intermediates"), twice
    return Program(
        b.number, (*b.inputs,), (*b.steps,), (*outputs,), symbolic, flavour.freeze, *gradients
    )


def _apart_from_inputs(b: Builder, name: str) -> str:
    storages = {b.scope[each.name].untyped_storage()._cdata for each in b.inputs}
    if b.scope[name].untyped_storage()._cdata not in storages:
        return name
    b.steps.append(Step(f"v{len(b.steps)}", f"{name}.clone()"))
    return b.steps[-1].name
