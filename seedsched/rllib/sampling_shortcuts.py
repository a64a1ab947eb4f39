"""Cheaper stand-ins for RLlib's default connectors, which an env runner uses while it samples.

RLlib's connectors take a batch apart by environment, put it together again, and time each of these
steps. Only RLlib's default pipeline is replaced: a user's connector may rely on any part.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from gymnasium import spaces
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.connectors import env_to_module, module_to_env
from ray.rllib.connectors.connector_pipeline_v2 import ConnectorPipelineV2
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core.columns import Columns
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.torch_utils import convert_to_torch_tensor

from seedsched.networks import PixelNetwork
from seedsched.rllib import ray_internals

_DEFAULT_INBOUND = [
    env_to_module.AddObservationsFromEpisodesToBatch,
    env_to_module.AddTimeDimToBatchAndZeroPad,
    env_to_module.AddStatesFromEpisodesToBatch,
    env_to_module.BatchIndividualItems,
    env_to_module.NumpyToTensor,
]
_DEFAULT_OUTBOUND = [
    module_to_env.GetActions,
    module_to_env.TensorToNumpy,
    module_to_env.UnBatchToIndividualItems,
    module_to_env.RemoveSingleTsTimeRankFromBatch,
    module_to_env.NormalizeAndClipActions,
    module_to_env.ListifyDataForVectorEnv,
]


class _StackObservations(ConnectorV2):
    """Does all that the default env-to-module pipeline does for a module with no state."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._module_device = device

    def __call__(
        self,
        *,
        obs: list[np.ndarray],
        episodes: list[SingleAgentEpisode],
        shared_data: dict[str, object],
        **kwargs: object,
    ) -> dict[str, torch.Tensor]:
        # RLlib's connectors for actions split the batch by this list.
        shared_data["memorized_map_structure"] = [episode.id_ for episode in episodes]
        return {Columns.OBS: convert_to_torch_tensor(np.array(obs), device=self._module_device)}


class _AddFeatures(ConnectorV2):
    """Sends the CNN's output along with each step, so the learner need not compute it again."""

    def keep(self, network: PixelNetwork, inputs: object, features: torch.Tensor) -> None:
        """A forward hook for the CNN."""
        self._features = features

    def __call__(
        self, *, batch: dict[str, torch.Tensor], **kwargs: object
    ) -> dict[str, torch.Tensor]:
        return batch | {ray_internals.FEATURES: self._features}


@contextlib.contextmanager
def shortcuts(runner: SingleAgentEnvRunner) -> Iterator[None]:
    """Make sampling cheaper within the block. Checkpoints still hold RLlib's usual pipelines."""
    inbound, outbound = ray_internals.pipelines(runner)
    observes_arrays = isinstance(runner.env.single_observation_space, spaces.Box)
    acts_discretely = isinstance(runner.env.single_action_space, spaces.Discrete)
    with contextlib.ExitStack() as stack:
        if runner.module is not None and not runner.module.is_stateful():
            if acts_discretely and _kinds(outbound) == _DEFAULT_OUTBOUND:
                # The other connectors split the batch, rescale continuous actions, and rejoin it.
                get_actions, to_numpy = outbound.connectors[:2]
                stack.enter_context(_using(outbound, get_actions, to_numpy))
            if observes_arrays and _kinds(inbound) == _DEFAULT_INBOUND:
                stacking = _StackObservations(ray_internals.device(runner))
                stack.enter_context(_using(inbound, stacking))
            cnn = _shared_cnn(runner)
            if cnn:
                add_features = _AddFeatures()
                stack.enter_context(cnn.register_forward_hook(add_features.keep))
                stack.enter_context(_using(outbound, add_features, *outbound.connectors))
        yield


def _kinds(pipeline: ConnectorPipelineV2) -> list[type]:
    return [type(connector) for connector in pipeline.connectors]


def _shared_cnn(runner: SingleAgentEnvRunner) -> PixelNetwork | None:
    """Return our CNN if PPO's critic shares it. Only PPO learns from the weights it sampled by."""
    if isinstance(runner.config, PPOConfig) and type(runner.module) is DefaultPPOTorchRLModule:
        shared = getattr(runner.module.encoder, "encoder", None)
        network = getattr(shared, "net", None)
        if isinstance(network, PixelNetwork):
            return network
    return None


@contextlib.contextmanager
def _using(pipeline: ConnectorPipelineV2, *connectors: ConnectorV2) -> Iterator[None]:
    """Give the pipeline these connectors within the block."""
    before = pipeline.connectors
    pipeline.connectors = list(connectors)
    try:
        yield
    finally:
        pipeline.connectors = before
