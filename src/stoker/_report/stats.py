"""What `stoker.stats()` returns."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, get_args

from stoker._units import amount, table

if TYPE_CHECKING:
    from prometheus_client.core import Metric

State = Literal["pending", "native", "eager"]
COUNTERS = {
    "native_calls": "Executions of a graph by native code.",
    "eager_calls": "Executions of a graph that was not compiled.",
    "traces": "Traces made for this process.",
    "local_hits": "Artifacts found in the local store.",
    "remote_hits": "Artifacts found on the server.",
    "builds": "Builds that were asked for and not already stored.",
    "failures": "Faults, each of which also gave a warning.",
    "bytes_sent": "Bytes of compressed requests.",
    "shared_traces": "Traces and findings of graph breaks that came from the server.",
    "published_traces": "Traces and findings of graph breaks that were sent to the server.",
}


@dataclass(frozen=True)
class GraphPrediction:
    """For one compiled call, at the sizes of the graph's first."""

    hardware: str
    seconds: float
    low: float
    high: float
    peak_bytes: int
    fits: bool
    extrapolated: float


@dataclass(frozen=True)
class GraphStats:
    key: str | None
    name: str
    state: State
    reason: str | None
    predictions: tuple[GraphPrediction, ...] = ()
    precision: str = "full"
    # The largest that has been measured. It is None at full precision.
    error: float | None = None
    # How often it ran, natively or not.
    calls: int = 0
    # The dtypes and sizes of its tensors other than weights. s0, s1 and so on stand for any size.
    inputs: str = ""
    # The `file:line` of the user's call.
    where: str = ""


@dataclass(frozen=True, repr=False)
class Stats:
    """A snapshot of this process. It prints as a table, and is a collector for Prometheus."""

    native_calls: int
    eager_calls: int
    traces: int
    local_hits: int
    remote_hits: int
    builds: int
    failures: int
    bytes_sent: int
    graphs: tuple[GraphStats, ...]
    shared_traces: int = 0
    published_traces: int = 0

    def __repr__(self) -> str:
        names = [name for name in COUNTERS if getattr(self, name) or not name.endswith("_traces")]
        text = table([names, [f"{getattr(self, name):,}" for name in names]])
        hardware = list(dict.fromkeys(p.hardware for g in self.graphs for p in g.predictions))
        rounds = any(graph.precision != "full" for graph in self.graphs)
        # Predictions take no account of rounding.
        titles = [name + " at full precision" * rounds for name in hardware]
        measured = [*["precision", "error"] * rounds, *titles]
        rows = [["key", "name", "state", "calls", *measured, "where", "inputs"]]
        for graph in self.graphs:
            times = {p.hardware: amount(p.seconds, "s") for p in graph.predictions}
            predicted = [times.get(name, "") for name in hardware]
            key = (graph.key or "-")[:12]
            rounding = [
                graph.precision,
                "" if graph.error is None else f"{graph.error:.2g}",
            ] * rounds
            facts = [f"{graph.calls:,}", *rounding, *predicted, graph.where, graph.inputs]
            rows.append([key, graph.name, graph.state, *facts])
        head, *lines = table(rows).split("\n")
        # A reason is a sentence or two, so it gets a line of its own.
        reasons = (f"\n    {graph.reason}" if graph.reason else "" for graph in self.graphs)
        listed = "\n".join([head, *map(str.__add__, lines, reasons)])
        return f"{text}\n\n{listed}" if self.graphs else text

    def collect(self) -> "Iterator[Metric]":
        """The snapshot as metrics, as in `prometheus_client.generate_latest(stoker.stats())`."""
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        for name, text in COUNTERS.items():
            yield CounterMetricFamily(f"stoker_client_{name}", text, getattr(self, name))
        states = GaugeMetricFamily("stoker_client_graphs", "Graphs by state.", labels=["state"])
        for state in get_args(State):
            states.add_metric([state], sum(graph.state == state for graph in self.graphs))
        yield states
        predicted = {
            ((graph.key or "")[:12], graph.name, each.hardware): each
            for graph in self.graphs
            for each in graph.predictions
        }
        for name, text in (("seconds", "The time of a call."), ("peak_bytes", "Its peak memory.")):
            labels = ["key", "name", "hardware"]
            gauge = GaugeMetricFamily(f"stoker_predicted_{name}", text, labels=labels)
            for values, each in predicted.items():
                gauge.add_metric(values, getattr(each, name))
            yield gauge
