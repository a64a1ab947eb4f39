"""Converts between the core's arrays and the proto's columns."""

from __future__ import annotations

from collections.abc import Sized
from typing import Any

import numpy as np

from seedsched.core.host import Status
from seedsched.core.levels import Level, LevelSet
from seedsched.core.limits import MAX_PENDING, MAX_STEPS
from seedsched.core.reports import FRAGMENT, OUTCOME, UNKNOWN
from seedsched.core.statistics import LEVEL_ROW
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


def encode_outcomes(outcomes: np.ndarray) -> pb.Outcomes:
    has_scores = ~np.isnan(outcomes["score"])
    return pb.Outcomes(
        **_lists(outcomes, _OUTCOME),
        scores=np.where(has_scores, outcomes["score"], 0.0).tolist() if has_scores.any() else None,
        has_scores=None if has_scores.all() or not has_scores.any() else has_scores.tolist(),
        successes=outcomes["success"].tolist(),
    )


def decode_outcomes(message: pb.Outcomes) -> np.ndarray:
    outcomes = _records(message, _OUTCOME, OUTCOME)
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

    def __init__(self, levels: LevelSet) -> None:
        self._levels = levels
        self._start_levels = levels.start_levels()
        self._game_of_pool = np.array([levels.games.index(pool.game) for pool in levels.pools])
        self._games = [pb.Game(env_name=n, distribution_mode=m or "") for n, m in levels.games]

    def __call__(self, indices: np.ndarray) -> pb.LevelNames:
        return pb.LevelNames(
            games=self._games,
            game_indices=self._game_of_pool[self._levels.pool_of(indices)].tolist(),
            start_levels=self._start_levels[indices].tolist(),
        )


def encode_rows(rows: np.ndarray, namer: Namer) -> pb.LevelRows:
    return pb.LevelRows(**_lists(rows, _ROW), names=namer(rows["level"]))


def decode_rows(message: pb.LevelRows) -> np.ndarray:
    return _records(message, _ROW, LEVEL_ROW)


def named_levels(message: pb.LevelRows) -> dict[int, Level]:
    names = message.names
    games = [(game.env_name, game.distribution_mode or None) for game in names.games]
    entries = zip(message.levels, names.game_indices, names.start_levels, strict=True)
    return {index: Level(*games[game], seed) for index, game, seed in entries}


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
        episodes_per_second=status.episodes_per_second,
    )
