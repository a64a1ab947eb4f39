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
    """Return `count` levels: evenly spaced if `levels` has more, or else repeated in turn."""
    size = len(levels)
    if count >= size:
        chosen = [levels[episode % size] for episode in range(count)]
    else:
        chosen = [levels[episode * size // count] for episode in range(count)]
    for episode, level in enumerate(chosen):
        # A task that is repeated, or has no seed, gets a different seed in each episode.
        if isinstance(level, Task) and (episode >= size or not level.start_level):
            chosen[episode] = level.seeded(level.start_level + episode)
    return chosen


@dataclass(frozen=True)
class EvaluationSetup:
    """The environments and levels of one run."""

    factory: EnvFactory
    training: LevelSet
    ever: LevelSet  # every level that the run ever had, even if it has left the pools
    evaluation: LevelSet | None = None  # if the user chose the held-out levels

    @property
    def environment(self) -> str:
        """The description of the environment, as JSON."""
        return self.factory.spec(self.training.pools[0].env_name).to_json()

    def held_out_shares(self, played: list[Level]) -> dict[Kind, float]:
        """Return the weight of each game and mode: equal, unless the user chose the levels."""
        return equal_shares(played) if self.evaluation is None else shares_of(played)

    def held_out(self, count: int) -> list[Level]:
        if self.evaluation is None:
            return held_out.default_levels(self.training, self.ever, count)
        held_out.check(self.training, self.ever, self.evaluation)
        return spread(self.evaluation, count)

    @property
    def pools(self) -> list[Pool]:
        """The pools of the held-out levels, if the user chose any, and then those of training."""
        if self.evaluation:
            return [*self.evaluation.pools, *self.training.pools]
        return list(self.training.pools)

    def chosen(self, levels: Levels) -> tuple[list[Level], list[Pool]]:
        """Return the levels that a user listed, and the pools among them.

        Bare seeds are played in each game and mode of the run.
        """
        tasks = self._tasks()
        if isinstance(levels, str) and tasks and not os.path.exists(levels):
            names = [levels] if levels in tasks else levels.split(",")
            # Text that starts with a digit is ranges of seeds, unless it names a task.
            if not levels[:1].isdecimal() or names[0].strip() in tasks:
                levels = [self._task(name.strip()) for name in names]
        if isinstance(levels, str | os.PathLike):
            starts_with_digit = isinstance(levels, str) and levels[:1].isdecimal()
            key = "seeds" if starts_with_digit and not os.path.exists(levels) else "file"
            levels = [
                {"env_name": name, "distribution_mode": mode, key: levels}
                for name, mode in self._seeded_games()
            ]
        chosen: list[Level] = []
        listed_pools: list[Pool] = []
        for item in levels:
            if isinstance(item, Task):
                chosen.append(item)
            elif isinstance(item, str) and tasks:
                chosen.append(self._task(item))
            elif isinstance(item, Level):
                game = games.resolve(item.env_name, item.distribution_mode)
                chosen.append(Level(*game, arguments.start_level(item.start_level)))
            elif isinstance(item, Pool | Mapping):
                pools = EvaluationConfig(levels=expand_pools([item], Path())).levels or ()
                chosen += LevelSet(pools)
                listed_pools += pools
            else:
                seed = arguments.start_level(item)
                chosen += [Level(*game, seed) for game in self._seeded_games()]
        if not chosen:
            raise InvalidArgumentError("levels is empty; give at least one level")
        return chosen, listed_pools

    def _tasks(self) -> dict[str, Task]:
        levels = LevelSet(self.pools)
        return {task.name: task for task in (*levels.tasks(), *levels.held_out_tasks())}

    def _task(self, name: str) -> Task:
        tasks = self._tasks()
        if name not in tasks:
            hint = suggest(name, tasks) if tasks else "it has no tasks at all"
            raise InvalidArgumentError(f"the run has no task named {name!r:.100}; {hint}")
        return tasks[name]

    def _seeded_games(self) -> list[tuple[str, str | None]]:
        """Return the games and modes whose training levels are seeds rather than tasks."""
        seeded = [pool.game for pool in self.training.pools if not pool.tasks]
        if not seeded:
            raise InvalidArgumentError(
                "this run's levels are tasks, so give their names, not seeds"
            )
        return list(dict.fromkeys(seeded))

    def level(self, start_level: int | str, env_name: str | None, mode: str | None) -> Level:
        """Return one level, or a task by name.

        The game or the mode may be left out if the run has only one.
        """
        if isinstance(start_level, str):
            if start_level in self._tasks() or not start_level.isdecimal():
                return self._task(start_level)
            start_level = int(start_level)
        matching = [
            (name, trained_mode)
            for name, trained_mode in self._seeded_games()
            if not env_name or env_name.lower() == name.lower()
        ]
        if matching:
            candidates = {
                games.resolve(name, mode or trained_mode) for name, trained_mode in matching
            }
        else:  # a game that the run does not train on
            candidates = {games.resolve(env_name or "", mode)}
        if len(candidates) > 1:
            labels = ", ".join(sorted(game_label(*game) for game in candidates))
            raise InvalidArgumentError(
                f"the run mixes {labels}; choose with --env-name and --distribution-mode"
            )
        return Level(*candidates.pop(), arguments.start_level(start_level))
