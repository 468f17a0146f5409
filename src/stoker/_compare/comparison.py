"""What `stoker.compare` returns."""

from dataclasses import dataclass

from stoker._units import amount, table


@dataclass(frozen=True)
class ComparisonRow:
    name: str
    # The median time of a call, and eager's over it.
    seconds: float
    speedup: float
    # The norm of the difference from eager's result over that result's norm, for the worst output.
    error: float
    # Why it did not run as its name says, if it did not.
    reason: str | None = None


@dataclass(frozen=True, repr=False)
class Comparison:
    """It prints as a table."""

    rows: tuple[ComparisonRow, ...]

    def __repr__(self) -> str:
        cells = [
            [row.name, amount(row.seconds, "s"), f"{row.speedup:.2f}x", f"{row.error:.2g}"]
            for row in self.rows
        ]
        reasons = [f"{row.name}: {row.reason}" for row in self.rows if row.reason]
        return "\n".join([table([["name", "time", "speed-up", "error"], *cells]), *reasons])
