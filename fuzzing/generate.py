"""The program of a seed."""

import re
from typing import NamedTuple

import torch

from fuzzing.builder import Builder, Unfit
from fuzzing.program import Program
from fuzzing.steps import KINDS

# Programs in a row that have the same flavour, and so can share a build.
GROUP = 25


# A variable whose values are read, and not only its shape.
_READ = re.compile(r"(?<!_like\()\bv\d+\b(?!\.shape|\.numel)")


class Flavour(NamedTuple):
    symbolic: bool = False
    weights: bool = False
    freeze: bool = False


_PLAIN, _SYMBOLIC = Flavour(), Flavour(symbolic=True)
_MODEL, _FROZEN = Flavour(weights=True), Flavour(weights=True, freeze=True)
# Symbols triple the cost of a program.
_FLAVOURS = (
    *(_PLAIN, _SYMBOLIC, _FROZEN, _PLAIN, _PLAIN, _MODEL, _PLAIN, _FROZEN._replace(symbolic=True)),
    *(_PLAIN, _PLAIN, _PLAIN, _SYMBOLIC, _FROZEN, _PLAIN, _PLAIN, _MODEL, *[_PLAIN] * 4),
)


def generate(seed: int) -> Program:
    flavour = _FLAVOURS[seed // GROUP % len(_FLAVOURS)]
    b = Builder(seed, gradients=seed % 4 == 0 and not flavour.freeze, weights=flavour.weights)
    while True:
        try:
            program = _drawn(b, flavour)
            # Autograd may refuse a write only once it needs the value that was overwritten.
            program(*program.arguments())
            return program
        except (Unfit, RuntimeError):
            b.inputs, b.steps, b.values = [], [], []


def _drawn(b: Builder, flavour: Flavour) -> Program:
    if flavour.weights:
        shape = b.one_of((b.randint(1, 9), 128), (2, 3, 130), (2, b.one_of(3, 32), 7, 8))
        b.values.append(b.new(shape, torch.float32))
    else:
        b.values.append(b.new(b.shape(b.one_of(0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4, 4))))
    # Each program favours a few kinds, so that those meet each other often.
    frequencies = [
        kind.frequency * b.one_of(0.3, 1, 1, 4) * (5 if kind.is_layer and flavour.weights else 1)
        for kind in KINDS
    ]
    length = min(b.randint(3, 12), b.randint(3, 12))
    while len(b.steps) < length:
        [kind] = b.choices(KINDS, frequencies)
        b.attempt(kind.draw, kind.accuracy, kind.writes)
    used = {name for step in b.steps for name in _READ.findall(step.text)}
    # Tracing drops what nothing uses, along with its errors, so all of that is returned.
    outputs = [s.name for s in b.steps if s.name and (s.name not in used or b.chance(0.1))]
    outputs += [s.operands()[0] for s in b.steps if not s.name and s.text[0] == "v"]
    outputs = [*dict.fromkeys(outputs or ["x0"])]
    if flavour.weights:
        # Outputs that share memory would switch off the passes for the whole build.
        outputs = [*{b.scope[n].untyped_storage()._cdata: n for n in outputs}.values()]
    fixed = {0, 1, *(size for each in b.inputs if each.is_weight for size in each.shape)}
    sizes = sorted({size for each in b.inputs for size in each.shape} - fixed)
    chosen = b.sample(sizes, min(len(sizes), 2)) if flavour.symbolic else []
    symbolic = tuple((size, size + b.one_of(1, 2, 12, size)) for size in chosen)
    return Program(b.number, (*b.inputs,), (*b.steps,), (*outputs,), symbolic, flavour.freeze)
