"""The records that a run returns."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from seedsched.core import tickets
from seedsched.core.host import Status
from seedsched.core.levels import Level, LevelSet


@dataclass(frozen=True, slots=True)
class LevelRow:
    level: Level
    episodes: int
    score: float  # 0.0 until `scored`
    probability: float  # of one draw in the current round
    scored: bool
    mean_return: float | None
    mean_length: float | None
    success_rate: float | None


@dataclass(frozen=True, slots=True)
class Episode:
    round: int
    worker: int
    lane: int
    ticket: int
    level: Level
    episode_return: float
    length: int
    success: bool | None
    score: float | None  # None if it had not arrived when the round ended


@dataclass(frozen=True)
class RoundSummary:
    round: int  # the one that now begins
    episodes: list[Episode] = field(repr=False)  # those of the last round, if asked for
    warnings: list[str]


@dataclass(frozen=True)
class WorkerStatus:
    worker: int
    lanes: int
    last_heard_seconds: float | None  # None in process, and after a daemon restart


@dataclass(frozen=True)
class RunStatus:
    name: str
    round: int
    levels: int
    levels_seen: int
    coverage: float
    episodes: int
    pending: int
    episodes_per_second: float | None
    effective_levels: float  # exp(entropy): as many levels, equally likely, would be as varied
    top_probability: float
    stage: int
    top_levels: list[LevelRow]
    workers: list[WorkerStatus]
    warnings: list[str]


def _known(value: float) -> float | None:
    return None if math.isnan(value) else value


def level_rows(rows: np.ndarray, levels: LevelSet | dict[int, Level]) -> list[LevelRow]:
    return [
        LevelRow(
            levels[index],
            episodes,
            _known(score) or 0.0,
            probability,
            not math.isnan(score),
            *map(_known, means),
        )
        for index, episodes, score, probability, *means in rows.tolist()
    ]


def episodes(outcomes: np.ndarray, round: int, levels: LevelSet) -> list[Episode]:
    return [
        Episode(
            round,
            tickets.worker(ticket),
            tickets.lane(ticket),
            ticket,
            levels[index],
            episode_return,
            length,
            None if success < 0 else bool(success),
            _known(score),
        )
        for ticket, index, length, episode_return, score, success in outcomes.tolist()
    ]


def run_status(name: str, status: Status, levels: LevelSet | dict[int, Level]) -> RunStatus:
    return RunStatus(
        name=name,
        round=status.round,
        levels=status.levels,
        levels_seen=status.seen,
        coverage=status.seen / status.levels,
        episodes=status.episodes,
        pending=status.pending,
        episodes_per_second=status.episodes_per_second,
        effective_levels=status.effective_levels,
        top_probability=status.top_probability,
        stage=status.stage,
        top_levels=level_rows(status.top, levels),
        workers=[WorkerStatus(*worker) for worker in status.workers],
        warnings=status.warnings,
    )
