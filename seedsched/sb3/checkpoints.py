"""Saves and loads on-policy training so that it resumes exactly."""

from __future__ import annotations

import contextlib
import copy
import inspect
import io
import os
import pickle
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stable_baselines3.common import vec_env
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.type_aliases import TensorDict

from seedsched import files
from seedsched.config.config import Inexact
from seedsched.core.validation import differences
from seedsched.envs import saving
from seedsched.errors import InexactError, SeedschedWarning, SnapshotError
from seedsched.logs import checkpoints
from seedsched.migrations.checkpoints import upgrade_sb3_checkpoint
from seedsched.processes import defer_interrupts
from seedsched.repro.determinism import describe_system
from seedsched.repro.generators import generator_state, set_generator_state
from seedsched.run import arguments
from seedsched.run.run import Run
from seedsched.sb3.progress import ModelProgress
from seedsched.sb3.resuming import ModelEnvs, wrappers_of

_ARCHIVE_MEMBER = "seedsched.pkl"  # beside Stable-Baselines3's own files in the archive
_KIND = "Stable-Baselines3 checkpoint"
_VERSION = 3
# What training changes on a model, apart from its networks and optimiser.
_MODEL_STATE = (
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
# What training changes on each wrapper. VecNormalize's own `save` leaves out `returns`.
_WRAPPER_STATE = {
    vec_env.VecNormalize: ("obs_rms", "ret_rms", "returns", "old_obs", "old_reward"),
    vec_env.VecMonitor: ("episode_returns", "episode_lengths", "episode_count"),
    vec_env.VecFrameStack: ("stacked_obs",),
    vec_env.VecTransposeImage: (),
    vec_env.VecExtractDictObs: (),
    vec_env.VecCheckNan: (),
    vec_env.VecVideoRecorder: (),
}
_LIBRARIES = ("stable_baselines3", "sb3_contrib")
_SCHEDULES = ("learning_rate", "clip_range", "clip_range_vf")
_NORMALIZER_SETTINGS = ("norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon")
# Arguments of a model that do not change what a resumed model learns.
_IGNORED_ARGUMENTS = {"env", "policy", "seed", "device", "verbose", "tensorboard_log"}


def save(model: OnPolicyAlgorithm, path: str | os.PathLike[str]) -> None:
    """Save the model with its curriculum, episodes, `VecNormalize` and random generators.

    Call this after `learn()`, or use `CurriculumCallback(run, checkpoint=path)`. The file is
    replaced atomically and holds no token. `PPO.load` opens the file too.

    Raises:
        InvalidArgumentError: The model is off-policy, or does not train on seedsched's environments
            with a worker.
        InexactError: A rollout or an update is under way, or was cut short.
    """
    envs = ModelEnvs(model)
    run = envs.run
    buffer = model.rollout_buffer
    rollout_size = model.n_steps * model.n_envs
    rollout_not_started = buffer.pos == 0 and model.num_timesteps % rollout_size == 0
    rollout_trained_on = buffer.generator_ready
    if not (rollout_not_started or rollout_trained_on):
        raise InexactError(
            "the model is in the middle of a rollout, which a checkpoint cannot hold. Save after "
            "learn(), or use CurriculumCallback(run, checkpoint=path)"
        )
    progress = ModelProgress.of(model)
    if not progress.between_rollouts:
        raise InexactError(
            "learn() has not ended, so the model may be half way through an update, which a "
            "checkpoint cannot hold. CurriculumCallback(run, checkpoint=path) saves between updates"
        )
    scorer = progress.scorer or progress.new_scorer(model, run)
    state = {
        "kind": _KIND,
        "version": _VERSION,
        "envs": envs.state_dict(),
        "run": run.state_dict(),
        "scorer": scorer.state_dict(),
        "callbacks": progress.callbacks,
        "wrappers": [
            (type(wrapper).__name__, _state_of(wrapper)) for wrapper in wrappers_of(model)
        ],
        "memory": _lstm_states_on(getattr(model, "_last_lstm_states", None), "cpu"),
        "settings": settings_of(model),
        "generators": generator_state(),
        "system": describe_system(),
    }
    archive = io.BytesIO()
    model.save(archive)
    with zipfile.ZipFile(archive, "a") as members:
        members.writestr(_ARCHIVE_MEMBER, pickle.dumps(state))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    files.write_atomically(Path(path), archive.getvalue())


def load(
    model: OnPolicyAlgorithm,
    path: str | os.PathLike[str],
    *,
    run: Run | None = None,
    inexact: Inexact | None = None,
) -> None:
    """Load what `save` wrote. Build the model and its wrappers as they were built before saving.

    Training then continues as if it had never stopped:

        model.learn(total - model.num_timesteps, callback, reset_num_timesteps=False)

    The file holds pickles, so load only your own files. If `load` raises, nothing has changed,
    unless the error is from within a `DummyVecEnv` or `SubprocVecEnv`.

    Args:
        model: The model to load into.
        path: What `save` wrote.
        run: The environments' run. Only a `SubprocVecEnv` needs it.
        inexact: With "allow", changed hyperparameters only cause a warning, and the episodes
            restart if the environment does not replay them from their seeds and actions.

    Raises:
        SnapshotError: The file is not from `save`, or its curriculum, wrappers or settings differ.
        InexactError: The environment does not replay the episodes.
    """
    envs = ModelEnvs(model)
    envs.use_handle(run)
    run = envs.run
    try:
        with zipfile.ZipFile(path) as members:
            state = pickle.loads(members.read(_ARCHIVE_MEMBER))
    except (zipfile.BadZipFile, KeyError) as error:
        raise SnapshotError(f"{path} is damaged, or not from seedsched.sb3.save: {error}") from None
    arguments.saved_state(state, _KIND, _VERSION)
    state = upgrade_sb3_checkpoint(state)
    wrappers = wrappers_of(model)
    saved_names = [name for name, _ in state["wrappers"]]
    names = [type(wrapper).__name__ for wrapper in wrappers]
    if saved_names != names:
        raise SnapshotError(
            f"{path} was saved with the wrappers {saved_names}, but this model has {names}"
        )
    wrapper_states = [wrapper_state for _, wrapper_state in state["wrappers"]]
    checkpoints.warn_of_system(state["system"], describe_system())
    data, parameters, _ = load_from_zip_file(
        io.BytesIO(Path(path).read_bytes()), device=model.device
    )
    _check_same_network(model, parameters, path)
    if state["memory"] is None and state["settings"] is None:
        _warn_if_recurrent(model, path)
    saved_settings = state["settings"] or _settings_in_archive(data, model)
    saving.check_settings(_changed_settings(saved_settings, model), inexact)

    with envs.loading(state["envs"], inexact) as commit, defer_interrupts():
        # A user's wrapper or the run may refuse its state, so these load first, and can be undone.
        with contextlib.ExitStack() as undo:
            for wrapper, wrapper_state in zip(wrappers, wrapper_states, strict=True):
                if _has_state_methods(wrapper):
                    undo.callback(wrapper.load_state_dict, copy.deepcopy(wrapper.state_dict()))
                    wrapper.load_state_dict(wrapper_state)
            run.load_state_dict(state["run"])
            undo.pop_all()
        episodes_continue = commit()
        progress = ModelProgress.of(model)
        progress.new_scorer(model, run).load_state_dict(state["scorer"])
        progress.callbacks = state["callbacks"]
        progress.between_rollouts = True
        progress.just_loaded = True
        for wrapper, wrapper_state in zip(wrappers, wrapper_states, strict=True):
            if not _has_state_methods(wrapper):
                vars(wrapper).update(wrapper_state)
        model.set_parameters(parameters, device=model.device)
        vars(model).update({name: data[name] for name in _MODEL_STATE if name in data})
        if state["memory"] is not None:
            model._last_lstm_states = _lstm_states_on(state["memory"], model.device)
        if not episodes_continue:
            model._last_obs = None  # so that `learn` resets the environments and their wrappers
        model.rollout_buffer.reset()
        set_generator_state(state["generators"])


def _check_same_network(
    model: OnPolicyAlgorithm, parameters: TensorDict, path: str | os.PathLike[str]
) -> None:
    saved = {name: tuple(tensor.shape) for name, tensor in parameters["policy"].items()}
    now = {name: tuple(tensor.shape) for name, tensor in model.policy.state_dict().items()}
    changes = differences(saved, now)
    if changes:
        raise SnapshotError(f"{path} holds another network (saved -> now): {changes[0]}")


def _warn_if_recurrent(model: OnPolicyAlgorithm, path: str | os.PathLike[str]) -> None:
    if hasattr(model, "_last_lstm_states"):
        warnings.warn(
            f"{path} is from a release that did not save the LSTM's state, so the running episodes "
            "go on without their memory",
            SeedschedWarning,
            stacklevel=3,
        )


def _lstm_states_on(states: Any, device: object) -> Any:
    """Move sb3-contrib's recurrent states, a named tuple of pairs of tensors, to a device."""
    if states is None:
        return None
    pairs = [tuple(tensor.to(device) for tensor in pair) for pair in states]
    return type(states)(*pairs)


def _has_state_methods(wrapper: vec_env.VecEnvWrapper) -> bool:
    # Ask the class, because a wrapper forwards unknown names to the environment that it wraps.
    return hasattr(type(wrapper), "load_state_dict")


def _state_of(wrapper: vec_env.VecEnvWrapper) -> dict[str, object]:
    if _has_state_methods(wrapper):
        return wrapper.state_dict()
    for wrapper_class, names in _WRAPPER_STATE.items():
        if isinstance(wrapper, wrapper_class):
            return {name: vars(wrapper)[name] for name in names if name in vars(wrapper)}
    warnings.warn(
        f"any state of the wrapper {type(wrapper).__name__} is not saved, so a resume may not be "
        "exact; give the wrapper state_dict() and load_state_dict()",
        SeedschedWarning,
        stacklevel=2,
    )
    return {}


def settings_of(model: BaseAlgorithm) -> dict[str, object]:
    """Return the hyperparameters of the model and of its `VecNormalize`, as plain data."""
    # The model may be a user's subclass, with other arguments.
    algorithm = next(cls for cls in type(model).__mro__ if cls.__module__.startswith(_LIBRARIES))
    argument_names = inspect.signature(algorithm).parameters.keys() - _IGNORED_ARGUMENTS
    names = sorted(name for name in argument_names if name in vars(model))
    settings = {name: _setting(name, getattr(model, name)) for name in names}
    normalizer = model.get_vec_normalize_env()
    if normalizer is not None:
        for name in _NORMALIZER_SETTINGS:
            settings[f"VecNormalize.{name}"] = getattr(normalizer, name)
    return settings | {"algorithm": algorithm.__name__}


def _settings_in_archive(data: Mapping[str, object], model: OnPolicyAlgorithm) -> dict[str, object]:
    """Return the settings that Stable-Baselines3's own part of a file holds."""
    return {name: _setting(name, data[name]) for name in settings_of(model) if name in data}


def _changed_settings(saved: Mapping[str, object], model: OnPolicyAlgorithm) -> list[str]:
    now = settings_of(model)
    shared = [name for name in saved if name in now]  # a newer library may have more settings
    return differences({name: saved[name] for name in shared}, {name: now[name] for name in shared})


def _setting(name: str, value: object) -> object:
    """Return a setting as plain data. A schedule becomes its first, middle and last values."""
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
