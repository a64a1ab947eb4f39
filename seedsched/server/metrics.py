"""Prometheus metrics."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from seedsched.errors import DaemonError
from seedsched.server.roster import Roster
from seedsched.server.served import Served
from seedsched.transport import access

_PER_RUN: dict[str, tuple[str, Callable[[Served], float]]] = {
    "round": ("The current round.", lambda run: run.glance.round),
    "levels": ("Levels in the run.", lambda run: run.glance.levels),
    "pending_reports": ("Outcomes that wait for an advance.", lambda run: run.glance.pending),
    "workers": ("Worker numbers that were opened.", lambda run: run.glance.workers),
    "starved_rounds": (
        "Rounds in a row without the scores or successes that the strategy needs.",
        lambda run: run.glance.starved_rounds,
    ),
    "set_aside": ("1 if the run is no longer served.", lambda run: bool(run.set_aside)),
    "journal_bytes": ("Journal written since the last snapshot.", lambda run: run.journal_bytes),
    "episodes_total": ("Episodes folded in.", lambda run: run.glance.episodes),
    "reports_total": ("Outcomes received since the daemon started.", lambda r: r.activity.reported),
}


class Metrics:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._registry = prometheus.CollectorRegistry()
        self._registry.register(self)  # type: ignore[arg-type,unused-ignore]
        prometheus.ProcessCollector(registry=self._registry)
        self._calls = prometheus.Histogram(
            "seedsched_call_seconds",
            "Time to answer a call, by method and result.",
            ["method", "result"],
            buckets=(0.0005, 0.002, 0.01, 0.05, 0.25, 1, 5, 30),
            registry=self._registry,
        )

    def observe(self, method: str, result: str, seconds: float) -> None:
        self._calls.labels(method, result).observe(seconds)

    def collect(self) -> Iterator[Metric]:
        runs = dict(self._roster.served)
        yield GaugeMetricFamily("seedsched_runs", "Runs in the daemon.", value=len(runs))
        for name, (description, read) in _PER_RUN.items():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"seedsched_{name}", description, labels=["run"])
            for run_name, run in runs.items():
                family.add_metric([run_name], read(run))
            yield family

    def listen(self, address: str) -> str:
        host, port = access.split_address(address)
        try:
            server, _ = prometheus.start_http_server(port, host, self._registry)
        except OSError as error:
            raise DaemonError(f"cannot serve metrics on {address}: {error.strerror}") from None
        return access.join_address(host, server.server_port)
