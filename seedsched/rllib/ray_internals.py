"""The private names of Ray that `with_curriculum` uses, most of them for exact resume.

Before allowing a new Ray release, check this module against that release's source.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import subprocess
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import ray
import torch
import tree
from ray._private import services
from ray._private.state import state as cluster_state
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.connector_pipeline_v2 import ConnectorPipelineV2
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core.learner import Learner
from ray.rllib.core.models.base import Encoder
from ray.rllib.core.models.configs import ModelConfig
from ray.rllib.core.models.torch.base import TorchModel
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModule, MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.env_runner_group import EnvRunnerGroup
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer
from ray.tune.registry import ENV_CREATOR, _global_registry

LEARNER_CLASS_KEY = "_learner_class"  # in a config's `get_state()`
FEATURES = "seedsched_features"  # a column: what the CNN made of each step, in the env runner
_LARGE_OBSERVATION = 1024  # bytes
_EVALUATION_SEED_OFFSET = 10**6  # RLlib adds this to an evaluation runner's seed


def most_gpus() -> float:
    """Return the GPUs that the cluster has, or the most that its autoscaler may provide."""
    limits = cluster_state.get_max_resources_from_cluster_config() or {}
    return max(ray.cluster_resources().get("GPU", 0), limits.get("GPU", 0))


def forget_token() -> None:
    """Have Ray's next start write a new token, and not use the cached token."""
    with contextlib.suppress(ImportError):  # an older Ray has no tokens
        from ray._raylet import AuthenticationTokenLoader

        AuthenticationTokenLoader.instance().reset_cache()


@contextlib.contextmanager
def launches_that_survive_grpc() -> Iterator[None]:
    """Let Ray start its processes while this one has a gRPC channel open.

    gRPC restarts its poller in a forked child, and aborts the child if Popen closes the poller's
    descriptor before exec (grpc/grpc#43055). Python's and gRPC's descriptors close on exec anyway.
    """
    original = getattr(services, "ConsolePopen", subprocess.Popen)
    services.ConsolePopen = functools.partial(original, close_fds=False)
    try:
        yield
    finally:
        services.ConsolePopen = original


@contextlib.contextmanager
def runners_given_their_config_by_value() -> Iterator[None]:
    """Pass runners their config by value.

    RLlib passes an object reference, and Ray then logs that a restart may fail.
    """
    stock = EnvRunnerGroup._make_worker

    def make_worker(group: EnvRunnerGroup, *, config: object, **others: object) -> object:
        value = ray.get(config) if isinstance(config, ray.ObjectRef) else config
        return stock(group, config=value, **others)

    EnvRunnerGroup._make_worker = make_worker
    try:
        yield
    finally:
        EnvRunnerGroup._make_worker = stock


def env_creator(config: AlgorithmConfig) -> str | Callable[..., Any] | None:
    """Return `config.env`, with a name from `register_env` replaced by its function."""
    registered = isinstance(config.env, str) and _global_registry.contains(ENV_CREATOR, config.env)
    return _global_registry.get(ENV_CREATOR, config.env) if registered else config.env


class TorchEncoder(TorchModel, Encoder):
    """A base class whose subclasses define `encode(inputs)`."""

    def __init__(self, config: ModelConfig) -> None:
        TorchModel.__init__(self, config)
        Encoder.__init__(self, config)

    def _forward(
        self, inputs: dict[str, torch.Tensor], **kwargs: object
    ) -> dict[str, torch.Tensor]:
        return self.encode(inputs)


class EncoderChoice:
    """A mixin for catalogs. Subclasses define `encoder_config(rllibs_method, *its_arguments)`."""

    encoder_config: Callable[..., ModelConfig]

    @classmethod
    def _get_encoder_config(
        cls, observation_space: object, model_config_dict: object, action_space: object = None
    ) -> ModelConfig:
        stock = super()._get_encoder_config  # type: ignore[misc]
        return cls.encoder_config(stock, observation_space, model_config_dict, action_space)


def is_frozen(config: AlgorithmConfig) -> bool:
    return config._is_frozen


class UserChoices(NamedTuple):
    """What is set on a config, before RLlib fills in its defaults."""

    module_spec: RLModuleSpec | MultiRLModuleSpec | None
    model_config: object  # a dict or a `DefaultModelConfig`
    env_to_module_connector: Callable[..., ConnectorV2 | list[ConnectorV2]] | None


def user_choices(config: AlgorithmConfig) -> UserChoices:
    return UserChoices(
        config._rl_module_spec, config._model_config, config._env_to_module_connector
    )


def learner_pipeline(learner: Learner) -> ConnectorPipelineV2 | None:
    return learner._learner_connector


def before_each_minibatch(learner: Learner, change: Callable[[dict[str, Any]], None]) -> None:
    """Have `change` edit each minibatch in place, before the learner trains on it."""
    stock = learner._update

    def update(minibatch: dict[str, Any]) -> tuple[object, ...]:
        change(minibatch)
        return stock(minibatch)

    learner._update = update


def new_module(learner: Learner) -> MultiRLModule:
    """Return a module like the learner's own, with newly drawn weights."""
    return learner._make_module()


def runner_seed(runner: SingleAgentEnvRunner, seed: int) -> int:
    """Return the `_seed` that a runner gets from a config with this seed."""
    offset = _EVALUATION_SEED_OFFSET if runner.config.in_evaluation else 0
    return seed + (runner.worker_index or 0) + offset


def optimizer_states(learner: Learner) -> dict[str, Any]:
    return {name: optimizer.state_dict() for name, optimizer in learner._named_optimizers.items()}


def pipelines(runner: SingleAgentEnvRunner) -> tuple[ConnectorPipelineV2, ConnectorPipelineV2]:
    return runner._env_to_module, runner._module_to_env


def device(runner: SingleAgentEnvRunner) -> torch.device:
    return runner._device


def callbacks(runner: SingleAgentEnvRunner) -> list[RLlibCallback]:
    return runner._callbacks


def restart_episodes(runner: SingleAgentEnvRunner) -> None:
    runner._needs_initial_reset = True


def accept_any_weights(receiver: SingleAgentEnvRunner | Learner) -> None:
    """Have a runner or learner accept older weights, which RLlib ignores even on a rollback."""
    receiver._weights_seq_no = 0


def episode_callback(
    runner: SingleAgentEnvRunner, name: str, lane: int, episode: SingleAgentEpisode
) -> None:
    """Call the user's episode callbacks of this name, for an episode that RLlib did not sample."""
    runner._make_on_episode_callback(name, lane, {lane: episode})
    runner._ongoing_episodes_for_metrics.pop(episode.id_, None)


def log_episodes(runner: SingleAgentEnvRunner, episodes: list[SingleAgentEpisode]) -> None:
    """Add evaluation episodes to the runner's metrics, as if RLlib had sampled them."""
    runner._increase_sampled_metrics(sum(map(len, episodes)), len(episodes))
    # RLlib's window would drop episodes past 100, or else keep some of the evaluation before.
    # The config is frozen, so the window is set through `vars`.
    config = runner.config
    smoothing = config.metrics_num_episodes_for_smoothing
    if config.evaluation_duration_unit == "episodes":
        vars(config)["metrics_num_episodes_for_smoothing"] = config.evaluation_duration
    for episode in episodes:
        runner._log_episode_metrics(len(episode), episode.get_return(), episode.get_duration_s())
    vars(config)["metrics_num_episodes_for_smoothing"] = smoothing


def freeze_filter(connector: ConnectorV2) -> None:
    """Stop RLlib's `MeanStdFilter` from learning. Other connectors are left alone."""
    if hasattr(connector, "_update_stats"):
        connector._update_stats = False


class _Blank:
    """Pickles as an array of zeros that takes no space, on disk or in memory."""

    def __init__(self, like: np.ndarray) -> None:
        self._arguments = (np.zeros((), like.dtype), like.shape)

    def __reduce__(self) -> tuple[Callable[..., np.ndarray], tuple[object, ...]]:
        return np.broadcast_to, self._arguments


def _blanked(column: InfiniteLookbackBuffer, min_bytes: int = 0) -> InfiniteLookbackBuffer:
    """Return the column without its data, if each step takes at least `min_bytes`."""
    if not isinstance(column.data, np.ndarray) or column.data[:1].nbytes < min_bytes:
        return column
    slim = copy.copy(column)
    slim.data = _Blank(column.data)
    return slim


def _without_pixels(chunk: SingleAgentEpisode) -> SingleAgentEpisode:
    """Return a past chunk without its gigabytes of frames. RLlib needs its length and return."""
    slim = copy.copy(chunk)
    slim.observations = _blanked(chunk.observations, _LARGE_OBSERVATION)
    slim.extra_model_outputs = {
        name: _blanked(column) if name == FEATURES else column
        for name, column in chunk.extra_model_outputs.items()
    }
    return slim


def forget_past_frames(runner: SingleAgentEnvRunner) -> None:
    """Drop the frames of running episodes, unless an `on_episode_end` could look at them."""
    overrides_hook = any(
        type(callback).on_episode_end is not RLlibCallback.on_episode_end
        for callback in runner._callbacks
    )
    if overrides_hook or runner.config.callbacks_on_episode_end:
        return
    for chunks in runner._ongoing_episodes_for_metrics.values():
        if chunks:  # earlier calls have dealt with all but the last chunk
            chunks[-1] = _without_pixels(chunks[-1])


def rollout_state(runner: SingleAgentEnvRunner) -> dict[str, Any]:
    """Return the episodes that a runner is in the middle of.

    The result shares objects with the runner, so pickle it before the runner samples again.
    """
    past = runner._ongoing_episodes_for_metrics
    return {
        "episodes": runner._ongoing_episodes,
        "past_chunks": {id_: list(map(_without_pixels, chunks)) for id_, chunks in past.items()},
        "next_input": _on_device(runner._cached_to_module, "cpu"),
        "shared_data": runner._shared_data,
        "needs_reset": runner._needs_initial_reset,
    }


def load_rollout_state(runner: SingleAgentEnvRunner, state: dict[str, Any]) -> None:
    runner._ongoing_episodes = state["episodes"]
    runner._ongoing_episodes_for_metrics = defaultdict(list, state["past_chunks"])
    runner._done_episodes_for_metrics = []
    runner._cached_to_module = _on_device(state["next_input"], runner._device)
    runner._shared_data = state["shared_data"]
    runner._needs_initial_reset = state["needs_reset"]


def _on_device(batch: object, device: torch.device | str) -> object:
    return tree.map_structure(
        lambda leaf: leaf.to(device) if torch.is_tensor(leaf) else leaf, batch
    )


def _schedules(learner: Learner) -> dict[tuple[str | int, ...], Any]:
    """Return torch's learning rate schedulers and gradient scalers. Checkpoints store the keys."""
    schedules: dict[tuple[str | int, ...], Any] = {}
    for module_id, by_optimizer in learner._lr_schedulers.items():
        for optimizer_name, schedulers in by_optimizer.items():
            for position, scheduler in enumerate(schedulers):
                schedules["lr", module_id, optimizer_name, position] = scheduler
    for module_id, scaler in (learner._grad_scalers or {}).items():
        schedules["scaler", module_id] = scaler
    return schedules


def _coefficients(learner: Learner) -> dict[tuple[str, str], torch.Tensor]:
    """Return the KL and entropy coefficients that change in training, by kind and module id."""
    coefficients = {}
    for module_id in learner.module.keys():  # noqa: SIM118 - a MultiRLModule cannot be iterated
        if hasattr(learner, "curr_kl_coeffs_per_module"):
            coefficients["kl", module_id] = learner.curr_kl_coeffs_per_module[module_id]
        if hasattr(learner, "entropy_coeff_schedulers_per_module"):
            scheduler = learner.entropy_coeff_schedulers_per_module[module_id]
            coefficients["entropy", module_id] = scheduler.get_current_value()
    return {key: value for key, value in coefficients.items() if torch.is_tensor(value)}


def schedule_state(learner: Learner) -> dict[str, Any]:
    """Return what changes as a learner trains, and RLlib's checkpoints leave out."""
    return {
        "coefficients": {
            key: value.detach().cpu().clone() for key, value in _coefficients(learner).items()
        },
        # A scheduled learning rate starts as a tensor, and RLlib's restore makes it an array.
        "optimizers": {
            name: [
                {key: copy.deepcopy(value) for key, value in group.items() if key != "params"}
                for group in optimizer.param_groups
            ]
            for name, optimizer in learner._named_optimizers.items()
        },
        "schedules": {key: schedule.state_dict() for key, schedule in _schedules(learner).items()},
        # DQN's and SAC's: when the target networks were last updated, and the temperature.
        "target_updates": dict(getattr(learner, "last_update_ts_by_mid", {})),
        "log_alpha": {
            module: value.detach().cpu().clone()
            for module, value in getattr(learner, "curr_log_alpha", {}).items()
        },
    }


def load_schedule_state(
    learner: Learner, state: dict[str, Any], changed: set[str], steps: int
) -> None:
    """Load a state. The `changed` settings keep the learner's own values, as of `steps`."""
    for (kind, module), tensor in _coefficients(learner).items():
        if (kind, module) in state["coefficients"] and f"{kind}_coeff" not in changed:
            tensor.data = state["coefficients"][kind, module].clone().to(tensor.device)
        elif kind == "kl":
            tensor.data.fill_(learner.config.get_config_for_module(module).kl_coeff)
        else:
            learner.entropy_coeff_schedulers_per_module[module].update(timestep=steps)
    for name, optimizer in learner._named_optimizers.items():
        saved_groups = state["optimizers"].get(name, ())
        for group, saved in zip(optimizer.param_groups, saved_groups, strict=False):
            group.update(copy.deepcopy(saved))
    lr_changed = any(name == "lr" or name.endswith("_lr") for name in changed)
    if lr_changed:
        for optimizer, schedule in learner._optimizer_lr_schedules.items():
            learner._set_optimizer_lr(optimizer, lr=schedule.update(timestep=steps))
    for key, schedule in _schedules(learner).items():
        is_outdated = lr_changed and key[0] == "lr"
        if key in state["schedules"] and not is_outdated:
            schedule.load_state_dict(state["schedules"][key])
    if hasattr(learner, "last_update_ts_by_mid"):
        learner.last_update_ts_by_mid = defaultdict(int, state["target_updates"])
    for module, value in state["log_alpha"].items():
        learner.curr_log_alpha[module].data.copy_(value)
