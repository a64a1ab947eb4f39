"""Converts between the core's arrays and the proto's columns."""

from __future__ import annotations

import json
from collections.abc import Sequence, Sized
from typing import Any

import numpy as np

from seedsched.core.catalog import Catalog
from seedsched.core.level import Level, Task
from seedsched.core.limits import MAX_PENDING, MAX_STEPS
from seedsched.core.reports import FRAGMENT, OUTCOME, UNKNOWN, metric_count, with_metrics
from seedsched.core.statistics import LEVEL_ROW
from seedsched.core.status import Status
from seedsched.core.steering import ALL_LANES, Pinned
from seedsched.errors import InvalidArgumentError, LimitError
from seedsched.v1 import scheduler_pb2 as pb

CHUNK_BYTES = 1 << 20

_OUTCOME = {
    "tickets": "ticket",
    "levels": "level",
    "returns": "episode_return",
    "lengths": "length",
}
_FRAGMENT = {"tickets": "ticket", "first_steps": "first_step", "steps": "steps", "totals": "total"}
_ROW = {
    "levels": "level",
    "episodes": "episodes",
    "scores": "score",
    "probabilities": "probability",
    "mean_returns": "mean_return",
    "mean_lengths": "mean_length",
    "success_rates": "success_rate",
}


def array(column: Any, dtype: Any = np.int64) -> np.ndarray:
    return np.array(column[:], dtype)


def _lists(records: np.ndarray, fields: dict[str, str]) -> dict[str, Any]:
    return {column: records[field].tolist() for column, field in fields.items()}


def _fits(column: Sized, size: int, name: str) -> None:
    if len(column) != size:
        raise InvalidArgumentError(f"the column {name} has {len(column)} entries, not {size}")


def _records(message: Any, fields: dict[str, str], dtype: np.dtype) -> np.ndarray:
    size = len(getattr(message, next(iter(fields))))
    if size > MAX_PENDING:
        raise LimitError(f"at most {MAX_PENDING:,} reports may be pending")
    records = np.empty(size, dtype)
    for name, field in fields.items():
        column = getattr(message, name)
        _fits(column, size, name)
        if size:
            values = array(column, np.float64 if dtype[field].kind == "f" else np.int64)
            if dtype[field].itemsize == 4 and values.max() > MAX_STEPS:
                raise InvalidArgumentError(f"the column {name} has an entry out of range")
            records[field] = values
    return records


def _encode_metrics(records: np.ndarray, names: Sequence[str]) -> list[pb.MetricColumn]:
    return [
        pb.MetricColumn(name=name, values=records["metrics"][:, i].tolist())
        for i, name in enumerate(names[: metric_count(records)])
    ]


def _decode_metrics(
    records: np.ndarray, columns: Sequence[pb.MetricColumn], names: Sequence[str]
) -> None:
    if metric_count(records):
        records["metrics"] = np.nan
    for column in columns:
        if column.name not in names:
            raise InvalidArgumentError(
                f"the metric {column.name!r:.60} is not declared under `metrics` in the config"
            )
        _fits(column.values, len(records), column.name)
        records["metrics"][:, names.index(column.name)] = array(column.values, np.float64)


def encode_outcomes(outcomes: np.ndarray, metrics: Sequence[str] = ()) -> pb.Outcomes:
    has_scores = ~np.isnan(outcomes["score"])
    return pb.Outcomes(
        **_lists(outcomes, _OUTCOME),
        scores=np.where(has_scores, outcomes["score"], 0.0).tolist() if has_scores.any() else None,
        has_scores=None if has_scores.all() or not has_scores.any() else has_scores.tolist(),
        successes=outcomes["success"].tolist(),
        metrics=_encode_metrics(outcomes, metrics),
    )


def decode_outcomes(message: pb.Outcomes, metrics: Sequence[str] = ()) -> np.ndarray:
    """`metrics` are the names that the config declares."""
    outcomes = _records(message, _OUTCOME, with_metrics(OUTCOME, len(metrics)))
    _decode_metrics(outcomes, message.metrics, metrics)
    outcomes["score"], outcomes["success"] = np.nan, UNKNOWN
    if message.scores or message.has_scores:
        _fits(message.scores, len(outcomes), "scores")
        given: Any = slice(None)
        if message.has_scores:
            _fits(message.has_scores, len(outcomes), "has_scores")
            given = array(message.has_scores, bool)
        scores = array(message.scores, np.float64)[given]
        if np.isnan(scores).any():
            raise InvalidArgumentError("the reports were refused: a score is NaN")
        outcomes["score"][given] = scores
    if message.successes:
        _fits(message.successes, len(outcomes), "successes")
        outcomes["success"] = array(message.successes).clip(-2, 2)  # still out of range in 8 bits
    return outcomes


def encode_fragments(fragments: np.ndarray) -> pb.Fragments:
    return pb.Fragments(**_lists(fragments, _FRAGMENT))


def decode_fragments(message: pb.Fragments) -> np.ndarray:
    return _records(message, _FRAGMENT, FRAGMENT)


class Namer:
    """Spells out levels for callers that do not hold the config."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog, levels = catalog, catalog.ever
        self._start_levels = levels.start_levels()
        self._game_of_pool = np.array([levels.games.index(pool.game) for pool in levels.pools])
        self._games = [pb.Game(env_name=n, distribution_mode=m or "") for n, m in levels.games]
        entries = (entry for pool in levels.pools for entry in pool.tasks or ())
        self._tasks = {levels.task_indices[e["name"]]: json.dumps(e) for e in entries}

    def __call__(self, numbers: np.ndarray, tickets: np.ndarray | None = None) -> pb.LevelNames:
        seeds = self._start_levels[numbers].tolist()
        tasks = [self._tasks.get(number, "") for number in numbers.tolist()] if self._tasks else []
        for i, task in enumerate(tasks):
            if task and tickets is not None:
                seeds[i] = self.catalog.reset_seed(int(tickets[i]))
        return pb.LevelNames(
            games=self._games,
            game_indices=self._game_of_pool[self.catalog.ever.pool_of(numbers)].tolist(),
            start_levels=seeds,
            tasks_json=tasks,
        )


def encode_rows(rows: np.ndarray, namer: Namer) -> pb.LevelRows:
    return pb.LevelRows(
        **_lists(rows, _ROW),
        names=namer(rows["level"]),
        probes=rows["probes"].tolist() if rows["probes"].any() else None,
        metrics=_encode_metrics(rows, namer.catalog.metrics),
    )


def metric_names(message: pb.LevelRows) -> list[str]:
    return [column.name for column in message.metrics]


def decode_rows(message: pb.LevelRows) -> np.ndarray:
    rows = _records(message, _ROW, with_metrics(LEVEL_ROW, len(message.metrics)))
    rows["probes"] = array(message.probes) if message.probes else 0
    _decode_metrics(rows, message.metrics, metric_names(message))
    return rows


def named_levels(status: pb.RunStatus) -> dict[int, Level]:
    """By number, every level that a status mentions."""
    found: dict[int, Level] = {}
    mentions = [(status.top_levels.levels, status.top_levels.names)]
    for numbers, names in mentions + [(pin.levels, pin.names) for pin in status.pins]:
        for i, number in enumerate(numbers):
            game = names.games[names.game_indices[i]]
            if names.tasks_json and (params := json.loads(names.tasks_json[i] or "{}")):
                found[number] = Task(game.env_name, None, 0, params.pop("name"), params)
            else:
                mode = game.distribution_mode or None
                found[number] = Level(game.env_name, mode, names.start_levels[i])
    return found


def encode_status(status: Status, namer: Namer) -> pb.RunStatus:
    return pb.RunStatus(
        levels_seen=status.seen,
        pending=status.pending,
        effective_levels=status.effective_levels,
        top_probability=status.top_probability,
        stage=status.stage,
        episodes_per_second=status.episodes_per_second,
        top_levels=encode_rows(status.top, namer),
        workers=[
            pb.WorkerStatus(worker=worker, lanes=lanes, last_heard_seconds=heard)
            for worker, lanes, heard in status.workers
        ],
        warnings=status.warnings,
        budget=status.budget,
        retired=status.retired,
        probes=status.probes,
        weighted_levels=status.weighted,
        train_return=status.train_return,
        normalized=status.normalized,
        pins=[
            pb.PinStatus(
                worker=pin.worker,
                lane=None if pin.lane == ALL_LANES else pin.lane,
                levels=pin.levels.tolist(),
                names=namer(pin.levels),
                total=pin.total,
            )
            for pin in status.pins
        ],
    )


def decode_status(response: pb.GetRunResponse) -> Status:
    run, status = response.run, response.status
    return Status(
        round=run.round,
        levels=run.levels,
        seen=status.levels_seen,
        episodes=run.episodes,
        pending=status.pending,
        effective_levels=status.effective_levels,
        top_probability=status.top_probability,
        stage=status.stage,
        top=decode_rows(status.top_levels),
        workers=[
            (w.worker, w.lanes, w.last_heard_seconds if w.HasField("last_heard_seconds") else None)
            for w in status.workers
        ],
        warnings=list(status.warnings),
        strategy=run.strategy,
        generation=run.generation,
        budget=status.budget,
        retired=status.retired,
        probes=status.probes,
        weighted=status.weighted_levels,
        train_return=status.train_return if status.HasField("train_return") else None,
        normalized=status.normalized,
        pins=[
            Pinned(p.worker, p.lane if p.HasField("lane") else ALL_LANES, array(p.levels), p.total)
            for p in status.pins
        ],
        episodes_per_second=status.episodes_per_second,
    )
