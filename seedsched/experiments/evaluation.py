"""Evaluates any trainer's policy."""

from __future__ import annotations

import dataclasses

from seedsched.core.levels import Level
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
) -> Evaluation:
    """The arguments are those of `seedsched.evaluate`."""

    def on(chosen: list[Level]) -> Evaluation:
        played = play(player, arena.recipe, dict(enumerate(chosen)), num_envs)
        return Evaluation.of(played, arena.training)

    named = levels.lower().replace("-", "_") if isinstance(levels, str) else None
    if named in ("train", "training"):
        return on(spread(arena.training, episodes or _DEFAULT_EPISODES))
    if named != "held_out":
        given = arena.chosen(levels)
        return on(spread(given, episodes or len(given)))
    result = on(arena.held_out(episodes or _DEFAULT_EPISODES))
    if not gap:
        return result
    train_mean = on(spread(arena.training, len(result.returns))).mean
    return dataclasses.replace(result, train_mean=train_mean, gap=train_mean - result.mean)
