"""A trained module with its preprocessing, frozen."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
import torch
import tree
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.rl_module import RLModule
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.spaces.space_utils import unbatch
from ray.rllib.utils.typing import StateDict

from seedsched.core.hashing import derive_seed
from seedsched.errors import InvalidArgumentError, SeedschedWarning, SnapshotError
from seedsched.evaluation.loop import EpisodeSlot, Timestep
from seedsched.evaluation.results import ROWS
from seedsched.logs import checkpoints
from seedsched.repro import generators
from seedsched.repro.determinism import deterministic
from seedsched.rllib.gpus import on_learners_device
from seedsched.rllib.plan import Plan
from seedsched.rllib.preprocessing import freeze
from seedsched.rllib.runner_levels import RunnerEnv
from seedsched.run import restore

ConnectorStates = tuple[StateDict, StateDict]  # of the env-to-module and module-to-env pipelines
EpisodeCallback = Callable[[str, int, SingleAgentEpisode], None]  # callback name, lane, episode

MODULE_FOLDER = f"learner_group/learner/rl_module/{DEFAULT_MODULE_ID}"  # in a checkpoint
_CUT_AT = 512  # steps after which an episode is cut, to bound its memory
_LOOKBACK = 64  # steps that are kept from before a cut


def _warn_of_other_engine(trained_on: str | None, plays_on: str | None) -> None:
    if trained_on and plays_on not in (None, trained_on):
        warnings.warn(
            f"this policy was trained on the {trained_on} engine, which cannot run here. It plays "
            f"on {plays_on}, where a few pixels differ, so its returns may differ too",
            SeedschedWarning,
            stacklevel=2,
        )


class Playthrough:
    """One episode as the policy sees it, with a generator of its own.

    `number` is the episode's position in an evaluation. With `keep`, the episode is never cut.
    """

    def __init__(self, policy: Policy, seed: int, number: int, keep: bool = False) -> None:
        self.number = number
        self._keep = keep
        self.generator = np.random.Generator(np.random.PCG64(derive_seed(seed, "episode", number)))
        self.episode = SingleAgentEpisode(
            observation_space=policy.observation_space, action_space=policy.action_space
        )
        self.decision: dict[str, Any] = {}  # the module's last output, the action included
        self._lookback = max(_LOOKBACK, policy.config.episode_lookback_horizon)

    def observe(self, timestep: Timestep) -> None:
        if not self.episode.is_reset:
            self.episode.add_env_reset(timestep.observation, timestep.info)
            return
        if len(self.episode) >= _CUT_AT and not self._keep:
            self.episode = self.episode.cut(self._lookback)
        outputs = dict(self.decision)
        action = outputs.pop(Columns.ACTIONS)
        self.episode.add_env_step(
            timestep.observation,
            action,
            timestep.reward,
            timestep.info,
            terminated=timestep.terminated,
            truncated=timestep.truncated,
            extra_model_outputs=outputs,
        )


class Policy:
    """A trained policy, from `seedsched.load_policy` or `algorithm.policy()`.

    Call it with each observation to get an action, and call `reset()` between episodes.
    """

    def __init__(
        self,
        config: AlgorithmConfig,
        module: RLModule,
        connector_states: ConnectorStates,
        *,
        greedy: bool = False,
        seed: int = 0,
    ) -> None:
        self.config = config
        self.module = module
        self.greedy = greedy
        self.seed = seed
        self._torch_device = next(module.parameters()).device
        plan = Plan(config)
        self.evaluation_setup = plan.evaluation_setup()
        with contextlib.closing(RunnerEnv(plan, 1)) as env:
            _warn_of_other_engine(plan.options.engine, env.lanes.engine.spec.procgen)
            self.observation_space = env.single_observation_space
            self.action_space = env.single_action_space
            self._inbound = config.build_env_to_module_connector(env=env, device=self._torch_device)
            self._outbound = config.build_module_to_env_connector(env=env)
        for pipeline, state in zip((self._inbound, self._outbound), connector_states, strict=True):
            pipeline.set_state(copy.deepcopy(state))
            freeze(pipeline)
        self._current = Playthrough(self, seed, 0)

    @classmethod
    def load(cls, path: Path, *, greedy: bool = False, seed: int = 0) -> Policy:
        checkpoint = checkpoints.locate(path).absolute()
        engine = checkpoints.read_manifest(checkpoint)["procgen_engine"]
        try:
            saved = cloudpickle.loads((checkpoint / checkpoints.POLICY).read_bytes())
            with generators.preserved():  # building a module draws its initial weights
                module = RLModule.from_checkpoint(str(checkpoint / MODULE_FOLDER))
        except (ImportError, AttributeError) as error:
            raise SnapshotError(
                f"{checkpoint} needs code that cannot be imported here: {error}. "
                "Install it, or put it on PYTHONPATH"
            ) from None
        config = saved["config"]["class"].from_state(saved["config"])
        Plan(config).set_options(engine=engine)
        module = on_learners_device(module, config)
        policy = cls(config, module, saved["connectors"], greedy=greedy, seed=seed)
        policy.evaluation_setup = Plan(config).evaluation_setup(
            restore.catalog_in((checkpoint / checkpoints.SNAPSHOT).read_bytes())
        )
        return policy

    def follow_evaluation_config(self, greedy: bool | None) -> None:
        """Play as RLlib's `evaluation_config` says. An explicit `greedy` takes precedence."""
        factory = Plan(self.config).for_evaluation().factory()
        self.evaluation_setup = dataclasses.replace(self.evaluation_setup, factory=factory)
        if greedy is None:
            self.greedy = (self.config.evaluation_config or {}).get("explore") is False

    def player(self, callback: EpisodeCallback | None = None) -> PolicyPlayer:
        """Return this policy in the form that the evaluation loop takes."""
        return PolicyPlayer(self, callback)

    def reset(self) -> None:
        """Forget the recurrent state and stacked frames."""
        if self._current.episode.is_reset:
            self._current = Playthrough(self, self.seed, self._current.number + 1)

    def __call__(self, observation: Any, reward: float = 0.0) -> Any:
        """Return the next action. Pass the last action's `reward` only if the model reads it."""
        shape = self.observation_space.shape
        if isinstance(self.observation_space, gym.spaces.Box):
            observation = np.array(observation, self.observation_space.dtype)
            if observation.shape != shape:
                raise InvalidArgumentError(
                    f"expected one observation of shape {shape}, got {observation.shape}"
                )
        self._current.observe(Timestep(observation, {}, reward))
        with self.evaluating():
            return self.act({0: self._current}, 1)[0]

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        was_training = self.module.training
        self.module.eval()
        try:
            with torch.no_grad(), deterministic(threads=1):  # other counts round sums differently
                yield
        finally:
            self.module.train(was_training)

    def act(self, playing: Mapping[int, Playthrough], rows: int) -> list[Any]:
        """Return an action for each episode. `playing` has the episodes by their row in the batch.

        The batch is padded to `rows` rows, so an action does not depend on the other episodes.
        """
        episodes = [playthrough.episode for playthrough in playing.values()]
        used_rows = list(playing)
        shared: dict[str, object] = {}
        connector_arguments = {
            "rl_module": self.module,
            "episodes": episodes,
            "explore": not self.greedy,
            "shared_data": shared,
        }

        def padded(column: torch.Tensor) -> torch.Tensor:
            full = column.new_zeros((rows, *column.shape[1:]))
            full[used_rows] = column
            return full

        batch = tree.map_structure(padded, self._inbound(batch={}, **connector_arguments))
        output = tree.map_structure(
            lambda column: column[used_rows], self.module.forward_inference(batch)
        )
        if not self.greedy and Columns.ACTIONS not in output:
            output[Columns.ACTIONS] = self._draw_actions(
                output[Columns.ACTION_DIST_INPUTS], list(playing.values())
            )
        output = self._outbound(batch=output, **connector_arguments)
        # Actions alone come as one batch, nested as their space is.
        actions = unbatch(output.pop(Columns.ACTIONS_FOR_ENV, output[Columns.ACTIONS]))
        output[Columns.ACTIONS] = unbatch(output[Columns.ACTIONS])
        for position, playthrough in enumerate(playing.values()):
            playthrough.decision = {key: column[position] for key, column in output.items()}
        return actions

    def _draw_actions(self, inputs: torch.Tensor, playing: list[Playthrough]) -> Any:
        """Sample each episode's action from that episode's own generator."""
        space = self.action_space
        if isinstance(space, gym.spaces.Discrete) and inputs.shape[-1] == space.n:
            # The argmax of the logits plus Gumbel noise is a sample from their softmax.
            noise = np.array([p.generator.gumbel(size=inputs.shape[1:]) for p in playing])
            return (inputs.cpu().double() + torch.from_numpy(noise)).argmax(-1).to(inputs.device)
        distribution = self.module.get_exploration_action_dist_cls()
        samples = []
        with torch.random.fork_rng(devices=[]):
            for row, playthrough in enumerate(playing):
                torch.default_generator.manual_seed(int(playthrough.generator.integers(2**63)))
                samples.append(distribution.from_logits(inputs[row : row + 1].cpu()).sample())
        return tree.map_structure(lambda *parts: torch.cat(parts).to(inputs.device), *samples)


class PolicyPlayer:
    """A `Player`. With a callback, it also keeps each whole episode in `finished`."""

    def __init__(self, policy: Policy, callback: EpisodeCallback | None) -> None:
        self._policy = policy
        self._callback = callback
        self._running: dict[EpisodeSlot, Playthrough] = {}
        self.finished: dict[int, SingleAgentEpisode] = {}  # by position in the evaluation

    def playing(self) -> contextlib.AbstractContextManager[None]:
        return self._policy.evaluating()

    def begin(self, slot: EpisodeSlot, timestep: Timestep) -> None:
        keep = self._callback is not None
        self._running[slot] = Playthrough(self._policy, self._policy.seed, slot.number, keep)
        self._call_back("on_episode_created", slot)
        self._running[slot].observe(timestep)
        self._call_back("on_episode_start", slot)

    def act(self, slots: Sequence[EpisodeSlot]) -> list[Any]:
        return self._policy.act({slot.row: self._running[slot] for slot in slots}, ROWS)

    def observe(self, slot: EpisodeSlot, timestep: Timestep) -> None:
        self._running[slot].observe(timestep)
        self._call_back("on_episode_step", slot)
        if timestep.terminated or timestep.truncated:
            self._call_back("on_episode_end", slot)
            ended = self._running.pop(slot)
            if self._callback:
                self.finished[slot.number] = ended.episode

    def _call_back(self, name: str, slot: EpisodeSlot) -> None:
        if self._callback:
            self._callback(name, slot.lane, self._running[slot].episode)
