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

_MEMBER = "seedsched.pkl"  # beside Stable-Baselines3's own files in the archive
_KIND, _VERSION = "Stable-Baselines3 checkpoint", 3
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
_LIBRARIES = ("stable_baselines3", "sb3_contrib")
_SCHEDULES = ("learning_rate", "clip_range", "clip_range_vf")
_WRAPPER_SETTINGS = ("norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon")
# Arguments of a model that do not change what a resumed one learns.
_NO_SETTINGS = {"env", "policy", "seed", "device", "verbose", "tensorboard_log"}


def save(model: OnPolicyAlgorithm, path: str | os.PathLike[str]) -> None:
    """Save the model with its curriculum, episodes, `VecNormalize` and random generators.

    Call it after `learn()`, or let `CurriculumCallback(run, checkpoint=path)` call it. The file is
    replaced whole or not at all. It holds no token, and `PPO.load` opens it too.

    Raises:
        InvalidArgumentError: The model is off-policy, or its environments are not seedsched's, with
            a worker.
        InexactError: A rollout or an update is under way, or was cut short.
    """
    envs = ModelEnvs(model)
    run, buffer = envs.run, model.rollout_buffer
    between = not buffer.pos and not model.num_timesteps % (model.n_steps * model.n_envs)
    if not (between or buffer.generator_ready):
        raise InexactError(
            "the model is in the middle of a rollout, which a checkpoint cannot hold. Save after "
            "learn(), or use CurriculumCallback(run, checkpoint=path)"
        )
    progress = ModelProgress.of(model)
    if not progress.between_rollouts:
        raise InexactError(
            "learn() has not ended, so the model may be half way through an update, which a "
            "checkpoint cannot hold. CurriculumCallback(run, checkpoint=path) saves between them"
        )
    state = {
        "kind": _KIND,
        "version": _VERSION,
        "envs": envs.state_dict(),
        "run": run.state_dict(),
        "scorer": (progress.scorer or progress.new_scorer(model, run)).state_dict(),
        "callbacks": progress.callbacks,
        "wrappers": [(type(each).__name__, _state_of(each)) for each in wrappers_of(model)],
        "memory": _moved(getattr(model, "_last_lstm_states", None), "cpu"),
        "settings": settings_of(model),
        "generators": generator_state(),
        "system": describe_system(),
    }
    archive = io.BytesIO()
    model.save(archive)
    with zipfile.ZipFile(archive, "a") as members:
        members.writestr(_MEMBER, pickle.dumps(state))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    files.write_atomically(Path(path), archive.getvalue())


def load(
    model: OnPolicyAlgorithm,
    path: str | os.PathLike[str],
    *,
    run: Run | None = None,
    inexact: Inexact | None = None,
) -> None:
    """Load what `save` wrote into a model that was built, with its wrappers, as the saved one was.

        model.learn(total - model.num_timesteps, callback, reset_num_timesteps=False)

    then continues as if training had never stopped. The file holds pickles, so load only your own.
    If this raises, nothing has changed, unless the error is from within a `DummyVecEnv` or
    `SubprocVecEnv`.

    Args:
        model: The model to load into.
        path: What `save` wrote.
        run: The environments' run. Only a `SubprocVecEnv` needs it.
        inexact: With "allow", go on with a warning under other hyperparameters, and start the
            episodes anew if the environment does not replay them from their seeds and actions.

    Raises:
        SnapshotError: The file is not from `save`, or its curriculum, wrappers or settings differ.
        InexactError: The environment does not replay the episodes.
    """
    envs = ModelEnvs(model)
    envs.use(run)
    run = envs.run
    try:
        with zipfile.ZipFile(path) as members:
            state = pickle.loads(members.read(_MEMBER))
    except (zipfile.BadZipFile, KeyError) as error:
        raise SnapshotError(f"{path} is damaged, or not from seedsched.sb3.save: {error}") from None
    arguments.saved_state(state, _KIND, _VERSION)
    state = upgrade_sb3_checkpoint(state)
    wrappers = wrappers_of(model)
    saved, present = [name for name, _ in state["wrappers"]], [type(w).__name__ for w in wrappers]
    if saved != present:
        raise SnapshotError(f"{path} was saved with the wrappers {saved}, and these are {present}")
    checkpoints.warn_of_system(state["system"], describe_system())
    data, parameters, _ = load_from_zip_file(
        io.BytesIO(Path(path).read_bytes()), device=model.device
    )
    _check_same_network(model, parameters, path)
    if state["memory"] is None and state["settings"] is None:
        _warn_if_recurrent(model, path)
    changes = _changed_settings(state["settings"] or _settings_in_archive(data, model), model)
    saving.check_settings(changes, inexact)

    with envs.loading(state["envs"], inexact) as commit, defer_interrupts():
        with contextlib.ExitStack() as undo:
            for wrapper, (_, own) in zip(wrappers, state["wrappers"], strict=True):
                if hasattr(type(wrapper), "load_state_dict"):  # a user's own may refuse its state
                    undo.callback(wrapper.load_state_dict, copy.deepcopy(wrapper.state_dict()))
                    wrapper.load_state_dict(own)
            run.load_state_dict(state["run"])
            undo.pop_all()
        episodes_go_on = commit()
        progress = ModelProgress.of(model)
        progress.new_scorer(model, run).load_state_dict(state["scorer"])
        progress.callbacks = state["callbacks"]
        progress.between_rollouts = progress.just_loaded = True
        for wrapper, (_, own) in zip(wrappers, state["wrappers"], strict=True):
            if not hasattr(type(wrapper), "load_state_dict"):
                vars(wrapper).update(own)
        model.set_parameters(parameters, device=model.device)
        vars(model).update({name: data[name] for name in _PROGRESS if name in data})
        if state["memory"] is not None:
            model._last_lstm_states = _moved(state["memory"], model.device)
        if not episodes_go_on:
            model._last_obs = None  # so that `learn` resets the environments and their wrappers
        model.rollout_buffer.reset()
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
    """Move sb3-contrib's recurrent states, a named tuple of pairs of tensors, to a device."""
    return states and type(states)(*(tuple(x.to(device) for x in pair) for pair in states))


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


def settings_of(model: BaseAlgorithm) -> dict[str, object]:
    """Return the model's hyperparameters and those of its wrappers, as plain data."""
    stock = next(cls for cls in type(model).__mro__ if cls.__module__.startswith(_LIBRARIES))
    names = inspect.signature(stock).parameters.keys() & vars(model).keys() - _NO_SETTINGS
    settings = {name: _setting(name, getattr(model, name)) for name in sorted(names)}
    if normalizer := model.get_vec_normalize_env():
        settings |= {f"VecNormalize.{x}": getattr(normalizer, x) for x in _WRAPPER_SETTINGS}
    return settings | {"algorithm": stock.__name__}


def _settings_in_archive(data: Mapping[str, object], model: OnPolicyAlgorithm) -> dict[str, object]:
    """Return the settings that Stable-Baselines3's own part of a file holds."""
    return {name: _setting(name, data[name]) for name in settings_of(model) if name in data}


def _changed_settings(saved: Mapping[str, object], model: OnPolicyAlgorithm) -> list[str]:
    now = settings_of(model)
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
