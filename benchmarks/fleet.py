"""A new machine of a fleet whose CI has published its traces."""

import argparse
from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness import Lab, laboratory, table
from benchmarks.programs import PROGRAMS
from deploy.local import write_signing_key

CLIENTS = 20


def fleet(lab: Lab, options: argparse.Namespace) -> None:
    workers, ci = lab.folder / "workers.pem", lab.folder / "ci.pem"
    keys = {"STOKER_PUBLIC_KEY": f"{write_signing_key(workers)} {write_signing_key(ci)}"}
    publishing, rows = {**keys, "STOKER_PUBLISH_KEY": str(ci)}, []
    with laboratory("--signing-key", str(workers)) as team, ThreadPoolExecutor(CLIENTS) as pool:
        for name in options.model or (*PROGRAMS, "generate"):
            home, cache = {"STOKER_HOME": team.fresh()}, {"TORCHINDUCTOR_CACHE_DIR": team.fresh()}

            def start(contender: str, name: str = name, **env: str) -> dict[str, float]:
                return team.probe("programs.start", name, contender, **env)

            # Neither of these is timed.
            filling = pool.submit(start, "stock", **cache)
            start("stoker.compile", **home, **publishing), filling.result()
            new, warm = start("stoker.compile", **keys), start("stoker.compile", **home, **keys)
            ours, stock = new["native"], start("stock", **cache)["native"]
            rows.append(
                {
                    "program": f"`{name}`",
                    "traces, builds": f"{new['traces']}, {new['builds']}",
                    "new machine, s": f"{ours:.2f}",
                    "warm home, s": f"{warm['native']:.2f}",
                    "stock warm, s": f"{stock:.1f}",
                    "over stock": f"{ours / stock:.2f}x",
                }
            )
        table("A new machine, until native", rows, "fleet")
        crowd = ("start", "plain module", "stoker.compile")
        team.probe(*crowd, **publishing)
        found = list(pool.map(lambda _: team.probe(*crowd, **keys), range(CLIENTS)))
    totals = {name: str(sum(each[name] for each in found)) for name in ("traces", "builds")}
    table(f"{CLIENTS} new clients at once, each of which became native", [totals])
