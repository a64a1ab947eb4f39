"""Evaluates any trainer's policy."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from seedsched.core.levels import Level, LevelSet, Pool
from seedsched.experiments.arena import Arena, Levels, spread
from seedsched.experiments.play import play
from seedsched.experiments.player import ROWS, Player
from seedsched.experiments.results import Evaluation

_DEFAULT_EPISODES = 100


def evaluate_player(
    player: Player,
    arena: Arena,
    episodes: int | None = None,
    *,
    levels: Levels = "held_out",
    num_envs: int = ROWS,
    gap: bool = True,
    look_alikes: bool = True,
) -> Evaluation:
    """The arguments are those of `seedsched.evaluate`."""

    def on(chosen: list[Level], pools: Sequence[Pool] = ()) -> Evaluation:
        played = play(player, arena.recipe, dict(enumerate(chosen)), num_envs)
        return Evaluation.of(played, LevelSet([*pools, *arena.pools]))

    named = levels.lower().replace("-", "_") if isinstance(levels, str) else None
    if named in ("train", "training"):
        return on(spread(arena.training, episodes or _DEFAULT_EPISODES), arena.training.pools)
    if named != "held_out":
        given, pools = arena.chosen(levels)
        return on(spread(given, episodes or len(given)), pools)
    result = on(arena.held_out(episodes or _DEFAULT_EPISODES))
    if look_alikes:
        result = dataclasses.replace(result, look_alikes=arena.look_alikes(result.levels))
    if not gap:
        return result
    train_mean = on(spread(arena.training, len(result.returns))).mean
    return dataclasses.replace(result, train_mean=train_mean, gap=train_mean - result.mean)
