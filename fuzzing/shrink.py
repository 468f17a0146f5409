"""Making a failing program as small as it can be. All candidates of a round share a build."""

import dataclasses
from collections.abc import Iterator
from dataclasses import replace

from fuzzing.check import Finding, isolated
from fuzzing.inputs import Input
from fuzzing.program import NAMESPACE, Program, Step
from fuzzing.state import State


def shrink(finding: Finding) -> Finding:
    while True:
        tidied = dict.fromkeys(map(_tidied, _simpler(finding.program)))
        candidates = [p for p in tidied if _size(p) < _size(finding.program) and _runs(p)]
        failing = [each for each in isolated(candidates).findings if each.kind == finding.kind]
        if not failing:
            return finding
        finding = min(failing, key=lambda each: _size(each.program))


def _size(program: Program) -> tuple[int, ...]:
    quirks = sum(bool(x.order) + bool(x.quirk) + x.needs_gradient for x in program.inputs)
    return len(program.steps), len(program.outputs), quirks + len(program.symbolic)


def _simpler(program: Program) -> Iterator[Program]:
    steps, scope = program.steps, {**NAMESPACE, "s": State()}
    scope |= {each.name: arg for each, arg in zip(program.inputs, program.arguments())}
    for place, step in enumerate(steps):
        step.run(scope)
        rest = steps[:place] + steps[place + 1 :]
        if not step.name:
            yield replace(program, steps=rest)
            continue
        yield replace(program, steps=steps[: place + 1], outputs=(step.name,))
        if len(program.outputs) > 1:
            yield replace(program, outputs=tuple(n for n in program.outputs if n != step.name))
        # The step's result becomes an input.
        value = scope[step.name]
        order = sorted(range(value.dim()), key=lambda dim: -value.stride(dim))
        wanted = value.is_floating_point() and any(x.needs_gradient for x in program.inputs)
        given = Input(step.name, value.dtype, (*value.shape,), order=(*order,))
        inputs = (*program.inputs, replace(given, needs_gradient=wanted))
        yield replace(program, inputs=inputs, steps=rest)
    yield replace(program, symbolic=())
    for plain in ({"order": ()}, {"quirk": ""}, {"needs_gradient": False}):
        yield replace(
            program, inputs=tuple(dataclasses.replace(x, **plain) for x in program.inputs)
        )


def _tidied(program: Program) -> Program:
    """Without the steps and inputs that nothing needs. Writes are kept."""
    needed, steps = set(program.outputs), list[Step]()
    for step in reversed(program.steps):
        if not step.name or step.name in needed:
            steps.insert(0, step)
            needed.update(step.operands())
    inputs = tuple(each for each in program.inputs if each.name in needed)
    sizes = {size for each in inputs for size in each.shape}
    symbolic = tuple(pair for pair in program.symbolic if pair[0] in sizes)
    return replace(program, inputs=inputs, steps=tuple(steps), symbolic=symbolic)


def _runs(program: Program) -> bool:
    try:
        program(*program.arguments())
    except (RuntimeError, LookupError, ValueError, AssertionError):
        return False
    return bool(program.steps)
