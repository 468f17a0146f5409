"""The pages for people. They have no script, and the templates escape everything."""

import asyncio
import functools
import time

import jinja2

from stoker._errors import CorruptError, StokerError
from stoker._graph import expr, text
from stoker._server import apart, inspection
from stoker._server.jobs import Overview
from stoker._store import Store
from stoker._worker.record import Job

POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'"
_MOST_ROWS = 50
_TITLES = {
    "graph": "Graph",
    "log": "Log",
    "cpp": "C++",
    "mlir": "MLIR",
    "stablehlo": "StableHLO",
    "hlo": "Optimised HLO",
}


def front(now: Overview) -> str:
    hits, asked = now.total("hits"), now.total("hits") + now.total("misses")
    active = sorted(now.active, key=lambda job: (job.state != "running", job.submitted))
    busy = [job.worker for job in active if job.state == "running"]
    return _render(
        "front.html",
        now=now,
        hit_rate=f"{hits / asked:.0%}" if asked else "-",
        queue=active[:_MOST_ROWS],
        workers=[(offer, busy.count(offer.name)) for offer in now.workers],
    )


async def job(job: Job, body: bytes | None, store: Store) -> str:
    """`body` is the request, if the job has not ended."""
    sections = {}
    for name, title in _TITLES.items():
        try:
            if name == "graph" and body:
                sections[title] = (await apart.run("spell a request", body)).decode()
            elif name in job.notes:
                note = await asyncio.to_thread(store.get, job.notes[name])
                if name == "graph":
                    sections[title] = (await apart.run("spell a graph", note)).decode()
                else:
                    sections[title] = inspection.shortened(note.decode(errors="replace"))
        except CorruptError:
            sections[title] = "It is no longer in the store."
        except StokerError as error:
            sections[title] = f"It cannot be shown: {error}"
    names = text.symbol_names(len(job.variant.hints) if job.variant else 0)
    guards = [expr.spell(guard, names) for guard in job.variant.guards] if job.variant else []
    return await asyncio.to_thread(_render, "job.html", job=job, guards=guards, sections=sections)


def _duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{max(seconds, 0):.{int(seconds < 10)}f} s"


def _render(name: str, **values: object) -> str:
    return _templates().get_template(name).render(clock=time.time(), **values)


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("stoker._server"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.filters |= {"duration": _duration, "whole": "{:,.0f}".format}
    return templates
