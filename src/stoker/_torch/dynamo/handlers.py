"""Whether the traced Python would catch an operator's error, which a graph cannot hand to it."""

import contextlib
import dis
import itertools
from typing import Any

from torch._dynamo.variables import ctx_manager

# No operator raises one of these because of a tensor's values.
_OF_PYTHON = frozenset(
    """AttributeError GeneratorExit ImportError KeyError KeyboardInterrupt ModuleNotFoundError
    NameError NotImplementedError OSError StopIteration TypeError""".split()  # noqa: SIM905
)
_ENDS = ("CHECK_EXC_MATCH", "RERAISE", "POP_EXCEPT", "WITH_EXCEPT_START")
_NO_STEPS = ("NOP", "CACHE", "EXTENDED_ARG", "PUSH_EXC_INFO", "BUILD_TUPLE", "NOT_TAKEN")


def catches(frame: Any) -> bool:
    """`frame` is one of Dynamo's translators, at the instruction that it has reached."""
    entry = frame.current_instruction.exn_tab_entry
    while entry is not None:
        if entry.target.opname == "PUSH_EXC_INFO" and _clause_catches(frame, entry.target):
            return True
        entry = entry.target.exn_tab_entry
    # Asking a lazy variable for its class would make Dynamo guard it.
    exits = (each for each in frame.stack if type(each) is ctx_manager.WithExitFunctionVariable)
    return any(_manager_catches(frame, each.ctx) for each in exits)


def _clause_catches(frame: Any, start: Any) -> bool:
    """An `except` clause ends its test with a jump to the next one. A `finally` raises again."""
    rest = itertools.islice(frame.instructions, frame.indexof[start], None)
    named = []
    for step in rest:
        if step.opname in _ENDS:
            break
        named += [str(step.argval)] * (step.opname not in _NO_STEPS)
    if step.opname != "CHECK_EXC_MATCH":
        return bool(step.opname == "POP_EXCEPT")
    following = next(step.target for step in rest if step.target)
    return not _OF_PYTHON.issuperset(named) or _clause_catches(frame, following)


def _manager_catches(frame: Any, manager: Any) -> bool:
    """Those that Dynamo has a variable of its own for, such as `no_grad`, only restore a mode."""
    if not isinstance(manager, ctx_manager.GenericContextWrappingVariable):
        return False
    leave: Any = type(manager.value).__exit__  # type: ignore[attr-defined]
    if leave is contextlib._GeneratorContextManager.__exit__:
        generator = frame.output.side_effects.store_attr_mutations.get(manager, {}).get("gen")
        suspended = getattr(generator, "inline_tracer", None)
        return suspended is None or catches(suspended)
    if (code := getattr(leave, "__code__", None)) is None:
        return True
    # One that neither looks at the error nor returns anything lets it pass.
    about = set(code.co_varnames[1 : 4 if code.co_argcount > 3 else code.co_argcount + 1])
    for before, step in itertools.pairwise(dis.get_instructions(code)):
        given = step if step.opname == "RETURN_CONST" else before
        if step.opname.startswith("RETURN_") and ("CONST" not in given.opname or given.argval):
            return True
        names = step.argval if type(step.argval) is tuple else (step.argval,)
        if step.opcode in (*dis.haslocal, *dis.hasfree) and about.intersection(names):
            return True
    return False
