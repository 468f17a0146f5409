"""`/metrics`. Every label's values come from a closed list, and never from a client."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from stoker._protocol import options, platform
from stoker._server.jobs import Overview
from stoker._worker.record import BUCKETS, CAUSES

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_COUNTERS = {
    "hits": ("stoker_hits", "Requests that found a variant in the store."),
    "misses": ("stoker_misses", "Lookups that found no variant."),
    "merged": ("stoker_merged", "Requests for a build that joined an equal job."),
    "refused": ("stoker_queue_full", "Requests for a build that found the queue full."),
    "saved": ("stoker_saved_seconds", "The build time of the variants that hits found."),
    "traces published": ("stoker_traces_published", "Traces that clients sent."),
    "traces served": ("stoker_traces_served", "Traces that clients downloaded."),
    "trace misses": ("stoker_trace_misses", "Lookups that found no trace."),
}


@dataclass
class _Collector:
    now: Overview

    def collect(self) -> Iterator[Metric]:
        now, totals = self.now, self.now.totals
        for name, (metric, text) in _COUNTERS.items():
            yield CounterMetricFamily(metric, text, totals.get(name, 0))
        yield self._by("builds", "Variants built.", "target", options.TARGETS)
        yield self._by("failures", "Jobs that failed.", "cause", CAUSES)
        ends = [*map(str, BUCKETS), "+Inf"]
        within = itertools.accumulate(totals.get(f"within/{end}", 0) for end in ends)
        yield HistogramMetricFamily(
            "stoker_build_seconds", "Time to build.", [*zip(ends, within)], totals.get("seconds", 0)
        )
        depth = GaugeMetricFamily("stoker_queue_depth", "Jobs that wait.", labels=["platform"])
        queued = [job.platform for job in now.active if job.state == "queued"]
        for level in platform.PLATFORMS:
            depth.add_metric([level], queued.count(level))
        yield depth
        yield GaugeMetricFamily("stoker_running", "Jobs being built.", now.count("running"))
        yield GaugeMetricFamily("stoker_workers", "Live workers.", len(now.workers))
        slots = sum(offer.slots for offer in now.workers)
        yield GaugeMetricFamily("stoker_slots", "Jobs that they can run at once.", slots)
        if now.broker is not None:
            yield GaugeMetricFamily("stoker_broker_up", "Whether the broker answers.", now.broker)

    def _by(self, name: str, text: str, label: str, values: Iterable[str]) -> Metric:
        family = CounterMetricFamily(f"stoker_{name}", text, labels=[label])
        for value in values:
            family.add_metric([value], self.now.totals.get(f"{name}/{value}", 0))
        return family


def render(now: Overview) -> bytes:
    return generate_latest(_Collector(now))
