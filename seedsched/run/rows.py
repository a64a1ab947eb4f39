"""The records that a run returns, its status among them, and how they are computed."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from seedsched.core import tickets
from seedsched.core.findings import Finding, texts
from seedsched.core.level_checks import check_concentration
from seedsched.core.level_ids import Catalog
from seedsched.core.levels import Cell, Level, level_from
from seedsched.core.phrases import first_few
from seedsched.core.reports import OUTCOME, metric_count
from seedsched.core.run_host import RunHost
from seedsched.core.run_state import Advanced, RunState
from seedsched.core.statistics import LEVEL_ROW, sample_episodes
from seedsched.core.steering import ALL_LANES
from seedsched.pickling import set_fields, set_slots

_MOST_PINS_DESCRIBED = 16
_MOST_STUCK_WORKERS_NAMED = 8
_MOST_LEVELS_LISTED_PER_PIN = 64
_SMALL_POOL = 0.01  # as a fraction of all levels; a sample often misses a smaller pool


@dataclass(frozen=True, slots=True)
class LevelRow:
    """What a run knows of one level. A mean is None until an episode has reported it."""

    level: Level
    episodes: int
    score: float  # 0.0 until `scored`
    probability: float  # of one draw in the current round
    scored: bool
    mean_return: float | None
    mean_length: float | None
    success_rate: float | None
    # The mean of each declared metric, and the other cells of the level's row in its table.
    metrics: dict[str, float | None] = field(default_factory=dict, hash=False)
    columns: dict[str, Cell] = field(default_factory=dict, hash=False)
    probes: int = 0
    retired: bool = False


@dataclass(frozen=True, slots=True)
class Episode:
    """One finished episode."""

    round: int
    worker: int
    lane: int
    ticket: int
    level: Level
    episode_return: float
    length: int
    success: bool | None
    score: float | None  # None if it had not arrived when the round ended
    metrics: dict[str, float | None] = field(default_factory=dict, hash=False)


# Set here, since `dataclass` would replace a `__setstate__` that the class defined.
for _class in (LevelRow, Episode):
    _class.__setstate__ = set_slots  # type: ignore[union-attr]


@dataclass(frozen=True)
class RoundSummary:
    """What `run.advance()` returns."""

    round: int  # the round that now begins
    episodes: list[Episode] = field(repr=False)  # of the round that ended, if asked for
    warnings: list[str]


class LazySummary(RoundSummary):
    """Builds `episodes` only when read, because the objects cost far more than logging does."""

    _ended: Advanced
    _catalog: Catalog

    def __init__(self, ended: Advanced, catalog: Catalog) -> None:
        # The base class is frozen, so plain assignments would raise.
        vars(self).update(
            round=ended.round, warnings=ended.warnings, _ended=ended, _catalog=catalog
        )

    @functools.cached_property
    def episodes(self) -> list[Episode]:
        return episode_rows(self._ended, self._catalog)

    def __reduce__(self) -> tuple[object, ...]:
        return RoundSummary, (self.round, self.episodes, self.warnings)


@dataclass(frozen=True)
class WorkerStatus:
    worker: int
    lanes: int
    last_heard_seconds: float | None  # None in process, and after a daemon restart
    stuck_lanes: tuple[int, ...] = ()  # lanes that have been silent far longer than the others


@dataclass(frozen=True)
class PinStatus:
    worker: int
    lane: int | None  # None for a whole worker
    levels: list[Level]  # the first 64
    total: int

    def __str__(self) -> str:
        lane = "" if self.lane is None else f" lane {self.lane}"
        return f"worker {self.worker}{lane} is pinned to {first_few(self.levels, self.total, 4)}"


# A new field is computed in `status_of`, and has the same name in the proto's RunStatus.
@dataclass(frozen=True)
class RunStatus:
    """How a run is going, from `run.status()`.

    Attributes:
        name, round, strategy: The run's name, the rounds that have ended, and its strategy's name.
        train_return: The agent's recent return on the training levels, with every level weighed
            equally, however often the curriculum draws it. None until an episode has counted.
        normalized: Whether `train_return` is a normalised return, because the run mixes games.
        levels, levels_seen, coverage: The number of levels in the pools; the number on which an
            episode has ended; and the fraction that those are of all.
        episodes, pending: The episodes that have counted, and those that wait for `advance()`.
        episodes_per_second: Over the last minute. None without a daemon.
        effective_levels: exp(entropy): the number of equally likely levels with the same entropy.
        top_probability, top_levels: The highest probability, and the likeliest levels.
        stage: The current stage of the `stages` strategy, from 0.
        workers, warnings: The open workers, and the warnings that hold now.
        budget, retired: The most levels that the run may train on, and the number of levels that
            have left the pools but still count.
        probes: The episodes that were reported only to measure.
        pins, weighted_levels: What `pin` has set, and how many levels `set_weights` favours.
        reconfigured: The number of times that the run was reconfigured.
    """

    name: str
    round: int
    levels: int
    levels_seen: int
    coverage: float
    episodes: int
    pending: int
    episodes_per_second: float | None
    effective_levels: float
    top_probability: float
    stage: int
    top_levels: list[LevelRow]
    workers: list[WorkerStatus]
    warnings: list[str]
    budget: int = 0
    retired: int = 0
    probes: int = 0
    weighted_levels: int = 0
    pins: list[PinStatus] = field(default_factory=list, hash=False)
    strategy: str = ""
    reconfigured: int = 0
    train_return: float | None = None
    normalized: bool = False

    __setstate__ = set_fields

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> RunStatus:
        """Rebuild a status from what `dataclasses.asdict` gave."""
        rows = []
        for row in fields["top_levels"]:
            level = level_from(row["level"])
            rows.append(LevelRow(**row | {"level": level}))
        pins = []
        for pin in fields["pins"]:
            levels = [level_from(level) for level in pin["levels"]]
            pins.append(PinStatus(**pin | {"levels": levels}))
        workers = [WorkerStatus(**worker) for worker in fields["workers"]]
        return cls(**{**fields, "top_levels": rows, "pins": pins, "workers": workers})

    def steering(self) -> list[str]:
        """Say in words what is pinned, overridden, reconfigured or retired."""
        lines = [str(pin) for pin in self.pins[:_MOST_PINS_DESCRIBED]]
        if len(self.pins) > _MOST_PINS_DESCRIBED:
            lines.append(f"{len(self.pins) - _MOST_PINS_DESCRIBED:,} more pins")
        if self.weighted_levels:
            lines.append(
                f"the strategy is overridden by set_weights, on {self.weighted_levels:,} level(s)"
            )
        if self.reconfigured:
            lines.append(f"reconfigured to {self.strategy} on {self.levels:,} level(s)")
        if self.retired:
            lines.append(
                f"{self.retired:,} retired level(s) count toward the budget of {self.budget:,}"
            )
        return lines


def none_if_nan(value: float) -> float | None:
    return None if math.isnan(value) else value


def _metrics_of(records: np.ndarray, names: Sequence[str]) -> list[dict[str, float | None]]:
    """Return each record's metrics by name. A metric that was declared later is None."""
    if not metric_count(records):
        return [dict.fromkeys(names) for _ in range(len(records))]
    return [
        dict.fromkeys(names) | dict(zip(names, map(none_if_nan, values), strict=False))
        for values in records["metrics"].tolist()
    ]


def level_rows(records: np.ndarray, catalog: Catalog) -> list[LevelRow]:
    """Turn `statistics.LEVEL_ROW` records into the rows that users get."""
    levels = catalog.current
    all_fields = records[list(LEVEL_ROW.names or ())].tolist()  # without the metrics
    level_indices = catalog.indices(records["level"]).tolist()
    all_metrics = _metrics_of(records, catalog.metrics)
    rows = []
    for fields, level_index, metrics in zip(all_fields, level_indices, all_metrics, strict=True):
        level_id, episodes, score, probability, mean_return, mean_length, success, probes = fields
        retired = level_index < 0
        row = LevelRow(
            level=catalog.ever[level_id],
            episodes=episodes,
            score=none_if_nan(score) or 0.0,
            probability=probability,
            scored=not math.isnan(score),
            mean_return=none_if_nan(mean_return),
            mean_length=none_if_nan(mean_length),
            success_rate=none_if_nan(success),
            metrics=metrics,
            columns=levels.columns_of(level_index) if levels.column_names and not retired else {},
            probes=probes,
            retired=retired,
        )
        rows.append(row)
    return rows


def episode_rows(ended: Advanced, catalog: Catalog) -> list[Episode]:
    """Turn a round's `reports.OUTCOME` records into the episodes that users get."""
    round = ended.iteration - 1
    all_fields = ended.outcomes[list(OUTCOME.names or ())].tolist()  # without the metrics
    all_metrics = _metrics_of(ended.outcomes, catalog.metrics)
    return [
        Episode(
            round,
            tickets.worker(ticket),
            tickets.lane(ticket),
            ticket,
            catalog.played(catalog.ever[level_id], ticket),
            episode_return,
            length,
            None if success < 0 else bool(success),
            none_if_nan(score),
            metrics,
        )
        for (ticket, level_id, length, episode_return, score, success), metrics in zip(
            all_fields, all_metrics, strict=True
        )
    ]


def status_of(host: RunHost, top: int, known: Sequence[Finding] = ()) -> RunStatus:
    """Compute a run's status, with its `top` likeliest levels.

    `known` are findings that the caller has made, which come first among the warnings.
    """
    state = host.state
    catalog = state.catalog
    probabilities = np.nan_to_num(state.probabilities())  # unknown without the strategy
    positive = probabilities[probabilities > 0]
    entropy = -(positive * np.log(positive)).sum()
    likeliest = _likeliest(probabilities, max(top, 1))
    top_probability = float(probabilities[likeliest[0]])

    findings = [*known, *state.findings()]
    if not state.steering.overrides:
        findings += check_concentration(state.levels, int(likeliest[0]), top_probability)
    stuck = host.stuck_lanes()
    for worker in sorted(stuck)[:_MOST_STUCK_WORKERS_NAMED]:
        findings.append(stuck[worker].finding(worker, host.sessions[worker].lanes))

    workers = []
    for worker, lanes, _ in sorted(host.sessions.values()):
        stuck_lanes = tuple(stuck[worker].lanes) if worker in stuck else ()
        workers.append(WorkerStatus(worker, lanes, None, stuck_lanes))

    episodes = state.statistics.episodes
    retired = state.retired()
    seen = int(np.count_nonzero(episodes) - np.count_nonzero(episodes[retired]))
    return RunStatus(
        name=host.name,
        round=state.round,
        levels=len(state.levels),
        levels_seen=seen,
        coverage=seen / len(state.levels),
        episodes=state.episodes,
        pending=state.pending,
        episodes_per_second=None,
        effective_levels=float(np.exp(entropy)),
        top_probability=top_probability,
        stage=state.strategy.stage_number(),
        top_levels=level_rows(state.level_rows(catalog.ids(likeliest[:top])), catalog),
        workers=workers,
        warnings=texts(findings),
        budget=state.config.budget or 0,
        retired=len(retired),
        probes=int(state.statistics.probes.sum()) + len(state.waiting.probes),
        weighted_levels=len(state.steering.weighted),
        pins=_pins_of(state),
        strategy=state.config.strategy.name,
        reconfigured=catalog.generation,
        train_return=_train_return(state),
        normalized=state.levels.return_bounds is not None,
    )


def _pins_of(state: RunState) -> list[PinStatus]:
    pins = []
    for pin in state.steering.listed(_MOST_LEVELS_LISTED_PER_PIN):
        lane = None if pin.lane == ALL_LANES else pin.lane
        levels = [state.levels[level_index] for level_index in pin.levels.tolist()]
        pins.append(PinStatus(pin.worker, lane, levels, pin.total))
    return pins


def _likeliest(probabilities: np.ndarray, count: int) -> np.ndarray:
    """Return the level indices of the `count` highest probabilities, without sorting them all."""
    count = min(count, len(probabilities))
    cutoff = np.partition(probabilities, -count)[-count]
    above = np.flatnonzero(probabilities > cutoff)
    tied = np.flatnonzero(probabilities == cutoff)
    descending = above[np.argsort(-probabilities[above], kind="stable")]
    return np.concatenate([descending, tied])[:count]


def _train_return(state: RunState) -> float | None:
    """Estimate the mean return over all levels, from a sample of recently played levels."""
    level_ids = state.catalog.ids(np.arange(len(state.levels)))
    sample_size = sample_episodes(
        state.episodes, len(state.levels.pools), state.config.strategy.name
    )
    # `sampled` holds level indices.
    sampled, weights = state.statistics.recent_sample(level_ids, state.episodes, sample_size)
    if not len(sampled):
        return None
    returns = state.levels.comparable(sampled, state.statistics.recent_return[level_ids[sampled]])
    # Each pool is a stratum that counts by its size, however often it is drawn. The small pools
    # share one more stratum.
    pool_sizes = np.diff(state.levels.offsets)
    is_large = pool_sizes >= _SMALL_POOL * pool_sizes.sum()
    stratum_of_pool = np.where(is_large, np.arange(len(pool_sizes)), len(pool_sizes))
    strata = stratum_of_pool[state.levels.pool_of(sampled)]
    stratum_sizes = np.bincount(stratum_of_pool, pool_sizes)
    stratum_weights = np.bincount(strata, weights)
    weights = weights * stratum_sizes[strata] / stratum_weights[strata]
    return float(np.average(returns, weights=weights))
