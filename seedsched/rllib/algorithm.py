"""What a curriculum adds to an RLlib algorithm: a run, and one round for each iteration."""

from __future__ import annotations

import contextlib
import statistics
import time
from typing import Any

import numpy as np
from ray.rllib.callbacks.callbacks import RLlibCallback

from seedsched.core.digest import fingerprint
from seedsched.core.sequence import derive
from seedsched.envs import engine_choice
from seedsched.errors import InvalidArgumentError
from seedsched.rllib import internals, resume, settings
from seedsched.rllib.checkpointing import Checkpointing
from seedsched.rllib.extend import extend
from seedsched.rllib.group import on_learners, on_runners
from seedsched.rllib.job import Job
from seedsched.rllib.policy import Policy
from seedsched.rllib.validate import check_config
from seedsched.run.handle import Run
from seedsched.run.rows import Episode
from seedsched.training.determinism import make_deterministic
from seedsched.training.generators import OwnGenerators

_LIVE_SCORE_SECONDS = 0.2  # between two collections of a live learner's scores


class CurriculumCallback(RLlibCallback):
    """Attaches the curriculum to an algorithm as it starts. `with_curriculum` installs it.

    No callback fires on save, so it gives the algorithm a subclass that extends its checkpoints.
    That also covers `Tuner("PPO", ...)`, which builds the stock class.
    """

    def on_algorithm_init(self, *, algorithm: Any, **kwargs: Any) -> None:
        algorithm.__class__ = extend(algorithm.__class__, CurriculumAlgorithm)
        algorithm.attach_curriculum()


class CurriculumAlgorithm(Checkpointing):
    last_episodes: list[Episode]  # those that ended in the last iteration

    def setup(self, config: Any) -> None:
        try:
            self._check_and_choose_engine()
            super().setup(config)
            self.attach_curriculum()
        except BaseException:
            self.cleanup()
            raise

    def _check_and_choose_engine(self) -> None:
        """The driver chooses for all runners, so that they agree and EnvPool is announced once."""
        if chosen := engine_choice.family(check_config(self.config)):
            settings.prefer_engine(self.config, chosen)

    def attach_curriculum(self) -> None:
        if hasattr(self, "_job"):
            return
        self._check_and_choose_engine()
        self.last_episodes, self._scores_due = [], 0.0
        self._down: set[int] = set()
        self._generators = OwnGenerators(derive(settings.seed_of(self.config), "driver"))
        if hasattr(self.local_replay_buffer, "rng"):  # RLlib leaves it unseeded
            seed = derive(settings.seed_of(self.config), "replay")
            self.local_replay_buffer.rng = np.random.default_rng(seed)
        trial = internals.trial_name(self)
        self._job = Job(
            settings.curriculum_of(self.config), settings.options_of(self.config), trial
        )
        self._bind_runners()

    @property
    def curriculum(self) -> Run:
        """The run that this algorithm's levels come from."""
        return self._job.run

    def policy(self, *, greedy: bool = False) -> Policy:
        """The current module with its preprocessing, frozen, as `load_policy` would give it."""
        if self.env_runner is None:
            raise InvalidArgumentError("this needs create_local_env_runner=True")
        if settings.is_live(self.config):  # asynchronous algorithms update remote runners alone
            self.env_runner_group.sync_weights(
                from_worker_or_learner_group=self.learner_group, inference_only=True
            )
        return self.env_runner.policy(greedy)

    def step(self) -> dict[str, Any]:
        make_deterministic(settings.options_of(self.config).threads)
        self._stepping = True
        try:
            with self._generators:
                result = super().step()
        finally:
            self._stepping = False
        self._forward_scores()
        self.last_episodes = self.curriculum.advance(episodes=True).episodes
        return result | {
            "curriculum": self._curriculum_metrics(),
            "fingerprints": self._fingerprints(),
        }

    def training_step(self) -> Any:
        result = super().training_step()
        self._check_runners()
        if settings.is_live(self.config) and time.monotonic() >= self._scores_due:
            self._forward_scores()
            self._scores_due = time.monotonic() + _LIVE_SCORE_SECONDS
        return result

    def _check_runners(self) -> None:
        """RLlib goes on without a runner that failed. Say so, or raise what stopped it."""
        group = self.env_runner_group
        down = set(range(1, group.num_remote_workers() + 1)) - set(group.healthy_worker_ids())
        for index in sorted(down - self._down):
            for failure in on_runners(group, lambda runner: runner.failure, [index]).values():
                if failure is not None:
                    raise failure
            resume.inexact(
                [f"env runner {index} failed, and its running episodes are lost"],
                settings.options_of(self.config).inexact,
                refuse_by_default=False,
            )
        self._down = down

    def restore_env_runners(self, env_runner_group: Any) -> list[int]:
        if env_runner_group is self.env_runner_group:
            self._check_runners()
        restored = super().restore_env_runners(env_runner_group)
        if restored and env_runner_group is self.env_runner_group:
            iteration = self.iteration
            self._bind_runners(restored)
            on_runners(env_runner_group, lambda runner: runner.reseed(iteration), restored)
            self._down -= set(restored)
        return restored

    def _forward_scores(self) -> None:
        for fragments in on_learners(self.learner_group, lambda learner: learner.take_fragments()):
            self.curriculum.report_scores(fragments)

    def _curriculum_metrics(self) -> dict[str, Any]:
        status, episodes = self.curriculum.status(top=0), self.last_episodes
        scores = [e.score for e in episodes if e.score is not None]
        return {
            "round": status.round,
            "episodes": len(episodes),
            "episodes_lifetime": status.episodes,
            "distinct_levels": len({e.level for e in episodes}),
            "mean_return": statistics.fmean(e.episode_return for e in episodes)
            if episodes
            else float("nan"),
            "mean_score": statistics.fmean(scores) if scores else float("nan"),
            "levels_seen": status.levels_seen,
            "coverage": status.coverage,
            "effective_levels": status.effective_levels,
            "top_probability": status.top_probability,
            "stage": status.stage,
        }

    def _fingerprints(self) -> dict[str, str]:
        parts = [
            {
                "levels": fingerprint(sorted((e.ticket, str(e.level)) for e in self.last_episodes)),
                "normalizer": fingerprint(_hashable(self.connector_states())),
                "generators": fingerprint(self._generators.state),
            },
            *on_runners(self.env_runner_group, lambda runner: runner.take_fingerprints()).values(),
            *on_learners(self.learner_group, lambda learner: learner.fingerprints()),
        ]
        names = dict.fromkeys(name for part in parts for name in part)
        return {name: fingerprint([part[name] for part in parts if name in part]) for name in names}

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            if self.eval_env_runner_group is None and self.env_runner is not None:
                stack.enter_context(self.env_runner.evaluating())
            # RLlib leaves a local evaluation runner's filters empty, and others out of date.
            if (
                not settings.is_live(self.config)
                and not self.config.evaluation_parallel_to_training
            ):
                self._merge_connectors()
            states = self.connector_states()
            engine = settings.options_of(self.config).engine

            def update(runner: Any) -> None:
                runner.use_engine(engine)
                runner.load_connector_states(states)

            on_runners(self.eval_env_runner_group, update)
            return super().evaluate(*args, **kwargs)

    def _merge_connectors(self) -> None:
        self.env_runner_group.sync_env_runner_states(
            config=self.config,
            env_to_module=self.env_to_module_connector,
            module_to_env=self.module_to_env_connector,
        )

    def cleanup(self) -> None:
        try:
            super().cleanup()
        finally:
            if hasattr(self, "_job"):
                self._job.close()


def _hashable(state: Any) -> Any:
    """A connector's state without the objects of the user's own that have no fingerprint."""
    if isinstance(state, dict):
        return {key: _hashable(value) for key, value in state.items()}
    if isinstance(state, list | tuple):
        return [_hashable(value) for value in state]
    with contextlib.suppress(InvalidArgumentError):
        return fingerprint(state)
    return None
