"""What to do with a call that no trace serves."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from stoker._tracing.record import Break

# torch.compile's limit of 8 is used up by four ordinary requests to `generate`.
MAX_TRACES = 32


@dataclass(frozen=True)
class Situation:
    # Why its tracing cannot be left to a child just now.
    no_child: str | None = None
    # What tracing has found for such a call.
    broken: Break | None = None
    in_caller: str | None = None
    untraceable: str | None = None
    better_eager: str | None = None
    # torch's stance, unless it is the default.
    stance: str | None = None
    traces: int = 0
    limit: int | None = None
    last_cause: str | None = None
    # Whether its latest tracers came to grief.
    is_resting: bool = False


class Decision(NamedTuple):
    """`excused` is eager on purpose, `failed` is eager for good, and `later` is eager for now."""

    action: Literal["python", "caller", "raise", "excused", "failed", "later", "trace"]
    reason: str = ""


def decide(now: Situation) -> Decision:
    if now.broken and not now.no_child:
        return Decision("python" if now.broken.has_modules else "excused", now.broken.reason)
    if now.better_eager:
        return Decision("excused", now.better_eager)
    if now.untraceable:
        return Decision("later", now.untraceable)
    if reason := now.in_caller or now.no_child:
        return Decision("caller", reason)
    if now.stance:
        action = "raise" if now.stance == "fail_on_recompile" else "excused"
        return Decision(action, f"the stance is {now.stance}")  # type: ignore[arg-type]
    if now.traces >= (limit := now.limit or MAX_TRACES):
        latest = f", most recently because {now.last_cause}" if now.last_cause else ""
        return Decision(
            "failed",
            f"it was traced {limit} times{latest}, so new cases run eagerly. Pass a higher"
            " recompile_limit, or keep values that change in tensors",
        )
    return Decision("later" if now.is_resting else "trace")
