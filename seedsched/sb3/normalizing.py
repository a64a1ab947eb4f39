"""Has `seedsched.evaluate` give a Stable-Baselines3 model its observations as training did."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecFrameStack, unwrap_vec_wrapper

from seedsched.errors import InvalidArgumentError

Observations = np.ndarray | dict[str, np.ndarray]
Tensors: TypeAlias = "torch.Tensor | dict[str, torch.Tensor]"
Policy = Callable[..., object]


@contextlib.contextmanager
def normalizing(function: Policy) -> Iterator[Policy]:
    """Yield `function`, changed so that a model that it gives raw observations normalises them.

    The model is often inside a lambda, so every one is watched. One that is given anything else,
    such as observations that the user has normalised, is left alone.
    """
    raw: list[np.ndarray] = []

    def policy(observations: Observations, *rest: object) -> object:
        raw[:] = _arrays(observations)
        return function(observations, *rest)

    def is_raw(observation: object) -> bool:
        parts = _arrays(observation)
        return bool(parts) and all(any(_same(part, ours) for ours in raw) for part in parts)

    def watch_predict(model: BaseAlgorithm) -> Policy:
        stock = model.policy.obs_to_tensor  # which every `predict` starts with

        def obs_to_tensor(observation: Observations) -> object:
            return stock(_as_trained(model, observation) if is_raw(observation) else observation)

        return obs_to_tensor

    def watch_forward(model: BaseAlgorithm) -> Policy:
        stock = model.policy.extract_features

        def extract_features(tensors: Tensors, *rest: object, **more: object) -> object:
            given = _as_arrays(tensors)
            if is_raw(given) and (trained := _as_trained(model, given)) is not given:
                tensors = obs_as_tensor(trained, model.device)
            return stock(tensors, *rest, **more)

        return extract_features

    models = (each for each in gc.get_objects() if BaseAlgorithm in type(each).__mro__)
    watchers = {"obs_to_tensor": watch_predict, "extract_features": watch_forward}
    with contextlib.ExitStack() as stack:
        for model in models:
            for name, watch in watchers.items():
                if hasattr(model, "policy") and name not in vars(model.policy):
                    setattr(model.policy, name, watch(model))
                    stack.callback(delattr, model.policy, name)
        yield policy


def _as_arrays(tensors: Tensors) -> Observations:
    if isinstance(tensors, dict):
        return {key: part.detach().cpu().numpy() for key, part in tensors.items()}
    return tensors.detach().cpu().numpy()


def _arrays(observations: object) -> list[np.ndarray]:
    parts = observations.values() if isinstance(observations, dict) else [observations]
    return [part for part in parts if isinstance(part, np.ndarray)]


def _same(given: np.ndarray, raw: np.ndarray) -> bool:
    return np.may_share_memory(given, raw) or np.array_equal(given, raw)


def _as_trained(model: BaseAlgorithm, observations: Observations) -> Observations:
    if model.env is not None and unwrap_vec_wrapper(model.env, VecFrameStack):
        raise InvalidArgumentError(
            "this model was trained behind VecFrameStack, and evaluate gives single frames. Use "
            "Stable-Baselines3's evaluate_policy, on the same wrappers around "
            "LevelVecEnv(levels=run.config.held_out(100))"
        )
    if normalizer := model.get_vec_normalize_env():
        return normalizer.normalize_obs(observations)
    # A file holds no normaliser, only this trace of one. Normalised pictures would be floats.
    had_one = model.env is None and model._last_original_obs is not None
    if had_one and any(part.dtype.kind == "f" for part in _arrays(model._last_obs)):
        raise InvalidArgumentError(
            "this model was trained behind VecNormalize, and was loaded without it. Load it with "
            "env=VecNormalize.load(path, envs), or with seedsched.sb3.load"
        )
    return observations
