"""Checks `train.config`, so that each of its settings is either applied or refused."""

from __future__ import annotations

from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.models import MODEL_DEFAULTS

from seedsched.config.config_file import ConfigFile
from seedsched.core.games import GAMES
from seedsched.envs.engines.procgen_options import ProcgenOptions
from seedsched.errors import ConfigError, suggest
from seedsched.rllib.integration import retired
from seedsched.rllib.integration.validate import PATIENCE

_ALIASES = {"lambda", "framework", "callbacks", "model_config", "train_batch_size_per_learner"}
_COUNTS = (
    "num_envs_per_env_runner",
    "train_batch_size_per_learner",
    "train_batch_size",
    "minibatch_size",
    "num_epochs",
)
_SCHEDULED = ("lr", "entropy_coeff", "epsilon", "n_step")
_ALSO_TEXT = ("rollout_fragment_length", "evaluation_duration", "num_cpus_per_learner")
_MODEL_FIELDS = vars(DefaultModelConfig())
_NOT_FED_TO_THE_LSTM = ("lstm_use_prev_action", "lstm_use_prev_reward")


class Settings:
    """A file's `train.config` with retired keys renamed. Raises one error for all its mistakes."""

    def __init__(self, file: ConfigFile, defaults: AlgorithmConfig) -> None:
        self.values: dict[str, Any] = {}
        self.normalize_observations = file.train.normalize_observations
        self._file, self._defaults = file, defaults
        self._known = {key for key in vars(defaults) if not key.startswith("_")} | _ALIASES
        self._problems: list[str] = []
        self._set_by: dict[str, str] = {}  # for each successor, the key that gave its value
        for key, value in file.train.config.items():
            self._take(key, value)
        self._check_together()
        if len(self._problems) == 1:
            raise ConfigError(f"train.config.{self._problems[0]}")
        if self._problems:
            listed = "".join(f"\n  {problem}" for problem in self._problems)
            raise ConfigError(f"train.config has {len(self._problems)} settings to change:{listed}")

    def _refuse(self, key: str, reason: str) -> None:
        self._problems.append(f"{key}: {reason}")

    def _take(self, key: str, value: Any) -> None:
        cure = retired.advice(key, self._defaults)
        if key in ("model", "model_config") and isinstance(value, dict):
            for name, item in value.items():
                self._take_model_key(key, name, item)
        elif key == "observation_filter" and value in ("MeanStdFilter", "ConcurrentMeanStdFilter"):
            self.normalize_observations = True
        elif cure is None:
            self._set(key, key, value)
        elif retired.is_harmless(key, value, self._defaults):
            return
        elif key == "num_gpus" and isinstance(value, int | float) and value > 1:
            self._refuse(key, f"use num_learners: {value} with num_gpus_per_learner: 1")
        elif key in retired.SUCCESSORS:
            self._set(key, retired.SUCCESSORS[key], value)
        else:
            self._refuse(key, cure)

    def _take_model_key(self, section: str, name: str, value: Any) -> None:
        key, successor = f"{section}.{name}", retired.MODEL_SUCCESSORS.get(name, name)
        if successor in _NOT_FED_TO_THE_LSTM and value:
            self._refuse(key, "RLlib's default module ignores it; it needs a connector, in Python")
        elif successor in _MODEL_FIELDS:
            self._set(key, f"model_config.{successor}", value)
        elif section == "model_config":
            self._refuse(key, f"unknown key {name!r}; {suggest(name, _MODEL_FIELDS)}")
        elif value and value != MODEL_DEFAULTS.get(name):
            self._refuse(key, retired.ADVICE["q_model_config"])

    def _set(self, key: str, target: str, value: Any) -> None:
        """Give `target`, which may have one dot, the value that the file has under `key`."""
        top, _, inner = target.partition(".")
        if problem := self._problem(top, {} if inner else value):
            self._refuse(key, problem if key == target else f"it is now {target}; {problem}")
            return
        if inner:
            self.values[top] = self.values.get(top, {})
        place, name = (self.values[top], inner) if inner else (self.values, top)
        earlier = self._set_by.setdefault(target, key)
        if name not in place or key == f"{target}_schedule":  # a schedule overrides a constant
            place[name] = dict(value) if isinstance(value, dict) else value
        elif isinstance(value, dict):
            place[name] = value | place[name]
        elif place[name] != value and earlier != f"{target}_schedule":
            self._refuse(key, f"{earlier} sets the same thing to another value; keep one")

    def _problem(self, key: str, value: object) -> str | None:
        defaults = self._defaults
        if key not in self._known:
            if callable(getattr(defaults, key, None)):
                return "put its keys directly under train.config"
            if not hasattr(defaults, key):
                live = [k for k in self._known if retired.advice(k, defaults) is None]
                return f"unknown key {key!r} for {self._file.train.algorithm}; {suggest(key, live)}"
        if key in PATIENCE and self._file.curriculum.updates == "rounds" and value != PATIENCE[key]:
            return "with `updates: rounds`, no runner may time out; remove it"
        expected = _expected(key, value, getattr(defaults, key.replace("lambda", "lambda_"), None))
        return expected and f"should be {expected}, got {value!r:.60}"

    def _check_together(self) -> None:
        values = self.values
        total, each = values.get("train_batch_size"), values.get("train_batch_size_per_learner")
        if total and each and total != each * max(1, values.get("num_learners", 0)):
            self._refuse("train_batch_size", "train_batch_size_per_learner overrides it; keep one")
        pools = self._file.curriculum.levels
        if self._file.train.make_env or not any(pool.env_name in GAMES for pool in pools):
            return
        options = values.get("env_config", {})
        for name, value in list(options.items()):
            if (name, value) == ("use_sequential_levels", False):
                del options[name]
                continue
            try:
                ProcgenOptions(**{name: value})
            except ConfigError as error:
                self._refuse(f"env_config.{name}", str(error).removeprefix(f"{name}: "))


def _expected(key: str, value: object, default: object) -> str | None:
    """What `value` should be, if it is not. RLlib would fail on it later, in another process."""
    number = isinstance(value, int | float) and not isinstance(value, bool)
    whole = value if number and isinstance(value, int) else -1
    if (key, value) in (("minibatch_size", None), ("seed", None)):
        return None
    if key in _COUNTS and whole < 1:
        return "a whole number above 0"
    if key in ("num_env_runners", "num_learners", "seed") and whole < 0:
        return "a whole number from 0"
    if isinstance(default, bool):
        return None if isinstance(value, bool) else "true or false"
    if isinstance(default, int | float) and not number and value is not None:
        fine = isinstance(value, list) if key in _SCHEDULED else key in _ALSO_TEXT
        return None if fine else "a number"
    return "a mapping" if isinstance(default, dict) and not isinstance(value, dict) else None
