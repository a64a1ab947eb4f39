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

# Wrappers that change nothing that the model sees.
_PASSIVE = (vec_env.VecMonitor, vec_env.VecCheckNan, vec_env.VecVideoRecorder)
# Wrappers whose effect on the observations `ModelPlayer` repeats.
_APPLIED = (
    vec_env.VecNormalize,
    vec_env.VecFrameStack,
    vec_env.VecTransposeImage,
    vec_env.VecExtractDictObs,
)


class _ChangesPlay(abc.ABC):  # noqa: B024
    """Any Gymnasium wrapper that may change what a model sees or does.

    This test is a class, because `env_is_wrapped` takes a class and also reaches subprocesses.
    """

    @classmethod
    def __subclasshook__(cls, subclass: type) -> bool:
        names = ("OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "TimeLimit")
        passive = [Monitor, *(getattr(gym.wrappers, name) for name in names)]
        return subclass not in passive


def _has_inner_wrapper(model: BaseAlgorithm, wrapper: type) -> bool:
    """Return whether such a wrapper lies between the model's `VecEnv` and our environments."""
    if model.env is None:
        return False
    vector = model.env.unwrapped
    if isinstance(vector, vec_env.DummyVecEnv | vec_env.SubprocVecEnv):
        return any(vector.env_is_wrapped(wrapper))
    # Any other `VecEnv` cannot be asked, so assume that it changes play, unless it is ours.
    return wrapper is _ChangesPlay and not getattr(vector, "plays_levels", False)


def _time_limit(model: BaseAlgorithm) -> int | None:
    """Return the steps of a `TimeLimit` around the seedsched environments of a model."""
    if _has_inner_wrapper(model, gym.wrappers.TimeLimit) and model.env.has_attr("plays_levels"):
        return min(model.env.get_attr("_max_episode_steps"))
    return None


def _takes_masks(model: BaseAlgorithm) -> bool:
    return "action_masks" in inspect.signature(model.predict).parameters


def _must_be_repeated(wrapper: vec_env.VecEnvWrapper) -> bool:
    """Return whether the model would see other observations without this wrapper."""
    if type(wrapper) is vec_env.VecNormalize:
        return wrapper.norm_obs
    return type(wrapper) not in (*_PASSIVE, vec_env.VecTransposeImage)  # `predict` transposes


def surroundings(model: BaseAlgorithm) -> Surroundings:
    """Return what lies between a model and seedsched's environments."""
    names = [type(wrapper).__name__ for wrapper in wrappers_of(model) if _must_be_repeated(wrapper)]
    if _has_inner_wrapper(model, _ChangesPlay):
        names.append("Gymnasium wrappers")
    if _takes_masks(model):
        names.append("action masks")
    recurrent = hasattr(model.policy, "lstm_actor")
    return Surroundings(names, recurrent, _time_limit(model))


def check_wrappers(model: BaseAlgorithm, training: Training, wrap_is_given: bool) -> None:
    """Refuse a model whose wrappers a `ModelPlayer` could not apply."""
    for wrapper in wrappers_of(model):
        if type(wrapper) not in (*_PASSIVE, *_APPLIED):
            raise InvalidArgumentError(
                f"this model plays behind {type(wrapper).__name__}, which evaluate cannot apply. "
                + OWN_EVALUATOR
            )
    if _has_inner_wrapper(model, _ChangesPlay) and not wrap_is_given:
        raise InvalidArgumentError(
            "this model's environments have wrappers around seedsched's, which evaluate cannot "
            f"rebuild. Pass a function that adds all your wrappers as wrap=. Or: {OWN_EVALUATOR}"
        )
    run_knows_wrappers = any(spec.wrappers is not None for spec in training.specs)
    # A saved model holds no normaliser. Its only trace is the last unnormalised observation.
    lost_normalizer = model.env is None and model._last_original_obs is not None
    if lost_normalizer and not run_knows_wrappers:
        raise InvalidArgumentError(
            "this model was trained behind VecNormalize, and was loaded without it. Load it with "
            "env=VecNormalize.load(path, envs), or with seedsched.sb3.load"
        )


class ModelPlayer(FunctionPlayer):
    """A `Player` that gives a model its frame stack, normaliser, memory and action masks."""

    def __init__(self, model: BaseAlgorithm, setup: EvaluationSetup, options: PlayOptions) -> None:
        self._model = model
        self._greedy = options.greedy
        self._takes_masks = _takes_masks(model)
        inside_out = reversed(wrappers_of(model))
        self._wrappers = [wrapper for wrapper in inside_out if type(wrapper) in _APPLIED]
        self._stacks: dict[tuple[int, str], np.ndarray] = {}  # by wrapper index and dict key
        super().__init__(self._act, setup, recurrent=True, seed=options.seed)

    def _act(self, observations: Observations, state: object, starts: np.ndarray) -> object:
        env = self._model.env
        trained_on_drop_in = env is not None and not isinstance(env.unwrapped, vec_env.VecEnv)
        if trained_on_drop_in and isinstance(observations, np.ndarray):
            observations = {"rgb": observations}  # as `seedsched.compat` gives its frames
        for index, wrapper in enumerate(self._wrappers):
            if isinstance(wrapper, vec_env.VecNormalize):
                observations = wrapper.normalize_obs(observations)
            elif isinstance(wrapper, vec_env.VecTransposeImage):
                observations = wrapper.transpose_observations(observations)
            elif isinstance(wrapper, vec_env.VecExtractDictObs):
                observations = observations[wrapper.key]
            else:
                observations = self._stacked(index, "", wrapper.stacked_obs, observations, starts)
        masks = {"action_masks": self._masks()} if self._takes_masks else {}
        try:
            return self._model.predict(observations, state, starts, self._greedy, **masks)
        except (ValueError, IndexError) as error:
            raise InvalidArgumentError(
                f"the model does not take this environment's observations ({error}). Load it with "
                "env=, behind the wrappers that it was trained with"
            ) from error

    def _stacked(
        self,
        wrapper_index: int,
        key: str,
        layout: StackedObservations,
        frames: Observations,
        starts: np.ndarray,
    ) -> Observations:
        """Do as `VecFrameStack`: the newest frame comes last, and an episode starts from zeros."""
        if isinstance(frames, dict):
            layouts = layout.sub_stacked_observations
            return {
                name: self._stacked(wrapper_index, name, layouts[name], part, starts)  # type: ignore[misc]
                for name, part in frames.items()
            }
        stack = self._stacks.setdefault(
            (wrapper_index, key), np.zeros((ROWS, *layout.stacked_shape), frames.dtype)
        )
        stack[starts] = 0
        axis = layout.stack_dimension
        _, kept = np.split(stack, [frames.shape[axis]], axis)  # without the oldest frame
        stack = np.concatenate([kept, frames], axis)
        self._stacks[wrapper_index, key] = stack
        return stack

    def _masks(self) -> np.ndarray | None:
        """Return each row's legal actions, or None if the environments have no `action_masks`."""
        if not all(env and env.has_wrapper_attr("action_masks") for env in self.envs.values()):
            return None
        masks = {
            row: env.get_wrapper_attr("action_masks")() for row, env in self.envs.items() if env
        }
        idle_mask = next(iter(masks.values()))  # an idle row's action is ignored
        return np.stack([masks.get(row, idle_mask) for row in range(ROWS)])
