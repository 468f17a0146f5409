"""The pages for people. They have no script, and the templates escape everything."""

import functools
import time

import jinja2

from stoker._errors import StokerError
from stoker._graph import codec, expr, text
from stoker._protocol.messages import BuildRequest
from stoker._server.jobs import Overview
from stoker._store import Store
from stoker._worker.record import Job

POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'"
_MOST_CHARACTERS, _MOST_ROWS = 300_000, 50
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


def job(job: Job, request: BuildRequest | None, store: Store) -> str:
    sections = {}
    for name, title in _TITLES.items():
        try:
            if name == "graph" and (request or name in job.notes):
                encoded = request.graph if request else store.get(job.notes[name])
                sections[title] = "\n".join(text.lines(codec.decode(encoded)))
            elif name in job.notes:
                sections[title] = store.get(job.notes[name]).decode(errors="replace")
        except StokerError:
            sections[title] = "It is no longer in the store."
    names = text.symbol_names(len(job.variant.hints) if job.variant else 0)
    return _render(
        "job.html",
        job=job,
        guards=[expr.spell(guard, names) for guard in job.variant.guards] if job.variant else [],
        sections={title: _shortened(body) for title, body in sections.items()},
    )


def _shortened(body: str) -> str:
    more = len(body) - _MOST_CHARACTERS
    rest = f"\n... and {more:,} more characters, which `stoker show` prints"
    return body[:_MOST_CHARACTERS] + rest * (more > 0)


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
