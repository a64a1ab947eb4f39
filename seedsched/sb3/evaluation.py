"""Has `seedsched.evaluate` give a Stable-Baselines3 model what it had in training."""

from __future__ import annotations

import contextlib
import gc
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecFrameStack, unwrap_vec_wrapper

from seedsched.errors import InvalidArgumentError
from seedsched.evaluation.loop import FunctionPlayer
from seedsched.evaluation.results import ROWS

Observations = np.ndarray | dict[str, np.ndarray]
Tensors: TypeAlias = "torch.Tensor | dict[str, torch.Tensor]"
Policy = Callable[..., object]


@contextlib.contextmanager
def as_trained(player: FunctionPlayer) -> Iterator[None]:
    """Have a model that the player's function gives raw observations normalise and mask them.

    The model is often inside a lambda, so every one is watched. One that is given anything else,
    such as observations that the user has normalised, is left alone.
    """

    def is_raw(observation: object) -> bool:
        parts, raw = _arrays(observation), _arrays(player.batch)
        return bool(parts) and all(any(_same(part, ours) for ours in raw) for part in parts)

    def watch_predict(model: BaseAlgorithm) -> Policy:
        stock = model.policy.obs_to_tensor  # which every `predict` starts with

        def obs_to_tensor(observation: Observations) -> object:
            return stock(_normalized(model, observation) if is_raw(observation) else observation)

        return obs_to_tensor

    def watch_forward(model: BaseAlgorithm) -> Policy:
        stock = model.policy.extract_features

        def extract_features(tensors: Tensors, *rest: object, **more: object) -> object:
            given = _as_arrays(tensors)
            if is_raw(given) and (trained := _normalized(model, given)) is not given:
                tensors = obs_as_tensor(trained, model.device)
            return stock(tensors, *rest, **more)

        return extract_features

    def watch_masks(model: BaseAlgorithm) -> Policy:
        stock = model.policy.get_distribution

        def get_distribution(obs: Tensors, action_masks: np.ndarray | None = None) -> object:
            return stock(obs, _masks(player, obs) if action_masks is None else action_masks)

        return get_distribution

    def watch_memory(model: BaseAlgorithm) -> Policy:
        stock, calls = model.policy.predict, itertools.count()

        def predict(
            observation: Observations,
            state: object = None,
            episode_start: np.ndarray | None = None,
            deterministic: bool = False,
        ) -> object:
            if not player.recurrent and next(calls) and (state is None or episode_start is None):
                raise InvalidArgumentError(
                    "this model has an LSTM, and would play without its memory. Call "
                    "evaluate(model.predict, config=run.config, recurrent=True)"
                )
            return stock(observation, state, episode_start, deterministic)

        return predict

    models = (each for each in gc.get_objects() if BaseAlgorithm in type(each).__mro__)
    with contextlib.ExitStack() as stack:
        for model in (each for each in models if hasattr(each, "policy")):
            watchers = {"obs_to_tensor": watch_predict, "extract_features": watch_forward}
            if hasattr(model.policy, "lstm_actor"):
                watchers["predict"] = watch_memory
            elif "action_masks" in inspect.signature(model.predict).parameters:
                watchers["get_distribution"] = watch_masks
            for name, watch in watchers.items():
                if name not in vars(model.policy):
                    setattr(model.policy, name, watch(model))
                    stack.callback(delattr, model.policy, name)
        yield


def _masks(player: FunctionPlayer, observations: Tensors) -> np.ndarray | None:
    """Return each row's legal actions, if the environments tell. An idle row copies another's."""
    running = player.envs.items()
    if not all(env and env.has_wrapper_attr("action_masks") for _, env in running):
        return None
    if len(_arrays(_as_arrays(observations))[0]) != ROWS:
        raise InvalidArgumentError("give the model the whole batch, so that evaluate can mask it")
    masks = {row: env.get_wrapper_attr("action_masks")() for row, env in running if env}
    return np.stack([masks.get(row, next(iter(masks.values()))) for row in range(ROWS)])


def _as_arrays(tensors: Tensors) -> Observations:
    if isinstance(tensors, dict):
        return {key: part.detach().cpu().numpy() for key, part in tensors.items()}
    return tensors.detach().cpu().numpy()


def _arrays(observations: object) -> list[np.ndarray]:
    parts = observations.values() if isinstance(observations, dict) else [observations]
    return [part for part in parts if isinstance(part, np.ndarray)]


def _same(given: np.ndarray, raw: np.ndarray) -> bool:
    return np.may_share_memory(given, raw) or np.array_equal(given, raw)


def _normalized(model: BaseAlgorithm, observations: Observations) -> Observations:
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
