"""The records that a run returns."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from seedsched.core import tickets
from seedsched.core.catalog import Catalog
from seedsched.core.level import Level
from seedsched.core.plain import Cell
from seedsched.core.status import Status
from seedsched.core.steering import ALL_LANES

_PINS_DESCRIBED = 16
# For a field that earlier releases lacked. `fingerprint` leaves it out while it is empty.
_ADDED = {"added": True}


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
    metrics: dict[str, float | None] = field(default_factory=dict, hash=False, metadata=_ADDED)
    columns: dict[str, Cell] = field(default_factory=dict, hash=False, metadata=_ADDED)
    probes: int = field(default=0, metadata=_ADDED)
    retired: bool = field(default=False, metadata=_ADDED)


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
    metrics: dict[str, float | None] = field(default_factory=dict, hash=False, metadata=_ADDED)


@dataclass(frozen=True)
class RoundSummary:
    """What `run.advance()` returns."""

    round: int  # the one that now begins
    episodes: list[Episode] = field(repr=False)  # those of the last round, if asked for
    warnings: list[str]


@dataclass(frozen=True)
class WorkerStatus:
    worker: int
    lanes: int
    last_heard_seconds: float | None  # None in process, and after a daemon restart


@dataclass(frozen=True)
class PinStatus:
    worker: int
    lane: int | None  # None for a whole worker
    levels: list[Level]  # the first 64
    total: int

    def __str__(self) -> str:
        lane = "" if self.lane is None else f" lane {self.lane}"
        more = f" and {self.total - 4:,} more" if self.total > 4 else ""
        return (
            f"worker {self.worker}{lane} is pinned to {', '.join(map(str, self.levels[:4]))}{more}"
        )


@dataclass(frozen=True)
class RunStatus:
    """How a run is going, from `run.status()`.

    Attributes:
        train_return: The agent's recent return on the training levels, with every level weighed
            equally, however often the curriculum draws it. None until an episode has counted.
        normalized: Whether that is a normalised return, because the run mixes games.
    """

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
    budget: int = field(default=0, metadata=_ADDED)
    retired: int = field(default=0, metadata=_ADDED)  # left the pools, but count toward the budget
    probes: int = field(default=0, metadata=_ADDED)
    weighted_levels: int = field(default=0, metadata=_ADDED)  # that `set_weights` favours
    pins: list[PinStatus] = field(default_factory=list, hash=False, metadata=_ADDED)
    strategy: str = field(default="", metadata=_ADDED)
    reconfigured: int = field(default=0, metadata=_ADDED)  # how often
    train_return: float | None = field(default=None, metadata=_ADDED)
    normalized: bool = field(default=False, metadata=_ADDED)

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


class Naming(NamedTuple):
    """Turns the numbers in a run's answers into levels and metrics."""

    levels: Mapping[int, Level] | Sequence[Level]
    metrics: Sequence[str]
    catalog: Catalog | None = None

    @classmethod
    def of(cls, catalog: Catalog) -> Naming:
        return cls(catalog.ever, catalog.metrics, catalog)

    def metrics_of(self, found: Sequence[np.ndarray]) -> dict[str, float | None]:
        """`found` is the rest of a record: empty, or its one field of metrics."""
        values = map(_known, found[0].tolist()) if found else ()
        return dict.fromkeys(self.metrics) | dict(zip(self.metrics, values, strict=False))


def _known(value: float) -> float | None:
    return None if math.isnan(value) else value


def level_rows(rows: np.ndarray, naming: Naming) -> list[LevelRow]:
    catalog = naming.catalog
    places = (catalog.places(rows["level"]) if catalog else rows["level"]).tolist()
    table = catalog.current if catalog and catalog.current.column_names else None
    return [
        LevelRow(
            naming.levels[number],
            episodes,
            _known(score) or 0.0,
            probability,
            not math.isnan(score),
            _known(rest[0]),
            _known(rest[1]),
            _known(rest[2]),
            naming.metrics_of(rest[4:]) if naming.metrics else {},
            table.columns_of(place) if table and place >= 0 else {},
            rest[3],
            place < 0,
        )
        for place, (number, episodes, score, probability, *rest) in zip(
            places, rows.tolist(), strict=True
        )
    ]


def episodes(outcomes: np.ndarray, round: int, catalog: Catalog) -> list[Episode]:
    naming = Naming.of(catalog)
    return [
        Episode(
            round,
            tickets.worker(ticket),
            tickets.lane(ticket),
            ticket,
            catalog.played(catalog.ever[number], ticket),
            episode_return,
            length,
            None if success < 0 else bool(success),
            _known(score),
            naming.metrics_of(metrics) if naming.metrics else {},
        )
        for ticket, number, length, episode_return, score, success, *metrics in outcomes.tolist()
    ]


def run_status(name: str, status: Status, naming: Naming) -> RunStatus:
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
        top_levels=level_rows(status.top, naming),
        workers=[WorkerStatus(*worker) for worker in status.workers],
        warnings=status.warnings,
        strategy=status.strategy,
        reconfigured=status.generation,
        budget=status.budget,
        retired=status.retired,
        probes=status.probes,
        weighted_levels=status.weighted,
        train_return=status.train_return,
        normalized=status.normalized,
        pins=[
            PinStatus(
                pin.worker,
                None if pin.lane == ALL_LANES else pin.lane,
                [naming.levels[number] for number in pin.levels.tolist()],
                pin.total,
            )
            for pin in status.pins
        ],
    )
