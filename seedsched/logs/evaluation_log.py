"""The evaluations in a run folder: their figures, their episodes, and how to repeat them."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from seedsched.core.hashing import fingerprint
from seedsched.core.levels import Level, LevelSet
from seedsched.errors import InvalidArgumentError, SeedschedWarning
from seedsched.evaluation.results import Evaluation, Figures, Played, PlayOptions, PoolResult
from seedsched.logs.csv_log import CsvLog, text_of
from seedsched.migrations.run_folders import TRAINED_ON, loose_result, upgrade_evaluations

if TYPE_CHECKING:
    from seedsched.logs.run_folder import RunFolder

HELD_OUT = "held_out"
TRAIN = "train"
FIGURE_COLUMNS = (
    "iteration",
    "env_steps",
    "episodes",
    "mean",
    "low",
    "high",
    "normalized_return",
    # 1 if `mean`, `low`, `high`, `train_mean` and `gap` are normalised too, as on several games.
    "normalized",
    "listed",  # a fingerprint of levels that a script chose, or `TRAINED_ON`
    "train_mean",
    "gap",
    "normalized_gap",
    "seed",
    "greedy",
    "num_envs",
    "recurrent",
    "environment",
    "look_alikes",
    "levels",  # how many different levels were played
    "trained_steps",  # more than `env_steps` if an earlier checkpoint was evaluated
    "fingerprint",  # of the evaluation's episodes
    "name",
    "number",  # from 0 within an iteration. It is the last column of all three tables
)
# Each evaluation has a row with no pool, for all its episodes, and then one for each pool.
POOL_COLUMNS = ("iteration", "pool", "episodes", "mean", "worst_tenth", "success_rate", "number")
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
    "number",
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
    number: int = 0
    trained_steps: int = 0
    look_alikes: int = 0
    levels: int = 0
    greedy: bool = False


class Repeat(NamedTuple):
    """What `evaluate` needs to play an evaluation again. The defaults are those of `evaluate`."""

    episodes: int | None = None
    options: PlayOptions = PlayOptions()
    environment: str | None = None
    listed_at: tuple[int, int] | None = None  # iteration and number, if the levels were listed


class EvaluationLog:
    """The three tables of evaluations. An iteration and a `number` identify an evaluation."""

    def __init__(self, folder: RunFolder) -> None:
        self.means = CsvLog(folder.path / "evaluations.csv", FIGURE_COLUMNS)
        self.pools = CsvLog(folder.path / "pools.csv", POOL_COLUMNS)
        self.episodes = CsvLog(folder.path / "evaluation_episodes.csv", EPISODE_COLUMNS)
        self.tables = (self.means, self.pools, self.episodes)
        self._folder = folder

    def add(
        self, iteration: int, env_steps: int, result: Evaluation, name: str, supersedes: bool
    ) -> None:
        """Write an evaluation, unless it is already in the tables.

        The held-out curve may already have an evaluation at these steps. With `supersedes`, the
        new evaluation takes its place in the curve. Without, the new evaluation is given a name.
        """
        rows = [row for row in self.means.read(iteration) if int(row["env_steps"]) == env_steps]
        same_name = [
            row for row in rows if text_of(row["name"]) == name and not _is_old_copy(row, result)
        ]
        needs_name = bool(same_name) and not name and not supersedes
        # An evaluation that needs a name may be there already, under a name that it got then.
        candidates = rows if needs_name else same_name[-1:]
        if _fingerprint(result) in [row["fingerprint"] for row in candidates]:
            return  # as when a resumed job evaluates its checkpoint again
        if needs_name:
            name = f"number {len(rows) + 1}"
            warnings.warn(
                f"{self._folder.path} already has an evaluation at {env_steps:,} steps, which "
                "stays in its curve and its tables. The new evaluation is kept under the name "
                f'{name!r}. To choose the name, call log.evaluation(result, name="best")',
                SeedschedWarning,
                stacklevel=5,  # the script's call
            )
        self.write(iteration, env_steps, result, name)

    def write(self, iteration: int, env_steps: int, result: Evaluation, name: str = "") -> None:
        """Write an evaluation. Of those with the same name and steps, the last written counts."""
        number = len(self.means.read(iteration))

        def is_of_earlier_evaluation(line: bytes) -> bool:
            # A crash may have left rows with this evaluation's number, which must go.
            last_cell = line.rpartition(b",")[2].strip()
            return int(last_cell or 0) < number

        episodes = [(iteration, HELD_OUT, *cells, number) for cells in _episode_cells(result)]
        if result.on_training:
            for cells in _episode_cells(result.on_training):
                episodes.append((iteration, TRAIN, *cells, number))
        self.episodes.put(iteration, episodes, is_of_earlier_evaluation)

        overall = PoolResult(len(result.returns), result.mean, result.worst_tenth, None)
        pools = [
            (iteration, " ".join(pool.splitlines()), *dataclasses.astuple(pool_result), number)
            for pool, pool_result in {"": overall, **result.pools}.items()
        ]
        self.pools.put(iteration, pools, is_of_earlier_evaluation)

        low, high = result.interval or (None, None)
        figures = {
            "iteration": iteration,
            "env_steps": env_steps,
            "episodes": len(result.returns),
            "mean": result.mean,
            "low": low,
            "high": high,
            "normalized_return": result.normalized_return,
            "normalized": int(result.normalized),
            "listed": result.listed,
            "train_mean": result.train_mean,
            "gap": result.gap,
            "normalized_gap": _normalized_gap(result),
            "seed": int(result.options.seed),
            "greedy": int(result.options.greedy),
            "num_envs": int(result.options.num_envs),
            "recurrent": int(result.options.recurrent),
            "environment": result.environment,
            "look_alikes": result.look_alikes,
            "levels": len(set(result.levels)),
            "trained_steps": max(env_steps, self._folder.last_steps()),
            "fingerprint": _fingerprint(result),
            "name": name,
            "number": number,
        }
        row = [figures[column] for column in FIGURE_COLUMNS]
        # Written last, because this row says that the evaluation is complete.
        self.means.put(iteration, [row], is_of_earlier_evaluation)

    def upgrade(self) -> None:
        """Rewrite the files in today's format."""
        unlogged = self._unlogged()
        self.means.replace(self._all_rows())
        for table in (self.pools, self.episodes):
            table.replace(row | {"number": "0"} for row in table.read())
        if unlogged:
            self.write(*unlogged)

    def _unlogged(self) -> tuple[int, int, Evaluation] | None:
        """Return the iteration, steps and result of a last evaluation that is in no table."""
        loose = loose_result(self._folder.path, self._folder.record())
        if loose is None:
            return None
        steps = self._folder.steps_logged()
        if steps[-1:] != [loose.env_steps]:  # the run went on since
            return None
        played = [Played(position, *episode) for position, episode in enumerate(loose.episodes)]
        return len(steps), loose.env_steps, Evaluation.of(played, loose.pools)

    def _all_rows(self) -> list[dict[str, str]]:
        rows = self.means.read()
        if not rows:
            return []
        return upgrade_evaluations(rows, self._folder.record(), FIGURE_COLUMNS)

    def rows(self, name: str = "") -> list[dict[str, str]]:
        """Return the held-out evaluations of this name: the last at each iteration and steps."""
        latest = {}
        with self.means.reading():
            for row in self._all_rows():
                if row["listed"] != TRAINED_ON and text_of(row["name"]) == name:
                    latest[row["iteration"], row["env_steps"]] = row
        return list(latest.values())

    def names(self) -> set[str]:
        with self.means.reading():
            return {text_of(row["name"]) for row in self._all_rows()} - {""}

    def last(self, name: str = "") -> LastEvaluation | None:
        """Return the last held-out evaluation of this name, if it can stand for the run."""
        unlogged = None if name else self._unlogged()
        if unlogged:
            iteration, env_steps, result = unlogged
            figures = Figures(result.mean, result.worst_tenth, result.pools, result.normalized)
            normalized = math.nan if result.normalized_return is None else result.normalized_return
            episodes = len(result.returns)
            return LastEvaluation(iteration, env_steps, None, episodes, figures, normalized)
        rows = self.rows(name)
        if not rows:
            return None
        with self.means.reading():
            last = self._parsed(rows[-1])
        before_training = last.iteration == 0 and last.env_steps == 0
        if before_training and not name and self._folder.progress.last_key() > 0:
            return None
        if math.isnan(last.figures.mean):  # only raw returns of several games were stored
            return None
        return last

    def _parsed(self, row: dict[str, str]) -> LastEvaluation:
        iteration = int(row["iteration"])
        number = _number_of(row)
        mean = float(row["mean"])
        pools = self._pools_at(iteration, number)
        overall = pools.pop("", None)
        # If the means differ, the stored worst tenth mixes the raw returns of several games.
        worst_tenth = overall.worst_tenth if overall and overall.mean == mean else math.nan
        return LastEvaluation(
            iteration,
            int(row["env_steps"]),
            row["listed"] or None,
            int(row["episodes"]),
            Figures(mean, worst_tenth, pools, row["normalized"] == "1"),
            normalized_return=float(row["normalized_return"] or "nan"),
            train_mean=float(row["train_mean"] or "nan"),
            normalized_gap=float(row["normalized_gap"] or "nan"),
            number=number,
            trained_steps=int(row["trained_steps"] or 0),
            look_alikes=int(row["look_alikes"] or 0),
            levels=int(row["levels"] or 0),
            greedy=row["greedy"] == "1",
        )

    def _pools_at(self, iteration: int, number: int) -> dict[str, PoolResult]:
        with self.pools.reading():
            return {
                text_of(row["pool"]): PoolResult(
                    int(row["episodes"]),
                    float(row["mean"]),
                    float(row["worst_tenth"]),
                    float(row["success_rate"]) if row["success_rate"] else None,
                )
                for row in _rows_of(self.pools, iteration, number)
            }

    def repeat(self) -> Repeat:
        """Return how the last evaluation was played, or else how the config asks for one."""
        wanted = self._folder.record()["config"]["train"].get("evaluation") or {}
        options = PlayOptions(greedy=wanted.get("greedy", False))
        rows = self.rows()
        if not rows:
            return Repeat(wanted.get("episodes"), options)
        with self.means.reading():
            row = rows[-1]
            if row["seed"]:
                options = PlayOptions(
                    seed=int(row["seed"]),
                    greedy=row["greedy"] == "1",
                    num_envs=int(row["num_envs"]),
                    recurrent=row["recurrent"] == "1",
                )
            listed_at = (int(row["iteration"]), _number_of(row)) if row["listed"] else None
            return Repeat(int(row["episodes"]), options, row["environment"] or None, listed_at)

    def levels_at(self, iteration: int, number: int, known: LevelSet) -> list[Level]:
        """Return the level of each held-out episode. `known` has the tasks' parameters."""
        tasks = {task.name: task for task in known.held_out_tasks()}
        with self.episodes.reading():
            episodes = _rows_of(self.episodes, iteration, number)
            rows = [row for row in episodes if row["split"] == HELD_OUT]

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
            return [level(row) for row in rows]


def _number_of(row: dict[str, str]) -> int:
    """Return the number of a row's evaluation. Tables of earlier versions have none."""
    return int(row.get("number") or 0)


def _rows_of(table: CsvLog, iteration: int, number: int) -> list[dict[str, str]]:
    return [row for row in table.read(iteration) if _number_of(row) == number]


def _fingerprint(result: Evaluation) -> str:
    on_training = result.on_training.returns if result.on_training else None
    return fingerprint(str([result.levels, result.returns, result.lengths, on_training]))


def _is_old_copy(row: dict[str, str], result: Evaluation) -> bool:
    """Return whether an earlier release logged this evaluation, with fewer of its figures."""
    return not row["fingerprint"] and math.isclose(float(row["mean"]), result.mean)


def _episode_cells(result: Evaluation) -> Iterator[tuple[object, ...]]:
    episodes = zip(result.levels, result.returns, result.lengths, result.successes, strict=True)
    for level, episode_return, length, success in episodes:
        level_cells = (level.env_name, level.distribution_mode, level.start_level, level.name)
        success_cell = None if success is None else int(success)
        yield *level_cells, episode_return, length, success_cell


def _normalized_gap(result: Evaluation) -> float | None:
    on_training = result.on_training.normalized_return if result.on_training else None
    if on_training is None or result.normalized_return is None:
        return None
    return on_training - result.normalized_return
