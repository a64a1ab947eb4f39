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
    "look_alikes",
    "levels",  # how many different ones were played
    "trained_steps",  # more than `env_steps` if an earlier checkpoint was evaluated
    "fingerprint",  # of its episodes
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
    """What `evaluate` needs to play an evaluation again. The defaults are its own."""

    episodes: int | None = None
    options: PlayOptions = PlayOptions()
    environment: str | None = None
    listed_at: tuple[int, int] | None = None  # its iteration and number, if it listed its levels


class EvaluationLog:
    def __init__(self, folder: RunFolder) -> None:
        self.means = CsvLog(folder.path / "evaluations.csv", FIGURE_COLUMNS)
        self.pools = CsvLog(folder.path / "pools.csv", POOL_COLUMNS)
        self.episodes = CsvLog(folder.path / "evaluation_episodes.csv", EPISODE_COLUMNS)
        self.tables = (self.means, self.pools, self.episodes)
        self._folder = folder

    def add(
        self, iteration: int, env_steps: int, found: Evaluation, name: str, supersedes: bool
    ) -> None:
        """Write an evaluation, unless it is there.

        If the curve has another at these steps, this one `supersedes` it there, or gets a name.
        """
        rows = [row for row in self.means.read(iteration) if int(row["env_steps"]) == env_steps]
        rivals = [x for x in rows if text_of(x["name"]) == name and not _is_old_copy(x, found)]
        needs_name = bool(rivals) and not name and not supersedes
        # One that needs a name may be there already, under the name that it was given then.
        candidates = rows if needs_name else rivals[-1:]
        if _fingerprint(found) in [row["fingerprint"] for row in candidates]:
            return  # as when a resumed job evaluates its checkpoint again
        if needs_name:
            name = f"number {len(rows) + 1}"
            warnings.warn(
                f"{self._folder.path} already has an evaluation at {env_steps:,} steps, which "
                f"stays in its curve and its tables. This one is kept under the name {name!r}. "
                'Give it your own, as in log.evaluation(result, name="best")',
                SeedschedWarning,
                stacklevel=5,  # the script's call
            )
        self.write(iteration, env_steps, found, name)

    def write(self, iteration: int, env_steps: int, found: Evaluation, name: str = "") -> None:
        """Write an evaluation after the others. Of those with one name and step, it then counts."""
        number = len(self.means.read(iteration))

        def is_whole(line: bytes) -> bool:  # a crash may have left rows with this number
            return int(line.rpartition(b",")[2].strip() or 0) < number

        splits = {HELD_OUT: found, TRAIN: found.on_training}
        episodes = (
            (iteration, split, *cells, number)
            for split, result in splits.items()
            if result
            for cells in _episode_cells(result)
        )
        self.episodes.put(iteration, episodes, is_whole)

        whole = PoolResult(len(found.returns), found.mean, found.worst_tenth, None)
        pools = (
            (iteration, " ".join(pool.splitlines()), *dataclasses.astuple(result), number)
            for pool, result in {"": whole, **found.pools}.items()
        )
        self.pools.put(iteration, pools, is_whole)

        trained_steps = max(env_steps, self._folder.last_steps())
        row = (
            *(iteration, env_steps, len(found.returns), found.mean),
            *(found.interval or (None, None)),
            *(found.normalized_return, int(found.normalized), found.listed),
            *(found.train_mean, found.gap, _normalized_gap(found)),
            *map(int, dataclasses.astuple(found.options)),
            *(found.environment, found.look_alikes, len(set(found.levels))),
            *(trained_steps, _fingerprint(found), name, number),
        )
        self.means.put(iteration, [row], is_whole)  # last: it says that the evaluation is whole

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
        found = loose_result(self._folder.path, self._folder.record())
        if found is None:
            return None
        steps = self._folder.steps_logged()
        if steps[-1:] != [found.env_steps]:  # the run went on since
            return None
        played = [Played(number, *episode) for number, episode in enumerate(found.episodes)]
        return len(steps), found.env_steps, Evaluation.of(played, found.pools)

    def _all_rows(self) -> list[dict[str, str]]:
        rows = self.means.read()
        return rows and upgrade_evaluations(rows, self._folder.record(), FIGURE_COLUMNS)

    def rows(self, name: str = "") -> list[dict[str, str]]:
        """Return the held-out evaluations of this name, with one for any number of steps."""
        with self.means.reading():
            held_out = (row for row in self._all_rows() if row["listed"] != TRAINED_ON)
            named = (row for row in held_out if text_of(row["name"]) == name)
            return [*{(row["iteration"], row["env_steps"]): row for row in named}.values()]

    def names(self) -> set[str]:
        with self.means.reading():
            return {text_of(row["name"]) for row in self._all_rows()} - {""}

    def last(self, name: str = "") -> LastEvaluation | None:
        if not name and (unlogged := self._unlogged()):
            iteration, env_steps, found = unlogged
            figures = Figures(found.mean, found.worst_tenth, found.pools, found.normalized)
            scaled = math.nan if found.normalized_return is None else found.normalized_return
            return LastEvaluation(iteration, env_steps, None, len(found.returns), figures, scaled)
        if not (rows := self.rows(name)):
            return None
        with self.means.reading():
            last = self._parsed(rows[-1])
        at_start = not (last.iteration or last.env_steps or name)
        if at_start and self._folder.progress.last_key() > 0:
            return None
        return None if math.isnan(last.figures.mean) else last  # NaN: several games' raw returns

    def _parsed(self, row: dict[str, str]) -> LastEvaluation:
        iteration, number, mean = int(row["iteration"]), int(row["number"] or 0), float(row["mean"])
        pools = self._pools_at(iteration, number)
        whole = pools.pop("", None)
        # Where the means differ, the worst tenth is of several games' raw returns too.
        worst_tenth = whole.worst_tenth if whole and whole.mean == mean else math.nan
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
        if not (rows := self.rows()):
            return Repeat(wanted.get("episodes"), options)
        with self.means.reading():
            row = rows[-1]
            if row["seed"]:
                flags = {name: row[name] == "1" for name in ("greedy", "recurrent")}
                options = PlayOptions(int(row["seed"]), num_envs=int(row["num_envs"]), **flags)
            listed_at = (int(row["iteration"]), int(row["number"] or 0)) if row["listed"] else None
            return Repeat(int(row["episodes"]), options, row["environment"] or None, listed_at)

    def levels_at(self, iteration: int, number: int, known: LevelSet) -> list[Level]:
        """Return the level of each held-out episode. `known` has the tasks' parameters."""
        tasks = {task.name: task for task in known.held_out_tasks()}
        with self.episodes.reading():
            rows = [x for x in _rows_of(self.episodes, iteration, number) if x["split"] == HELD_OUT]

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


def _rows_of(table: CsvLog, iteration: int, number: int) -> list[dict[str, str]]:
    return [row for row in table.read(iteration) if int(row.get("number") or 0) == number]


def _fingerprint(found: Evaluation) -> str:
    trained = found.on_training.returns if found.on_training else None
    return fingerprint(str([found.levels, found.returns, found.lengths, trained]))


def _is_old_copy(row: dict[str, str], found: Evaluation) -> bool:
    """Return whether an earlier release logged this evaluation, with fewer of its figures."""
    return not row["fingerprint"] and math.isclose(float(row["mean"]), found.mean)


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
