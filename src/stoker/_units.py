"""Sizes and times, as people write them."""

import re

from stoker._errors import SettingError

# A smaller number without a unit was hardly meant as bytes.
_LEAST_BARE = 1_000_000


def parse_size(name: str, text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?)\s*(?:([kmgt])(i?))?b?", text.strip().lower())
    if match:
        number, unit, binary = match.groups()
        scale = (1024 if binary else 1000) ** " kmgt".index(unit or " ")
        size = int(float(number) * scale)
        if 0 < size < _LEAST_BARE and text.strip()[-1].isdigit():
            raise SettingError(f"{name} is {text!r}, so give its unit, as in {number}GB")
        if size:
            return size
    raise SettingError(f"{name} is {text!r}; give a size such as 500MB, 10GB or 2GiB")


def amount(number: float, unit: str) -> str:
    """With three digits and a decimal prefix."""
    prefixes = [(10.0**power, name) for power, name in zip(range(15, -9, -3), "PTGMk mu")]
    rounded = float(f"{number:.3g}")
    scale, prefix = next(((s, p) for s, p in prefixes if rounded >= s), prefixes[-1])
    if not number or (unit == "s" and scale > 1):
        return f"{number:,.0f} {unit}"
    return f"{rounded / scale:.3g} {prefix.strip()}{unit}"


def table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
