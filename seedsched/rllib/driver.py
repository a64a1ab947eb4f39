"""A job's curriculum, in the algorithm's own process: its run, rounds and evaluations.

`curriculum_callback` and `with_curriculum` both build on this module, which works on any Ray.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Real
from pathlib import Path

from pyarrow.fs import LocalFileSystem
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.utils.typing import ResultDict

from seedsched.core import snapshot
from seedsched.core.config import origin_of
from seedsched.core.hashing import derive_seed
from seedsched.core.validation import differences
from seedsched.daemon.encryption import KeyPair
from seedsched.errors import SnapshotError
from seedsched.evaluation.setup import EvaluationSetup
from seedsched.logs import checkpoints
from seedsched.logs.sinks import round_metrics
from seedsched.migrations.checkpoints import preset_changed_meaning
from seedsched.rllib.job import Job, TuneTrial
from seedsched.rllib.job_log import JobLog
from seedsched.rllib.plan import SEED_LIMIT, Plan
from seedsched.rllib.runner_levels import RunnerLevels, on_runners
from seedsched.run import restore
from seedsched.run.rows import Episode, episode_rows
from seedsched.run.run import Run, end_round

# The settings whose values may change in training, so a restore would overwrite them.
SCHEDULED = ("lr", "actor_lr", "critic_lr", "alpha_lr", "kl_coeff", "entropy_coeff")
_OTHER_SETTINGS = (
    *("gamma", "lambda_", "n_step", "tau", "target_network_update_freq", "training_intensity"),
    *("train_batch_size_per_learner", "minibatch_size", "num_epochs", "rollout_fragment_length"),
    *("clip_param", "vf_loss_coeff", "kl_target", "use_kl_loss", "grad_clip", "batch_mode"),
)


def fixed_settings(config: AlgorithmConfig) -> dict[str, object]:
    """Return the settings that decide what is learned, apart from those in `SCHEDULED`."""
    return {name: getattr(config, name) for name in _OTHER_SETTINGS if hasattr(config, name)}


def _trainer_settings(plan: Plan) -> dict[str, object]:
    """Return the hyperparameters that a run folder records."""
    config = plan.config
    names = (*SCHEDULED, "vf_clip_param")
    settings = {name: vars(config).get(name) for name in names} | fixed_settings(config)
    if plan.creator():  # the run's description of its environment has only the creator's name
        settings["env_config"] = dict(config.env_config)
    given = {name: value for name, value in settings.items() if value is not None}
    return given | {
        "algorithm": config.algo_class.__name__,
        "seed": config.seed,
        "model_config": dict(config.model_config),
        "num_env_runners": config.num_env_runners,
        "num_envs_per_env_runner": config.num_envs_per_env_runner,
    }


def learner_scalars(result: ResultDict) -> dict[str, float]:
    """Return the learner's losses and other numbers from an iteration's result."""
    metrics = result.get("learners", {}).get("default_policy", {})
    return {
        f"learner/{name}": float(value)
        for name, value in metrics.items()
        if isinstance(value, Real)
    }


def tune_trial(algorithm: Algorithm) -> TuneTrial | None:
    """Return the Tune trial that this algorithm runs as, or None outside Tune.

    No public attribute helps: `trial_id` is "default", and `logdir` is only a scratch folder.
    """
    storage = getattr(algorithm, "_storage", None)
    if storage is None:
        return None
    is_local = isinstance(storage.storage_filesystem, LocalFileSystem)
    return TuneTrial(storage.trial_dir_name, Path(storage.trial_fs_path) if is_local else None)


def default_seed(algorithm: Algorithm) -> int:
    """Return the seed of an unseeded job: 0, or under Tune a different seed for each trial."""
    trial = tune_trial(algorithm)
    return 0 if trial is None else derive_seed("trial", trial.name) % SEED_LIMIT


class Driver:
    """The `seedsched` attribute of an algorithm. It is made once the runners exist."""

    def __init__(self, algorithm: Algorithm, plan: Plan, seed_is_default: bool) -> None:
        self.algorithm = algorithm
        self.plan = plan
        self.trial = trial = tune_trial(algorithm)
        # If the user gave no seed, a restore takes over the checkpoint's seed.
        self.seed_is_default = seed_is_default
        self.last_episodes: list[Episode] = []
        self.job = Job(plan.curriculum, plan.options, trial.name if trial else None)
        self.log = JobLog(plan.options, trial)
        self.stepping = False  # whether an iteration is under way

    @property
    def env_steps(self) -> int:
        """The training steps so far."""
        raise NotImplementedError

    def inspect_environment(self) -> None:
        """Have one runner check the user's environment, and decide whether all runners reuse it."""
        if not self.plan.options.inspected:
            group = self.algorithm.env_runner_group
            remote_runners = group.healthy_worker_ids()
            inspector = remote_runners[0] if remote_runners else 0
            [reuse] = on_runners(group, RunnerLevels.inspect_environment, [inspector]).values()
            self.plan.set_options(inspected=True, reuse_env=reuse)

    def bind_runners(self, indices: Iterable[int] | None = None) -> None:
        """Give each env runner its worker of the run."""
        run = self.job.run
        options = self.plan.options
        self.plan.factory().describe_to(run.view)
        run.view.training.trainer = _trainer_settings(self.plan)
        group = self.algorithm.env_runner_group
        if indices is not None:
            indices = list(indices)
        credentials = self.job.client.credentials
        token = credentials.token
        sealed = {}
        if token:  # Ray's own traffic is not encrypted, so seal the token for each runner
            keys = on_runners(group, lambda part: part.keys.public, indices)
            sealed = {index: KeyPair.seal(token, key) for index, key in keys.items()}

        def bind(part: RunnerLevels) -> None:
            if part.index in sealed:
                # `run` holds this very object, also in a remote runner: both are in one pickle.
                credentials.token = part.keys.unseal(sealed[part.index])
            part.bind(run, options)

        on_runners(group, bind, indices)

    def step(self, rllib_step: Callable[[], ResultDict]) -> ResultDict:
        """Run one of RLlib's iterations, end the round, and log it."""
        self.job.begin_training()
        self.find_restarted_runners()
        self.log.open(self.job.run)
        self.follow_run()
        self.stepping = True
        try:
            result = self.iterate(rllib_step)
        finally:
            self.stepping = False
        run = self.job.run
        self.last_round = end_round(run, None, self.env_steps)
        self.last_episodes = episode_rows(self.last_round, run.view.catalog)
        status = run.status(top=0)
        fingerprints = self.round_ended()
        self.log.write_round(self.last_round.iteration - 1, fingerprints, learner_scalars(result))
        self.log.write_evaluation(self.env_steps)
        metrics = round_metrics(self.last_round.outcomes, status, status.normalized)
        result = result | {"curriculum": metrics | {"seed": self.plan.seed}}
        if fingerprints:
            result["fingerprints"] = fingerprints
        return result

    def find_restarted_runners(self) -> None:
        """Set up the runners that Ray restarted while RLlib was not calling them."""

    def follow_run(self) -> None:
        """Catch up with a `reconfigure`, or raise if this job cannot."""

    def iterate(self, rllib_step: Callable[[], ResultDict]) -> ResultDict:
        """Run RLlib's own iteration."""
        raise NotImplementedError

    def round_ended(self) -> Mapping[str, str]:
        """Return the iteration's fingerprints."""
        return {}

    def run_to_restore(self, blob: bytes, version: int) -> tuple[bytes, int]:
        """Return a saved run's snapshot and seed, or raise if the run is of another curriculum.

        The snapshot gets any strategy options that the user or population-based training changed.
        """
        tree = restore.read(blob)
        saved = tree["config"]
        current = self.plan.curriculum.to_dict()
        if self.seed_is_default or self.trial:  # a trial may be given another trial's checkpoint
            current["seed"] = saved["seed"]
        catalog = tree["catalog"]
        if catalog["generation"] > 0:  # the run was reconfigured, and keeps its new config
            checkpoints.check_curriculum(saved, current, catalog["origin"])
            return blob, saved["seed"]
        changes = differences(saved["strategy"], current["strategy"], "strategy")
        other_preset = preset_changed_meaning(saved["strategy"], current["strategy"], version)
        if saved["strategy"]["name"] == current["strategy"]["name"] and not other_preset:
            saved["strategy"] = current["strategy"]
            if catalog["origin"]:
                catalog["origin"] = origin_of(saved)
        checkpoints.check_curriculum(saved, current, catalog["origin"])
        if not changes:
            return blob, saved["seed"]
        blob = snapshot.encode(tree)
        try:
            restore.load(blob)
        except SnapshotError:
            raise SnapshotError(
                f"the strategy's saved state does not fit its new options ({'; '.join(changes)}). "
                "Restore those options, or start a new run"
            ) from None
        if self.trial is None:
            checkpoints.refuse_or_warn(changes, self.plan.options.inexact, refuse_by_default=False)
        return blob, saved["seed"]

    def restore_run(self, blob: bytes, seed: int) -> None:
        """Go on from what `run_to_restore` returned. The run folder follows at the next step."""
        self.log.close()
        self.job.restore(blob)
        if self.seed_is_default:
            self.plan.use_seed(seed)

    def evaluation_setup(self) -> EvaluationSetup:
        return self.plan.evaluation_setup(self.job.run.view.refresh())

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Give held-out levels to the runners that RLlib is about to evaluate on."""
        algorithm = self.algorithm
        catalog = self.job.run.view.refresh()
        options = self.plan.options
        setup = self.plan.evaluation_setup(catalog)
        setup.held_out(1)  # if no level is held out, raise here, and not in a runner's log
        self.before_evaluation()
        group = algorithm.eval_env_runner_group
        indices = None
        with contextlib.ExitStack() as stack:
            if group is None and algorithm.env_runner is not None:
                # With no evaluation runners, RLlib evaluates on the local training runner.
                group = algorithm.env_runner_group
                indices = [0]
                stack.enter_context(algorithm.env_runner.seedsched.lent_for_evaluation())
            on_runners(group, lambda part: part.begin_evaluation(catalog, options), indices)
            yield
            by_runner = on_runners(group, lambda part: part.take_played(), indices)
        played = [episode for episodes in by_runner.values() for episode in episodes]
        self.log.keep_evaluation(played, setup, algorithm.config)
        if not self.stepping:
            self.log.write_evaluation(self.env_steps)

    def before_evaluation(self) -> None:
        """Bring the evaluation runners up to date."""

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self.job.close)
            self.log.close()


class DrivenAlgorithm(Algorithm):
    """Overrides the public methods for which RLlib has no callback, or calls them too late."""

    seedsched: Driver

    @property
    def curriculum(self) -> Run:
        """The run that this algorithm's levels come from."""
        return self.seedsched.job.run

    @property
    def last_episodes(self) -> list[Episode]:
        """The episodes that ended in the last iteration."""
        return self.seedsched.last_episodes

    def step(self) -> ResultDict:
        # So that every callback's `on_train_result` finds the round ended, whatever their order.
        return self.seedsched.step(super().step)

    def evaluate(self, *args: object, **kwargs: object) -> ResultDict:
        with self.seedsched.evaluating():
            return super().evaluate(*args, **kwargs)

    def cleanup(self) -> None:
        try:
            super().cleanup()
        finally:
            if hasattr(self, "seedsched"):
                self.seedsched.close()


@functools.cache
def extend(base: type, mixin: type) -> type:
    """Return a subclass of both. It has no code, so its pickle names only the two bases."""
    if issubclass(base, mixin):
        return base
    metaclass: type = type(base)
    return metaclass(base.__name__, (mixin, base), {"__module__": __package__})
