"""Plays a Stable-Baselines3 model in `seedsched.evaluate`, behind the model's own wrappers."""

from __future__ import annotations

import abc
import inspect

import gymnasium as gym
import numpy as np
from stable_baselines3.common import vec_env
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.stacked_observations import StackedObservations

from seedsched.config.training import Surroundings, Training
from seedsched.errors import InvalidArgumentError
from seedsched.evaluation.loop import OWN_EVALUATOR, FunctionPlayer
from seedsched.evaluation.results import ROWS, PlayOptions
from seedsched.evaluation.setup import EvaluationSetup
from seedsched.sb3.resuming import wrappers_of

Observations = np.ndarray | dict[str, np.ndarray]

_WATCHING = (vec_env.VecMonitor, vec_env.VecCheckNan, vec_env.VecVideoRecorder)
_APPLIED = (
    vec_env.VecNormalize,
    vec_env.VecFrameStack,
    vec_env.VecTransposeImage,
    vec_env.VecExtractDictObs,
)


class _ChangesPlay(abc.ABC):  # noqa: B024
    """Any Gymnasium wrapper that may change what a model sees or does.

    Unlike a function, a class can be asked about in subprocesses, by `env_is_wrapped`.
    """

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        names = ("OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "TimeLimit")
        return other not in (Monitor, *(getattr(gym.wrappers, name) for name in names))


def _inside(model: BaseAlgorithm, wrapper: type) -> bool:
    """Return whether such a wrapper is within the model's vector, and around our environment."""
    if model.env is None:
        return False
    vector = model.env.unwrapped
    if isinstance(vector, vec_env.DummyVecEnv | vec_env.SubprocVecEnv):
        return any(vector.env_is_wrapped(wrapper))
    return wrapper is _ChangesPlay and not getattr(vector, "plays_levels", False)


def _time_limit(model: BaseAlgorithm) -> int | None:
    """Return the steps of a `TimeLimit` around the seedsched environments of a model."""
    if _inside(model, gym.wrappers.TimeLimit) and model.env.has_attr("plays_levels"):
        return min(model.env.get_attr("_max_episode_steps"))
    return None


def _takes_masks(model: BaseAlgorithm) -> bool:
    return "action_masks" in inspect.signature(model.predict).parameters


def surroundings(model: BaseAlgorithm) -> Surroundings:
    """Return what lies between a model and seedsched's environments."""
    names = [
        type(wrapper).__name__
        for wrapper in wrappers_of(model)
        if type(wrapper) not in (*_WATCHING, vec_env.VecTransposeImage)  # `predict` transposes
        and (type(wrapper) is not vec_env.VecNormalize or wrapper.norm_obs)
    ]
    if _inside(model, _ChangesPlay):
        names.append("Gymnasium wrappers")
    if _takes_masks(model):
        names.append("action masks")
    return Surroundings(names, hasattr(model.policy, "lstm_actor"), _time_limit(model))


def check_wrappers(model: BaseAlgorithm, training: Training, wrap_is_given: bool) -> None:
    """Refuse a model whose wrappers a `ModelPlayer` could not apply."""
    for wrapper in wrappers_of(model):
        if type(wrapper) not in (*_WATCHING, *_APPLIED):
            raise InvalidArgumentError(
                f"this model plays behind {type(wrapper).__name__}, which evaluate cannot apply. "
                + OWN_EVALUATOR
            )
    if _inside(model, _ChangesPlay) and not wrap_is_given:
        raise InvalidArgumentError(
            "this model's environments have wrappers around seedsched's, which evaluate cannot "
            f"make anew. Pass a function that adds all your wrappers as wrap=. Or: {OWN_EVALUATOR}"
        )
    run_knows = any(spec.wrappers is not None for spec in training.specs)
    # A file holds no normaliser, only the last observation from beneath it.
    if model.env is None and model._last_original_obs is not None and not run_knows:
        raise InvalidArgumentError(
            "this model was trained behind VecNormalize, and was loaded without it. Load it with "
            "env=VecNormalize.load(path, envs), or with seedsched.sb3.load"
        )


class ModelPlayer(FunctionPlayer):
    """A `Player`. It gives a model its frame stack, normaliser, memory and action masks."""

    def __init__(self, model: BaseAlgorithm, setup: EvaluationSetup, options: PlayOptions) -> None:
        self._model, self._greedy, self._takes_masks = model, options.greedy, _takes_masks(model)
        self._wrappers = [x for x in reversed(wrappers_of(model)) if type(x) in _APPLIED]
        self._stacks: dict[tuple[int, str], np.ndarray] = {}  # by wrapper and key
        super().__init__(self._act, setup, recurrent=True, seed=options.seed)

    def _act(self, observations: Observations, state: object, starts: np.ndarray) -> object:
        vector = self._model.env and self._model.env.unwrapped
        if (
            vector
            and not isinstance(vector, vec_env.VecEnv)
            and isinstance(observations, np.ndarray)
        ):
            observations = {"rgb": observations}  # as the drop-in gives its frames
        for place, wrapper in enumerate(self._wrappers):
            if isinstance(wrapper, vec_env.VecNormalize):
                observations = wrapper.normalize_obs(observations)
            elif isinstance(wrapper, vec_env.VecTransposeImage):
                observations = wrapper.transpose_observations(observations)
            elif isinstance(wrapper, vec_env.VecExtractDictObs):
                observations = observations[wrapper.key]
            else:
                observations = self._stacked(place, "", wrapper.stacked_obs, observations, starts)
        masks = {"action_masks": self._masks()} if self._takes_masks else {}
        try:
            return self._model.predict(observations, state, starts, self._greedy, **masks)
        except (ValueError, IndexError) as error:
            raise InvalidArgumentError(
                f"the model does not take this environment's observations ({error}). Load it with "
                "env=, behind the wrappers that it was trained with"
            ) from error

    def _stacked(
        self, place: int, key: str, like: StackedObservations, new: Observations, starts: np.ndarray
    ) -> Observations:
        """Do as `VecFrameStack`: the newest frame comes last, and an episode starts from zeros."""
        if isinstance(new, dict):
            parts = like.sub_stacked_observations
            return {k: self._stacked(place, k, parts[k], new[k], starts) for k in new}  # type: ignore[misc]
        stack = self._stacks.setdefault(
            (place, key), np.zeros((ROWS, *like.stacked_shape), new.dtype)
        )
        stack[starts] = 0
        _, older = np.split(stack, [new.shape[like.stack_dimension]], like.stack_dimension)
        self._stacks[place, key] = np.concatenate([older, new], like.stack_dimension)
        return self._stacks[place, key]

    def _masks(self) -> np.ndarray | None:
        """Return each row's legal actions, if the environments tell. Idle rows copy another's."""
        if not all(env and env.has_wrapper_attr("action_masks") for env in self.envs.values()):
            return None
        masks = {
            row: env.get_wrapper_attr("action_masks")() for row, env in self.envs.items() if env
        }
        return np.stack([masks.get(row, next(iter(masks.values()))) for row in range(ROWS)])
