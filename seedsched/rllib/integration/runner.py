"""What a curriculum adds to each env runner: its environment, its samples and their state."""

from __future__ import annotations

import contextlib
import hashlib
import zlib
from collections.abc import Callable, Iterator

import cloudpickle
from gymnasium.vector import VectorWrapper
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from seedsched.core.catalog import Catalog
from seedsched.core.digest import feed, fingerprint
from seedsched.core.sequence import derive
from seedsched.envs.engines import registry
from seedsched.errors import ConfigError, InexactError, MissingDependencyError, SeedschedError
from seedsched.experiments import resume
from seedsched.experiments.play import play
from seedsched.repro.generators import OwnGenerators
from seedsched.rllib import internals
from seedsched.rllib.integration.environment import RunnerEnv
from seedsched.rllib.integration.plan import Plan
from seedsched.rllib.integration.policy import ConnectorStates, Policy
from seedsched.rllib.integration.shortcuts import shortcuts
from seedsched.run.handle import Run
from seedsched.run.worker import Worker
from seedsched.transport.encryption import KeyPair


class NotBoundError(ConfigError):
    """The runner has no worker yet, as after a restart."""


class RunnerPart:
    """The `seedsched` attribute of an env runner."""

    def __init__(self, runner: SingleAgentEnvRunner) -> None:
        self.runner, self.plan = runner, Plan(runner.config)
        self.index: int = runner.worker_index or 0
        self.evaluating = bool(runner.config.in_evaluation)
        self.failure: SeedschedError | None = None  # what stopped the last sample, for the driver
        self.catalog: Catalog | None = None  # the run's, which tells an evaluation what is held out
        self.keys = KeyPair()  # through which the driver hands it the daemon's token
        self._env: RunnerEnv | None = None  # RLlib's local runner often has none
        self._worker: Worker | None = None
        # RLlib's seed + index would give runs of neighbouring seeds the same streams.
        self._generators = OwnGenerators(derive(self.plan.seed, "runner", self.index))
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
            resume.inexact([reason], self.plan.options.inexact, refuse_by_default=False)
            self._env.bind(self._worker)
        context = EnvContext(runner.config.env_config, self.index, num_workers=runner.num_workers)
        self._call_back("on_environment_created", env=self._env, env_context=context)

    def _call_back(self, name: str, **arguments: object) -> None:
        make_callback(
            name,
            internals.callbacks(self.runner),
            getattr(self.runner.config, f"callbacks_{name}"),
            kwargs={"env_runner": self.runner, "metrics_logger": self.runner.metrics, **arguments},
        )

    def engine_name(self) -> str | None:
        return None if self._env is None else self._env.engine

    def use_engine(self, engine: str | None) -> None:
        """Change to the Procgen engine that the driver chose, or that a checkpoint was made on."""
        before = self.plan.options.engine or registry.family(self.engine_name())
        self.plan.prefer_engine(engine)
        if self._env is None:
            return
        if engine != before:
            self._worker = None
            self.runner.make_env()
        if engine and registry.family(self.engine_name()) not in (None, engine):
            raise MissingDependencyError(
                f"this job plays Procgen on {engine!r}, which env runner {self.index} "
                "cannot run. Run `seedsched doctor` on its node"
            )

    def bind(self, run: Run, engine: str | None) -> None:
        """Take this runner's worker number in `run`, and start new episodes on `engine`."""
        self.failure = None
        self.use_engine(engine)
        if self._env is not None:
            self._worker = run.worker(self.index, self._env.num_envs)
            self._restart_episodes()

    def _restart_episodes(self) -> None:
        assert self._env is not None and self._worker is not None
        self._env.bind(self._worker)
        internals.restart_episodes(self.runner)

    def sample(self, stock: Callable[[], list[SingleAgentEpisode]]) -> list[SingleAgentEpisode]:
        """Run RLlib's own sampling as one rollout of the worker."""
        if self._env is None:
            return stock()
        if self._worker is None:
            raise NotBoundError(
                f"env runner {self.index} has no curriculum yet. If it was not just "
                "restarted, call with_curriculum() after config.callbacks(...)"
            )
        try:
            with self._generators, self._worker.rollout(), shortcuts(self.runner):
                episodes = stock()
        except Exception as error:
            # RLlib wraps whatever an environment's step raises.
            cause = error if isinstance(error, SeedschedError) else error.__cause__
            if not isinstance(cause, SeedschedError):
                raise
            self.failure = cause
            raise cause from None
        internals.forget_past_frames(self.runner)
        for episode in episodes:
            feed(self._digests["observations"], episode.get_observations())
            feed(self._digests["actions"], episode.get_actions())
        return episodes

    def policy(self, greedy: bool) -> Policy:
        return Policy(self.plan.config, self.runner.module, self.connector_states(), greedy=greedy)

    @contextlib.contextmanager
    def lent_for_evaluation(self, catalog: Catalog) -> Iterator[None]:
        """Lend a training runner to `Algorithm.evaluate()`, leaving its episodes as they are."""
        runner, training_metrics = self.runner, self.runner.metrics
        runner.metrics = MetricsLogger(stats_cls_lookup=runner.config.stats_cls_lookup, root=False)
        self.evaluating, self.catalog = True, catalog
        try:
            yield
        finally:
            self.evaluating, runner.metrics = False, training_metrics

    def evaluate(
        self, episodes: int | None, steps: int | None, explore: bool | None
    ) -> list[SingleAgentEpisode]:
        """Play this runner's share of the held-out levels. Steps round up to whole episodes."""
        runner, config = self.runner, self.runner.config
        policy = self.policy(greedy=not (config.explore if explore is None else explore))
        player, arena = policy.player(self._episode_callback), self.plan.arena(self.catalog)
        stride, first = (runner.num_workers, self.index - 1) if self.index else (1, 0)
        samples: list[SingleAgentEpisode] = []

        def play_more(count: int) -> None:
            numbers = [first + (len(samples) + i) * stride for i in range(count)]
            planned = config.evaluation_duration if episodes else 0
            levels = arena.held_out(max([planned, *(n + 1 for n in numbers)]))
            play(player, arena.recipe, {n: levels[n] for n in numbers})
            samples.extend(player.finished[n] for n in numbers)

        if steps is None:
            play_more(max(1, runner.num_envs) if episodes is None else episodes)
        while sum(map(len, samples)) < (steps or 0):
            play_more(max(1, runner.num_envs))
        internals.log_episodes(runner, samples)
        self._call_back("on_sample_end", samples=samples)
        return samples

    def _episode_callback(self, name: str, lane: int, episode: SingleAgentEpisode) -> None:
        if self._env is not None:
            internals.episode_callback(self.runner, name, lane, episode)

    def connector_states(self) -> ConnectorStates:
        inbound, outbound = internals.pipelines(self.runner)
        return inbound.get_state(), outbound.get_state()

    def load_connector_states(self, states: ConnectorStates) -> None:
        for pipeline, state in zip(internals.pipelines(self.runner), states, strict=True):
            pipeline.set_state(state)

    def take_fingerprints(self) -> dict[str, str]:
        """Return the fingerprints of what was sampled since the last call."""
        digests, self._digests = self._digests, {key: hashlib.sha256() for key in self._digests}
        found = {key: digest.hexdigest() for key, digest in digests.items()}
        return found | {"generators": fingerprint(self._generators.state)}

    def save(self) -> bytes:
        """All that this runner needs to go on exactly, pickled before it samples again."""
        state = {
            "connectors": self.connector_states(),
            "generators": self._generators.state,
            "metrics": self.runner.metrics.get_state(),
            "steps": self.runner.num_env_steps_sampled_lifetime,
        }
        # A live runner goes on sampling, so the scheduler's snapshot would not match its episodes.
        if self._env is not None and self._worker and not self.plan.live:
            state["env"] = self._env.state_dict()
            state["rollout"] = internals.rollout_state(self.runner)
        return zlib.compress(cloudpickle.dumps(state), 1)

    def check(self, saved: bytes) -> str | None:
        """Return why the episodes of a `save()` could not go on exactly, and change nothing."""
        state = cloudpickle.loads(zlib.decompress(saved))
        if "env" not in state or self._env is None or state["env"]["engine"] != self._env.engine:
            return None
        try:
            with self._env._loading(state["env"], None, run_is_loaded=False):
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
        self.take_fingerprints()
        if "env" in state and self._env is not None:
            try:
                self._env.load_state_dict(state["env"])
            except InexactError as error:
                self._restart_episodes()
                return f"{error.reason}, so running episodes start anew"
            internals.load_rollout_state(self.runner, state["rollout"])
        return None

    def start_from(self, seed: int) -> None:
        """Be as a runner that was built with this seed."""
        self.plan.use_seed(seed)
        # A recurrent critic keeps its first weights here: RLlib never sends it the learner's.
        with OwnGenerators(internals.runner_seed(self.runner, self.plan.config.seed)):
            self.runner.make_module()
        self._generators = OwnGenerators(derive(self.plan.seed, "runner", self.index))

    def reseed(self, iteration: int) -> None:
        """Give a runner with no saved state new generators, so it does not repeat its draws."""
        self._generators = OwnGenerators(derive(self.plan.seed, "runner", self.index, iteration))
