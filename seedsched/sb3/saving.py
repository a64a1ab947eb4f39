"""Saves and loads on-policy training so that it resumes exactly."""

from __future__ import annotations

import contextlib
import copy
import io
import os
import pickle
import traceback
import warnings
import weakref
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stable_baselines3.common import vec_env
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file

from seedsched import interrupts
from seedsched.config.train import Inexact
from seedsched.core.model import differences
from seedsched.envs import saving
from seedsched.errors import InexactError, InvalidArgumentError, SeedschedWarning, SnapshotError
from seedsched.experiments import resume
from seedsched.repro.determinism import describe_system
from seedsched.repro.generators import generator_state, set_generator_state
from seedsched.run import arguments
from seedsched.run.handle import Run, run_of
from seedsched.sb3 import settings
from seedsched.sb3.scorers import current_scorer
from seedsched.sb3.vec_env import LevelVecEnv
from seedsched.storage import atomic

_MEMBER = "seedsched.pkl"  # beside Stable-Baselines3's own files in the archive
# Version 1 lacks `memory` and `settings`.
_KIND, _VERSION = "Stable-Baselines3 checkpoint", 2
# What training changes on a model, apart from its networks and optimiser.
_PROGRESS = (
    "num_timesteps",
    "ep_info_buffer",
    "ep_success_buffer",
    "_n_updates",
    "_episode_num",
    "_current_progress_remaining",
    "_last_obs",
    "_last_original_obs",
    "_last_episode_starts",
)
# The same for each of its wrappers. VecNormalize's own `save` leaves out `returns`.
_WRAPPER_STATE = {
    vec_env.VecNormalize: ("obs_rms", "ret_rms", "returns", "old_obs", "old_reward"),
    vec_env.VecMonitor: ("episode_returns", "episode_lengths", "episode_count"),
    vec_env.VecFrameStack: ("stacked_obs",),
    vec_env.VecTransposeImage: (),
    vec_env.VecExtractDictObs: (),
    vec_env.VecCheckNan: (),
    vec_env.VecVideoRecorder: (),
}
# The models whose `learn()` is under way, or raised. `CurriculumCallback` keeps this up to date.
learning: weakref.WeakSet[BaseAlgorithm] = weakref.WeakSet()
_BETWEEN_ROLLOUTS = (
    BaseCallback.on_training_start.__code__,
    BaseCallback.on_rollout_start.__code__,
    BaseCallback.on_training_end.__code__,
)


def save(model: OnPolicyAlgorithm, path: str | os.PathLike[str]) -> None:
    """Save the model with its curriculum, episodes, `VecNormalize` and random generators.

    Call it after `learn()`, or let `CurriculumCallback(run, checkpoint=path)` call it. The file is
    replaced whole or not at all. It holds no token, and `PPO.load` opens it too.

    Raises:
        InvalidArgumentError: The model is off-policy, or its environment is not a `ProcgenVecEnv`
            or `LevelVecEnv` with a worker.
        InexactError: A rollout or an update is under way, or was cut short.
    """
    envs, run = curriculum_of(model)
    buffer = model.rollout_buffer
    between = not buffer.pos and not model.num_timesteps % (model.n_steps * model.n_envs)
    if not (between or buffer.generator_ready):
        raise InexactError(
            "the model is in the middle of a rollout, which a checkpoint cannot hold. Save after "
            "learn(), or use CurriculumCallback(run, checkpoint=path)"
        )
    stack = (frame.f_code for frame, _ in traceback.walk_stack(None))
    if model in learning and not any(code in _BETWEEN_ROLLOUTS for code in stack):
        raise InexactError(
            "learn() was cut short, so the model may be half way through an update, which a "
            "checkpoint cannot hold. CurriculumCallback(run, checkpoint=path) saves between them"
        )
    state = {
        "kind": _KIND,
        "version": _VERSION,
        "envs": envs.state_dict(),
        "run": run.state_dict(),
        "scorer": current_scorer(model, run).state_dict(),
        "wrappers": [(type(each).__name__, _state_of(each)) for each in _wrappers(model)],
        "memory": _moved(getattr(model, "_last_lstm_states", None), "cpu"),
        "settings": settings.of(model),
        "generators": generator_state(),
        "system": describe_system(),
    }
    archive = io.BytesIO()
    model.save(archive)
    with zipfile.ZipFile(archive, "a") as files:
        files.writestr(_MEMBER, pickle.dumps(state))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    atomic.write_bytes(Path(path), archive.getvalue())


def load(
    model: OnPolicyAlgorithm, path: str | os.PathLike[str], *, inexact: Inexact | None = None
) -> None:
    """Load what `save` wrote into a model that was built, with its wrappers, as the saved one was.

        model.learn(total - model.num_timesteps, callback, reset_num_timesteps=False)

    then continues as if training had never stopped. The file holds pickles, so load only your own.
    If this raises, nothing has changed.

    Args:
        model: The model to load into.
        path: What `save` wrote.
        inexact: With "allow", go on with a warning under other hyperparameters, and start the
            episodes anew if the environment does not replay them from their seeds and actions.

    Raises:
        SnapshotError: The file is not from `save`, or its curriculum, wrappers or settings differ.
        InexactError: The environment does not replay the episodes.
    """
    envs, run = curriculum_of(model)
    try:
        with zipfile.ZipFile(path) as files:
            state = pickle.loads(files.read(_MEMBER))
    except (zipfile.BadZipFile, KeyError) as error:
        raise SnapshotError(f"{path} is damaged, or not from seedsched.sb3.save: {error}") from None
    arguments.saved_state(state, _KIND, _VERSION)
    wrappers = list(_wrappers(model))
    saved, present = [name for name, _ in state["wrappers"]], [type(w).__name__ for w in wrappers]
    if saved != present:
        raise SnapshotError(f"{path} was saved with the wrappers {saved}, and these are {present}")
    resume.warn_of_system(state["system"], describe_system())
    data, parameters, _ = load_from_zip_file(
        io.BytesIO(Path(path).read_bytes()), device=model.device
    )
    _check_same_network(model, parameters, path)
    if "settings" not in state:
        _warn_if_recurrent(model, path)
    changes = settings.changes(state.get("settings") or settings.in_archive(data, model), model)
    saving.check_settings(changes, inexact)

    loading = envs._envs._loading(state["envs"], inexact, run_is_loaded=False)
    with loading as commit, interrupts.deferred():
        with contextlib.ExitStack() as undo:
            for wrapper, (_, own) in zip(wrappers, state["wrappers"], strict=True):
                if hasattr(type(wrapper), "load_state_dict"):  # a user's own may refuse its state
                    undo.callback(wrapper.load_state_dict, copy.deepcopy(wrapper.state_dict()))
                    wrapper.load_state_dict(own)
            run.load_state_dict(state["run"])
            undo.pop_all()
        episodes_go_on = commit()
        current_scorer(model, run).load_state_dict(state["scorer"])
        for wrapper, (_, own) in zip(wrappers, state["wrappers"], strict=True):
            if not hasattr(type(wrapper), "load_state_dict"):
                vars(wrapper).update(own)
        model.set_parameters(parameters, device=model.device)
        vars(model).update({name: data[name] for name in _PROGRESS if name in data})
        if state.get("memory") is not None:
            model._last_lstm_states = _moved(state["memory"], model.device)
        if not episodes_go_on:
            model._last_obs = None  # so that `learn` resets the environments and their wrappers
        model.rollout_buffer.reset()
        learning.discard(model)
        set_generator_state(state["generators"])


def _check_same_network(
    model: OnPolicyAlgorithm, parameters: dict[str, Any], path: str | os.PathLike[str]
) -> None:
    saved, now = (
        {name: tuple(tensor.shape) for name, tensor in weights.items()}
        for weights in (parameters["policy"], model.policy.state_dict())
    )
    if changes := differences(saved, now):
        raise SnapshotError(f"{path} holds another network (saved -> now): {changes[0]}")


def _warn_if_recurrent(model: OnPolicyAlgorithm, path: str | os.PathLike[str]) -> None:
    if hasattr(model, "_last_lstm_states"):
        warnings.warn(
            f"{path} is from a release that did not save the LSTM's state, so the running episodes "
            "go on without their memory",
            SeedschedWarning,
            stacklevel=3,
        )


def _moved(states: Any, device: object) -> Any:
    """sb3-contrib's recurrent states: a named tuple of pairs of tensors."""
    return states and type(states)(*(tuple(x.to(device) for x in pair) for pair in states))


def curriculum_of(model: OnPolicyAlgorithm) -> tuple[LevelVecEnv, Run]:
    envs = model.env.unwrapped if isinstance(model, OnPolicyAlgorithm) and model.env else None
    if not isinstance(envs, LevelVecEnv) or envs.worker is None:
        raise InvalidArgumentError(
            "an exact checkpoint needs an on-policy model, such as PPO or A2C, that trains on "
            "seedsched.sb3's ProcgenVecEnv(worker) or LevelVecEnv(worker)"
        )
    return envs, run_of(envs.worker)


def _wrappers(model: OnPolicyAlgorithm) -> Iterator[vec_env.VecEnvWrapper]:
    env = model.env
    while isinstance(env, vec_env.VecEnvWrapper):
        yield env
        env = env.venv


def _state_of(wrapper: vec_env.VecEnvWrapper) -> dict[str, Any]:
    if hasattr(type(wrapper), "load_state_dict"):  # a wrapper forwards the names that it lacks
        return wrapper.state_dict()
    for known, names in _WRAPPER_STATE.items():
        if isinstance(wrapper, known):
            return {name: vars(wrapper)[name] for name in names if name in vars(wrapper)}
    warnings.warn(
        f"any state of the wrapper {type(wrapper).__name__} is not saved, so a resume may not be "
        "exact; give it state_dict() and load_state_dict()",
        SeedschedWarning,
        stacklevel=2,
    )
    return {}
