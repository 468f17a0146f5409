"""A graph break in plain words: what it is, where it is, and what to do about it."""

import re
from collections.abc import Sequence
from traceback import FrameSummary

from stoker import _places

# How the text of a graph break begins if stoker asked for it.
OURS = "stoker does not trace "
_OUTSIDE = "move it out of the compiled code"
# A pattern for Dynamo's text, what the user wrote, and the advice.
_KINDS = (
    (OURS + "(.+)", "{}", ""),
    (
        r"(?s)\Aassert\b.*Data.dependent|\Aassert\b.*generic_jump",
        "an `assert` on a tensor's value",
        "use torch._assert_async, which raises RuntimeError",
    ),
    (r"builtin operator `?(\w+)", "`{}`", _OUTSIDE),
    (
        r"Data.dependent (?:branching|jump)|generic_jump|guard on data.dependent",
        "a branch on a tensor's value",
        "write it with torch.where or torch.cond",
    ),
    (r"Tensor\.(item|tolist)\(", "`.{}()`", "keep the value in a tensor"),
    (r"(?i)\blogg(?:er|ing)\b", "a call of a logger", _OUTSIDE),
    (
        r"Dynamic shape operator[\s\S]*?aten\.(\w+)",
        "`{}`, whose result's size depends on data,",
        "use a mask of fixed size",
    ),
    (r"graph_break\(\)|compiler\.disable\(\)", "code that is kept from torch.compile", ""),
)


def explained(dynamos: str, stack: Sequence[FrameSummary]) -> str:
    """`stack` has the outermost frame first."""
    frames = [(frame.filename, frame.lineno) for frame in reversed(stack)]
    user, last = _places.users(frames), _places.spelled(*frames[0]) if frames else ""
    where = _places.at(last) + f", reached from {user}" * (user not in ("", last))
    asserts = bool(stack) and re.match(r"assert\b", stack[-1].line or "")
    facts = "assert " * bool(asserts) + dynamos.partition("from user code")[0]
    for pattern, what, advice in _KINDS:
        if found := re.search(pattern, facts):
            # Nobody can be told to edit a library.
            cure = f"; to avoid it, {advice}" if advice and user == last else ""
            return f"{what.format(*found.groups())}{where} is a graph break{cure}"
    line = f"`{stack[-1].line:.60}`" if stack and stack[-1].line else "the code"
    return f"{line}{where} is a graph break ({dynamos.strip().partition(chr(10))[0]})"
