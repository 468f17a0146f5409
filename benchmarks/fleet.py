"""Whole programs in a fleet: on the machine that publishes their traces, and on a new one."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.harness import Lab, laboratory, quartiles, speed_up, table
from benchmarks.programs import PROGRAMS
from benchmarks.results import Row
from deploy.local import write_signing_key

CLIENTS = 20


def programs(lab: Lab, options: argparse.Namespace) -> None:
    workers, ci = lab.folder / "workers.pem", lab.folder / "ci.pem"
    keys = {"STOKER_PUBLIC_KEY": f"{write_signing_key(workers)} {write_signing_key(ci)}"}
    with laboratory("--signing-key", str(workers)) as team, ThreadPoolExecutor(CLIENTS) as pool:
        rows = [_rows(team, name, keys, ci) for name in options.model or (*PROGRAMS, "generate")]
        runs, starts = zip(*rows)
        table("A run of a whole program, in milliseconds", runs, "programs")
        table("Until a whole run is native, in seconds", starts, "fleet")
        crowd = ("start", "plain module", "stoker.compile")
        team.probe(*crowd, **keys, STOKER_PUBLISH_KEY=str(ci))
        found = list(pool.map(lambda _: team.probe(*crowd, **keys), range(CLIENTS)))
    totals = {name: str(sum(each[name] for each in found)) for name in ("traces", "builds")}
    table(f"{CLIENTS} new clients at once, each of which became native", [totals])


def _rows(team: Lab, name: str, keys: dict[str, str], ci: Path) -> tuple[Row, Row]:
    def start(contender: str, **env: str) -> dict[str, float]:
        return team.probe("programs.start", name, contender, **keys, **env)

    home, cache = {"STOKER_HOME": team.fresh()}, {"TORCHINDUCTOR_CACHE_DIR": team.fresh()}
    eager, cold = start("eager"), start("stoker.compile", **home, STOKER_PUBLISH_KEY=str(ci))
    new, warm = start("stoker.compile"), start("stoker.compile", **home)
    assert not any(each["traces"] or each["builds"] for each in (new, warm)), (new, warm)
    times = team.probe("programs.steady", name, **keys, **home, **cache)
    # That has filled stock's cache.
    stock = start("stock", **cache)["native"]
    label = {"program": f"`{name}`"}
    return label | quartiles(times) | speed_up(times), label | {
        "slowest step: eager, cold": f"{eager['slowest']:.2f}, {cold['slowest']:.2f}",
        "cold": f"{cold['native']:.0f}",
        "new machine": f"{new['native']:.2f}",
        "warm home": f"{warm['native']:.2f}",
        "stock warm": f"{stock:.1f}",
        "new machine over stock": f"{new['native'] / stock:.2f}x",
    }
