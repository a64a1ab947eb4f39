"""The evaluations in a run folder: their figures, their episodes, and how to repeat them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from seedsched.core.levels import Level, LevelSet
from seedsched.errors import InvalidArgumentError
from seedsched.evaluation.results import Evaluation, Figures, PlayOptions, PoolResult
from seedsched.logs.csv_log import CsvLog, text_of
from seedsched.migrations.run_folders import TRAINED_ON, unlogged_evaluation, upgrade_evaluations

if TYPE_CHECKING:
    from seedsched.logs.run_folder import RunFolder

HELD_OUT, TRAIN = "held_out", "train"
FIGURE_COLUMNS = (
    "iteration",
    "env_steps",
    "episodes",
    "mean",
    "low",
    "high",
    "normalized_return",
    "normalized",  # 1 if `mean`, its interval, `train_mean` and `gap` are too: on several games
    "listed",  # a fingerprint of levels that a script chose, or `TRAINED_ON`
    "train_mean",
    "gap",
    "normalized_gap",
    "seed",
    "greedy",
    "num_envs",
    "recurrent",
    "environment",
)
# Each evaluation has a row with no pool, for all its episodes, and then one for each pool.
POOL_COLUMNS = ("iteration", "pool", "episodes", "mean", "worst_tenth", "success_rate")
EPISODE_COLUMNS = (
    "iteration",
    "split",  # `HELD_OUT` or `TRAIN`
    "env_name",
    "distribution_mode",
    "start_level",
    "task",
    "episode_return",
    "length",
    "success",
)


class LastEvaluation(NamedTuple):
    """A run's last evaluation. A figure that was not measured is NaN."""

    iteration: int
    env_steps: int
    listed: str | None
    episodes: int
    figures: Figures
    normalized_return: float
    train_mean: float = math.nan
    normalized_gap: float = math.nan


class Repeat(NamedTuple):
    """What `evaluate` needs to play an evaluation again. The defaults are its own."""

    episodes: int | None = None
    options: PlayOptions = PlayOptions()
    environment: str | None = None
    listed_at: int | None = None  # the iteration, if the levels were listed


class EvaluationLog:
    def __init__(self, folder: RunFolder) -> None:
        self.means = CsvLog(folder.path / "evaluations.csv", FIGURE_COLUMNS)
        self.pools = CsvLog(folder.path / "pools.csv", POOL_COLUMNS)
        self.episodes = CsvLog(folder.path / "evaluation_episodes.csv", EPISODE_COLUMNS)
        self.tables = (self.means, self.pools, self.episodes)
        self._folder = folder

    def write(self, iteration: int, env_steps: int, found: Evaluation) -> None:
        splits = {HELD_OUT: found, TRAIN: found.on_training}
        episodes = (
            (iteration, split, *cells)
            for split, result in splits.items()
            if result
            for cells in _episode_cells(result)
        )
        self.episodes.put(iteration, episodes)

        whole = PoolResult(len(found.returns), found.mean, found.worst_tenth, None)
        pools = (
            (iteration, " ".join(name.splitlines()), *dataclasses.astuple(result))
            for name, result in {"": whole, **found.pools}.items()
        )
        self.pools.put(iteration, pools)

        row = (
            *(iteration, env_steps, len(found.returns), found.mean),
            *(found.interval or (None, None)),
            *(found.normalized_return, int(found.normalized), found.listed),
            *(found.train_mean, found.gap, _normalized_gap(found)),
            *map(int, dataclasses.astuple(found.options)),
            found.environment,
        )
        self.means.put(iteration, [row])  # last: it says that the evaluation is whole

    def rewind(self, iteration: int) -> None:
        for table in self.tables:
            table.rewind(iteration)

    def upgrade(self) -> None:
        """Rewrite the files in today's format."""
        unlogged = unlogged_evaluation(self._folder)
        self.means.replace(self._all_rows())
        if unlogged:
            self.write(*unlogged)

    def _all_rows(self) -> list[dict[str, str]]:
        rows = self.means.read()
        return rows and upgrade_evaluations(rows, self._folder.record(), FIGURE_COLUMNS)

    def rows(self) -> list[dict[str, str]]:
        with self.means.reading():
            return [row for row in self._all_rows() if row["listed"] != TRAINED_ON]

    def last(self) -> LastEvaluation | None:
        if unlogged := unlogged_evaluation(self._folder):
            iteration, env_steps, found = unlogged
            figures = Figures(found.mean, found.worst_tenth, found.pools, found.normalized)
            scaled = math.nan if found.normalized_return is None else found.normalized_return
            return LastEvaluation(iteration, env_steps, None, len(found.returns), figures, scaled)
        if not (rows := self.rows()):
            return None
        with self.means.reading():
            row = rows[-1]
            iteration, env_steps = int(row["iteration"]), int(row["env_steps"])
            mean, episodes = float(row["mean"]), int(row["episodes"])
            optional = ("normalized_return", "train_mean", "normalized_gap")
            others = [float(row[column] or "nan") for column in optional]
        before_training = not (iteration or env_steps) and self._folder.progress.last_key() > 0
        if before_training or math.isnan(mean):  # NaN for raw returns that have no common scale
            return None
        pools = self._pools_at(iteration)
        whole = pools.pop("", None)
        # Where the means differ, the worst tenth is of several games' raw returns too.
        worst_tenth = whole.worst_tenth if whole and whole.mean == mean else math.nan
        figures = Figures(mean, worst_tenth, pools, row["normalized"] == "1")
        listed = row["listed"] or None
        return LastEvaluation(iteration, env_steps, listed, episodes, figures, *others)

    def _pools_at(self, iteration: int) -> dict[str, PoolResult]:
        with self.pools.reading():
            return {
                text_of(row["pool"]): PoolResult(
                    int(row["episodes"]),
                    float(row["mean"]),
                    float(row["worst_tenth"]),
                    float(row["success_rate"]) if row["success_rate"] else None,
                )
                for row in self.pools.read(iteration)
            }

    def repeat(self) -> Repeat:
        """Return how the last evaluation was played, or else how the config asks for one."""
        wanted = self._folder.record()["config"]["train"].get("evaluation") or {}
        options = PlayOptions(greedy=wanted.get("greedy", False))
        if not (rows := self.rows()):
            return Repeat(wanted.get("episodes"), options)
        with self.means.reading():
            row = rows[-1]
            if row["seed"]:
                flags = {name: row[name] == "1" for name in ("greedy", "recurrent")}
                options = PlayOptions(int(row["seed"]), num_envs=int(row["num_envs"]), **flags)
            listed_at = int(row["iteration"]) if row["listed"] else None
            return Repeat(int(row["episodes"]), options, row["environment"] or None, listed_at)

    def levels_at(self, iteration: int, known: LevelSet) -> list[Level]:
        """Return the level of each held-out episode. `known` has the tasks' parameters."""
        tasks = {task.name: task for task in known.held_out_tasks()}
        with self.episodes.reading():
            rows = [row for row in self.episodes.read(iteration) if row["split"] == HELD_OUT]

        def level(row: dict[str, str]) -> Level:
            seed = int(row["start_level"])
            if row["task"]:
                return tasks[text_of(row["task"])].seeded(seed)
            return Level(text_of(row["env_name"]), row["distribution_mode"] or None, seed)

        if not rows or any(row["task"] and text_of(row["task"]) not in tasks for row in rows):
            raise InvalidArgumentError(
                f"the last evaluation in {self._folder.path} was on listed levels that the folder "
                'does not hold. Pass them as `levels`, or pass levels="held_out"'
            )
        with self.episodes.reading():
            return [*map(level, rows)]


def _episode_cells(result: Evaluation) -> Iterator[tuple[object, ...]]:
    episodes = zip(result.levels, result.returns, result.lengths, result.successes, strict=True)
    for level, episode_return, length, success in episodes:
        named = (level.env_name, level.distribution_mode, level.start_level, level.name)
        yield *named, episode_return, length, None if success is None else int(success)


def _normalized_gap(found: Evaluation) -> float | None:
    trained = found.on_training.normalized_return if found.on_training else None
    if trained is None or found.normalized_return is None:
        return None
    return trained - found.normalized_return
