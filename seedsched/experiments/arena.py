"""Which levels an evaluation plays, and what builds their environments."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from seedsched.config.pools import expand_pools
from seedsched.config.train import EvaluationConfig
from seedsched.core import games
from seedsched.core.digest import fingerprint
from seedsched.core.levels import Level, LevelSet, Pool, game_label, one_of_each_game
from seedsched.envs.recipe import Recipe
from seedsched.errors import InvalidArgumentError
from seedsched.repro import generators
from seedsched.run import arguments

Levels = str | os.PathLike[str] | Iterable[int | Level | Pool | Mapping[str, Any]]
_MOST_COMPARED = 10_000  # training levels; each must be built, which takes about a millisecond


def spread(levels: LevelSet | list[Level], count: int) -> list[Level]:
    """`count` levels: evenly spaced if there are more, in turn if there are fewer."""
    if count >= len(levels):
        return [levels[i % len(levels)] for i in range(count)]
    return [levels[i * len(levels) // count] for i in range(count)]


@dataclass(frozen=True)
class Arena:
    """The environments and levels of one run."""

    recipe: Recipe
    training: LevelSet
    evaluation: LevelSet | None = None  # if the user chose the held-out levels

    def held_out(self, count: int) -> list[Level]:
        if self.evaluation is None:
            return self.training.held_out(count)
        return spread(self.evaluation, count)

    @property
    def pools(self) -> list[Pool]:
        return [*(self.evaluation.pools if self.evaluation else ()), *self.training.pools]

    def look_alikes(self, levels: list[Level]) -> int | None:
        """How many of `levels` start exactly as a training level does; None if too many to tell."""
        if len(self.training) > _MOST_COMPARED:
            return None
        samples = one_of_each_game([*self.training.samples(), *levels])
        recipe = replace(self.recipe, isolated=True)
        with generators.preserved(), contextlib.closing(recipe.engine(samples, 1)) as engine:

            def start(level: Level) -> str:
                engine.start(0, level)
                return fingerprint(level.env_name, engine.observe_lane(0))

            trained_on = set(map(start, self.training))
            return sum(start(level) in trained_on for level in set(levels))

    def chosen(self, levels: Levels) -> tuple[list[Level], list[Pool]]:
        """The levels that a user listed, and the pools among them.

        Bare seeds are played in each game and mode of the run.
        """
        if isinstance(levels, str | os.PathLike):
            ranges = isinstance(levels, str) and levels[:1].isdecimal()
            key = "seeds" if ranges and not os.path.exists(levels) else "file"
            levels = [
                {"env_name": name, "distribution_mode": mode, key: levels}
                for name, mode in self.training.games
            ]
        chosen: list[Level] = []
        listed: list[Pool] = []
        for item in levels:
            if isinstance(item, Level):
                game = games.resolve(item.env_name, item.distribution_mode)
                chosen.append(Level(*game, arguments.start_level(item.start_level)))
            elif isinstance(item, Pool | Mapping):
                pools = EvaluationConfig(levels=expand_pools([item], Path())).levels
                chosen += LevelSet(pools or ())
                listed += pools or ()
            else:
                seed = arguments.start_level(item)
                chosen += [Level(*game, seed) for game in self.training.games]
        if not chosen:
            raise InvalidArgumentError("levels is empty; give at least one")
        return chosen, listed

    def level(self, start_level: int, env_name: str | None, mode: str | None) -> Level:
        """One level. Its game and mode may be left out where the run has only one."""
        fitting = [
            game for game in self.training.games if (env_name or game[0]).lower() == game[0].lower()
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
