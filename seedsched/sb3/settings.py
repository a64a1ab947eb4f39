"""A model's hyperparameters as plain data, so that a resume can tell whether they changed."""

from __future__ import annotations

import inspect
from collections.abc import Mapping

from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from seedsched.core.model import differences

_LIBRARIES = ("stable_baselines3", "sb3_contrib")
_SCHEDULES = ("learning_rate", "clip_range", "clip_range_vf")
_WRAPPER_SETTINGS = ("norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon")
# Arguments of a model that do not change what a resumed one learns.
_NO_SETTINGS = {"env", "policy", "seed", "device", "verbose", "tensorboard_log"}


def of(model: OnPolicyAlgorithm) -> dict[str, object]:
    """The model's hyperparameters and those of its wrappers, as plain data."""
    stock = next(cls for cls in type(model).__mro__ if cls.__module__.startswith(_LIBRARIES))
    names = inspect.signature(stock).parameters.keys() & vars(model).keys() - _NO_SETTINGS
    settings = {name: _setting(name, getattr(model, name)) for name in sorted(names)}
    if normalizer := model.get_vec_normalize_env():
        settings |= {f"VecNormalize.{x}": getattr(normalizer, x) for x in _WRAPPER_SETTINGS}
    return settings | {"algorithm": stock.__name__}


def in_archive(data: Mapping[str, object], model: OnPolicyAlgorithm) -> dict[str, object]:
    """Those that Stable-Baselines3's own part of a file holds."""
    return {name: _setting(name, data[name]) for name in of(model) if name in data}


def changes(saved: Mapping[str, object], model: OnPolicyAlgorithm) -> list[str]:
    now = of(model)
    shared = [name for name in saved if name in now]  # new versions of the library add some
    return differences({name: saved[name] for name in shared}, {name: now[name] for name in shared})


def _setting(name: str, value: object) -> object:
    if name in _SCHEDULES and callable(value):
        points = [float(value(progress)) for progress in (1.0, 0.5, 0.0)]
        return points if len(set(points)) > 1 else points[0]
    return _plain(value)


def _plain(value: object) -> object:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if value is None or isinstance(value, str | int | float):
        return value
    return getattr(value, "__name__", type(value).__name__)
