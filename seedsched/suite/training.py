"""Trains and evaluates one strategy on one task, perhaps into a run folder."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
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

_EVALUATIONS = 8  # before the last one
_FEW_EPISODES = 200  # on training levels, and in each evaluation but the last


def _own_files(config: Config) -> list[str]:
    return [inspect.getfile(registry.find(name)) for name in config.strategy.custom_names()]


def _settings(task: tasks.SuiteTask, config: Config) -> dict[str, object]:
    """Return a run's settings. `strategy` tells one edit of a user's class from another."""
    code = fingerprint([Path(file).read_bytes() for file in _own_files(config)])
    return dataclasses.asdict(task.ppo) | {"strategy": code}


class TaskTraining(contextlib.AbstractContextManager["TaskTraining"]):
    def __init__(
        self, task: tasks.SuiteTask, strategy: Mapping[str, object], seed: int, folder: Path | None
    ) -> None:
        self.task, self._seed = task, seed
        self.run = Scheduler(Config(levels=task.pools, strategy=strategy, seed=seed))
        worker = self.run.worker(0, task.ppo.lanes)
        self.agent = task.agent(worker, task.ppo, seed)
        self.ppo = PPO(self.run, worker, self.agent, task.ppo)
        self._has_folder, self._logged = folder is not None, list[dict[str, float]]()
        settings, keep = _settings(task, self.run.config), self._logged.append
        self._log = RunLog(folder, self.run, settings=settings, on_scalars=keep, start_again=True)

    def __exit__(self, *exception: object) -> None:
        self.agent.close()
        self._log.close()

    def iterate(self) -> None:
        self.ppo.iterate()
        self._log.advance(new_steps=self.task.ppo.lanes * self.task.ppo.rollout_steps)

    def curve(self, *names: str) -> Curve:
        """Return the figures that were logged under any of these names."""
        rows = self._logged
        return Curve.through([(x["env_steps"], x[n]) for x in rows for n in names if n in x])

    def evaluate(self, final: bool = True) -> Evaluation:
        """Play held-out levels. Only a final evaluation in a folder plays training levels too."""
        levels, rng = self.run.config.level_set(), np.random.default_rng([self._seed, 2])
        held_out = self.run.config.held_out(
            self.task.episodes if final else min(_FEW_EPISODES, self.task.episodes)
        )
        shares = equal_shares(held_out)
        result = Evaluation.of(self.agent.play(held_out, rng), levels, shares)
        if self._has_folder and final:
            played = self.agent.play(counterparts(held_out[:_FEW_EPISODES], levels), rng)
            result = result.with_training(Evaluation.of(played, levels, shares))
        self._log.evaluation(result)
        return result


class Trial(NamedTuple):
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
        return self.out and self.out / self.task / folder_name(self.strategy) / f"seed_{self.seed}"

    def stored_result(self) -> Result | None:
        """Return the result in its folder, unless the strategy is a user's, which may change."""
        config, task = self.config(), self._task()
        if not self.folder or config.strategy.custom_names():
            return None
        folder = RunFolder(self.folder)
        if not folder.holds_run() or folder.record()["config"]["curriculum"] != config.to_dict():
            return None
        last, same = folder.evaluations.last(), folder.settings() == _settings(task, config)
        if same and last and last.iteration == task.ppo.iterations:
            return Result.read(folder, self.seed, last.figures)
        return None

    def train(self) -> Result:
        try:
            return self._train()
        except Exception as error:  # the user's class may raise anything
            files = _own_files(self.config())
            places = [x for x in traceback.extract_tb(error.__traceback__) if x.filename in files]
            if not places:
                raise
            raise ConfigError(
                f"{self.strategy} raised {type(error).__name__}: {error} "
                f"({places[-1].filename}, line {places[-1].lineno}: {places[-1].line})"
            ) from None

    def _train(self) -> Result:
        task = self._task()
        every = -(-task.ppo.iterations // _EVALUATIONS)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SeedschedWarning)  # the tasks are meant to be awkward
            with TaskTraining(task, strategy_of(self.strategy), self.seed, self.folder) as training:
                for iteration in range(task.ppo.iterations):
                    if iteration % every == 0:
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
    """Refuse a folder in which runs of an earlier edit of a class would stay beside new ones."""
    replaced = {trial.folder for trial in trials}
    for trial in {trial.strategy: trial for trial in trials}.values():
        code = _settings(tasks.find(trial.task), trial.config())["strategy"]
        for path in set(out.glob(f"*/{folder_name(trial.strategy)}/seed_*")) - replaced:
            if RunFolder(path).settings().get("strategy", code) != code:
                raise RunExistsError(
                    f"{path} was trained before {trial.strategy} was edited, and a report would "
                    "pool it with the new runs. Delete it, or choose another --out"
                )
