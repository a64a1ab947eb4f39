"""Every private attribute of RLlib that seedsched touches, most of them for exact resume."""

from __future__ import annotations

import copy
from collections import defaultdict
from typing import Any

import numpy as np
import ray
import torch
import tree

from seedsched.errors import MissingDependencyError

_RUNNER = (
    "_ongoing_episodes",
    "_ongoing_episodes_for_metrics",
    "_done_episodes_for_metrics",
    "_cached_to_module",
    "_shared_data",
    "_needs_initial_reset",
    "_env_to_module",
    "_module_to_env",
    "_weights_seq_no",
    "_callbacks",
    "_device",
    "_make_on_episode_callback",
    "_increase_sampled_metrics",
    "_log_episode_metrics",
)
_LEARNER = (
    "_learner_connector",
    "_named_optimizers",
    "_weights_seq_no",
    "_lr_schedulers",
    "_grad_scalers",
)
_PPO_LEARNER = ("curr_kl_coeffs_per_module", "entropy_coeff_schedulers_per_module")
_CONFIG = (
    "_env_to_module_connector",
    "_rl_module_spec",
    "_model_config",
    "_learner_class",
    "_is_frozen",
)
_LARGE_OBSERVATION = 1024  # bytes


def _require(thing: Any, names: tuple[str, ...]) -> None:
    if missing := [name for name in names if not hasattr(thing, name)]:
        raise MissingDependencyError(
            f"seedsched does not support Ray {ray.__version__}: its {type(thing).__name__} lacks "
            f"{', '.join(missing)}. Upgrade seedsched, or install Ray 2.60 or 2.61"
        )


def check_config(config: Any) -> None:
    _require(config, _CONFIG)


def check_runner(runner: Any) -> None:
    _require(runner, _RUNNER)


def check_learner(learner: Any, ppo: bool) -> None:
    _require(learner, _LEARNER + (_PPO_LEARNER if ppo else ()))


def trial_name(algorithm: Any) -> str | None:
    """None outside Tune. An algorithm's `trial_id` is "default" even inside it."""
    return algorithm._storage and algorithm._storage.trial_dir_name


def is_frozen(config: Any) -> bool:
    return config._is_frozen


def user_choices(config: Any) -> tuple[Any, Any, Any]:
    """The module spec, model config and env-to-module connector, without RLlib's defaults."""
    return config._rl_module_spec, config._model_config, config._env_to_module_connector


def learner_pipeline(learner: Any) -> Any:
    return learner._learner_connector


def optimizer_states(learner: Any) -> dict[str, Any]:
    return {name: optimizer.state_dict() for name, optimizer in learner._named_optimizers.items()}


def pipelines(runner: Any) -> tuple[Any, Any]:
    return runner._env_to_module, runner._module_to_env


def callbacks(runner: Any) -> list[Any]:
    return runner._callbacks


def restart_episodes(runner: Any) -> None:
    runner._needs_initial_reset = True


def accept_any_weights(part: Any) -> None:
    """Runners and learners ignore weights that are not newer than theirs, even on a rollback."""
    part._weights_seq_no = 0


def episode_callback(runner: Any, name: str, slot: int, episode: Any) -> None:
    runner._make_on_episode_callback(name, slot, {slot: episode})
    runner._ongoing_episodes_for_metrics.pop(episode.id_, None)


def log_episodes(runner: Any, episodes: list[Any]) -> None:
    runner._increase_sampled_metrics(sum(map(len, episodes)), len(episodes))
    for episode in episodes:
        runner._log_episode_metrics(len(episode), episode.get_return(), episode.get_duration_s())


def freeze(pipeline: Any) -> None:
    for connector in pipeline.connectors:
        if hasattr(connector, "_update_stats"):
            connector._update_stats = False
        if hasattr(connector, "connectors"):
            freeze(connector)


class _Blank:
    """Pickles as an array of zeros that takes no space, on disk or in memory."""

    def __init__(self, like: np.ndarray) -> None:
        self._arguments = (np.zeros((), like.dtype), like.shape)

    def __reduce__(self) -> Any:
        return np.broadcast_to, self._arguments


def _without_pixels(chunk: Any) -> Any:
    """Past chunks are kept for their lengths and returns; their frames would be gigabytes."""
    frames = chunk.observations.data
    if not isinstance(frames, np.ndarray) or frames[0].nbytes < _LARGE_OBSERVATION:
        return chunk
    slim = copy.copy(chunk)
    slim.observations = copy.copy(chunk.observations)
    slim.observations.data = _Blank(frames)
    return slim


def rollout_state(runner: Any) -> dict[str, Any]:
    """The episodes that a runner is in the middle of. Pickle it before the runner goes on."""
    past = runner._ongoing_episodes_for_metrics
    return {
        "episodes": runner._ongoing_episodes,
        "past_chunks": {id_: list(map(_without_pixels, chunks)) for id_, chunks in past.items()},
        "next_input": _on_device(runner._cached_to_module, "cpu"),
        "shared_data": runner._shared_data,
        "needs_reset": runner._needs_initial_reset,
    }


def load_rollout_state(runner: Any, state: dict[str, Any]) -> None:
    runner._ongoing_episodes = state["episodes"]
    runner._ongoing_episodes_for_metrics = defaultdict(list, state["past_chunks"])
    runner._done_episodes_for_metrics = []
    runner._cached_to_module = _on_device(state["next_input"], runner._device)
    runner._shared_data = state["shared_data"]
    runner._needs_initial_reset = state["needs_reset"]


def _on_device(batch: Any, device: Any) -> Any:
    return tree.map_structure(lambda x: x.to(device) if torch.is_tensor(x) else x, batch)


def _schedules(learner: Any) -> dict[tuple[Any, ...], Any]:
    by_module = learner._lr_schedulers.items()
    found = {
        ("lr", m, o, i): s
        for m, by in by_module
        for o, all_ in by.items()
        for i, s in enumerate(all_)
    }
    return found | {
        ("scaler", module): scaler for module, scaler in (learner._grad_scalers or {}).items()
    }


def _coefficients(learner: Any) -> dict[tuple[str, str], torch.Tensor]:
    found = {}
    for module in learner.module.keys():  # noqa: SIM118 - a MultiRLModule cannot be iterated
        if hasattr(learner, "curr_kl_coeffs_per_module"):
            found["kl", module] = learner.curr_kl_coeffs_per_module[module]
        if hasattr(learner, "entropy_coeff_schedulers_per_module"):
            found["entropy", module] = learner.entropy_coeff_schedulers_per_module[
                module
            ].get_current_value()
    return {key: value for key, value in found.items() if torch.is_tensor(value)}


def schedule_state(learner: Any) -> dict[str, Any]:
    """What changes as a learner trains, and RLlib's checkpoints leave out."""
    return {
        "coefficients": {
            key: value.detach().cpu().clone() for key, value in _coefficients(learner).items()
        },
        # A scheduled learning rate starts as a tensor, and RLlib's restore makes it an array.
        "optimizers": {
            name: [
                {k: copy.deepcopy(v) for k, v in group.items() if k != "params"}
                for group in optimizer.param_groups
            ]
            for name, optimizer in learner._named_optimizers.items()
        },
        "schedules": {key: schedule.state_dict() for key, schedule in _schedules(learner).items()},
    }


def load_schedule_state(learner: Any, state: dict[str, Any]) -> None:
    for key, tensor in _coefficients(learner).items():
        if key in state["coefficients"]:
            tensor.data = state["coefficients"][key].clone().to(tensor.device)
    for name, optimizer in learner._named_optimizers.items():
        for group, saved in zip(
            optimizer.param_groups, state["optimizers"].get(name, ()), strict=False
        ):
            group.update(copy.deepcopy(saved))
    for key, schedule in _schedules(learner).items():
        if key in state["schedules"]:
            schedule.load_state_dict(state["schedules"][key])
