"""What `stoker.stats()` returns."""

from dataclasses import dataclass, fields
from typing import Literal

State = Literal["pending", "native", "eager"]


@dataclass(frozen=True)
class GraphStats:
    key: str | None
    name: str
    state: State
    reason: str | None


@dataclass(frozen=True, repr=False)
class Stats:
    """A snapshot of this process. It prints as a table."""

    native_calls: int
    eager_calls: int
    traces: int
    local_hits: int
    remote_hits: int
    builds: int
    failures: int
    bytes_sent: int
    graphs: tuple[GraphStats, ...]

    def __repr__(self) -> str:
        names = [field.name for field in fields(self) if field.name != "graphs"]
        text = _table([names, [f"{getattr(self, name):,}" for name in names]])
        rows = [[(g.key or "-")[:12], g.name, g.state, g.reason or ""] for g in self.graphs]
        return f"{text}\n\n{_table([['key', 'name', 'state', 'reason'], *rows])}" if rows else text


def _table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
