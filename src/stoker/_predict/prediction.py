"""What `stoker.predict` returns."""

import html
from dataclasses import dataclass
from typing import Literal

from stoker._units import amount, table

_MOST_ROWS = 15


@dataclass(frozen=True)
class OpPrediction:
    """One kernel. A fused one is named after all of its operators."""

    name: str
    shapes: tuple[tuple[int, ...], ...]
    seconds: float
    flops: int
    bytes: int
    bound: Literal["compute", "memory"]
    # Whether nothing like it has been measured on this hardware.
    extrapolated: bool


@dataclass(frozen=True, repr=False)
class Prediction:
    """The time and memory of one call. It prints as a table."""

    hardware: str
    compiled: bool
    # What the caller waits, and the range that this is likely to be in.
    seconds: float
    low: float
    high: float
    # The kernels' time, and the host's for starting them. On a GPU they overlap.
    device_seconds: float
    launch_seconds: float
    # With the weights and the inputs.
    peak_bytes: int
    fits: bool
    ops: tuple[OpPrediction, ...]
    # What had to be assumed.
    notes: tuple[str, ...]

    @property
    def extrapolated(self) -> float:
        """The share of `device_seconds` that is in extrapolated operators."""
        return self._share([op for op in self.ops if op.extrapolated])

    def __repr__(self) -> str:
        return "\n".join([self._headline(), "", table(self._rows()), *self._footnotes()])

    def _repr_html_(self) -> str:
        rows = (
            "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row)
            for tag, row in zip(["th", *["td"] * (_MOST_ROWS + 1)], self._rows())
        )
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self._footnotes() if note)
        body = "".join(f"<tr>{row}</tr>" for row in rows)
        return f"<p><b>{html.escape(self._headline())}</b></p><table>{body}</table>{notes}"

    def _headline(self) -> str:
        seconds, low, high = (amount(time, "s") for time in (self.seconds, self.low, self.high))
        return (
            f"{self.hardware}, {'compiled' if self.compiled else 'eager'}: {seconds} ({low} to"
            f" {high}), peak memory {amount(self.peak_bytes, 'B')}"
            + ", which does not fit"
            * (not self.fits)
        )

    def _rows(self) -> list[list[str]]:
        alike: dict[tuple[str, bool], list[OpPrediction]] = {}
        for op in self.ops:
            alike.setdefault((op.name, op.extrapolated), []).append(op)
        groups = sorted(alike.values(), key=self._share, reverse=True)
        named = [(ops[0].name, ops) for ops in groups[:_MOST_ROWS]]
        if rest := [op for ops in groups[_MOST_ROWS:] for op in ops]:
            named.append(("all others", rest))
        rows = [["operator", "calls", "time", "share", "FLOPs", "bytes", "bound by"]]
        for name, ops in named:
            computing = self._share([op for op in ops if op.bound == "compute"])
            shown = name if len(name) <= 48 else f"{name[:45]}..."
            rows.append(
                [
                    shown + " *" * any(op.extrapolated for op in ops),
                    f"{len(ops):,}",
                    amount(sum(op.seconds for op in ops), "s"),
                    f"{self._share(ops):.1%}",
                    amount(sum(op.flops for op in ops), "").strip(),
                    amount(sum(op.bytes for op in ops), "B"),
                    "compute" if computing > self._share(ops) / 2 else "memory",
                ]
            )
        return rows

    def _footnotes(self) -> list[str]:
        kernels, host = amount(self.device_seconds, "s"), amount(self.launch_seconds, "s")
        lines = ["", f"The kernels take {kernels}, and launching them {host}."]
        if any(op.extrapolated for op in self.ops):
            lines.append(
                f"* Extrapolated, {self.extrapolated:.0%} of the kernels' time:"
                " not measured on this hardware."
            )
        return [*lines, *self.notes]

    def _share(self, ops: list[OpPrediction]) -> float:
        return sum(op.seconds for op in ops) / (self.device_seconds or 1)
