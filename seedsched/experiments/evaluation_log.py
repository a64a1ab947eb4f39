"""The held-out evaluations in a run folder: evaluations.csv and pools.csv."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from seedsched.core import held_out
from seedsched.core.level import level_from
from seedsched.core.levels import LevelSet, Pool
from seedsched.errors import ConfigError
from seedsched.experiments.results import Evaluation, Figures, Played, PoolResult
from seedsched.experiments.tables import CsvLog, text_of

COLUMNS = (
    "iteration",
    "env_steps",
    "episodes",
    "mean",
    "low",
    "high",
    "normalized_return",
    "normalized",  # 1 if `mean`, `low` and `high` are too, because the levels are of several games
    "listed",  # a fingerprint of levels that a script chose, or `_TRAINED_ON`
)
# Each evaluation has a row with no pool, for all its episodes, and then one for each pool.
POOL_COLUMNS = ("iteration", "pool", "episodes", "mean", "worst_tenth", "success_rate")
_TRAINED_ON = "training levels"


class LastEvaluation(NamedTuple):
    iteration: int
    env_steps: int
    listed: str | None
    episodes: int
    figures: Figures


class EvaluationLog:
    """Before version 3, a row could be of training levels, or average several games' raw returns.

    And a study's last evaluation may be in result.json alone. Reading puts all three right.
    """

    def __init__(self, folder: Path, record: Callable[[], dict[str, Any]]) -> None:
        """`record` reads the folder's run.json."""
        self.means = CsvLog(folder / "evaluations.csv", COLUMNS)
        self.pools = CsvLog(folder / "pools.csv", POOL_COLUMNS)
        self._old_result, self._record = folder / "result.json", record

    def write(self, iteration: int, env_steps: int, found: Evaluation) -> None:
        low, high = found.interval or (None, None)
        figures = (found.mean, low, high, found.normalized_return, int(found.normalized))
        whole = PoolResult(len(found.returns), found.mean, found.worst_tenth, None)
        pools = {"": whole, **found.pools}
        rows = [
            (iteration, " ".join(name.splitlines()), *dataclasses.astuple(result))
            for name, result in pools.items()
        ]
        self.pools.put(iteration, rows)
        row = (iteration, env_steps, len(found.returns), *figures, found.listed)
        self.means.put(iteration, [row])

    def rewind(self, iteration: int) -> None:
        self.means.rewind(iteration)
        self.pools.rewind(iteration)

    def upgrade(self, steps: list[int]) -> None:
        """Rewrite the files in today's format. `steps` are the run's after each iteration."""
        result = self._result(steps)
        self.means.replace(self._all_rows())
        if result:
            self.write(len(steps), steps[-1], result)

    def rows(self) -> list[dict[str, str]]:
        with self.means.reading():
            return [row for row in self._all_rows() if row["listed"] != _TRAINED_ON]

    def last(self, steps: list[int]) -> LastEvaluation | None:
        if found := self._result(steps):
            figures = Figures(found.mean, found.worst_tenth, found.pools, found.normalized)
            return LastEvaluation(len(steps), steps[-1], None, len(found.returns), figures)
        if not (rows := self.rows()):
            return None
        with self.means.reading():
            row = rows[-1]
            iteration, env_steps = int(row["iteration"]), int(row["env_steps"])
            mean, episodes = float(row["mean"]), int(row["episodes"])
        if (steps and not iteration) or math.isnan(mean):
            return None  # it was before training, or of raw returns that have no common scale
        pools = self._pools_at(iteration)
        whole = pools.pop("", None)
        # Where the means differ, the worst tenth is of several games' raw returns too.
        worst_tenth = whole.worst_tenth if whole and whole.mean == mean else math.nan
        figures = Figures(mean, worst_tenth, pools, row["normalized"] == "1")
        return LastEvaluation(iteration, env_steps, row["listed"] or None, episodes, figures)

    def _pools_at(self, iteration: int) -> dict[str, PoolResult]:
        with self.pools.reading():
            return {
                text_of(row["pool"]): PoolResult(
                    int(row["episodes"]),
                    float(row["mean"]),
                    float(row["worst_tenth"]),
                    float(row["success_rate"]) if row["success_rate"] else None,
                )
                for row in self.pools.read()
                if int(row["iteration"]) == iteration
            }

    def _all_rows(self) -> list[dict[str, str]]:
        rows = self.means.read()
        if not rows or "listed" in rows[0]:
            return rows
        pools, is_held_out = self._evaluated_pools()
        added = {"normalized": "0", "listed": "" if is_held_out else _TRAINED_ON}
        if pools.return_bounds is None:
            return [row | added for row in rows]
        added |= {"normalized": "1", "low": "", "high": ""}
        return [row | added | {"mean": row["normalized_return"] or "nan"} for row in rows]

    def _result(self, steps: list[int]) -> Evaluation | None:
        """What result.json holds, unless the run has gone on since."""
        if not self._old_result.exists() or self._record()["version"] > 2:
            return None
        saved = json.loads(self._old_result.read_text())
        pools, is_held_out = self._evaluated_pools()
        if not is_held_out or [saved["env_steps"]] != steps[-1:]:
            return None
        levels = map(level_from, saved["levels"])
        episodes = zip(levels, saved["returns"], saved["lengths"], saved["successes"], strict=True)
        return Evaluation.of([Played(n, *each) for n, each in enumerate(episodes)], pools)

    def _evaluated_pools(self) -> tuple[LevelSet, bool]:
        """The pools that describe the config's evaluation, and whether its levels are held out."""
        config = self._record()["config"]
        training = LevelSet([Pool(**pool) for pool in config["curriculum"]["levels"]])
        chosen = (config["train"].get("evaluation") or {}).get("levels") or ()
        listed = LevelSet([Pool(**pool) for pool in chosen])
        pools = LevelSet([*listed.pools, *training.pools])
        try:
            held_out.check(training, training, listed or None)
        except ConfigError:
            return pools, False
        return pools, True
