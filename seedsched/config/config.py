"""`seedsched.Config`, and config files with their command-line overrides."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import pydantic

from seedsched.config.imports import load_classes
from seedsched.config.level_files import expand_pools
from seedsched.config.training import HeldOutLevels, Training
from seedsched.config.yaml_file import Document
from seedsched.core import held_out, registry
from seedsched.core.config import DEFAULT_STRATEGY, Curriculum
from seedsched.core.levels import Level, LevelSet, Pool
from seedsched.core.registry import StrategyConfig
from seedsched.core.validation import Float, Int, Model, keywords
from seedsched.errors import ConfigError, suggest

_SECTIONS = ("curriculum", "train")


class Config(Curriculum):
    """A curriculum: the levels that a run may train on, and how it chooses among them.

        Config(levels=[{"env_name": "maze", "num_levels": 200}], strategy="frontier")
        Config.load("run.yaml")

    Attributes:
        levels: A list of pools. Each has an `env_name`, an optional `distribution_mode`, and its
            levels as `num_levels` (from `start_level`), `seeds`, `file`, `tasks` or `tasks_file`. A
            file is read at once, so that the config then means the same on every machine.
        strategy: A name, or a mapping with `name` and the strategy's options. The default is
            "frontier". A class of your own may stand for a name, and "mine:UCB" imports one.
        metrics: The names of your own figures that episodes report.
        budget: The most levels that all pools together may hold.
        updates: With "rounds", reports wait for `advance()`, and results never depend on timing.
            With "live", they apply as they arrive.
        seed: Seeds the draws.
        ticket_rounds: The rounds after which the run forgets an episode that its lane has left
            unreported. A lane's running episode never expires.

    Raises:
        ConfigError: A key or a value is not valid. The message names it.
    """

    _training: Training | None = pydantic.PrivateAttr(None)  # that of its run, for `run.config`

    def __init__(self, /, **data: Any) -> None:
        if "levels" in data:
            data["levels"] = expand_pools(data["levels"], Path())
        load_classes(data.get("strategy"), Path())
        super().__init__(**data)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Config:
        """Read the `curriculum` section of a YAML file. Level files are found beside that file."""
        return _read_sections(Path(path), ())[0]

    def held_out(self, count: int = 100) -> list[Level]:
        """Return levels that are in no pool: those that `seedsched.evaluate` plays by default.

        Given `levels=run.config.held_out(100)`, an environment takes the options, `make_env` and
        `wrap` of the run's. A slice of the list does the same, but a new list of its levels cannot.
        """
        pools = self.level_set()
        ever = self._training.ever if self._training else pools
        return HeldOutLevels(held_out.default_levels(pools, ever, count), pools, self._training)

    @classmethod
    def of(cls, value: ConfigLike) -> Config:
        """Make a `Config` from a mapping of its keys or a YAML file's path, unless it is one."""
        if isinstance(value, Config):
            return value
        if isinstance(value, str | os.PathLike):
            return cls.load(value)
        return cls(
            **(value.to_dict() if isinstance(value, Curriculum) else keywords(value, "a config"))
        )


ConfigLike = Curriculum | Mapping[str, Any] | str | os.PathLike[str]


def config_of_run(curriculum: Curriculum, training: Training) -> Config:
    """Return a run's curriculum as a `Config` that knows how the run has been trained."""
    config = Config.model_construct(curriculum.model_fields_set, **dict(curriculum))
    config._training = training
    return config


def training_of(config: Config) -> Training:
    """Return what a config knows of how its run has been trained. Only `run.config` knows any."""
    return config._training or Training(config.level_set())


def given_keys(config: ConfigLike, *, must_import: bool) -> dict[str, Any]:
    """Return, as JSON, the keys that a user wrote, with files read and no defaults filled in.

    A daemon may know a strategy's class that this process cannot import.
    """
    if not isinstance(config, Mapping):
        whole = config if isinstance(config, Curriculum) else Config.of(config)
        return {k: v for k, v in whole.to_dict().items() if k in whole.model_fields_set}
    keys = keywords(config, "a config")
    if "levels" in keys:
        keys["levels"] = expand_pools(keys["levels"], Path())
    with contextlib.suppress(*(() if must_import else (ConfigError,))):
        load_classes(keys.get("strategy"), Path())
    return json.loads(json.dumps(keys, default=_plain))


def _plain(value: Any) -> object:
    if isinstance(value, type):
        return registry.name_of(value)
    if isinstance(value, Model):
        return value.model_dump(mode="json")
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, range | set | frozenset):
        return list(value) if isinstance(value, range) else sorted(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise ConfigError(f"a config holds plain data, but this one has {value!r:.60}")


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
    every: Int = pydantic.Field(
        10, ge=1, description="Iterations between them. The last has one too."
    )
    episodes: Int = pydantic.Field(
        100, ge=1, le=1_000_000, description="With `levels`, one for each by default."
    )
    before: bool = pydantic.Field(False, description="Also evaluate before training.")
    levels: tuple[Pool, ...] | None = pydantic.Field(
        None, min_length=1, description="Pools to play in place of the held-out levels."
    )
    greedy: bool = pydantic.Field(False, description="Take the likeliest action, not a sample.")
    gap: bool = pydantic.Field(True, description="Play as many episodes on training levels too.")

    @pydantic.field_validator("levels")
    @classmethod
    def _no_columns(cls, pools: tuple[Pool, ...] | None) -> tuple[Pool, ...] | None:
        """Drop the pools' columns and features, which only a strategy reads."""
        return pools and tuple(
            p.model_copy(update={"columns": None, "features": None}) for p in pools
        )

    @pydantic.model_validator(mode="after")
    def _play_every_listed_level(self) -> EvaluationConfig:
        if self.levels and "episodes" not in self.model_fields_set:
            self.__dict__["episodes"] = min(sum(pool.size for pool in self.levels), 1_000_000)
        return self

    def level_set(self) -> LevelSet | None:
        return LevelSet(self.levels) if self.levels else None


class SweepConfig(Model):
    every: Int = pydantic.Field(10, ge=1, description="Iterations between sweeps.")
    levels: Int = pydantic.Field(
        1000, ge=1, le=100_000, description="The most in one sweep. The next goes on from there."
    )
    episodes: Int = pydantic.Field(1, ge=1, le=100, description="On each of those levels.")


class TrainConfig(Model):
    algorithm: str = pydantic.Field("PPO", description="An RLlib algorithm, or PaperPPO.")
    iterations: Int | None = pydantic.Field(None, ge=1, description="Iterations in all.")
    total_steps: Int | None = pydantic.Field(None, ge=1, description="Or environment steps.")
    checkpoint_every: Int = pydantic.Field(10, ge=1)
    checkpoint_minutes: Float | None = pydantic.Field(
        None, gt=0, description="Also save once this long has passed since the last checkpoint."
    )
    keep_checkpoints: Int | None = pydantic.Field(None, ge=1, description="Prune older ones.")
    model: ModelName = pydantic.Field("small", description="The CNN for pixels.")
    normalize_observations: bool = False
    normalize_returns: bool = False
    threads: Int = pydantic.Field(1, ge=1, le=1024, description="The learner's CPU threads.")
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
        """Return whether a run that has come this far has reached its length."""
        return iterations >= (self.iterations or math.inf) or env_steps >= (
            self.total_steps or math.inf
        )

    @pydantic.model_validator(mode="after")
    def _one_length(self) -> TrainConfig:
        if self.iterations is not None and self.total_steps is not None:
            raise ValueError("give either iterations or total_steps, not both")
        return self


@dataclass(frozen=True)
class ConfigFile:
    curriculum: Config
    train: TrainConfig
    folder: Path | None = field(default=None, compare=False)

    @classmethod
    def load(cls, path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> ConfigFile:
        """Read a file.

        Each override is `KEY=VALUE`, with a dotted key such as `train.config.lr`.
        """
        file = cls(*_read_sections(Path(path), overrides), Path(path).parent.resolve())
        if wanted := file.train.evaluation:
            levels = file.curriculum.level_set()
            try:
                held_out.check(levels, levels, wanted.level_set())
            except ConfigError as error:
                raise ConfigError(f"{path}: train.evaluation: {error}") from None
        return file

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> ConfigFile:
        return cls(Config(**data["curriculum"]), TrainConfig(**data["train"]))

    def to_dict(self) -> dict[str, Any]:
        return {
            "curriculum": self.curriculum.to_dict(),
            "train": self.train.model_dump(mode="json"),
        }


def _read_sections(path: Path, overrides: Sequence[str]) -> tuple[Config, TrainConfig]:
    """Read and validate both sections of a config file."""
    document, folder = Document.read(path), path.parent
    with document.located():
        if document.data is None:
            raise ConfigError("the file is empty; `seedsched init` writes an example")
        data = keywords(document.data, "the file")
        bare = "levels" in data and "curriculum" not in data
        if bare:
            data = {"train": data.pop("train", None), "curriculum": data}
        unknown = sorted(data.keys() - {*_SECTIONS, "$schema"})
        if unknown:
            key = unknown[0]
            raise ConfigError(f"unknown key {key!r}; {suggest(key, _SECTIONS)}", key)
        if "curriculum" not in data:
            raise ConfigError("the section `curriculum` is missing")
    for override in overrides:
        _apply_override(data, override)
    if overrides:
        document.source += " with " + ", ".join(overrides)
    with document.located("" if bare else "curriculum"):
        section = keywords(data["curriculum"], "curriculum")
        if "levels" in section:
            section["levels"] = expand_pools(section["levels"], folder)
        load_classes(section.get("strategy"), folder)
        curriculum = Config(**section)
    with document.located("train"):
        section = keywords(data.get("train") or {}, "train")
        evaluation = section.get("evaluation")
        if isinstance(evaluation, dict) and "levels" in evaluation:
            evaluation["levels"] = expand_pools(evaluation["levels"], folder)
        train = TrainConfig(**section)
    if train.sweep:
        check_sweep(curriculum.strategy)
    return curriculum, train


def _default_strategy(steps: list[str]) -> str | None:
    """Return the strategy that stands at this path when the file names none; None if none does."""
    if steps == ["curriculum", "strategy"]:
        return DEFAULT_STRATEGY
    in_stage = steps[:3] == ["curriculum", "strategy", "stages"] and steps[4:] == ["strategy"]
    return "uniform" if in_stage else None


def _apply_override(data: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    steps = re.findall(r"[^.\[\]\s]+", key)
    if not equals or not steps or not text.strip():
        raise ConfigError(f"--set {override}: write KEY=VALUE, such as train.config.lr=0.001")
    if steps[0] not in _SECTIONS:
        homes = {"curriculum": Curriculum.model_fields, "train": TrainConfig.model_fields}
        home = next((name for name, fields in homes.items() if steps[0] in fields), None)
        if home is None:
            known = [f"{name}.{each}" for name, fields in homes.items() for each in fields]
            hint = suggest(key, [*known, *_SECTIONS])
            raise ConfigError(f"--set {override}: unknown key {steps[0]!r}; {hint}")
        steps.insert(0, home)
    value = Document(text + "\n", f"--set {key}").data
    node: Any = data
    for depth, step in enumerate(steps, 1):
        place: Any = step
        if isinstance(node, list) and step.isdecimal() and int(step) < len(node):
            place = int(step)
        elif not isinstance(node, dict):
            raise ConfigError(f"--set {override}: {'.'.join(steps[: depth - 1])} has no {step!r}")
        elif (default := _default_strategy(steps[:depth])) and not isinstance(node.get(step), dict):
            node[step] = {"name": node.get(step) or default}
        elif node.get(step) is None:
            node[step] = {}
        if depth == len(steps):
            node[place] = value
        node = node[place]
    # A length given on the command line replaces the file's, in whichever unit that is.
    lengths = {"iterations", "total_steps"}
    if steps[0] == "train" and steps[-1] in lengths and len(steps) == 2 and value is not None:
        data["train"].pop((lengths - {steps[-1]}).pop(), None)
