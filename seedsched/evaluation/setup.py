"""Which levels an evaluation plays, and in which environment."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seedsched.config.config import EvaluationConfig
from seedsched.config.level_files import expand_pools
from seedsched.core import games, held_out
from seedsched.core.levels import Level, LevelSet, Pool, Task, game_label
from seedsched.envs.factory import EnvFactory
from seedsched.errors import InvalidArgumentError, suggest
from seedsched.evaluation.results import Kind, equal_shares, shares_of
from seedsched.run import arguments

Levels = str | os.PathLike[str] | Iterable[int | str | Level | Pool | Mapping[str, Any]]


def spread(levels: LevelSet | list[Level], count: int) -> list[Level]:
    """Return `count` levels: evenly spaced if there are more, in turn if there are fewer."""
    size = len(levels)
    chosen = [levels[i % size if count >= size else i * size // count] for i in range(count)]
    for i, level in enumerate(chosen):
        if isinstance(level, Task) and (i >= size or not level.start_level):
            chosen[i] = level.seeded(level.start_level + i)  # each episode starts elsewhere
    return chosen


@dataclass(frozen=True)
class EvaluationSetup:
    """The environments and levels of one run."""

    factory: EnvFactory
    training: LevelSet
    ever: LevelSet  # with the levels that have left the pools
    evaluation: LevelSet | None = None  # if the user chose the held-out levels

    @property
    def environment(self) -> str:
        """The description of the environment, as JSON."""
        return self.factory.spec(self.training.pools[0].env_name).to_json()

    def held_out_shares(self, played: list[Level]) -> dict[Kind, float]:
        """Return how much each game and mode counts: alike, unless the user chose the levels."""
        return equal_shares(played) if self.evaluation is None else shares_of(played)

    def held_out(self, count: int) -> list[Level]:
        if self.evaluation is None:
            return held_out.default_levels(self.training, self.ever, count)
        held_out.check(self.training, self.ever, self.evaluation)
        return spread(self.evaluation, count)

    @property
    def pools(self) -> list[Pool]:
        return [*(self.evaluation.pools if self.evaluation else ()), *self.training.pools]

    def chosen(self, levels: Levels) -> tuple[list[Level], list[Pool]]:
        """Return the levels that a user listed, and the pools among them.

        Bare seeds are played in each game and mode of the run.
        """
        tasks = self._tasks()
        if isinstance(levels, str) and tasks and not os.path.exists(levels):
            names = [levels] if levels in tasks else levels.split(",")
            if not levels[:1].isdecimal() or names[0].strip() in tasks:
                levels = [self._task(name.strip()) for name in names]
        if isinstance(levels, str | os.PathLike):
            ranges = isinstance(levels, str) and levels[:1].isdecimal()
            key = "seeds" if ranges and not os.path.exists(levels) else "file"
            levels = [
                {"env_name": name, "distribution_mode": mode, key: levels}
                for name, mode in self._seeded_games()
            ]
        chosen: list[Level] = []
        listed: list[Pool] = []
        for item in levels:
            if isinstance(item, Task) or (isinstance(item, str) and tasks):
                chosen.append(item if isinstance(item, Task) else self._task(item))
            elif isinstance(item, Level):
                game = games.resolve(item.env_name, item.distribution_mode)
                chosen.append(Level(*game, arguments.start_level(item.start_level)))
            elif isinstance(item, Pool | Mapping):
                pools = EvaluationConfig(levels=expand_pools([item], Path())).levels
                chosen += LevelSet(pools or ())
                listed += pools or ()
            else:
                seed = arguments.start_level(item)
                chosen += [Level(*game, seed) for game in self._seeded_games()]
        if not chosen:
            raise InvalidArgumentError("levels is empty; give at least one")
        return chosen, listed

    def _tasks(self) -> dict[str, Task]:
        levels = LevelSet(self.pools)
        return {task.name: task for task in (*levels.tasks(), *levels.held_out_tasks())}

    def _task(self, name: str) -> Task:
        if name not in (tasks := self._tasks()):
            hint = suggest(name, tasks) if tasks else "it has none"
            raise InvalidArgumentError(f"the run has no task named {name!r:.100}; {hint}")
        return tasks[name]

    def _seeded_games(self) -> list[tuple[str, str | None]]:
        if found := dict.fromkeys(pool.game for pool in self.training.pools if not pool.tasks):
            return list(found)
        raise InvalidArgumentError("this run's levels are tasks, so give their names, not seeds")

    def level(self, start_level: int | str, env_name: str | None, mode: str | None) -> Level:
        """Return one level, or a task by name.

        Game and mode may be left out where the run has one.
        """
        if isinstance(start_level, str):
            if start_level in self._tasks() or not start_level.isdecimal():
                return self._task(start_level)
            start_level = int(start_level)
        fitting = [
            game
            for game in self._seeded_games()
            if (env_name or game[0]).lower() == game[0].lower()
        ]
        options = {games.resolve(name, mode or its_mode) for name, its_mode in fitting}
        if not fitting:
            options = {games.resolve(env_name or "", mode)}
        if len(options) > 1:
            listed = ", ".join(sorted(game_label(*game) for game in options))
            raise InvalidArgumentError(
                f"the run mixes {listed}; choose with --env-name and --distribution-mode"
            )
        return Level(*options.pop(), arguments.start_level(start_level))
