"""`seedsched.Config`, and config files with their command-line overrides."""

from __future__ import annotations

import json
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
    """A curriculum: the levels that a run may train on, and how the run chooses among them.

        Config(levels=[{"env_name": "maze", "num_levels": 200}], strategy="frontier")
        Config.load("run.yaml")

    Attributes:
        levels: A list of pools. Each has an `env_name`, an optional `distribution_mode`, and its
            levels as `num_levels` (from `start_level`), `seeds`, `file`, `tasks` or `tasks_file`. A
            file is read at once, so that the config then means the same on every machine.
        strategy: A name, or a mapping with `name` and the strategy's options. The default is
            "frontier". In place of a name, give your own class, or "mine:UCB" to import it.
        metrics: The names of your own figures that episodes report.
        budget: The most levels that all pools together may hold.
        updates: With "rounds", reports wait for `advance()`, and results never depend on timing.
            With "live", they apply as they arrive.
        seed: Seeds the draws.
        ticket_rounds: The rounds after which the run forgets an episode that its lane has left
            unreported. A lane's running episode never expires.

    Raises:
        ConfigError: A key or a value is not valid. The message names the key.
    """

    _training: Training | None = pydantic.PrivateAttr(None)  # set only on `run.config`

    def __init__(self, /, **data: Any) -> None:
        if "levels" in data:
            data["levels"] = expand_pools(data["levels"], Path())
        load_classes(data.get("strategy"), Path())
        super().__init__(**data)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Config:
        """Read the `curriculum` section of a YAML file. Level files are found beside that file."""
        curriculum, _ = _read_sections(Path(path), ())
        return curriculum

    def held_out(self, count: int = 100) -> list[Level]:
        """Return levels that are in no pool. `seedsched.evaluate` plays these levels by default.

        An environment that is given `levels=run.config.held_out(100)` copies the options,
        `make_env` and `wrap` of the run's environments. A slice of the list works too, but a new
        list of the same levels does not.
        """
        pools = self.level_set()
        ever_in_pools = self._training.ever if self._training else pools
        levels = held_out.default_levels(pools, ever_in_pools, count)
        return HeldOutLevels(levels, pools, self._training)

    @classmethod
    def of(cls, value: ConfigLike) -> Config:
        """Make a `Config` from a mapping or a YAML file's path. A `Config` is returned as is."""
        if isinstance(value, Config):
            return value
        if isinstance(value, str | os.PathLike):
            return cls.load(value)
        if isinstance(value, Curriculum):
            return cls(**value.to_dict())
        return cls(**keywords(value, "a config"))


ConfigLike = Curriculum | Mapping[str, Any] | str | os.PathLike[str]


def config_of_run(curriculum: Curriculum, training: Training) -> Config:
    """Return a run's curriculum as a `Config` that knows how the run has been trained."""
    config = Config.model_construct(curriculum.model_fields_set, **dict(curriculum))
    config._training = training
    return config


def training_of(config: Config) -> Training:
    """Return how the config's run was trained, or a blank record unless this is `run.config`."""
    return config._training or Training(config.level_set())


def given_keys(config: ConfigLike, *, must_import: bool) -> dict[str, Any]:
    """Return, as JSON, the keys that a user wrote, with files read and no defaults filled in.

    Without `must_import`, a strategy's class may fail to import, since a daemon may have the class.
    """
    if not isinstance(config, Mapping):
        curriculum = config if isinstance(config, Curriculum) else Config.of(config)
        given = curriculum.model_fields_set
        return {key: value for key, value in curriculum.to_dict().items() if key in given}
    keys = keywords(config, "a config")
    if "levels" in keys:
        keys["levels"] = expand_pools(keys["levels"], Path())
    try:
        load_classes(keys.get("strategy"), Path())
    except ConfigError:
        if must_import:
            raise
    return json.loads(json.dumps(keys, default=_as_plain_data))


def _as_plain_data(value: object) -> object:
    """Convert a value that `json.dumps` cannot write."""
    if isinstance(value, type):
        return registry.name_of(value)
    if isinstance(value, Model):
        return value.model_dump(mode="json")
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, range):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise ConfigError(f"a config can hold only plain data, but got {value!r:.60}")


Inexact = Literal["refuse", "allow"]
ModelName = Literal["small", "impala", "impala_paper", "impoola", "tiny"]
# A sweep's episodes have no scores, so these strategies learn nothing from a sweep.
_IGNORE_SWEEPS = {"uniform", "round_robin", "fixed_weights", "plr", "robust_plr"}
_MAX_EVALUATION_EPISODES = 1_000_000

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


def learns_from_sweeps(name: str) -> bool:
    """Return whether the strategy of this name can learn from a sweep."""
    return name not in _IGNORE_SWEEPS


def check_sweep(strategy: StrategyConfig) -> None:
    """Refuse a sweep if neither the strategy nor any of its stages can learn from a sweep."""
    names = set(registry.names_in(strategy.model_dump())) - {"stages"}
    if not any(learns_from_sweeps(name) for name in names):
        raise ConfigError(
            f"train.sweep: {strategy.name} would learn nothing from a sweep. Remove train.sweep, "
            "or choose a strategy that reads returns or successes, such as frontier or learnability"
        )


class EvaluationConfig(Model):
    every: Int = pydantic.Field(
        10, ge=1, description="Iterations between evaluations. The last iteration is evaluated too."
    )
    episodes: Int = pydantic.Field(
        100,
        ge=1,
        le=_MAX_EVALUATION_EPISODES,
        description="Episodes in an evaluation. With `levels`, the default is one for each level.",
    )
    before: bool = pydantic.Field(False, description="Also evaluate before training.")
    levels: tuple[Pool, ...] | None = pydantic.Field(
        None, min_length=1, description="Pools to play in place of the held-out levels."
    )
    greedy: bool = pydantic.Field(
        False, description="Take the most likely action instead of sampling."
    )
    gap: bool = pydantic.Field(
        True, description="Play as many episodes on training levels too, for the train-test gap."
    )

    @pydantic.field_validator("levels")
    @classmethod
    def _no_columns(cls, pools: tuple[Pool, ...] | None) -> tuple[Pool, ...] | None:
        """Drop the pools' columns and features, which only a strategy reads."""
        if pools is None:
            return None
        return tuple(pool.model_copy(update={"columns": None, "features": None}) for pool in pools)

    @pydantic.model_validator(mode="after")
    def _play_every_listed_level(self) -> EvaluationConfig:
        if self.levels and "episodes" not in self.model_fields_set:
            level_count = sum(pool.size for pool in self.levels)
            # The model is frozen, and `episodes` must still count as not given.
            self.__dict__["episodes"] = min(level_count, _MAX_EVALUATION_EPISODES)
        return self

    def level_set(self) -> LevelSet | None:
        return LevelSet(self.levels) if self.levels else None


class SweepConfig(Model):
    every: Int = pydantic.Field(10, ge=1, description="Iterations between sweeps.")
    levels: Int = pydantic.Field(
        1000,
        ge=1,
        le=100_000,
        description="The most levels in one sweep. The next sweep continues with the later levels.",
    )
    episodes: Int = pydantic.Field(
        1, ge=1, le=100, description="Episodes on each level of a sweep."
    )


class TrainConfig(Model):
    algorithm: str = pydantic.Field("PPO", description="An RLlib algorithm, or PaperPPO.")
    iterations: Int | None = pydantic.Field(
        None, ge=1, description="The length of training, in iterations."
    )
    total_steps: Int | None = pydantic.Field(
        None,
        ge=1,
        description="The length of training in environment steps, in place of `iterations`.",
    )
    checkpoint_every: Int = pydantic.Field(10, ge=1, description="Iterations between checkpoints.")
    checkpoint_minutes: Float | None = pydantic.Field(
        None,
        gt=0,
        description="Also save once this many minutes have passed since the last checkpoint.",
    )
    keep_checkpoints: Int | None = pydantic.Field(
        None, ge=1, description="How many checkpoints to keep. Older checkpoints are deleted."
    )
    model: ModelName = pydantic.Field("small", description="The CNN for image observations.")
    normalize_observations: bool = pydantic.Field(
        False, description="Standardise observations by running statistics."
    )
    normalize_returns: bool = pydantic.Field(
        False, description="Divide the learner's rewards by the deviation of the discounted return."
    )
    threads: Int = pydantic.Field(1, ge=1, le=1024, description="The learner's CPU threads.")
    inexact: Inexact | None = pydantic.Field(
        None, description="What to do if a resumed run could differ from an uninterrupted run."
    )
    make_env: str | None = pydantic.Field(
        None,
        pattern=r"^[\w.]+:[\w.]+$",
        description="A module:function that takes a level and returns your own environment.",
    )
    evaluation: EvaluationConfig | None = None
    sweep: SweepConfig | None = pydantic.Field(
        None, description="Play the training levels now and then, only to inform the strategy."
    )
    config: dict[str, Any] = pydantic.Field({}, description="RLlib's AlgorithmConfig keys.")

    def is_over(self, iterations: int, env_steps: int) -> bool:
        """Return whether a run that has come this far has reached its length."""
        if self.iterations is not None and iterations >= self.iterations:
            return True
        return self.total_steps is not None and env_steps >= self.total_steps

    @pydantic.model_validator(mode="after")
    def _one_length(self) -> TrainConfig:
        if self.iterations is not None and self.total_steps is not None:
            raise ValueError("give either iterations or total_steps, not both")
        return self


@dataclass(frozen=True)
class ConfigFile:
    """Both sections of a config file, and the folder that holds the file."""

    curriculum: Config
    train: TrainConfig
    folder: Path | None = field(default=None, compare=False)

    @classmethod
    def load(cls, path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> ConfigFile:
        """Read a file.

        Each override is `KEY=VALUE`, with a dotted key such as `train.config.lr`.
        """
        curriculum, train = _read_sections(Path(path), overrides)
        if train.evaluation:
            levels = curriculum.level_set()
            try:
                held_out.check(levels, levels, train.evaluation.level_set())
            except ConfigError as error:
                raise ConfigError(f"{path}: train.evaluation: {error}") from None
        return cls(curriculum, train, Path(path).parent.resolve())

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
    document = Document.read(path)
    folder = path.parent
    with document.located():
        if document.data is None:
            raise ConfigError("the file is empty; `seedsched init` writes an example")
        data = keywords(document.data, "the file")
        # The curriculum's keys may also stand at the top level, with no `curriculum:` above them.
        at_top_level = "levels" in data and "curriculum" not in data
        if at_top_level:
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
    with document.located("" if at_top_level else "curriculum"):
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


def _default_strategy(keys: list[str]) -> str | None:
    """Return the default strategy at this path of keys, or None if no strategy belongs there."""
    if keys == ["curriculum", "strategy"]:
        return DEFAULT_STRATEGY
    in_stage = keys[:3] == ["curriculum", "strategy", "stages"] and keys[4:] == ["strategy"]
    return "uniform" if in_stage else None


def _apply_override(data: dict[str, Any], override: str) -> None:
    """Apply one `--set KEY=VALUE` to the data of a config file."""
    dotted_key, equals_sign, text = override.partition("=")
    keys = re.findall(r"[^.\[\]\s]+", dotted_key)  # levels[0].seeds is the same as levels.0.seeds
    if not equals_sign or not keys or not text.strip():
        raise ConfigError(f"--set {override}: write KEY=VALUE, such as train.config.lr=0.001")
    if keys[0] not in _SECTIONS:
        keys.insert(0, _section_of(keys[0], dotted_key, override))
    value = Document(text + "\n", f"--set {dotted_key}").data
    _set_nested(data, keys, value, override)

    # A length given on the command line replaces the file's length, in either unit.
    if value is not None:
        if keys == ["train", "iterations"]:
            data["train"].pop("total_steps", None)
        elif keys == ["train", "total_steps"]:
            data["train"].pop("iterations", None)


def _section_of(first_key: str, dotted_key: str, override: str) -> str:
    """Return the section that an override means, if the override does not name its section."""
    sections = {"curriculum": Curriculum.model_fields, "train": TrainConfig.model_fields}
    for section, fields in sections.items():
        if first_key in fields:
            return section
    known = [f"{section}.{name}" for section, fields in sections.items() for name in fields]
    hint = suggest(dotted_key, [*known, *_SECTIONS])
    raise ConfigError(f"--set {override}: unknown key {first_key!r}; {hint}")


def _set_nested(data: dict[str, Any], keys: list[str], value: object, override: str) -> None:
    """Set the value at a path of keys and list indices, and create missing mappings on the way."""
    node: Any = data
    for depth, key in enumerate(keys, 1):
        index: int | str = key
        if isinstance(node, list) and key.isdecimal() and int(key) < len(node):
            index = int(key)
        elif not isinstance(node, dict):
            parent = ".".join(keys[: depth - 1])
            raise ConfigError(f"--set {override}: {parent} has no {key!r}")
        else:
            default_strategy = _default_strategy(keys[:depth])
            if default_strategy and not isinstance(node.get(key), dict):
                node[key] = {"name": node.get(key) or default_strategy}  # to take options
            elif node.get(key) is None:
                node[key] = {}
        if depth == len(keys):
            node[index] = value
        node = node[index]
