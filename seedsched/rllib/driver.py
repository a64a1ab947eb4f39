"""A job's curriculum, in the algorithm's own process: its run, rounds and evaluations.

`curriculum_callback` and `with_curriculum` both build on this. It works on any Ray.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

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
from seedsched.rllib.plan import Plan
from seedsched.rllib.runner_levels import RunnerLevels, on_runners
from seedsched.run import restore
from seedsched.run.rows import Episode, episode_rows
from seedsched.run.run import Run, end_round

# The settings that a restore would overwrite with the values that they had reached.
SCHEDULED = ("lr", "actor_lr", "critic_lr", "alpha_lr", "kl_coeff", "entropy_coeff")
_OTHER_SETTINGS = (
    *("gamma", "lambda_", "n_step", "tau", "target_network_update_freq", "training_intensity"),
    *("train_batch_size_per_learner", "minibatch_size", "num_epochs", "rollout_fragment_length"),
    *("clip_param", "vf_loss_coeff", "kl_target", "use_kl_loss", "grad_clip", "batch_mode"),
)


def fixed_settings(config: AlgorithmConfig) -> dict[str, Any]:
    """Return the settings that decide what is learned, apart from the `SCHEDULED` ones."""
    return {name: getattr(config, name) for name in _OTHER_SETTINGS if hasattr(config, name)}


def _trainer_settings(plan: Plan) -> dict[str, object]:
    """Return the hyperparameters that a run folder records."""
    config = plan.config
    names = (*SCHEDULED, "vf_clip_param")
    settings = {name: vars(config).get(name) for name in names} | fixed_settings(config)
    if plan.creator():  # the run's description of its environment has only the creator's name
        settings["env_config"] = dict(config.env_config)
    return {name: value for name, value in settings.items() if value is not None} | {
        "algorithm": config.algo_class.__name__,
        "seed": config.seed,
        "model_config": dict(config.model_config),
        "num_env_runners": config.num_env_runners,
        "num_envs_per_env_runner": config.num_envs_per_env_runner,
    }


def learner_scalars(result: ResultDict) -> dict[str, float]:
    learner = result.get("learners", {}).get("default_policy", {})
    return {f"learner/{name}": float(x) for name, x in learner.items() if isinstance(x, Real)}


def tune_trial(algorithm: Algorithm) -> TuneTrial | None:
    """Return the trial that this algorithm is; None outside Tune.

    No public name tells: `trial_id` is "default", and `logdir` is only a scratch folder.
    """
    storage = getattr(algorithm, "_storage", None)
    if storage is None:
        return None
    is_local = isinstance(storage.storage_filesystem, LocalFileSystem)
    return TuneTrial(storage.trial_dir_name, Path(storage.trial_fs_path) if is_local else None)


def default_seed(algorithm: Algorithm) -> int:
    """Return the seed of a job that was given none: 0, or under Tune one for each trial."""
    trial = tune_trial(algorithm)
    return 0 if trial is None else derive_seed("trial", trial.name) % 2**31


class Driver:
    """The `seedsched` attribute of an algorithm. It is made once the runners exist."""

    def __init__(self, algorithm: Algorithm, plan: Plan, chose_seed: bool) -> None:
        self.algorithm, self.plan = algorithm, plan
        self.trial = trial = tune_trial(algorithm)
        self.chose_seed = chose_seed  # since the user gave none
        self.last_episodes: list[Episode] = []
        self.job = Job(plan.curriculum, plan.options, trial.name if trial else None)
        self.log = JobLog(plan.options, trial)
        self.stepping = False

    @property
    def env_steps(self) -> int:
        """The training steps so far."""
        raise NotImplementedError

    def inspect_environment(self) -> None:
        """Have one runner look at the user's own environment, and settle how all will use it."""
        if not self.plan.options.inspected:
            group = self.algorithm.env_runner_group
            first = group.healthy_worker_ids()[:1] or [0]
            [reuse] = on_runners(group, RunnerLevels.inspect_environment, first).values()
            self.plan.settle(inspected=True, reuse_env=reuse)

    def bind_runners(self, indices: Iterable[int] | None = None) -> None:
        """Give each env runner its worker of the run."""
        run, options = self.job.run, self.plan.options
        self.plan.factory().describe_to(run.view)
        run.view.training.trainer = _trainer_settings(self.plan)
        group, indices = self.algorithm.env_runner_group, None if indices is None else [*indices]
        credentials, sealed = self.job.client.credentials, {}
        if token := credentials.token:  # Ray's own traffic is not encrypted
            keys = on_runners(group, lambda part: part.keys.public, indices)
            sealed = {index: KeyPair.seal(token, key) for index, key in keys.items()}

        def bind(part: RunnerLevels) -> None:
            if part.index in sealed:  # these credentials are those inside `run`, also once copied
                credentials.token = part.keys.unseal(sealed[part.index])
            part.bind(run, options)

        on_runners(group, bind, indices)

    def step(self, stock: Callable[[], ResultDict]) -> ResultDict:
        """Run one of RLlib's iterations, end the round, and log it."""
        self.job.begin_training()
        self.find_restarted_runners()
        self.log.open(self.job.run)
        self.follow_run()
        self.stepping = True
        try:
            result = self.iterate(stock)
        finally:
            self.stepping = False
        run = self.job.run
        self.last_round = end_round(run, None, self.env_steps)
        self.last_episodes = episode_rows(self.last_round, run.view.catalog)
        status, hashes = run.status(top=0), self.round_ended()
        self.log.write_round(self.last_round.iteration - 1, hashes, learner_scalars(result))
        self.log.write_evaluation(self.env_steps)
        metrics = round_metrics(self.last_round.outcomes, status, status.normalized)
        result = result | {"curriculum": metrics | {"seed": self.plan.seed}}
        return result | {"fingerprints": hashes} if hashes else result

    def find_restarted_runners(self) -> None:
        """Look after the runners that Ray restarted while RLlib was not calling them."""

    def follow_run(self) -> None:
        """Catch up with a `reconfigure`, or raise if this job cannot."""

    def iterate(self, stock: Callable[[], ResultDict]) -> ResultDict:
        """Run RLlib's own iteration."""
        raise NotImplementedError

    def round_ended(self) -> Mapping[str, str]:
        """Return the iteration's fingerprints."""
        return {}

    def run_to_restore(self, blob: bytes, version: int) -> tuple[bytes, int]:
        """Return a saved run and its seed, or raise if it is of another curriculum.

        The run gets any options of its strategy that the user or PBT changed.
        """
        tree, now = restore.read(blob), self.plan.curriculum.to_dict()
        saved = tree["config"]
        if self.chose_seed or self.trial:  # PBT hands one trial another's checkpoint
            now["seed"] = saved["seed"]
        origin = tree["catalog"]["origin"]
        if tree["catalog"]["generation"]:  # it was reconfigured, and stays so
            checkpoints.check_curriculum(saved, now, origin)
            return blob, saved["seed"]
        changes = differences(saved["strategy"], now["strategy"], "strategy")
        other_preset = preset_changed_meaning(saved["strategy"], now["strategy"], version)
        if saved["strategy"]["name"] == now["strategy"]["name"] and not other_preset:
            saved["strategy"] = now["strategy"]
            origin = tree["catalog"]["origin"] = origin and origin_of(saved)
        checkpoints.check_curriculum(saved, now, origin)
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
        if self.chose_seed:
            self.plan.use_seed(seed)

    def evaluation_setup(self) -> EvaluationSetup:
        return self.plan.evaluation_setup(self.job.run.view.refresh())

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Give held-out levels to the runners that RLlib is about to evaluate on."""
        algorithm, catalog, options = self.algorithm, self.job.run.view.refresh(), self.plan.options
        setup = self.plan.evaluation_setup(catalog)
        setup.held_out(1)  # refused here, and not in a runner's log
        self.before_evaluation()
        group, indices, local = algorithm.eval_env_runner_group, None, algorithm.env_runner
        with contextlib.ExitStack() as stack:
            if group is None and local is not None:  # RLlib then evaluates on this one
                group, indices = algorithm.env_runner_group, [0]
                stack.enter_context(local.seedsched.lent_for_evaluation())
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

    def evaluate(self, *args: Any, **kwargs: Any) -> ResultDict:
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
    """Return a subclass of both. It has no code of its own, so its pickle names just those two."""
    if issubclass(base, mixin):
        return base
    metaclass: type = type(base)
    return metaclass(base.__name__, (mixin, base), {"__module__": __package__})
