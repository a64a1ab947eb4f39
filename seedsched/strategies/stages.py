"""Pools that unlock as training goes on, with any strategy within each stage."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pydantic

from seedsched.core import snapshot
from seedsched.core.levels import LevelSet, Pool
from seedsched.core.registry import StrategyConfig, register_strategy
from seedsched.core.strategies import (
    Batch,
    Conditions,
    Context,
    Draws,
    LevelHistory,
    PreviousStrategy,
    Sampler,
    StrategyOptions,
    checked_draws,
)
from seedsched.core.validation import Int, Model, Probability
from seedsched.errors import ConfigError, suggest


class Until(Model):
    """A stage ends with the first round after which any of these holds."""

    round: Int | None = pydantic.Field(None, ge=1, description="The run's round.")
    steps: Int | None = pydantic.Field(None, ge=1, description="Steps of the run's episodes.")
    success_rate: Probability | None = pydantic.Field(
        None, description="Over the stage's last episodes."
    )
    episodes: Int = pydantic.Field(100, ge=1, le=100_000, description="How many those are.")

    def is_over_after(self, earlier: Until) -> bool:
        """Return whether this holds already, whichever way a stage with `earlier` has ended."""
        if earlier.success_rate is not None:
            return False
        totals = ((earlier.round, self.round), (earlier.steps, self.steps))
        return all(own is not None and own <= total for total, own in totals if total is not None)


class Stage(Model):
    pools: tuple[Int | str, ...] = pydantic.Field(min_length=1, description="Names or places.")
    strategy: StrategyConfig = pydantic.Field(
        default_factory=lambda: StrategyConfig(name="uniform")
    )
    until: Until | None = None

    def places(self, pools: Sequence[Pool]) -> list[int]:
        names = {pool.name: i for i, pool in enumerate(pools) if pool.name is not None}
        for pool in self.pools:
            if isinstance(pool, str) and pool not in names:
                raise ConfigError(f"no pool is named {pool!r}; {suggest(pool, names)}")
            if isinstance(pool, int) and not 0 <= pool < len(pools):
                raise ConfigError(f"there is no pool {pool}; they count from 0 to {len(pools) - 1}")
        return sorted({names[pool] if isinstance(pool, str) else pool for pool in self.pools})

    def levels(self, levels: LevelSet) -> tuple[LevelSet, np.ndarray]:
        """Return its own pools, and the indices that their levels have in the run."""
        places, offsets = self.places(levels.pools), levels.offsets
        indices = np.concatenate([np.arange(offsets[i], offsets[i + 1]) for i in places])
        return LevelSet([levels.pools[i] for i in places]), indices


class StagesOptions(StrategyOptions):
    stages: tuple[Stage, ...] = pydantic.Field(min_length=1, max_length=64)

    def check_pools(self, pools: Sequence[Pool]) -> None:
        for number, stage in enumerate(self.stages):
            ends = stage.until and stage.until.model_dump(exclude={"episodes"}, exclude_none=True)
            if bool(ends) == (number == len(self.stages) - 1):
                raise ConfigError(
                    f"stages[{number}]: every stage but the last needs `until` with round, steps "
                    "or success_rate, and the last has none"
                )
            if stage.strategy.name == "stages":
                raise ConfigError(f"stages[{number}]: stages cannot be nested")
            if stage.strategy.parsed().scores_unfinished():  # other stages would hear its probes
                raise ConfigError(f"stages[{number}]: a stage cannot have score_unfinished")
            stage.strategy.check_pools([pools[i] for i in stage.places(pools)])
        if len({stage.strategy.learner_score() for stage in self.stages} - {None}) > 1:
            raise ConfigError("the stages must all use the same score")

    def check_playable(self) -> None:
        ends = [stage.until for stage in self.stages if stage.until]
        for (first, earlier), (second, later) in itertools.combinations(enumerate(ends), 2):
            if later.is_over_after(earlier):
                raise ConfigError(
                    f"stages[{second}] would never be played, because its `until` already holds "
                    f"when stages[{first}] ends. `round` and `steps` count from the start of the "
                    "run, so three stages of 500 steps each end at 500, 1000 and 1500",
                    path=f"stages[{second}].until",
                )

    def learner_score(self) -> str | None:
        return next(filter(None, (stage.strategy.learner_score() for stage in self.stages)), None)

    def replays_only(self) -> bool:
        return any(stage.strategy.parsed().replays_only() for stage in self.stages)

    def why_slow(self, pools: Sequence[Pool], live: bool) -> str | None:
        reasons = (
            stage.strategy.parsed().why_slow([pools[i] for i in stage.places(pools)], live)
            for stage in self.stages
        )
        return next(filter(None, reasons), None)

    def inner_strategies(self) -> list[str]:
        return [stage.strategy.name for stage in self.stages]


class _Part:
    """One stage's strategy, which numbers only its own levels."""

    def __init__(self, stage: Stage, context: Context) -> None:
        pools, self.levels = stage.levels(context.levels)
        self.numbers = np.full(context.size, -1)
        self.numbers[self.levels] = np.arange(len(self.levels))
        self.strategy = stage.strategy.build(Context(pools, context.seed, context.live))

    def spread(self, values: np.ndarray | None, elsewhere: float) -> np.ndarray | None:
        """Turn one value for each of the stage's levels into one for each of the run's."""
        if values is None:
            return None
        result = np.full(len(self.numbers), elsewhere)
        result[self.levels] = values
        return result


@register_strategy("stages")
class Stages(Sampler):
    """One strategy after another. Later ones learn from the start, so they begin informed.

    It inherits no defaults, so it cannot be built unless it forwards every method of `Sampler`.
    """

    Options = StagesOptions

    def __init__(self, options: StagesOptions, context: Context) -> None:
        self.options, self.context = options, context
        self.parts = [_Part(stage, context) for stage in options.stages]
        self.replays_only = options.replays_only()
        self.stage = self.steps = self.round = 0
        self.successes = np.empty(0, np.int8)

    @property
    def _active(self) -> _Part:
        return self.parts[self.stage]

    def set_conditions(self, conditions: Conditions) -> None:
        for part in self.parts[self.stage :]:
            part.strategy.set_conditions(conditions.renumbered(part.numbers))

    def update(self, batch: Batch) -> None:
        for part in self.parts[self.stage :]:
            part.strategy.update(batch.renumbered(part.numbers))
        batch = batch.without_probes()
        self.steps += int(batch.lengths.sum(dtype=np.int64))
        if until := self.options.stages[self.stage].until:
            judged = (self._active.numbers[batch.levels] >= 0) & (batch.successes >= 0)
            # The whole batch counts: its end alone would be the last workers' episodes.
            keep = max(until.episodes, int(judged.sum()))
            self.successes = np.concatenate([self.successes, batch.successes[judged]])[-keep:]
        if self.context.live:
            self._unlock()

    def begin_round(self, round: int) -> None:
        self.round = round
        self._unlock()
        for part in self.parts[self.stage :]:
            part.strategy.begin_round(round)

    def _unlock(self) -> None:
        while (until := self.options.stages[self.stage].until) and (
            self.round >= (until.round or np.inf)
            or self.steps >= (until.steps or np.inf)
            or (
                until.success_rate is not None
                and len(self.successes) >= until.episodes
                and self.successes.mean() >= until.success_rate
            )
        ):
            self.stage += 1
            self.successes = self.successes[:0]

    def draw(self, draws: Draws) -> np.ndarray:
        part = self._active
        return part.levels[
            checked_draws(part.strategy.draw(draws), draws, len(part.levels), "stages")
        ]

    def replays(self, draws: Draws) -> np.ndarray | None:
        replays = self._active.strategy.replays(draws)
        # Beside a robust stage, the learner skips what is no replay; other stages train on all.
        return np.ones(len(draws.u), bool) if replays is None and self.replays_only else replays

    def draw_probabilities(self) -> np.ndarray | None:
        return self._active.spread(self._active.strategy.draw_probabilities(), 0.0)

    def probabilities_of(self, levels: np.ndarray) -> np.ndarray | None:
        numbers = self._active.numbers[levels]
        found = self._active.strategy.probabilities_of(numbers.clip(0))
        return None if found is None else np.where(numbers >= 0, found, np.nan)

    def level_scores(self) -> np.ndarray | None:
        return self._active.spread(self._active.strategy.level_scores(), np.nan)

    def signals(self) -> set[str]:
        until = self.options.stages[self.stage].until
        gated = until is not None and until.success_rate is not None
        return self._active.strategy.signals() | ({"success"} if gated else set())

    def why_uniform(self) -> str | None:
        return self._active.strategy.why_uniform()

    def stage_number(self) -> int:
        return self.stage

    def state_dict(self) -> dict[str, Any]:
        state = {key: getattr(self, key) for key in ("stage", "steps", "round", "successes")}
        return state | {"parts": [part.strategy.state_dict() for part in self.parts]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key in ("stage", "steps", "round"):
            setattr(self, key, snapshot.like(state[key], 0, key))
        self.successes = state["successes"].astype(np.int8, casting="equiv").reshape(-1)
        for part, saved in zip(self.parts, state["parts"], strict=True):
            part.strategy.load_state_dict(saved)

    def inherit(self, past: LevelHistory) -> None:
        self.round, self.steps = past.round, past.steps
        for number, part in enumerate(self.parts):
            part.strategy.inherit(past.among(part.levels, self._previous(past, number)))
        if before := past.previous:
            self.stage = min(before.state["stage"], len(self.parts) - 1)
            self.successes = before.state["successes"]
        self._unlock()

    def _previous(self, past: LevelHistory, number: int) -> PreviousStrategy | None:
        """Return a stage's previous: the stage of its number before, if of the same strategy."""
        before = past.previous
        if before is None or number >= len(before.options["stages"]):
            return None
        saved = before.options["stages"][number]
        if saved["strategy"]["name"] != self.options.stages[number].strategy.name:
            return None
        pools, indices = Stage(pools=saved["pools"]).levels(before.levels)
        inside = np.full(len(before.levels) + 1, -1)  # the last entry is for a new level's -1
        inside[indices] = np.arange(len(indices))
        state, blank = before.state["parts"][number], before.blank["parts"][number]
        places = inside[before.places[self.parts[number].levels]]
        return PreviousStrategy(saved["strategy"], pools, state, blank, places)
