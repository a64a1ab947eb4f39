"""Has `seedsched.evaluate` give a Stable-Baselines3 model its observations as training did."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecFrameStack, unwrap_vec_wrapper

from seedsched.errors import InvalidArgumentError

Observations = np.ndarray | dict[str, np.ndarray]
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

    def watch(model: BaseAlgorithm) -> Policy:
        stock = model.policy.predict

        def predict(observation: Observations, *rest: object, **more: object) -> object:
            if all(any(_same(x, ours) for ours in raw) for x in _arrays(observation)):
                observation = _as_trained(model, observation)
            return stock(observation, *rest, **more)

        return predict

    models = (each for each in gc.get_objects() if BaseAlgorithm in type(each).__mro__)
    with contextlib.ExitStack() as stack:
        for model in models:
            if hasattr(model, "policy") and "predict" not in vars(model.policy):
                model.policy.predict = watch(model)
                stack.callback(delattr, model.policy, "predict")
        yield policy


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
