"""The `train` section of a config file."""

from __future__ import annotations

import math
from typing import Any, Literal

import pydantic

from seedsched.core.levels import LevelSet, Pool
from seedsched.core.model import Model, Real, Whole
from seedsched.core.strategies import StrategyConfig, registry
from seedsched.errors import ConfigError

Inexact = Literal["refuse", "allow"]
ModelName = Literal["small", "impala", "impala_paper", "impoola", "tiny"]
_DEAF = {"uniform", "round_robin", "fixed_weights", "plr", "robust_plr"}  # to unscored probes

# The keys of `train` that the weights after a given iteration do not depend on.
BOOKKEEPING = (
    "iterations",
    "total_steps",
    "checkpoint_every",
    "checkpoint_minutes",
    "keep_checkpoints",
    "evaluation",
    "inexact",
)


def hears_sweeps(name: str) -> bool:
    return name not in _DEAF


def check_sweep(strategy: StrategyConfig) -> None:
    if not any(map(hears_sweeps, set(registry.names_in(strategy.model_dump())) - {"stages"})):
        raise ConfigError(
            f"train.sweep: {strategy.name} would learn nothing from it. Remove it, or choose a "
            "strategy that reads returns or successes, such as frontier or learnability"
        )


class EvaluationConfig(Model):
    every: Whole = pydantic.Field(
        10, ge=1, description="Iterations between them. The last has one too."
    )
    episodes: Whole = pydantic.Field(
        100, ge=1, le=1_000_000, description="With `levels`, one for each by default."
    )
    before: bool = pydantic.Field(False, description="Also evaluate before training.")
    levels: tuple[Pool, ...] | None = pydantic.Field(
        None, min_length=1, description="Pools to play in place of the held-out levels."
    )
    greedy: bool = pydantic.Field(False, description="Take the likeliest action, not a sample.")

    @pydantic.field_validator("levels")
    @classmethod
    def _no_columns(cls, pools: tuple[Pool, ...] | None) -> tuple[Pool, ...] | None:
        """Only a strategy reads those."""
        return pools and tuple(
            p.model_copy(update={"columns": None}) if p.columns else p for p in pools
        )

    @pydantic.model_validator(mode="after")
    def _play_every_listed_level(self) -> EvaluationConfig:
        if self.levels and "episodes" not in self.model_fields_set:
            self.__dict__["episodes"] = min(sum(pool.size for pool in self.levels), 1_000_000)
        return self

    def level_set(self) -> LevelSet | None:
        return LevelSet(self.levels) if self.levels else None


class SweepConfig(Model):
    every: Whole = pydantic.Field(10, ge=1, description="Iterations between sweeps.")
    levels: Whole = pydantic.Field(
        1000, ge=1, le=100_000, description="The most in one sweep. The next goes on from there."
    )
    episodes: Whole = pydantic.Field(1, ge=1, le=100, description="On each of those levels.")


class TrainConfig(Model):
    algorithm: str = pydantic.Field("PPO", description="An RLlib algorithm, or PaperPPO.")
    iterations: Whole | None = pydantic.Field(None, ge=1, description="Iterations in all.")
    total_steps: Whole | None = pydantic.Field(None, ge=1, description="Or environment steps.")
    checkpoint_every: Whole = pydantic.Field(10, ge=1)
    checkpoint_minutes: Real | None = pydantic.Field(
        None, gt=0, description="Also save once this long has passed since the last checkpoint."
    )
    keep_checkpoints: Whole | None = pydantic.Field(None, ge=1, description="Prune older ones.")
    model: ModelName = pydantic.Field("small", description="The CNN for pixels.")
    normalize_observations: bool = False
    normalize_returns: bool = False
    threads: Whole = pydantic.Field(1, ge=1, le=1024, description="The learner's CPU threads.")
    inexact: Inexact | None = pydantic.Field(
        None, description="What to do where the run cannot equal the unbroken one."
    )
    make_env: str | None = pydantic.Field(
        None,
        pattern=r"^[\w.]+:[\w.]+$",
        description="module:function, from a level to your own environment.",
    )
    evaluation: EvaluationConfig | None = None
    sweep: SweepConfig | None = pydantic.Field(
        None, description="Play the training levels now and then, only to inform the strategy."
    )
    config: dict[str, Any] = pydantic.Field({}, description="RLlib's AlgorithmConfig keys.")

    def is_over(self, iterations: int, env_steps: int) -> bool:
        """Whether a run that has come this far has reached its length."""
        return iterations >= (self.iterations or math.inf) or env_steps >= (
            self.total_steps or math.inf
        )

    @pydantic.model_validator(mode="after")
    def _one_length(self) -> TrainConfig:
        if self.iterations is not None and self.total_steps is not None:
            raise ValueError("give either iterations or total_steps, not both")
        return self
