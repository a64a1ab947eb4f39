"""What a curriculum adds to an algorithm: a run, and one round of it for each iteration."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.connectors.connector_pipeline_v2 import ConnectorPipelineV2
from ray.rllib.utils.typing import ResultDict

from seedsched.core.digest import fingerprint
from seedsched.core.sequence import derive
from seedsched.envs.engines.procgen_files import places, wheels
from seedsched.errors import InvalidArgumentError
from seedsched.experiments import resume
from seedsched.experiments.arena import Arena
from seedsched.experiments.metrics import round_metrics
from seedsched.repro.determinism import describe_system, make_deterministic
from seedsched.repro.generators import OwnGenerators
from seedsched.rllib import internals
from seedsched.rllib.integration import tuning
from seedsched.rllib.integration.group import on_learners, on_runners
from seedsched.rllib.integration.job import Job
from seedsched.rllib.integration.plan import Plan
from seedsched.rllib.integration.policy import ConnectorStates, Policy
from seedsched.rllib.integration.runner import RunnerPart
from seedsched.rllib.integration.validate import check_plan
from seedsched.run.rows import Episode
from seedsched.scoring import unfinished
from seedsched.transport.encryption import KeyPair

_LIVE_SCORE_SECONDS = 0.2  # between two collections of a live learner's scores


class DriverPart:
    """The `seedsched` attribute of an algorithm. It is made once the runners and learners exist."""

    def __init__(self, algorithm: Algorithm, plan: Plan) -> None:
        self.algorithm, self.plan = algorithm, plan
        self.last_episodes: list[Episode] = []
        self.trial_name = internals.trial_name(algorithm)
        self.chose_seed = tuning.is_unseeded(plan.config)
        if plan.config.seed is None:
            self._seed_parts()
        self.generators = OwnGenerators(derive(plan.seed, "driver"))
        self.stepping = False
        self.cut_short = False  # whether the last iteration raised
        self._scores_due = 0.0
        self._down: set[int] = set()  # the runners that are known to have failed
        self.runners_lost = 0
        if hasattr(algorithm.local_replay_buffer, "rng"):  # RLlib leaves it unseeded
            algorithm.local_replay_buffer.rng = np.random.default_rng(derive(plan.seed, "replay"))
        self.job = Job(plan.curriculum, plan.options, self.trial_name)
        self._followed = (self.job.run._link.epoch, 0)  # the catalog's generation, in that epoch

    def follow_run(self) -> None:
        """Have the learners compute what the run's strategy now needs, after a `reconfigure`."""
        link, before = self.job.run._link, self._followed
        now = (link.epoch, link.synced().generation)
        if now != before and (now[1] or before[1]):
            curriculum = self.job.run.config
            check_plan(self.plan.following(curriculum))
            strategy, options = curriculum.strategy, curriculum.strategy.parsed()
            needs = strategy.learner_score(), options.replays_only(), options.scores_unfinished()
            on_learners(self.algorithm.learner_group, lambda part: part.use_score(*needs))
        self._followed = now

    def _seed_parts(self) -> None:
        """Start again from a seed. Under Tune, RLlib builds everything before seedsched runs."""
        algorithm = self.algorithm
        seed = self.plan.config.curriculum.get("seed", tuning.trial_seed(self.trial_name))
        self.plan.use_seed(seed)
        on_learners(algorithm.learner_group, lambda part: part.start_from(seed))
        for group in filter(None, (algorithm.env_runner_group, algorithm.eval_env_runner_group)):
            on_runners(group, lambda part: part.start_from(seed))
            group.sync_weights(
                from_worker_or_learner_group=algorithm.learner_group, inference_only=True
            )

    @property
    def env_steps(self) -> int:
        path = ("env_runners", "num_env_steps_sampled_lifetime")
        return int(self.algorithm.metrics.peek(path, default=0))

    def bind_runners(self, indices: Iterable[int] | None = None) -> None:
        """Give each env runner its worker of the run."""
        run, engine = self.job.run, self.plan.options.engine
        self.plan.recipe().describe_to(run)
        group, indices = self.algorithm.env_runner_group, None if indices is None else [*indices]
        credentials, sealed = self.job.client._credentials, {}
        if token := credentials.token:  # Ray's own traffic is not encrypted
            keys = on_runners(group, lambda part: part.keys.public, indices)
            sealed = {index: KeyPair.seal(token, key) for index, key in keys.items()}

        def bind(part: RunnerPart) -> None:
            if part.index in sealed:  # these credentials are those inside `run`, also once copied
                credentials.token = part.keys.unseal(sealed[part.index])
            part.bind(run, engine)

        on_runners(group, bind, indices)

    def step(self, stock: Callable[[], ResultDict]) -> ResultDict:
        """Run one of RLlib's iterations, and end the round."""
        make_deterministic(self.plan.options.threads)
        self.job.begin_training()
        self.follow_run()
        self.stepping = self.cut_short = True
        try:
            with self.generators:
                result = stock()
        finally:
            self.stepping = False
        self._forward_scores()
        self.last_episodes = self.job.run.advance(episodes=True).episodes
        self.cut_short = False
        return result | {
            "curriculum": round_metrics(self.job.run.status(top=0), self.last_episodes)
            | {"seed": self.plan.seed},
            "fingerprints": self._fingerprints(),
        }

    def after_training_step(self) -> None:
        self.check_runners()
        if self.plan.live and time.monotonic() >= self._scores_due:
            self._forward_scores()
            self._scores_due = time.monotonic() + _LIVE_SCORE_SECONDS

    def _forward_scores(self) -> None:
        learners = self.algorithm.learner_group
        for fragments, parts in on_learners(learners, lambda part: part.take_scores()):
            self.job.run.report_scores(fragments)
            unfinished.report(self.job.run, parts)

    def check_runners(self) -> None:
        """RLlib goes on without a runner that failed. Say so, or raise what stopped it."""
        group = self.algorithm.env_runner_group
        down = set(range(1, group.num_remote_workers() + 1)) - set(group.healthy_worker_ids())
        for index in sorted(down - self._down):
            for failure in on_runners(group, lambda part: part.failure, [index]).values():
                if failure is not None:
                    raise failure
            self.runners_lost += 1
            reason = f"env runner {index} failed, and its running episodes are lost"
            resume.inexact([reason], self.plan.options.inexact, refuse_by_default=False)
        self._down = down

    def welcome_back(self, restored: list[int]) -> None:
        """Let the env runners that RLlib restarted play again."""
        iteration = self.algorithm.iteration
        self.bind_runners(restored)
        on_runners(self.algorithm.env_runner_group, lambda part: part.reseed(iteration), restored)
        self._down -= set(restored)

    def pipelines(self) -> tuple[ConnectorPipelineV2, ConnectorPipelineV2]:
        """The driver's env-to-module and module-to-env connectors."""
        algorithm = self.algorithm
        if algorithm.env_runner is not None:
            return internals.pipelines(algorithm.env_runner)
        return algorithm.env_to_module_connector, algorithm.module_to_env_connector

    def connector_states(self) -> ConnectorStates:
        """The state of the preprocessing, merged over all runners."""
        inbound, outbound = self.pipelines()
        return inbound.get_state(), outbound.get_state()

    def _fingerprints(self) -> dict[str, str]:
        runners, learners = self.algorithm.env_runner_group, self.algorithm.learner_group
        parts = [
            {
                "levels": fingerprint(sorted((e.ticket, str(e.level)) for e in self.last_episodes)),
                "normalizer": fingerprint(_hashable(self.connector_states())),
                "generators": fingerprint(self.generators.state),
            },
            *on_runners(runners, lambda part: part.take_fingerprints()).values(),
            *on_learners(learners, lambda part: part.fingerprints()),
        ]
        names = dict.fromkeys(name for part in parts for name in part)
        return {name: fingerprint([part[name] for part in parts if name in part]) for name in names}

    def system(self, engine: str | None) -> dict[str, Any]:
        """The learner's versions, hardware and numerical settings, for a job on `engine`."""
        facts = on_learners(self.algorithm.learner_group, lambda _: describe_system())[0]
        if self.plan.plays_procgen and engine != "envpool" and places.find():
            facts.setdefault("procgen", wheels.VERSION)  # a fetched library is in no package
        return facts

    def policy(self, greedy: bool) -> Policy:
        algorithm = self.algorithm
        if algorithm.env_runner is None:
            raise InvalidArgumentError("this needs create_local_env_runner=True")
        if self.plan.live:  # asynchronous algorithms update remote runners alone
            algorithm.env_runner_group.sync_weights(
                from_worker_or_learner_group=algorithm.learner_group, inference_only=True
            )
        policy = algorithm.env_runner.seedsched.policy(greedy)
        policy.arena = self.arena()
        return policy

    def arena(self) -> Arena:
        return self.plan.arena(self.job.run._link.synced())

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Prepare the runners that RLlib is about to evaluate on."""
        algorithm, catalog = self.algorithm, self.job.run._link.synced()
        self.plan.arena(catalog).held_out(1)  # refused here, and not in a runner's log
        with contextlib.ExitStack() as stack:
            if algorithm.eval_env_runner_group is None and algorithm.env_runner is not None:
                stack.enter_context(algorithm.env_runner.seedsched.lent_for_evaluation(catalog))
            # RLlib leaves a local evaluation runner's filters empty, and others out of date.
            if not self.plan.live and not algorithm.config.evaluation_parallel_to_training:
                algorithm.env_runner_group.sync_env_runner_states(
                    config=algorithm.config,
                    env_to_module=algorithm.env_to_module_connector,
                    module_to_env=algorithm.module_to_env_connector,
                )
            states, engine = self.connector_states(), self.plan.options.engine

            def update(part: RunnerPart) -> None:
                part.catalog = catalog
                part.use_engine(engine)
                part.load_connector_states(states)

            on_runners(algorithm.eval_env_runner_group, update)
            yield


def _hashable(state: object) -> object:
    """A connector's state, less the user's own objects that have no fingerprint."""
    if isinstance(state, dict):
        return {key: _hashable(value) for key, value in state.items()}
    if isinstance(state, list | tuple):
        return [_hashable(value) for value in state]
    with contextlib.suppress(InvalidArgumentError):
        return fingerprint(state)
    return None
