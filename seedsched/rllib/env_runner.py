"""What a curriculum adds to each env runner: its environment, its samples and their state."""

from __future__ import annotations

import functools
import hashlib
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import cloudpickle
from gymnasium.vector import VectorWrapper
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.util import log_once

from seedsched.core.hashing import derive_seed, feed, fingerprint
from seedsched.envs.engines.base import EngineSpec
from seedsched.errors import ConfigError, InexactError, MissingDependencyError, SeedschedError
from seedsched.evaluation.loop import play
from seedsched.evaluation.results import Played
from seedsched.logs import checkpoints
from seedsched.pickling import pickled_as
from seedsched.repro.determinism import deterministic, make_deterministic
from seedsched.repro.generators import OwnGenerators
from seedsched.rllib import ray_internals
from seedsched.rllib.gpus import on_learners_device
from seedsched.rllib.plan import CurriculumOptions, Plan
from seedsched.rllib.policy import ConnectorStates, Policy
from seedsched.rllib.runner_levels import RunnerEnv, RunnerLevels
from seedsched.rllib.sampling_shortcuts import shortcuts
from seedsched.run.run import Run

T = TypeVar("T")


class NotBoundError(ConfigError):
    """The runner has no worker yet, as after a restart."""


class RunnerPart(RunnerLevels):
    """The `seedsched` attribute of a `CurriculumRunner`.

    It makes the runner's environment, evaluates, and saves all that an exact resume needs.
    """

    def __init__(self, runner: SingleAgentEnvRunner) -> None:
        super().__init__(runner, Plan(runner.config))
        self.failure: SeedschedError | None = None  # what stopped the last sample, for the driver
        self._played: list[Played] = []
        is_remote = self.index > 0
        self._threads = 1 if is_remote else self.plan.options.threads
        # RLlib's seed + index would give runs of neighbouring seeds the same streams.
        self._generators = OwnGenerators(derive_seed(self.plan.seed, "runner", self.index))
        self._digests = {"observations": hashlib.sha256(), "actions": hashlib.sha256()}

    def make_env(self) -> None:
        runner = self.runner
        if self._env is not None:
            runner.env.close()
        runner.num_envs = runner.config.num_envs_per_env_runner
        self._env = RunnerEnv(self.plan, runner.num_envs, self.index)
        runner.env = VectorWrapper(self._env)
        if self._worker is not None:  # RLlib replaces an environment that failed
            reason = f"runner {self.index}'s environment failed"
            checkpoints.refuse_or_warn([reason], self.plan.options.inexact, refuse_by_default=False)
            self._env.lanes.bind(self._worker, range(self._worker.lanes))
        context = EnvContext(runner.config.env_config, self.index, num_workers=runner.num_workers)
        self._call_back("on_environment_created", env=self._env, env_context=context)

    def _call_back(self, name: str, **arguments: object) -> None:
        make_callback(
            name,
            ray_internals.callbacks(self.runner),
            getattr(self.runner.config, f"callbacks_{name}"),
            kwargs={"env_runner": self.runner, "metrics_logger": self.runner.metrics, **arguments},
        )

    def engine_spec(self) -> EngineSpec | None:
        return None if self._env is None else self._env.lanes.engine.spec

    def follow(self, options: CurriculumOptions) -> None:
        """Also change to the Procgen engine that the driver chose, or that a checkpoint has."""
        super().follow(options)
        engine = options.engine
        previous_engine = self.plan.options.engine
        self.plan.set_options(engine=engine)
        if self._env is None:
            return
        if engine != (previous_engine or self._env.lanes.engine.spec.procgen):
            self._worker = None
            self.runner.make_env()
        if engine and self._env.lanes.engine.spec.procgen not in (None, engine):
            raise MissingDependencyError(
                f"this job plays Procgen on {engine!r}, which env runner {self.index} "
                "cannot run. Run `seedsched doctor` on its node"
            )

    def bind(self, run: Run, options: CurriculumOptions) -> None:
        self.failure = None
        self.follow(options)
        if self._env is not None:
            self._worker = run.worker(self.index, self._env.num_envs)
            self._restart_episodes()

    def _restart_episodes(self) -> None:
        assert self._env is not None and self._worker is not None
        self._env.lanes.bind(self._worker, range(self._worker.lanes))
        ray_internals.restart_episodes(self.runner)

    def sample(
        self, rllib_sample: Callable[[], list[SingleAgentEpisode]]
    ) -> list[SingleAgentEpisode]:
        """Run RLlib's own sampling as one rollout of the worker."""
        if self._env is None:
            return rllib_sample()
        if self._worker is None:
            raise NotBoundError(
                f"env runner {self.index} has no curriculum yet. If it was not just "
                "restarted, call with_curriculum() after config.callbacks(...)"
            )
        try:
            with self._generators, self._worker.rollout(), shortcuts(self.runner):
                episodes = rllib_sample()
        except Exception as error:
            # RLlib wraps whatever an environment's step raises.
            cause = error if isinstance(error, SeedschedError) else error.__cause__
            if not isinstance(cause, SeedschedError):
                raise
            self.failure = cause
            raise cause from None
        ray_internals.forget_past_frames(self.runner)
        for episode in episodes:
            feed(self._digests["observations"], episode.get_observations())
            feed(self._digests["actions"], episode.get_actions())
        return episodes

    def policy(self, greedy: bool) -> Policy:
        config = self.plan.config
        module = self.runner.module
        if self.index == 0:  # a remote runner keeps to the device that Ray gave it
            module = on_learners_device(module, config)
        return Policy(config, module, self.connector_states(), greedy=greedy)

    def evaluate(
        self, episodes: int | None, steps: int | None, explore: bool | None
    ) -> list[SingleAgentEpisode]:
        """Play this runner's share of the held-out levels. Steps round up to whole episodes."""
        runner = self.runner
        config = runner.config
        if explore is None:
            explore = config.explore
        player = self.policy(greedy=not explore).player(self._episode_callback)
        setup = self.plan.evaluation_setup(self.catalog)
        first, stride = self.evaluation_share()
        samples: list[SingleAgentEpisode] = []

        def play_more(count: int) -> None:
            # Positions in the list of held-out levels, which all runners share.
            positions = [first + (len(samples) + i) * stride for i in range(count)]
            needed = max(positions, default=-1) + 1
            planned = config.evaluation_duration if episodes else 0
            levels = setup.held_out(max(planned, needed))
            chosen = {position: levels[position] for position in positions}
            self._played += play(player, setup.factory, chosen)
            samples.extend(player.finished[position] for position in positions)

        lanes = max(1, runner.num_envs)
        if steps is None:
            play_more(lanes if episodes is None else episodes)
        else:
            while sum(map(len, samples)) < steps:
                play_more(lanes)
        ray_internals.log_episodes(runner, samples)
        self._call_back("on_sample_end", samples=samples)
        return samples

    def take_played(self) -> list[Played]:
        played, self._played = self._played, []
        return played

    def _episode_callback(self, name: str, lane: int, episode: SingleAgentEpisode) -> None:
        if self._env is not None:
            ray_internals.episode_callback(self.runner, name, lane, episode)

    def connector_states(self) -> ConnectorStates:
        inbound, outbound = ray_internals.pipelines(self.runner)
        return inbound.get_state(), outbound.get_state()

    def load_connector_states(self, states: ConnectorStates) -> None:
        for pipeline, state in zip(ray_internals.pipelines(self.runner), states, strict=True):
            pipeline.set_state(state)

    def take_fingerprints(self) -> dict[str, str]:
        """Return the fingerprints of what was sampled since the last call."""
        fingerprints = {key: digest.hexdigest() for key, digest in self._digests.items()}
        self._digests = {key: hashlib.sha256() for key in self._digests}
        return fingerprints | {"generators": fingerprint(self._generators.state)}

    def save(self) -> bytes:
        """Return all that this runner needs to go on exactly, pickled before it samples again."""
        state = {
            "connectors": self.connector_states(),
            "generators": self._generators.state,
            "metrics": self.runner.metrics.get_state(),
            "steps": self.runner.num_env_steps_sampled_lifetime,
        }
        # A live runner goes on sampling, so the scheduler's snapshot would not match its episodes.
        if self._env is not None and self._worker and not self.plan.live:
            state["env"] = self._env.lanes.state_dict()
            state["rollout"] = ray_internals.rollout_state(self.runner)
        return zlib.compress(cloudpickle.dumps(state), 1)

    def check(self, saved: bytes) -> str | None:
        """Return why the episodes of a `save()` could not go on exactly, and change nothing."""
        state = cloudpickle.loads(zlib.decompress(saved))
        if "env" not in state or self._env is None or state["env"]["engine"] != self._env.engine:
            return None
        try:
            with self._env.lanes.loading(state["env"], None):
                return None
        except InexactError as error:
            return f"{error.reason}, so running episodes start anew"

    def load(self, saved: bytes) -> str | None:
        """Continue from `save()`. Returns why the running episodes start anew, if they do."""
        state = cloudpickle.loads(zlib.decompress(saved))
        self.load_connector_states(state["connectors"])
        self._generators.state = state["generators"]
        self.runner.metrics.set_state(state["metrics"])
        self.runner.num_env_steps_sampled_lifetime = state["steps"]
        self.take_fingerprints()  # discards the samples from before the restore
        if "env" in state and self._env is not None:
            try:
                self._env.lanes.load_state_dict(state["env"], None)
            except InexactError as error:
                self._restart_episodes()
                return f"{error.reason}, so running episodes start anew"
            ray_internals.load_rollout_state(self.runner, state["rollout"])
        return None

    def start_from(self, seed: int) -> None:
        """Reset the module and the generators, as if the runner had been built with this seed."""
        self.plan.use_seed(seed)
        # A recurrent critic keeps its initial weights in a runner, since RLlib never syncs them.
        with (
            OwnGenerators(ray_internals.runner_seed(self.runner, self.plan.config.seed)),
            deterministic(self._threads),
        ):
            self.runner.make_module()
        self._generators = OwnGenerators(derive_seed(self.plan.seed, "runner", self.index))

    def reseed(self, iteration: int) -> None:
        """Give a runner with no saved state new generators, so it does not repeat its draws."""
        self._generators = OwnGenerators(
            derive_seed(self.plan.seed, "runner", self.index, iteration)
        )


@pickled_as("seedsched.rllib")
class CurriculumRunner(SingleAgentEnvRunner):
    """What `with_curriculum` adds to an env runner."""

    def __init__(self, *, config: AlgorithmConfig, **kwargs: object) -> None:
        if kwargs.get("worker_index"):  # a remote runner has its process to itself
            make_deterministic(1)
        # Mark this notice as shown. RLlib itself causes it, and every runner would print it.
        log_once("RLModule(config=[RLModuleConfig object])")
        super().__init__(config=config, **kwargs)

    @functools.cached_property
    def seedsched(self) -> RunnerPart:
        """Made on first use, because RLlib's constructor already calls `make_env`."""
        return RunnerPart(self)

    def make_env(self) -> None:
        self.seedsched.make_env()

    def sample(self, **kwargs: Any) -> list[SingleAgentEpisode]:
        if self.seedsched.evaluating:
            return self.seedsched.evaluate(
                kwargs.get("num_episodes"), kwargs.get("num_timesteps"), kwargs.get("explore")
            )
        return self.seedsched.sample(functools.partial(super().sample, **kwargs))

    def apply(self, func: Callable[..., T], *args: object, **kwargs: object) -> T:
        """Raise our errors at once. RLlib would log them, wait a minute and restart the runner."""

        def guarded(*args: object, **kwargs: object) -> tuple[T | None, SeedschedError | None]:
            try:
                return func(*args, **kwargs), None
            except SeedschedError as error:
                return None, error

        result, error = super().apply(guarded, *args, **kwargs)
        if error is not None:
            raise error
        return result
