"""Counts of jobs and threads keep to a container's limits. The files are as Linux writes them."""

import os

import pytest

from stoker import _cgroups
from stoker._worker.builder import default_slots

SECOND = "0::/pods/one\n", ["/ {}/all rw,relatime shared:9 - cgroup2 cgroup2 rw,nsdelegate"]
# As Docker shows it: the path is the host's, and only the container's own group is mounted.
FIRST = (
    "5:memory:/docker/abc\n4:cpuset:/other\n3:cpu,cpuacct:/docker/abc\n0::/\n",
    [
        "/docker/abc {}/cpu ro - cgroup cgroup rw,cpu,cpuacct",
        "/docker/abc {}/memory ro master:4 - cgroup cgroup rw,memory",
    ],
)
UNLIMITED = {"cpu/cpu.cfs_quota_us": -1, "memory/memory.limit_in_bytes": 9223372036854771712}
PERIOD = {"cpu/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("layout", "files", "cores", "slots"),
    [
        (SECOND, {"all/pods/one/cpu.max": "max 100000", "all/pods/one/memory.max": "max"}, 64, 64),
        (SECOND, {"all/pods/one/cpu.max": "150000 100000"}, 2, 2),
        (SECOND, {"all/pods/one/cpu.max": "900000 100000", "all/pods/cpu.max": "1 2"}, 1, 1),
        (SECOND, {"all/pods/one/cpu.max": "9900000 100000", "all/memory.max": 2**35}, 64, 4),
        (SECOND, {"all/pods/one/memory.max": 2**30}, 64, 1),
        (
            FIRST,
            UNLIMITED | PERIOD,
            64,
            64,
        ),
        (FIRST, {"cpu/cpu.cfs_quota_us": 300000} | PERIOD, 3, 3),
        (FIRST, {"memory/memory.limit_in_bytes": 2**34}, 64, 2),
        (("", []), {}, 64, 64),
    ],
)
def test_the_least_limit_counts(tmp_path, monkeypatch, layout, files, cores, slots):
    mounts = "".join(f"36 27 0:32 {row.format(tmp_path)}\n" for row in layout[1])
    for name, text in (files | {"cgroup": layout[0].strip(), "mountinfo": mounts.strip()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(_cgroups, "_SELF", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    assert (_cgroups.cores(), default_slots()) == (cores, slots)
    assert default_slots(memory=10**6) == cores


def test_this_machines_own_files_are_understood():
    assert 1 <= default_slots() <= _cgroups.cores() <= len(os.sched_getaffinity(0))
