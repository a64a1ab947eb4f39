"""A summary of how a run is going."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from seedsched.core import health
from seedsched.core.state import RunState
from seedsched.core.steering import Pinned

_PINNED_SHOWN = 64  # levels of one pin


class Status(NamedTuple):
    round: int
    levels: int
    seen: int
    episodes: int
    pending: int
    effective_levels: float
    top_probability: float
    stage: int
    top: np.ndarray  # level rows, most likely first
    workers: list[tuple[int, int, float | None]]  # number, lanes, seconds since last heard
    warnings: list[str]
    episodes_per_second: float | None = None
    strategy: str = ""
    generation: int = 0
    budget: int = 0
    retired: int = 0
    probes: int = 0
    weighted: int = 0  # the levels that `set_weights` favours
    pins: Sequence[Pinned] = ()  # with numbers, not places
    train_return: float | None = None
    normalized: bool = False


def _train_return(state: RunState) -> float | None:
    numbers = state.catalog.numbers(np.arange(len(state.levels)))
    places, weights = state.statistics.recent_sample(numbers, state.episodes)
    if not len(places):
        return None
    returns = state.levels.comparable(places, state.statistics.recent_return[numbers[places]])
    return float(np.average(returns, weights=weights))


def status_of(state: RunState, top: int, lanes: dict[int, int]) -> Status:
    """`lanes` is by worker."""
    probabilities = np.nan_to_num(state.probabilities())  # unknown without the strategy
    likely = probabilities[probabilities > 0]
    count = min(max(top, 1), len(probabilities))
    bar = np.partition(probabilities, -count)[-count]
    above, level = np.flatnonzero(probabilities > bar), np.flatnonzero(probabilities == bar)
    best = np.r_[above[np.argsort(-probabilities[above], kind="stable")], level][:count]
    peak, numbers = float(probabilities[best[0]]), state.catalog.numbers
    episodes, retired = state.statistics.episodes, state.retired()
    concentrated = health.concentrated(state.levels[int(best[0])], peak, len(state.levels))
    return Status(
        round=state.round,
        levels=len(state.levels),
        seen=int(np.count_nonzero(episodes) - np.count_nonzero(episodes[retired])),
        episodes=state.episodes,
        pending=state.pending,
        effective_levels=float(np.exp(-(likely * np.log(likely)).sum())),
        top_probability=peak,
        stage=state.strategy.stage_number(),
        top=state.level_rows(numbers(best[:top])),
        workers=[(worker, lanes[worker], None) for worker in sorted(lanes)],
        warnings=state.warnings() + ([] if state.steering.overrides else concentrated),
        strategy=state.config.strategy.name,
        generation=state.catalog.generation,
        budget=state.config.budget or 0,
        retired=len(retired),
        probes=int(state.statistics.probes.sum()) + state.waiting.probe_count,
        weighted=len(state.steering.weighted),
        train_return=_train_return(state),
        normalized=state.levels.return_bounds is not None,
        pins=[
            pin._replace(levels=numbers(pin.levels)) for pin in state.steering.listed(_PINNED_SHOWN)
        ],
    )
