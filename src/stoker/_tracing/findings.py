"""What tracing has found out about one function, and the words for it."""

import errno
from typing import Any

import torch

from stoker._log import count, log, warn_once
from stoker._report.ledger import PASSING, Row
from stoker._tracing.cases import Case
from stoker._tracing.record import Break, Traced

_MAX_REMEMBERED = 256
# After this many accidents in a row, the next attempt waits this many seconds for each of them.
_PATIENCE, _REST = 3, 20


class Findings:
    def __init__(self, row: Row) -> None:
        self.row, self.traces, self.awaits_call = row, 0, False
        self.last_cause: str | None = None
        self._latest: tuple[Case | None, int] = None, 0
        # By the structure of the arguments: why Dynamo has to run in the caller's process, why no
        # trace can be used, and why none would pay.
        self.in_caller: dict[int, str] = {}
        self.untraceable: dict[int, str] = {}
        self.better_eager: dict[int, str] = {}
        # By the grad mode, why the function runs as Python. None if no reason was saved.
        self.breaks: dict[bool, Break | None] = {}
        self._accidents, self.rests_until = 0, 0.0

    def until_next_call(self, cause: str, reason: str) -> None:
        """`wait` is False for now. It would be so for good if it waited for the very same case."""
        self.row.reasons[cause], self.awaits_call = reason, True

    def note_call(self) -> None:
        self.awaits_call = False
        for cause in PASSING:
            self.row.reasons.pop(cause, None)

    def repeats(self, case: Case) -> int:
        """How many of the latest traces were made for it."""
        return self._latest[1] if self._latest[0] == case else 0

    def take(self, traced: Traced, case: Case, grad: bool) -> None:
        row, self._accidents = self.row, 0
        for cause in ("mishap", "accidents"):
            row.reasons.pop(cause, None)
        if traced.envelope:
            self.traces += 1
            self._latest = case, self.repeats(case) + 1
        if traced.traceback:
            count("failures")
            log.info("stoker: tracing %s failed\n%s", row.name, traced.traceback)
        if traced.broken:
            self.breaks[grad] = found = traced.broken
            if found.has_modules:
                self.until_next_call(
                    "next", f"its modules are traced at its next call: {found.reason}"
                )
        elif traced.untraceable:
            remember(self.untraceable, case.structure, traced.untraceable)
            row.fail(case.structure, traced.untraceable)
        elif traced.refusal:
            self.take_in_caller(case, traced.refusal)
        elif traced.local:
            row.note = f"its trace is not saved, and each process makes its own: {traced.local}"
        elif traced.unchecked:
            row.note = f"its trace was not compared with eager, which failed: {traced.unchecked}"

    def take_in_caller(self, case: Case, reason: str) -> None:
        row = self.row
        remember(self.in_caller, case.structure, reason)
        row.note = f"traced in this process, where calls wait for it: {reason}"
        self.until_next_call("next", row.note)
        warn_once(f"{row.name}: {reason}", f"{row.name} is {row.note}", row.where)

    def differentiated_twice(self, case: Case) -> None:
        reason = "its gradients are differentiated again, for which compiled code has to run twice"
        remember(self.better_eager, case.structure, reason)

    def cannot_fork(self, case: Case, error: OSError, now: float) -> None:
        reason = f"the process cannot fork ({error.strerror})"
        if error.errno in (errno.EAGAIN, errno.EMFILE, errno.ENFILE):
            self.accident(case, reason, now)
        else:
            self.take_in_caller(case, reason)

    def accident(self, case: Case, reason: str, now: float) -> None:
        """It says nothing of the function, so a later call tries again."""
        self._accidents += 1
        self.row.reasons.pop("mishap", None)
        if self._accidents < _PATIENCE:
            self.until_next_call("mishap", f"it is traced again at its next call: {reason}")
        elif torch.cuda.is_initialized():
            # The driver may be why, and then no later child would do better.
            self._accidents = 0
            self.take_in_caller(case, f"{reason}, in a process that uses CUDA")
        else:
            self.rests_until = now + _REST * self._accidents
            self.row.fail("accidents", f"{reason}; it will be tried again")


def remember(memory: dict[int, Any], key: int, value: Any) -> None:
    if len(memory) >= _MAX_REMEMBERED:
        memory.clear()
    memory[key] = value
