"""Makes an env runner's sampling, and the learner's value pass, cheaper. No action changes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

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

from seedsched.rllib import internals
from seedsched.rllib.integration.models import PixelNetwork

# RLlib's default pipelines. Only these are shortened: a user's connector may rely on any part.
_STOCK_INBOUND = [
    env_to_module.AddObservationsFromEpisodesToBatch,
    env_to_module.AddTimeDimToBatchAndZeroPad,
    env_to_module.AddStatesFromEpisodesToBatch,
    env_to_module.BatchIndividualItems,
    env_to_module.NumpyToTensor,
]
_STOCK_OUTBOUND = [
    module_to_env.GetActions,
    module_to_env.TensorToNumpy,
    module_to_env.UnBatchToIndividualItems,
    module_to_env.RemoveSingleTsTimeRankFromBatch,
    module_to_env.NormalizeAndClipActions,
    module_to_env.ListifyDataForVectorEnv,
]


class _LatestObservations(ConnectorV2):
    def __call__(
        self, *, episodes: list[SingleAgentEpisode], shared_data: dict[str, Any], **kwargs: object
    ) -> dict[str, np.ndarray]:
        internals.note_batch_order(shared_data, episodes)
        return {Columns.OBS: np.array([episode.observations[-1] for episode in episodes])}


class _AddFeatures(ConnectorV2):
    """Sends the CNN's output along with each step, so that the learner need not repeat it."""

    def keep(self, network: PixelNetwork, inputs: object, features: torch.Tensor) -> None:
        self._features = features

    def __call__(
        self, *, batch: dict[str, torch.Tensor], **kwargs: object
    ) -> dict[str, torch.Tensor]:
        return batch | {internals.FEATURES: self._features}


@contextlib.contextmanager
def shortcuts(runner: SingleAgentEnvRunner) -> Iterator[None]:
    """All is put back afterwards, so checkpoints hold RLlib's usual pipelines."""
    module, (inbound, outbound) = runner.module, internals.pipelines(runner)
    with contextlib.ExitStack() as stack:
        if module is not None and not module.is_stateful():
            # RLlib would switch every layer back to training after each step.
            stack.callback(module.train, module.training)
            module.eval()
            env = runner.env
            if _is(inbound, _STOCK_INBOUND) and isinstance(
                env.single_observation_space, spaces.Box
            ):
                stack.enter_context(_using(inbound, _LatestObservations(), inbound.connectors[-1]))
            if _is(outbound, _STOCK_OUTBOUND) and isinstance(
                env.single_action_space, spaces.Discrete
            ):
                # The others split the batch, rescale continuous actions, and join it again.
                stack.enter_context(_using(outbound, *outbound.connectors[:2]))
            if cnn := _shared_cnn(runner):
                adding = _AddFeatures()
                stack.enter_context(cnn.register_forward_hook(adding.keep))
                stack.enter_context(_using(outbound, adding, *outbound.connectors))
        yield


def _is(pipeline: ConnectorPipelineV2, kinds: list[type[ConnectorV2]]) -> bool:
    return [type(connector) for connector in pipeline.connectors] == kinds


def _shared_cnn(runner: SingleAgentEnvRunner) -> PixelNetwork | None:
    """Ours, if the critic uses it too. Only PPO learns from the very weights that it sampled by."""
    if isinstance(runner.config, PPOConfig) and type(runner.module) is DefaultPPOTorchRLModule:
        shared = getattr(runner.module.encoder, "encoder", None)
        if isinstance(network := getattr(shared, "net", None), PixelNetwork):
            return network
    return None


@contextlib.contextmanager
def _using(pipeline: ConnectorPipelineV2, *connectors: ConnectorV2) -> Iterator[None]:
    before, pipeline.connectors = pipeline.connectors, list(connectors)
    try:
        yield
    finally:
        pipeline.connectors = before
