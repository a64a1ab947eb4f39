"""What a curriculum adds to RLlib's env runner."""

from __future__ import annotations

import contextlib
import hashlib
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
from gymnasium.vector import VectorWrapper
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger
from ray.util import log_once

from seedsched.core.digest import feed, fingerprint
from seedsched.core.sequence import derive
from seedsched.envs import engine_choice
from seedsched.errors import ConfigError, InexactError, MissingDependencyError, SeedschedError
from seedsched.rllib import internals, play, resume, settings
from seedsched.rllib.environment import RunnerEnv
from seedsched.rllib.policy import Policy
from seedsched.run.handle import Run
from seedsched.run.worker import Worker
from seedsched.training.determinism import make_deterministic
from seedsched.training.generators import OwnGenerators


class NotBoundError(ConfigError):
    """The runner has no worker yet, as after a restart."""


class CurriculumRunner(SingleAgentEnvRunner):
    def __init__(self, *, config: Any, **kwargs: Any) -> None:
        if kwargs.get("worker_index"):
            make_deterministic(1)
        # RLlib itself uses this deprecated class, and every runner would print the notice.
        log_once("RLModule(config=[RLModuleConfig object])")
        self.failure: SeedschedError | None = None
        self._worker: Worker | None = None
        self._evaluating = bool(config.in_evaluation)
        super().__init__(config=config, **kwargs)
        internals.check_runner(self)
        # RLlib's seed + index would give runs of neighbouring seeds the same streams.
        self._generators = OwnGenerators(
            derive(settings.seed_of(config), "runner", self.worker_index or 0)
        )
        self._digests = {"observations": hashlib.sha256(), "actions": hashlib.sha256()}

    def make_env(self) -> None:
        if getattr(self, "env", None) is not None:
            self.env.close()
        self.num_envs, index = self.config.num_envs_per_env_runner, self.worker_index or 0
        self._lanes = RunnerEnv(self.config, self.num_envs, index)
        self.env: Any = VectorWrapper(self._lanes)
        if self._worker is not None:  # RLlib replaces an environment that failed
            choice = settings.options_of(self.config).inexact
            resume.inexact(
                [f"runner {index}'s environment failed"], choice, refuse_by_default=False
            )
            self._lanes.bind(self._worker)
        context = EnvContext(self.config.env_config, index, num_workers=self.num_workers)
        make_callback(
            "on_environment_created",
            internals.callbacks(self),
            self.config.callbacks_on_environment_created,
            kwargs={
                "env_runner": self,
                "metrics_logger": self.metrics,
                "env": self._lanes,
                "env_context": context,
            },
        )

    def use_engine(self, engine: str | None) -> None:
        """Change to the Procgen engine that the driver chose, or that a checkpoint was made on."""
        before = settings.options_of(self.config).engine or engine_choice.family(self.engine_name())
        settings.prefer_engine(self.config, engine)
        if self.env is None:
            return
        if engine != before:
            self._worker = None
            self.make_env()
        if engine and engine_choice.family(self.engine_name()) not in (None, engine):
            raise MissingDependencyError(
                f"this job plays Procgen on {engine!r}, which env runner {self.worker_index} "
                "cannot run. Run `seedsched doctor` on its node"
            )

    def bind(self, run: Run, engine: str | None) -> None:
        """Take this runner's worker number in `run`, and start new episodes on `engine`."""
        self.failure = None
        self.use_engine(engine)
        if self.env is not None:
            self._worker = run.worker(self.worker_index or 0, self.num_envs)
            self._restart_episodes()

    def _restart_episodes(self) -> None:
        assert self._worker is not None
        self._lanes.bind(self._worker)
        internals.restart_episodes(self)

    def apply(self, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """RLlib would log our errors, wait a minute and restart the runner. Keep them instead."""

        def guarded(runner: Any, *args: Any, **kwargs: Any) -> tuple[Any, SeedschedError | None]:
            try:
                return func(runner, *args, **kwargs), None
            except SeedschedError as error:
                return None, error

        result, error = super().apply(guarded, *args, **kwargs)
        if error is not None:
            raise error
        return result

    def sample(self, **kwargs: Any) -> list[Any]:
        if self._evaluating:
            return self._evaluate(
                kwargs.get("num_episodes"), kwargs.get("num_timesteps"), kwargs.get("explore")
            )
        if self.env is None:
            return super().sample(**kwargs)
        if self._lanes.worker is None:
            raise NotBoundError(
                f"env runner {self.worker_index} has no curriculum yet. If it was not just "
                "restarted, call with_curriculum() after config.callbacks(...)"
            )
        try:
            with self._generators, self._lanes.worker.rollout():
                episodes = super().sample(**kwargs)
        except Exception as error:
            # RLlib wraps whatever an environment's step raises.
            cause = error if isinstance(error, SeedschedError) else error.__cause__
            if not isinstance(cause, SeedschedError):
                raise
            self.failure = cause
            raise cause from None
        for episode in episodes:
            feed(self._digests["observations"], episode.get_observations())
            feed(self._digests["actions"], episode.get_actions())
        return episodes

    def policy(self, greedy: bool) -> Policy:
        return Policy(self.config, self.module, self.connector_states(), greedy=greedy)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Lend a training runner to `Algorithm.evaluate()`, leaving its episodes as they are."""
        training_metrics: Any = self.metrics
        self.metrics: Any = MetricsLogger(stats_cls_lookup=self.config.stats_cls_lookup, root=False)
        self._evaluating = True
        try:
            yield
        finally:
            self._evaluating, self.metrics = False, training_metrics

    def _evaluate(self, episodes: int | None, steps: int | None, explore: bool | None) -> list[Any]:
        """This runner's share of the held-out levels. Steps are rounded up to whole episodes."""
        policy = self.policy(greedy=not (self.config.explore if explore is None else explore))
        runners, first = (self.num_workers, self.worker_index - 1) if self.worker_index else (1, 0)
        played: list[play.Played] = []

        def hook(name: str, lane: int, episode: Any) -> None:
            if self.env is not None:
                internals.episode_callback(self, name, lane, episode)

        def more(count: int) -> None:
            numbers = range(
                first + len(played) * runners, first + (len(played) + count) * runners, runners
            )
            planned = self.config.evaluation_duration if episodes else 0
            levels = play.evaluation_levels(self.config, max([planned, *(n + 1 for n in numbers)]))
            played.extend(play.play(policy, {n: levels[n] for n in numbers}, hook=hook))

        if steps is None:
            more(max(1, self.num_envs) if episodes is None else episodes)
        while sum(p.length for p in played) < (steps or 0):
            more(max(1, self.num_envs))
        samples = [p.episode for p in played]
        internals.log_episodes(self, samples)
        make_callback(
            "on_sample_end",
            internals.callbacks(self),
            self.config.callbacks_on_sample_end,
            kwargs={"env_runner": self, "metrics_logger": self.metrics, "samples": samples},
        )
        return samples

    def connector_states(self) -> tuple[Any, Any]:
        inbound, outbound = internals.pipelines(self)
        return inbound.get_state(), outbound.get_state()

    def load_connector_states(self, states: tuple[Any, Any]) -> None:
        for pipeline, state in zip(internals.pipelines(self), states, strict=True):
            pipeline.set_state(state)

    def take_fingerprints(self) -> dict[str, str]:
        """Of what was sampled since the last call."""
        digests, self._digests = self._digests, {key: hashlib.sha256() for key in self._digests}
        found = {key: digest.hexdigest() for key, digest in digests.items()}
        return found | {"generators": fingerprint(self._generators.state)}

    def engine_name(self) -> str | None:
        return None if self.env is None else self._lanes.engine

    def curriculum_state(self) -> bytes:
        state = {
            "connectors": self.connector_states(),
            "generators": self._generators.state,
            "metrics": self.metrics.get_state(),
            "steps": self.num_env_steps_sampled_lifetime,
        }
        # A live runner goes on sampling, so the scheduler's snapshot would not match its episodes.
        if self.env is not None and self._lanes.worker and not settings.is_live(self.config):
            state |= {"env": self._lanes.state_dict(), "rollout": internals.rollout_state(self)}
        return zlib.compress(cloudpickle.dumps(state), 1)

    def load_curriculum_state(self, blob: bytes) -> str | None:
        """Returns why the running episodes start anew, if they do."""
        state = cloudpickle.loads(zlib.decompress(blob))
        self.load_connector_states(state["connectors"])
        self._generators.state = state["generators"]
        self.metrics.set_state(state["metrics"])
        self.num_env_steps_sampled_lifetime = state["steps"]
        self.take_fingerprints()
        if "env" in state and self.env is not None:
            try:
                self._lanes.load_state_dict(state["env"])
            except InexactError as error:
                self._restart_episodes()
                return f"{error}, so running episodes start anew"
            internals.load_rollout_state(self, state["rollout"])
        return None

    def reseed(self, iteration: int) -> None:
        """For a runner with no saved state, which must not repeat its first iteration's draws."""
        seed = derive(settings.seed_of(self.config), "runner", self.worker_index or 0, iteration)
        self._generators = OwnGenerators(seed)
