"""The loops behind `seedsched train` and `seedsched compare`, and the config that they build."""

from __future__ import annotations

import contextlib
import math
import secrets
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ray import tune
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.registry import ALGORITHMS
from ray.rllib.utils.typing import ResultDict
from ray.tune import PlacementGroupFactory
from ray.tune.experiment import Trial as RayTrial

from seedsched import tokens
from seedsched.config.config import BOOKKEEPING, ConfigFile, SweepConfig
from seedsched.config.imports import NamedFunction, packed_classes
from seedsched.core.hashing import derive_seed
from seedsched.core.levels import HELD_OUT_START, Level, Task
from seedsched.core.limits import MAX_NAME_LENGTH
from seedsched.core.validation import differences
from seedsched.daemon import access
from seedsched.daemon.client import Client
from seedsched.envs.factory import EnvFactory
from seedsched.envs.lanes import declared_metrics
from seedsched.errors import ConfigError, RunExistsError, SeedschedError, SeedschedWarning, suggest
from seedsched.evaluation.loop import Player, evaluate_player, play
from seedsched.evaluation.results import Evaluation, Played, PlayOptions
from seedsched.experiments.trials import ComparedRun
from seedsched.logs import checkpoints
from seedsched.logs.folder_sink import FolderSink
from seedsched.logs.log_writer import LogWriter
from seedsched.logs.run_folder import TENSORBOARD, RunFolder
from seedsched.logs.run_log import check_held_out
from seedsched.logs.settings import settings_of_job
from seedsched.logs.sinks import Position, TensorBoardSink
from seedsched.processes import keep_freed_memory, usable_cores
from seedsched.rllib import obsolete_keys, ray_internals
from seedsched.rllib.checkpoints import start_from
from seedsched.rllib.curriculum import with_curriculum
from seedsched.rllib.driver import learner_scalars
from seedsched.rllib.gpus import check_gpus
from seedsched.rllib.learner import on_learners
from seedsched.rllib.local_ray import cluster_address, quiet_rllib, ray_session
from seedsched.rllib.paper_ppo import PaperPPOLearner
from seedsched.rllib.plan import Plan
from seedsched.rllib.validation import check_network, check_plan, check_settings
from seedsched.run.run import Run

# RLlib's other algorithms learn from stored data, or have an env runner of their own.
_ALGORITHMS = {name.lower(): name for name in ("PPO", "PaperPPO", "APPO", "IMPALA", "DQN", "SAC")}


@dataclass(frozen=True)
class IterationResult:
    iteration: int
    env_steps: int
    metrics: dict[str, float]
    evaluation: Evaluation | None


class TrainingJob:
    """Checks everything that can be checked on creation; `running()` then starts the processes."""

    def __init__(
        self,
        file: ConfigFile,
        out: Path,
        *,
        resume: bool = False,
        address: str | None = None,
        start_from: Path | None = None,
    ) -> None:
        if file.train.iterations is None and file.train.total_steps is None:
            raise ConfigError("say how long to train: set train.iterations, or pass --iterations")
        self.file = file
        self.folder = RunFolder(out)
        self._address = address
        self._resume = resume
        label = "".join(filter(str.isprintable, out.resolve().name))
        suffix = f"-{secrets.token_hex(3)}"
        self.run_name = label[: MAX_NAME_LENGTH - len(suffix)] + suffix
        self.checkpoint: Path | None = None
        self._engine: str | None = None
        self._evaluation_changed = False
        # `Evaluation.look_alikes`, by the catalog's generation. To count them builds every level.
        self._look_alikes: dict[int, int | None] = {}
        self.start_from = start_from
        self._read_folder()
        if self.start_from is not None and self.checkpoint is None:
            self.start_from = checkpoints.locate(self.start_from).absolute()
            checkpoints.read_manifest(self.start_from)
        self.config = build_config(self.file, self._engine, address, self.run_name)

    def _read_folder(self) -> None:
        """Raise unless this job may use the folder. Take over what a run in the folder recorded."""
        if not self.folder.holds_run():
            if self._resume and self.start_from is None:
                with contextlib.suppress(
                    SeedschedError
                ):  # a job may have failed in its first round
                    self._keep_start(self.folder.record())
            return
        if not self._resume:
            raise RunExistsError(
                f"{self.folder.path} already holds a run. Pass --resume to continue it, "
                "or choose another --out"
            )
        record = self.folder.record()
        if record.get("own_script"):
            raise RunExistsError(f"{self.folder.path} is a script's own log; choose another --out")
        before = ConfigFile.from_dict(record["config"]).to_dict()
        self._keep_settings(before["train"]["config"])
        now = self.file.to_dict()
        now["train"]["config"] = access.redacted(now["train"]["config"])  # as the record's is
        checkpoints.check_curriculum(
            before["curriculum"], now["curriculum"], record.get("origin", "")
        )
        self._evaluation_changed = before["train"]["evaluation"] != now["train"]["evaluation"]
        old = {key: value for key, value in before["train"].items() if key not in BOOKKEEPING}
        new = {key: value for key, value in now["train"].items() if key not in BOOKKEEPING}
        changes = [f"the config changed ({change})" for change in differences(old, new, "train")]
        checkpoints.refuse_or_warn(changes, self.file.train.inexact, refuse_by_default=True)
        self._keep_start(record)
        # A copy takes another name: on a shared daemon, the original may still be training.
        if record["place"] == self.folder.place():
            self.run_name = record["run_name"]
        by_iteration = checkpoints.in_folder(self.folder.path)
        if by_iteration:
            self.checkpoint = by_iteration[max(by_iteration)]
            self._engine = checkpoints.read_manifest(self.checkpoint)["procgen_engine"]

    def _keep_settings(self, stored: dict[str, Any]) -> None:
        """Keep the run's RLlib settings that the file leaves out, unless `inexact` is "allow"."""
        train = self.file.train
        defaults = _defaults(train.algorithm)
        kept = {
            key: value
            for key, value in stored.items()
            if key not in train.config
            and not obsolete_keys.advice(key, defaults)
            and tokens.HIDDEN not in str(value)
        }
        if kept and train.inexact != "allow":
            listed = ", ".join(f"{key}: {value}" for key, value in kept.items())
            message = f"the run goes on with {listed}, which train.config leaves out"
            warnings.warn(message, SeedschedWarning, stacklevel=2)
            train = train.model_copy(update={"config": kept | train.config})
            self.file = replace(self.file, train=train)

    def _keep_start(self, record: dict[str, Any]) -> None:
        """Have a restarted job begin --from the same checkpoint, even if newer ones now exist."""
        if "started_from" in record:
            self.start_from = Path(record["started_from"])
        elif self.start_from is not None:
            raise RunExistsError(
                f"{self.folder.path} holds a run that did not start --from another; leave that "
                "out to resume it, or choose another --out"
            )

    def resources(self) -> PlacementGroupFactory:
        """Return what the job asks of Ray."""
        return self.config.algo_class.default_resource_request(self.config.to_dict())

    def cpus(self) -> int:
        return math.ceil(self.resources().required_resources.get("CPU", 1))

    @contextlib.contextmanager
    def running(self, ray_address: str | None = None) -> Iterator[None]:
        if not cluster_address(ray_address):  # before Ray's slow start
            check_gpus(self.config)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.folder.locked())
            if self._address is not None:
                # Stays open: Ray's forks could deadlock with gRPC shutting down after a close.
                client = stack.enter_context(Client(self._address))
                # Listing also finds a daemon that is down, before Ray's slow start.
                names = [run.name for run in client.list_runs()]
                if self.checkpoint is None and self.run_name in names:
                    client.delete_run(self.run_name)
            # Ray would wait forever for more runners than there are cores; let them share.
            stack.enter_context(
                ray_session(ray_address, shielded=True, num_cpus=max(usable_cores(), self.cpus()))
            )
            with ray_internals.runners_given_their_config_by_value():
                self.algorithm = self.config.build_algo()
            stack.callback(self.algorithm.stop)
            on_learners(self.algorithm.learner_group, lambda _: keep_freed_memory())
            if self.checkpoint is not None:
                self.algorithm.restore_from_path(self.checkpoint)
            elif self.start_from is not None:
                start_from(self.algorithm.seedsched, self.start_from)
            if self.file.train.evaluation:  # refused now, and not after hours of training
                self.algorithm.seedsched.evaluation_setup().held_out(1)
            self._log = stack.enter_context(self._open_log())
            yield

    def _open_log(self) -> LogWriter:
        folder = self.folder
        run = self.algorithm.curriculum
        start = self._position
        if self.iteration == 0:
            folder.clear()
        facts = {"started_from": str(self.start_from)} if self.start_from else {}
        folder.begin(
            self.file.to_dict(), self.run_name, self.iteration, self.algorithm.system(), facts
        )
        folder.log_settings(*start, settings_of_job(folder.record()))
        folder.prune(self.file.train.keep_checkpoints)
        sinks = (
            FolderSink(folder, run, draws_make_env=True),
            TensorBoardSink(folder.path / TENSORBOARD),
        )
        return LogWriter(sinks, run, start)

    @property
    def _position(self) -> Position:
        return Position(self.iteration, self.env_steps)

    @property
    def iteration(self) -> int:
        return self.algorithm.iteration

    @property
    def env_steps(self) -> int:
        return self.algorithm.seedsched.env_steps

    @property
    def finished(self) -> bool:
        return self.file.train.is_over(self.iteration, self.env_steps)

    @property
    def saved(self) -> bool:
        """Whether the current iteration has a checkpoint."""
        return self.iteration in checkpoints.in_folder(self.folder.path)

    def evaluate_if_due(self) -> Evaluation | None:
        """Evaluate the present weights, if the config asks for that and the log has no result."""
        settings = self.file.train.evaluation
        if settings is None:
            return None
        if self.iteration == 0:
            on_schedule = settings.before
        else:
            on_schedule = self.iteration % settings.every == 0
        logged = {int(row["iteration"]) for row in self.folder.evaluations.rows()}
        if not on_schedule and not self.finished:
            return None
        outdated = self.finished and self._evaluation_changed
        if self.iteration in logged and not outdated:
            return None
        return self.evaluate()

    def evaluate(self) -> Evaluation:
        """Evaluate the present weights, and log the result."""
        settings = self.file.train.evaluation
        assert settings is not None
        policy = self.algorithm.policy(greedy=settings.greedy)
        generation = self.algorithm.curriculum.view.refresh().generation
        evaluation = evaluate_player(
            policy.player(),
            policy.evaluation_setup,
            settings.episodes,
            options=PlayOptions(policy.seed, settings.greedy),
            gap=settings.gap,
            look_alikes=generation not in self._look_alikes,
        )
        look_alikes = self._look_alikes.setdefault(generation, evaluation.look_alikes)
        evaluation = replace(evaluation, look_alikes=look_alikes)
        if not settings.levels:  # listed levels were checked at the start, and may be of any game
            check_held_out(evaluation, self.algorithm.curriculum)
        self._log.write_evaluation(self._position, evaluation)
        return evaluation

    def iterate(self, stopping: Callable[[], bool] = lambda: False) -> Iterator[IterationResult]:
        """Train to the end, or until `stopping()`, and checkpoint the last iteration."""
        train = self.file.train
        stop = stopping()
        saved_at = time.monotonic()
        while not (self.finished or stop):
            lost_before = self.algorithm.seedsched.runners_lost
            result = self.algorithm.train()
            if stopping() and self.algorithm.seedsched.runners_lost > lost_before:
                return  # the signal reached the runners too; the last checkpoint is still exact
            self._write(result)
            if train.sweep and self.iteration % train.sweep.every == 0:
                self._sweep(train.sweep)
            stop = stopping()
            overdue = time.monotonic() - saved_at >= 60 * (train.checkpoint_minutes or math.inf)
            if stop or overdue or self.finished or self.iteration % train.checkpoint_every == 0:
                self.checkpoint = self.folder.next_checkpoint(self.iteration)
                self.algorithm.save_to_path(self.checkpoint)
                self.folder.prune(train.keep_checkpoints)
                saved_at = time.monotonic()
            # After the save, so that an evaluation that fails or is killed costs no training.
            evaluation = self.evaluate_if_due()
            yield IterationResult(self.iteration, self.env_steps, result["curriculum"], evaluation)

    def _sweep(self, settings: SweepConfig) -> None:
        sweep_index = self.iteration // settings.every - 1
        policy = self.algorithm.policy()
        policy.seed = derive_seed(self.file.curriculum.seed, "sweep", sweep_index)
        played = sweep(
            policy.player(),
            policy.evaluation_setup.factory,
            self.algorithm.curriculum,
            settings,
            sweep_index,
        )
        steps = self.folder.log_sweep(self.iteration, played)
        self._log.write_scalars(self.env_steps, {"sweep/steps": steps})

    def _write(self, result: ResultDict) -> None:
        ended = self.algorithm.seedsched.last_round
        self._log.write([ended], result["fingerprints"], learner_scalars(result), self.iteration)


def _defaults(algorithm: str) -> AlgorithmConfig:
    if algorithm.lower() not in _ALGORITHMS:
        hint = suggest(algorithm, _ALGORITHMS)
        if algorithm.lower() in map(str.lower, ALGORITHMS):
            raise ConfigError(f"train.algorithm: {algorithm} cannot follow a curriculum; {hint}")
        raise ConfigError(f"train.algorithm: unknown algorithm {algorithm!r}; {hint}")
    if algorithm.lower() == "paperppo":
        return _defaults("PPO").learners(learner_class=PaperPPOLearner)
    # Tune's registry would import every algorithm that RLlib has.
    import_algorithm = ALGORITHMS[_ALGORITHMS[algorithm.lower()]]
    algorithm_class, _ = import_algorithm()
    return algorithm_class.get_default_config()


def _updated(config: AlgorithmConfig, values: dict[str, Any]) -> AlgorithmConfig:
    values = dict(values)
    model_config = values.pop("model_config", {})
    return config.rl_module(model_config=model_config).update_from_dict(values)


def build_config(
    file: ConfigFile,
    engine: str | None = None,
    address: str | None = None,
    run_name: str | None = None,
) -> AlgorithmConfig:
    """Return a checked config, which prefers the Procgen engine `engine`. This starts nothing."""
    train = file.train
    defaults = _defaults(train.algorithm)
    check_settings(file, defaults)
    make_env = NamedFunction.checked(train.make_env, file.folder) if train.make_env else None
    try:
        config = with_curriculum(
            _updated(defaults, train.config),
            file.curriculum,
            model=train.model,
            normalize_observations=train.normalize_observations,
            normalize_returns=train.normalize_returns,
            make_env=make_env,
            evaluation_levels=train.evaluation.levels if train.evaluation else None,
            threads=train.threads,
            inexact=train.inexact,
            address=address,
            run_name=run_name,
        )
        config.copy().validate()
    except (ValueError, TypeError, AttributeError, AssertionError) as error:
        raise ConfigError(f"train.config: RLlib refuses it: {error}") from None
    plan = Plan(config)
    plan.set_options(engine=engine)
    check_plan(plan)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SeedschedWarning)  # `check_plan` has given these warnings
        check_network(plan)
    return config


def sweep(
    player: Player, factory: EnvFactory, run: Run, settings: SweepConfig, sweep_index: int
) -> list[Played]:
    """Play and report one sweep. Sweeps count from 0, and each starts where the last one ended."""
    catalog = run.view.refresh()
    num_levels = len(catalog.current)
    count = min(settings.levels, num_levels)
    first = sweep_index * count
    chosen = [catalog.current[(first + offset) % num_levels] for offset in range(count)]

    def seeded(level: Level, episode: int) -> Level:
        seed = derive_seed(catalog.seed, "sweep", sweep_index, episode) % HELD_OUT_START
        return level.seeded(seed) if isinstance(level, Task) else level

    levels = {
        episode: seeded(level, episode) for episode, level in enumerate(chosen * settings.episodes)
    }
    played = play(player, factory, levels)
    run.report_probes(
        (
            episode.level,
            episode.episode_return,
            episode.length,
            None,  # no score
            episode.success,
            declared_metrics(episode.last_info or {}, catalog.metrics),
        )
        for episode in played
    )
    return played


def _train(trial: ComparedRun) -> None:
    training = TrainingJob(trial.file, trial.folder, resume=True)
    with training.running():
        training.evaluate_if_due()
        evaluation = None
        for result in training.iterate():
            evaluation = result.evaluation
        if evaluation is None:
            evaluation = training.evaluate()
    trial.finish(evaluation, training.env_steps)


def train_all(trials: Sequence[ComparedRun], out: Path, ray_address: str | None = None) -> None:
    """Train the trials that have no result yet. Each resumes from its own run folder."""
    # Building each job here finds every mistake before any job starts.
    waiting = {str(trial): trial for trial in trials if not trial.is_finished()}
    jobs = [TrainingJob(trial.file, trial.folder, resume=True) for trial in waiting.values()]
    if not jobs:
        return

    if not cluster_address(ray_address):
        check_gpus(jobs[0].config, as_trial=True)
    print(f"Training {len(jobs)} of the {len(trials)} runs", flush=True)
    classes = packed_classes()

    def train(config: dict[str, str]) -> None:
        quiet_rllib()
        for packed in classes:
            packed.register()
        _train(waiting[config["trial"]])

    with ray_session(ray_address, num_cpus=max(usable_cores(), jobs[0].cpus())):
        check_gpus(jobs[0].config, as_trial=True)
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".tune-", dir=out.absolute()) as scratch:
            results = tune.Tuner(
                tune.with_resources(train, jobs[0].resources()),
                param_space={"trial": tune.grid_search(list(waiting))},
                run_config=tune.RunConfig("compare", scratch, verbose=0, callbacks=[_Announce()]),
            ).fit()
            if results.errors:
                cause = getattr(results.errors[0], "cause", results.errors[0])
                raise SeedschedError(
                    f"{len(results.errors)} trial(s) failed, the first with: {cause!r}"
                )
    if not all(trial.is_finished() for trial in trials):  # Tune returns quietly after Ctrl-C
        raise KeyboardInterrupt


class _Announce(tune.Callback):
    def on_trial_complete(
        self, iteration: int, trials: list[RayTrial], trial: RayTrial, **info: object
    ) -> None:
        done = len([other for other in trials if other is trial or other.is_finished()])
        print(f"finished {trial.config['trial']} ({done} so far)", flush=True)
