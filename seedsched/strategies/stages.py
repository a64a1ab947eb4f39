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

    round: Int | None = pydantic.Field(
        None, ge=1, description="The round, counted from the start of the run."
    )
    steps: Int | None = pydantic.Field(
        None, ge=1, description="The total steps of the run's finished episodes."
    )
    success_rate: Probability | None = pydantic.Field(
        None, description="The success rate over the stage's last episodes."
    )
    episodes: Int = pydantic.Field(
        100,
        ge=1,
        le=100_000,
        description="The number of episodes over which success_rate is measured.",
    )

    def is_over_after(self, earlier: Until) -> bool:
        """Return whether this condition must hold already when a stage ends by `earlier`."""
        if earlier.success_rate is not None:
            return False
        for earlier_limit, limit in ((earlier.round, self.round), (earlier.steps, self.steps)):
            if earlier_limit is not None and (limit is None or limit > earlier_limit):
                return False
        return True


class Stage(Model):
    pools: tuple[Int | str, ...] = pydantic.Field(
        min_length=1, description="The pools' names, or their positions from 0."
    )
    strategy: StrategyConfig = pydantic.Field(
        default_factory=lambda: StrategyConfig(name="uniform")
    )
    until: Until | None = None

    def pool_indices(self, pools: Sequence[Pool]) -> list[int]:
        """Return the sorted positions of the stage's pools among the run's `pools`."""
        by_name = {pool.name: index for index, pool in enumerate(pools) if pool.name is not None}
        indices = set()
        for pool in self.pools:
            if isinstance(pool, str):
                if pool not in by_name:
                    raise ConfigError(f"no pool is named {pool!r}; {suggest(pool, by_name)}")
                indices.add(by_name[pool])
            elif 0 <= pool < len(pools):
                indices.add(pool)
            else:
                raise ConfigError(
                    f"there is no pool {pool}; pools count from 0 to {len(pools) - 1}"
                )
        return sorted(indices)

    def pools_among(self, pools: Sequence[Pool]) -> list[Pool]:
        return [pools[index] for index in self.pool_indices(pools)]

    def levels(self, run_levels: LevelSet) -> tuple[LevelSet, np.ndarray]:
        """Return the stage's levels, and the indices that they have in the run."""
        offsets = run_levels.offsets
        ranges = [
            np.arange(offsets[i], offsets[i + 1]) for i in self.pool_indices(run_levels.pools)
        ]
        return LevelSet(self.pools_among(run_levels.pools)), np.concatenate(ranges)


class StagesOptions(StrategyOptions):
    stages: tuple[Stage, ...] = pydantic.Field(min_length=1, max_length=64)

    def check_pools(self, pools: Sequence[Pool]) -> None:
        for index, stage in enumerate(self.stages):
            until = stage.until
            has_end = until is not None and any(
                limit is not None for limit in (until.round, until.steps, until.success_rate)
            )
            needs_end = index < len(self.stages) - 1
            if has_end != needs_end:
                raise ConfigError(
                    f"stages[{index}]: every stage but the last needs `until` with round, steps "
                    "or success_rate, and the last stage must have no `until`"
                )
            if stage.strategy.name == "stages":
                raise ConfigError(f"stages[{index}]: stages cannot be nested")
            # Unfinished episodes are scored as probes, which would reach the other stages too.
            if stage.strategy.parsed().scores_unfinished():
                raise ConfigError(f"stages[{index}]: a stage cannot have score_unfinished")
            stage.strategy.check_pools(stage.pools_among(pools))
        scores = {stage.strategy.learner_score() for stage in self.stages} - {None}
        if len(scores) > 1:
            raise ConfigError("the stages must all use the same score")

    def check_playable(self) -> None:
        ends = [stage.until for stage in self.stages if stage.until]
        for earlier, later in itertools.combinations(range(len(ends)), 2):
            if ends[later].is_over_after(ends[earlier]):
                raise ConfigError(
                    f"stages[{later}] would never be played, because its `until` already holds "
                    f"when stages[{earlier}] ends. `round` and `steps` count from the start of the "
                    "run, so three stages of 500 steps each end at 500, 1000 and 1500",
                    path=f"stages[{later}].until",
                )

    def learner_score(self) -> str | None:
        for stage in self.stages:
            if score := stage.strategy.learner_score():
                return score
        return None

    def replays_only(self) -> bool:
        return any(stage.strategy.parsed().replays_only() for stage in self.stages)

    def why_slow(self, pools: Sequence[Pool], live: bool) -> str | None:
        for stage in self.stages:
            if reason := stage.strategy.parsed().why_slow(stage.pools_among(pools), live):
                return reason
        return None

    def inner_strategies(self) -> list[str]:
        return [stage.strategy.name for stage in self.stages]


class _Part:
    """One stage's strategy, which knows only the stage's levels and indexes them from 0."""

    def __init__(self, stage: Stage, context: Context) -> None:
        # `run_indices` maps the stage's level indices to the run's. `stage_indices` maps them back,
        # and has -1 for a level that is not in the stage.
        levels, self.run_indices = stage.levels(context.levels)
        self.stage_indices = np.full(context.size, -1)
        self.stage_indices[self.run_indices] = np.arange(len(self.run_indices))
        self.strategy = stage.strategy.build(Context(levels, context.seed, context.live))

    def spread(self, values: np.ndarray | None, elsewhere: float) -> np.ndarray | None:
        """Turn a value for each of the stage's levels into a value for each of the run's levels."""
        if values is None:
            return None
        result = np.full(len(self.stage_indices), elsewhere)
        result[self.run_indices] = values
        return result


@register_strategy("stages")
class Stages(Sampler):
    """One strategy after another. Later stages learn from the start, so they begin informed.

    This class does not inherit the defaults of `Strategy`, so it cannot be built unless it forwards
    every method of `Sampler`.
    """

    Options = StagesOptions

    def __init__(self, options: StagesOptions, context: Context) -> None:
        self.options = options
        self.context = context
        self.parts = [_Part(stage, context) for stage in options.stages]
        self.replays_only = options.replays_only()
        self.stage = 0
        self.steps = 0
        self.round = 0
        self.successes = np.empty(0, np.int8)  # of the active stage's last episodes

    @property
    def _active(self) -> _Part:
        return self.parts[self.stage]

    def set_conditions(self, conditions: Conditions) -> None:
        for part in self.parts[self.stage :]:
            part.strategy.set_conditions(conditions.renumbered(part.stage_indices))

    def update(self, batch: Batch) -> None:
        for part in self.parts[self.stage :]:
            part.strategy.update(batch.renumbered(part.stage_indices))
        batch = batch.without_probes()
        self.steps += int(batch.lengths.sum(dtype=np.int64))
        until = self.options.stages[self.stage].until
        if until is not None:
            in_stage = self._active.stage_indices[batch.levels] >= 0
            new_successes = batch.successes[in_stage & (batch.successes >= 0)]
            # The whole batch counts: its end alone would be the last workers' episodes.
            keep = max(until.episodes, len(new_successes))
            self.successes = np.concatenate([self.successes, new_successes])[-keep:]
        if self.context.live:
            self._leave_ended_stages()

    def begin_round(self, round: int) -> None:
        self.round = round
        self._leave_ended_stages()
        for part in self.parts[self.stage :]:
            part.strategy.begin_round(round)

    def _leave_ended_stages(self) -> None:
        while self._stage_has_ended():
            self.stage += 1
            self.successes = self.successes[:0]

    def _stage_has_ended(self) -> bool:
        until = self.options.stages[self.stage].until
        if until is None:
            return False
        if until.round is not None and self.round >= until.round:
            return True
        if until.steps is not None and self.steps >= until.steps:
            return True
        if until.success_rate is None or len(self.successes) < until.episodes:
            return False
        return self.successes.mean() >= until.success_rate

    def draw(self, draws: Draws) -> np.ndarray:
        part = self._active
        drawn = checked_draws(part.strategy.draw(draws), draws, len(part.run_indices), "stages")
        return part.run_indices[drawn]

    def replays(self, draws: Draws) -> np.ndarray | None:
        replays = self._active.strategy.replays(draws)
        # If any stage is robust_plr, the learner trains only on replays, in every stage. The other
        # stages therefore flag all their draws as replays.
        if replays is None and self.replays_only:
            return np.ones(len(draws.u), bool)
        return replays

    def draw_probabilities(self) -> np.ndarray | None:
        return self._active.spread(self._active.strategy.draw_probabilities(), 0.0)

    def probabilities_of(self, levels: np.ndarray) -> np.ndarray | None:
        stage_indices = self._active.stage_indices[levels]
        probabilities = self._active.strategy.probabilities_of(stage_indices.clip(0))
        if probabilities is None:
            return None
        return np.where(stage_indices >= 0, probabilities, np.nan)

    def level_scores(self) -> np.ndarray | None:
        return self._active.spread(self._active.strategy.level_scores(), np.nan)

    def signals(self) -> set[str]:
        signals = self._active.strategy.signals()
        until = self.options.stages[self.stage].until
        if until is not None and until.success_rate is not None:
            return signals | {"success"}
        return signals

    def why_uniform(self) -> str | None:
        return self._active.strategy.why_uniform()

    def stage_number(self) -> int:
        return self.stage

    def state_dict(self) -> dict[str, Any]:
        return {
            "stage": self.stage,
            "steps": self.steps,
            "round": self.round,
            "successes": self.successes,
            "parts": [part.strategy.state_dict() for part in self.parts],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.stage = snapshot.like(state["stage"], 0, "stage")
        self.steps = snapshot.like(state["steps"], 0, "steps")
        self.round = snapshot.like(state["round"], 0, "round")
        self.successes = state["successes"].astype(np.int8, casting="equiv").reshape(-1)
        for part, saved in zip(self.parts, state["parts"], strict=True):
            part.strategy.load_state_dict(saved)

    def inherit(self, past: LevelHistory) -> None:
        self.round = past.round
        self.steps = past.steps
        for index, part in enumerate(self.parts):
            previous = self._previous_of_stage(index, past.previous)
            part.strategy.inherit(past.among(part.run_indices, previous))
        if past.previous is not None:
            self.stage = min(past.previous.state["stage"], len(self.parts) - 1)
            self.successes = past.previous.state["successes"]
        self._leave_ended_stages()

    def _previous_of_stage(
        self, index: int, previous: PreviousStrategy | None
    ) -> PreviousStrategy | None:
        """Return the strategy of the previous stage at this index, if its name is the same."""
        if previous is None or index >= len(previous.options["stages"]):
            return None
        old_stage = previous.options["stages"][index]
        if old_stage["strategy"]["name"] != self.options.stages[index].strategy.name:
            return None
        old_levels, old_run_indices = Stage(pools=old_stage["pools"]).levels(previous.levels)
        # An added level's old index is -1, which reads the extra entry at the end.
        old_stage_indices = np.full(len(previous.levels) + 1, -1)
        old_stage_indices[old_run_indices] = np.arange(len(old_run_indices))
        return PreviousStrategy(
            options=old_stage["strategy"],
            levels=old_levels,
            state=previous.state["parts"][index],
            blank=previous.blank["parts"][index],
            places=old_stage_indices[previous.places[self.parts[index].run_indices]],
        )
