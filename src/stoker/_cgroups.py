"""What a container or a systemd unit leaves this process of its machine."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

_SELF = Path("/proc/self")


def cores() -> int:
    """A quota, such as that of `docker --cpus`, does not show in the affinity."""
    found = [len(os.sched_getaffinity(0))]
    for names in (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")):
        found += [math.ceil(quota / period) for quota, period in _limits("cpu", *names)]
    return min(found)


def memory() -> int | None:
    """In bytes."""
    names = ("memory.max", "memory.limit_in_bytes")
    return min((most for name in names for [most] in _limits("memory", name)), default=None)


def _limits(controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in these files, for each group that sets them. No limit is `max` or -1."""
    for group in _groups(controller):
        with contextlib.suppress(OSError, ValueError):
            numbers = [int(word) for name in names for word in (group / name).read_text().split()]
            if min(numbers) > 0:
                yield numbers


def _groups(controller: str) -> Iterator[Path]:
    """This process's group and all above it, in either version. See cgroups(7) and proc(5)."""
    with contextlib.suppress(OSError, ValueError):
        rows = (row.split(":", 2) for row in (_SELF / "cgroup").read_text().splitlines())
        own = {name: Path(path) for _, names, path in rows for name in names.split(",")}
        for mount in (_SELF / "mountinfo").read_text(errors="replace").splitlines():
            _, _, _, root, point, *_, kind, _, options = mount.split(" ")
            is_first = kind == "cgroup" and controller in options.split(",")
            path = own.get("") if kind == "cgroup2" else own.get(controller) if is_first else None
            if path is not None:
                # A container may have only its own group mounted.
                inner = path.relative_to(root) if path.is_relative_to(root) else Path()
                yield from (point / each for each in (inner, *inner.parents))
