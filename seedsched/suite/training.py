"""Trains and evaluates one strategy on one task, perhaps into a run folder."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import math
import traceback
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from seedsched.config.config import Config
from seedsched.core import registry
from seedsched.core.hashing import fingerprint
from seedsched.errors import ConfigError, RunExistsError, SeedschedWarning
from seedsched.evaluation.loop import counterparts
from seedsched.evaluation.results import Evaluation, Figures, equal_shares
from seedsched.experiments.curves import Curve
from seedsched.experiments.ranking import Result
from seedsched.experiments.trials import folder_name, strategy_of
from seedsched.logs.run_folder import RunFolder
from seedsched.logs.run_log import RunLog
from seedsched.run.scheduler import Scheduler
from seedsched.suite import tasks
from seedsched.suite.ppo import PPO

_EVALUATIONS_BEFORE_FINAL = 8
_FEW_EPISODES = 200  # on training levels, and in each evaluation before the final one


def _user_strategy_files(config: Config) -> list[str]:
    return [inspect.getfile(registry.find(name)) for name in config.strategy.custom_names()]


def _settings(task: tasks.SuiteTask, config: Config) -> dict[str, object]:
    """Return a run's settings. `strategy` is a hash of a user's source files, to detect edits."""
    code_hash = fingerprint([Path(file).read_bytes() for file in _user_strategy_files(config)])
    return dataclasses.asdict(task.ppo) | {"strategy": code_hash}


class TaskTraining(contextlib.AbstractContextManager["TaskTraining"]):
    """A run, with the agent and the PPO that train on it, and its log."""

    def __init__(
        self, task: tasks.SuiteTask, strategy: Mapping[str, object], seed: int, folder: Path | None
    ) -> None:
        self.task = task
        self._seed = seed
        self.run = Scheduler(Config(levels=task.pools, strategy=strategy, seed=seed))
        worker = self.run.worker(0, task.ppo.lanes)
        self.agent = task.agent(worker, task.ppo, seed)
        self.ppo = PPO(self.run, worker, self.agent, task.ppo)
        self._has_folder = folder is not None
        self._logged_rows: list[dict[str, float]] = []
        self._log = RunLog(
            folder,
            self.run,
            settings=_settings(task, self.run.config),
            on_scalars=self._logged_rows.append,
            start_again=True,
        )

    def __exit__(self, *exception: object) -> None:
        self.agent.close()
        self._log.close()

    def iterate(self) -> None:
        self.ppo.iterate()
        self._log.advance(new_steps=self.task.ppo.lanes * self.task.ppo.rollout_steps)

    def curve(self, *names: str) -> Curve:
        """Return the figures that were logged under any of these names."""
        points = []
        for row in self._logged_rows:
            points += [(row["env_steps"], row[name]) for name in names if name in row]
        return Curve.through(points)

    def evaluate(self, final: bool = True) -> Evaluation:
        """Play held-out levels. Only a final evaluation in a folder plays training levels too."""
        levels = self.run.config.level_set()
        rng = np.random.default_rng([self._seed, 2])
        episodes = self.task.episodes if final else min(_FEW_EPISODES, self.task.episodes)
        held_out = self.run.config.held_out(episodes)
        shares = equal_shares(held_out)
        result = Evaluation.of(self.agent.play(held_out, rng), levels, shares)
        if self._has_folder and final:
            played = self.agent.play(counterparts(held_out[:_FEW_EPISODES], levels), rng)
            result = result.with_training(Evaluation.of(played, levels, shares))
        self._log.evaluation(result)
        return result


class Trial(NamedTuple):
    """One strategy on one task with one seed."""

    task: str
    strategy: str  # a name, then any :option=value
    seed: int
    levels: int = tasks.LEVELS
    out: Path | None = None  # the study's folder
    longer: int = 1  # times the task's steps
    lr: float | None = None  # in place of the task's

    def _task(self) -> tasks.SuiteTask:
        return tasks.find(self.task).with_levels(self.levels).with_training(self.longer, self.lr)

    def config(self) -> Config:
        pools = self._task().pools
        return Config(levels=pools, strategy=strategy_of(self.strategy), seed=self.seed)

    @property
    def folder(self) -> Path | None:
        if self.out is None:
            return None
        return self.out / self.task / folder_name(self.strategy) / f"seed_{self.seed}"

    def stored_result(self) -> Result | None:
        """Return the result in the trial's folder, if the same trial was finished there.

        A user's strategy may have changed since, so its results are never reused.
        """
        config = self.config()
        if self.folder is None or config.strategy.custom_names():
            return None
        folder = RunFolder(self.folder)
        if not folder.holds_run() or folder.record()["config"]["curriculum"] != config.to_dict():
            return None
        task = self._task()
        last = folder.evaluations.last()
        same_settings = folder.settings() == _settings(task, config)
        if same_settings and last and last.iteration == task.ppo.iterations:
            return Result.read(folder, self.seed, last.figures)
        return None

    def train(self) -> Result:
        """Train and evaluate. An error in a user's strategy becomes a message with its line."""
        try:
            return self._train()
        except Exception as error:  # the user's class may raise anything
            user_files = _user_strategy_files(self.config())
            frames = traceback.extract_tb(error.__traceback__)
            user_frames = [frame for frame in frames if frame.filename in user_files]
            if not user_frames:
                raise
            frame = user_frames[-1]
            raise ConfigError(
                f"{self.strategy} raised {type(error).__name__}: {error} "
                f"({frame.filename}, line {frame.lineno}: {frame.line})"
            ) from None

    def _train(self) -> Result:
        task = self._task()
        evaluate_every = math.ceil(task.ppo.iterations / _EVALUATIONS_BEFORE_FINAL)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SeedschedWarning)  # the tasks are meant to be awkward
            with TaskTraining(task, strategy_of(self.strategy), self.seed, self.folder) as training:
                for iteration in range(task.ppo.iterations):
                    if iteration % evaluate_every == 0:
                        training.evaluate(final=False)
                    training.iterate()
                last = training.evaluate()
        return Result(
            self.seed,
            Figures(last.mean, last.worst_tenth, last.pools, last.normalized),
            training.curve("evaluation/mean_return", "evaluation/normalized_return"),
            training.curve("curriculum/train_return"),
        )


def check_no_older_code(trials: Sequence[Trial], out: Path) -> None:
    """Refuse `out` if runs from before a user's strategy was edited would stay beside new runs."""
    replaced = {trial.folder for trial in trials}
    one_trial_by_strategy = {trial.strategy: trial for trial in trials}
    for strategy, trial in one_trial_by_strategy.items():
        code_hash = _settings(tasks.find(trial.task), trial.config())["strategy"]
        staying = set(out.glob(f"*/{folder_name(strategy)}/seed_*")) - replaced
        for path in staying:
            if RunFolder(path).settings().get("strategy", code_hash) != code_hash:
                raise RunExistsError(
                    f"{path} was trained before {strategy} was edited, and a report would pool "
                    "that run with the new runs. Delete its folder, or choose another --out"
                )
