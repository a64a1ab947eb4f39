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
from seedsched.core.statistics import LEVEL_ROW
from seedsched.core.steering import ALL_LANES
from seedsched.pickling import set_fields, set_slots

_PINS_DESCRIBED, _STUCK_NAMED = 16, 8
_PINNED_SHOWN = 64  # levels of one pin
_SMALL_POOL = 0.01  # of the levels; a sample often misses a smaller one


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


for _row in (LevelRow, Episode):  # `dataclass` would replace such a method in the class
    _row.__setstate__ = set_slots  # type: ignore[union-attr]


@dataclass(frozen=True)
class RoundSummary:
    """What `run.advance()` returns."""

    round: int  # the one that now begins
    episodes: list[Episode] = field(repr=False)  # those of the last round, if asked for
    warnings: list[str]


class LazySummary(RoundSummary):
    """Makes the `episodes` when they are read. That costs far more than logging them."""

    def __init__(self, ended: Advanced, catalog: Catalog) -> None:
        vars(self).update(round=ended.round, warnings=ended.warnings, source=(ended, catalog))

    @functools.cached_property
    def episodes(self) -> list[Episode]:
        return episode_rows(*vars(self)["source"])

    def __reduce__(self) -> tuple[object, ...]:
        return RoundSummary, (self.round, self.episodes, self.warnings)


@dataclass(frozen=True)
class WorkerStatus:
    worker: int
    lanes: int
    last_heard_seconds: float | None  # None in process, and after a daemon restart
    stuck_lanes: tuple[int, ...] = ()  # those that have been silent far longer than the others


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
        normalized: Whether that is a normalised return, because the run mixes games.
        levels, levels_seen, coverage: The levels in the pools; those on which an episode has
            ended; and their share.
        episodes, pending: The episodes that have counted, and those that wait for `advance()`.
        episodes_per_second: Over the last minute. None without a daemon.
        effective_levels: exp(entropy). As many levels, equally likely, would be as varied.
        top_probability, top_levels: The highest probability, and the likeliest levels.
        stage: The current one of `stages`, from 0.
        workers, warnings: The open workers, and the warnings that hold now.
        budget, retired: The most levels that the run may train on, and those that have left the
            pools but still count.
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
        rows = [LevelRow(**x | {"level": level_from(x["level"])}) for x in fields["top_levels"]]
        pins = [
            PinStatus(**x | {"levels": [*map(level_from, x["levels"])]}) for x in fields["pins"]
        ]
        workers = [WorkerStatus(**each) for each in fields["workers"]]
        return cls(**{**fields, "top_levels": rows, "pins": pins, "workers": workers})

    def steering(self) -> list[str]:
        """Say in words what is pinned, overridden, reconfigured or retired."""
        lines = list(map(str, self.pins[:_PINS_DESCRIBED]))
        if len(self.pins) > _PINS_DESCRIBED:
            lines.append(f"{len(self.pins) - _PINS_DESCRIBED:,} more pins")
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
    """Return each record's metrics by name. Those that were declared later are None."""
    if not metric_count(records):
        return [dict.fromkeys(names) for _ in range(len(records))]
    return [
        dict.fromkeys(names) | dict(zip(names, map(none_if_nan, values), strict=False))
        for values in records["metrics"].tolist()
    ]


def level_rows(records: np.ndarray, catalog: Catalog) -> list[LevelRow]:
    """Turn `statistics.LEVEL_ROW` records into the rows that users get."""
    levels = catalog.current
    facts = records[list(LEVEL_ROW.names or ())].tolist()
    indices = catalog.indices(records["level"]).tolist()
    metrics = _metrics_of(records, catalog.metrics)
    rows = []
    for fact, index, own_metrics in zip(facts, indices, metrics, strict=True):
        level_id, episodes, score, probability, mean_return, mean_length, success, probes = fact
        row = LevelRow(
            level=catalog.ever[level_id],
            episodes=episodes,
            score=none_if_nan(score) or 0.0,
            probability=probability,
            scored=not math.isnan(score),
            mean_return=none_if_nan(mean_return),
            mean_length=none_if_nan(mean_length),
            success_rate=none_if_nan(success),
            metrics=own_metrics,
            columns=levels.columns_of(index) if levels.column_names and index >= 0 else {},
            probes=probes,
            retired=index < 0,
        )
        rows.append(row)
    return rows


def episode_rows(ended: Advanced, catalog: Catalog) -> list[Episode]:
    """Turn a round's `reports.OUTCOME` records into the episodes that users get."""
    round, outcomes = ended.iteration - 1, ended.outcomes
    facts = outcomes[list(OUTCOME.names or ())].tolist()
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
            facts, _metrics_of(outcomes, catalog.metrics), strict=True
        )
    ]


def status_of(host: RunHost, top: int, known: Sequence[Finding] = ()) -> RunStatus:
    """Compute a run's status, with its `top` likeliest levels, and findings that are `known`."""
    state, catalog = host.state, host.state.catalog
    probabilities = np.nan_to_num(state.probabilities())  # unknown without the strategy
    likely = probabilities[probabilities > 0]
    best = _likeliest(probabilities, max(top, 1))
    peak = float(probabilities[best[0]])
    findings = [*known, *state.findings()]
    if not state.steering.overrides:
        findings += check_concentration(state.levels, int(best[0]), peak)
    stuck = host.stuck_lanes()
    findings += [stuck[n].finding(n, host.sessions[n].lanes) for n in sorted(stuck)[:_STUCK_NAMED]]
    episodes, retired = state.statistics.episodes, state.retired()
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
        effective_levels=float(np.exp(-(likely * np.log(likely)).sum())),
        top_probability=peak,
        stage=state.strategy.stage_number(),
        top_levels=level_rows(state.level_rows(catalog.ids(best[:top])), catalog),
        workers=[
            WorkerStatus(n, lanes, None, tuple(stuck[n].lanes if n in stuck else ()))
            for n, lanes, _ in sorted(host.sessions.values())
        ],
        warnings=texts(findings),
        budget=state.config.budget or 0,
        retired=len(retired),
        probes=int(state.statistics.probes.sum()) + len(state.waiting.probes),
        weighted_levels=len(state.steering.weighted),
        pins=[
            PinStatus(
                pin.worker,
                None if pin.lane == ALL_LANES else pin.lane,
                [state.levels[index] for index in pin.levels.tolist()],
                pin.total,
            )
            for pin in state.steering.listed(_PINNED_SHOWN)
        ],
        strategy=state.config.strategy.name,
        reconfigured=catalog.generation,
        train_return=_train_return(state),
        normalized=state.levels.return_bounds is not None,
    )


def _likeliest(probabilities: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` highest, without sorting them all."""
    count = min(count, len(probabilities))
    lowest = np.partition(probabilities, -count)[-count]
    above, tied = np.flatnonzero(probabilities > lowest), np.flatnonzero(probabilities == lowest)
    return np.r_[above[np.argsort(-probabilities[above], kind="stable")], tied][:count]


def _train_return(state: RunState) -> float | None:
    ids = state.catalog.ids(np.arange(len(state.levels)))
    indices, weights = state.statistics.recent_sample(ids, state.episodes)
    if not len(indices):
        return None
    returns = state.levels.comparable(indices, state.statistics.recent_return[ids[indices]])
    # Each pool counts by its size, however it is drawn. The small ones count as one.
    sizes = np.diff(state.levels.offsets)
    strata = np.where(sizes >= _SMALL_POOL * sizes.sum(), np.arange(len(sizes)), len(sizes))
    of = strata[state.levels.pool_of(indices)]
    weights = weights * np.bincount(strata, sizes)[of] / np.bincount(of, weights)[of]
    return float(np.average(returns, weights=weights))
