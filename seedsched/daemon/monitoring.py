"""The daemon's structured log and its Prometheus metrics."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import prometheus_client as prometheus
import structlog
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from structlog import processors

from seedsched.daemon import access
from seedsched.errors import DaemonError

if TYPE_CHECKING:
    from seedsched.daemon.runs import RunRegistry
    from seedsched.daemon.served_run import ServedRun

# Events go through the standard library's logger, because its handler survives a full disk.
_logger = logging.getLogger("seedsched.daemon")


def event(name: str, level: int = logging.INFO, **fields: object) -> None:
    """Write one event to the daemon's log."""
    if _logger.isEnabledFor(level):
        structlog.wrap_logger(_logger).log(level, name, **fields)


def configure_logs(as_json: bool, level: int) -> None:
    _logger.handlers = [logging.StreamHandler()]
    _logger.propagate = False
    _logger.setLevel(level)
    as_text = processors.KeyValueRenderer(key_order=["time", "level", "event"])
    structlog.configure(
        [
            processors.TimeStamper("%Y-%m-%dT%H:%M:%S.%f+00:00", key="time"),
            processors.add_log_level,
            processors.JSONRenderer() if as_json else as_text,
        ]
    )


def _per_run_metrics() -> dict[str, tuple[str, Callable[[ServedRun], float]]]:
    """Return each metric's description, and the function that reads it, by name."""
    return {
        "round": ("The current round.", lambda run: run.summary.round),
        "levels": ("Levels in the run.", lambda run: run.summary.levels),
        "pending_reports": ("Outcomes that wait for an advance.", lambda run: run.summary.pending),
        "workers": ("Worker numbers that were opened.", lambda run: run.summary.workers),
        "starved_rounds": (
            "Rounds in a row without the scores or successes that the strategy needs.",
            lambda run: run.summary.starved_rounds,
        ),
        "set_aside": ("1 if the run is no longer served.", lambda run: bool(run.set_aside)),
        "journal_bytes": (
            "Journal written since the last snapshot.",
            lambda run: run.journal_bytes,
        ),
        "episodes_total": ("Episodes given to the strategy.", lambda run: run.summary.episodes),
        "reports_total": (
            "Outcomes received since the daemon started.",
            lambda run: run.activity.episodes_reported,
        ),
    }


class Metrics:
    """The Prometheus metrics of the daemon's process, its calls and its runs."""

    def __init__(self, run_registry: RunRegistry) -> None:
        self._run_registry = run_registry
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
        """Yield the runs' metrics. Prometheus calls this from its own thread."""
        runs = dict(self._run_registry.served)
        yield GaugeMetricFamily("seedsched_runs", "Runs in the daemon.", value=len(runs))
        for name, (description, read) in _per_run_metrics().items():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"seedsched_{name}", description, labels=["run"])
            for run_name, run in runs.items():
                family.add_metric([run_name], read(run))
            yield family

    def listen(self, address: str) -> str:
        """Serve the metrics over HTTP, and return the address with the port that was bound."""
        host, port = access.split_address(address)
        ips = access.resolve(host)
        bind_to = str(ips[0]) if ips else host
        try:
            server, _ = prometheus.start_http_server(port, bind_to, self._registry)
        except OSError as error:
            raise DaemonError(f"cannot serve metrics on {address}: {error.strerror}") from None
        return access.join_address(host, server.server_port)
