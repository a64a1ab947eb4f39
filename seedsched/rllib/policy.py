"""A trained module with its preprocessing, frozen."""

from __future__ import annotations

import contextlib
import copy
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
import torch
import tree
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.rl_module import RLModule
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from seedsched.core.sequence import derive
from seedsched.envs import engine_choice
from seedsched.errors import InvalidArgumentError, SeedschedWarning, SnapshotError
from seedsched.rllib import internals, resume, settings
from seedsched.rllib.environment import RunnerEnv
from seedsched.training import checkpoints, generators

_CUT_AT = 512  # steps of an episode kept in memory
_LOOKBACK = 64


def _warn_of_other_engine(trained_on: str | None, engine_name: str) -> None:
    plays_on = engine_choice.family(engine_name)
    if trained_on and plays_on not in (None, trained_on):
        warnings.warn(
            f"this policy was trained on the {trained_on} engine, which cannot run here. It plays "
            f"on {plays_on}, where a few pixels differ, so its returns may differ too",
            SeedschedWarning,
            stacklevel=2,
        )


class Playthrough:
    """One episode as the policy sees it, with a generator of its own."""

    def __init__(self, policy: Policy, seed: int, number: int, keep: bool = False) -> None:
        self.number, self._keep = number, keep
        self.generator = np.random.Generator(np.random.PCG64(derive(seed, "episode", number)))
        self.episode = SingleAgentEpisode(
            observation_space=policy.observation_space, action_space=policy.action_space
        )
        self.total, self.length = 0.0, 0
        self.decision: dict[str, Any] = {}  # the module's last output, the action included
        self._lookback = max(_LOOKBACK, policy.config.episode_lookback_horizon)

    def observe(
        self, observation: Any, reward: float = 0.0, info: Any = None, **ends: bool
    ) -> None:
        if not self.episode.is_reset:
            self.episode.add_env_reset(observation, info)
            return
        if len(self.episode) >= _CUT_AT and not self._keep:
            self.episode = self.episode.cut(self._lookback)
        outputs = dict(self.decision)
        action = outputs.pop(Columns.ACTIONS)
        self.episode.add_env_step(
            observation, action, reward, info, extra_model_outputs=outputs, **ends
        )
        self.total, self.length = self.total + reward, self.length + 1


class Policy:
    """Call it with each observation to get an action, and `reset()` it between episodes."""

    def __init__(
        self,
        config: Any,
        module: Any,
        connector_states: tuple[Any, Any],
        *,
        greedy: bool = False,
        seed: int = 0,
    ) -> None:
        self.config, self.module, self.greedy, self.seed = config, module, greedy, seed
        self._device = next(module.parameters()).device
        with contextlib.closing(RunnerEnv(config, 1)) as env:
            _warn_of_other_engine(settings.options_of(config).engine, env.engine)
            self.observation_space = env.single_observation_space
            self.action_space = env.single_action_space
            self._inbound = config.build_env_to_module_connector(env=env, device=self._device)
            self._outbound = config.build_module_to_env_connector(env=env)
        for pipeline, state in zip((self._inbound, self._outbound), connector_states, strict=True):
            pipeline.set_state(copy.deepcopy(state))
            internals.freeze(pipeline)
        self._current = Playthrough(self, seed, 0)

    @classmethod
    def load(cls, path: Path, *, greedy: bool = False, seed: int = 0) -> Policy:
        checkpoint = checkpoints.locate(path).absolute()
        engine = resume.engine_of(checkpoints.read_manifest(checkpoint))
        try:
            saved = cloudpickle.loads((checkpoint / checkpoints.POLICY).read_bytes())
            with generators.preserved():  # building a module draws its first weights
                module = RLModule.from_checkpoint(
                    str(checkpoint / "learner_group/learner/rl_module" / DEFAULT_MODULE_ID)
                )
        except (ImportError, AttributeError) as error:
            raise SnapshotError(
                f"{checkpoint} needs code that cannot be imported here: {error}. "
                "Install it, or put it on PYTHONPATH"
            ) from None
        config = saved["config"]["class"].from_state(saved["config"])
        settings.prefer_engine(config, engine)
        return cls(config, module, saved["connectors"], greedy=greedy, seed=seed)

    def reset(self) -> None:
        """Forget the recurrent state and stacked frames."""
        if self._current.episode.is_reset:
            self._current = Playthrough(self, self.seed, self._current.number + 1)

    def __call__(self, observation: Any, reward: float = 0.0) -> Any:
        """`reward` is that of the last action. Only a model that reads rewards needs it."""
        shape = self.observation_space.shape
        if isinstance(self.observation_space, gym.spaces.Box):
            observation = np.array(observation, self.observation_space.dtype)
            if observation.shape != shape:
                raise InvalidArgumentError(
                    f"expected one observation of shape {shape}, got {observation.shape}"
                )
        self._current.observe(observation, reward)
        with self.evaluating():
            return self.act({0: self._current}, 1)[0]

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        training, threads = self.module.training, torch.get_num_threads()
        self.module.eval()
        torch.set_num_threads(1)  # sums round differently with other thread counts
        try:
            with torch.no_grad():
                yield
        finally:
            torch.set_num_threads(threads)
            self.module.train(training)

    def act(self, playing: Mapping[int, Playthrough], rows: int) -> list[Any]:
        """An action for each episode. The module always sees `rows` rows, each in its own place."""
        episodes, places = [p.episode for p in playing.values()], list(playing)
        shared: dict[str, Any] = {}
        call = {
            "rl_module": self.module,
            "episodes": episodes,
            "explore": not self.greedy,
            "shared_data": shared,
        }

        def padded(column: torch.Tensor) -> torch.Tensor:
            full = column.new_zeros((rows, *column.shape[1:]))
            full[places] = column
            return full

        batch = tree.map_structure(padded, self._inbound(batch={}, **call))
        output = tree.map_structure(
            lambda column: column[places], self.module.forward_inference(batch)
        )
        if not self.greedy and Columns.ACTIONS not in output:
            output[Columns.ACTIONS] = self._sample(
                output[Columns.ACTION_DIST_INPUTS], list(playing.values())
            )
        output = self._outbound(batch=output, **call)
        actions = output.pop(Columns.ACTIONS_FOR_ENV, output[Columns.ACTIONS])
        for row, playthrough in enumerate(playing.values()):
            playthrough.decision = {key: column[row] for key, column in output.items()}
        return list(actions)

    def _sample(self, inputs: torch.Tensor, playing: list[Playthrough]) -> Any:
        space = self.action_space
        if isinstance(space, gym.spaces.Discrete) and inputs.shape[-1] == space.n:
            noise = np.array([p.generator.gumbel(size=inputs.shape[1:]) for p in playing])
            return (inputs.cpu().double() + torch.from_numpy(noise)).argmax(-1).to(inputs.device)
        distribution, samples = self.module.get_exploration_action_dist_cls(), []
        with torch.random.fork_rng(devices=[]):
            for row, playthrough in enumerate(playing):
                torch.default_generator.manual_seed(int(playthrough.generator.integers(2**63)))
                samples.append(distribution.from_logits(inputs[row : row + 1].cpu()).sample())
        return tree.map_structure(lambda *parts: torch.cat(parts).to(inputs.device), *samples)
