"""Evaluates any trainer's policy."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from seedsched.core.digest import fingerprint
from seedsched.core.levels import Level, LevelSet, Pool
from seedsched.experiments.arena import Arena, Levels, spread
from seedsched.experiments.play import play
from seedsched.experiments.player import ROWS, Player
from seedsched.experiments.results import Evaluation, Kind, equal_shares, kind_of, shares_of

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

    def on(
        chosen: list[Level], pools: Sequence[Pool] = (), shares: Mapping[Kind, float] | None = None
    ) -> Evaluation:
        played = play(player, arena.recipe, dict(enumerate(chosen)), num_envs)
        result = Evaluation.of(played, LevelSet([*pools, *arena.pools]), shares)
        return dataclasses.replace(result, environment=arena.recipe.spec(arena.training).to_json())

    named = levels.lower().replace("-", "_") if isinstance(levels, str) else None
    if named in ("train", "training"):
        return on(spread(arena.training, episodes or _DEFAULT_EPISODES), arena.training.pools)
    if named != "held_out":
        given, pools = arena.chosen(levels)
        result = on(spread(given, episodes or len(given)), pools)
        return dataclasses.replace(result, listed=fingerprint(sorted(set(map(str, given)))))

    chosen = arena.held_out(episodes or len(arena.evaluation or ()) or _DEFAULT_EPISODES)
    shares = equal_shares(chosen) if arena.evaluation is None else shares_of(chosen)
    result = on(chosen, shares=shares)
    if look_alikes:
        result = dataclasses.replace(result, look_alikes=arena.look_alikes(result.levels))
    if gap and (counterparts := _counterparts(chosen, arena.training)):
        train_mean = on(counterparts, arena.training.pools, shares).mean
        result = dataclasses.replace(result, train_mean=train_mean, gap=train_mean - result.mean)
    return result


def _counterparts(held_out: list[Level], training: LevelSet) -> list[Level]:
    """As many training levels of each game and mode. None at all if one of those has none."""
    kinds, chosen = list(map(kind_of, held_out)), []
    for kind in dict.fromkeys(kinds):
        pools = [pool for pool in training.pools if (*pool.game, bool(pool.tasks)) == kind]
        if not pools:
            return []
        chosen += spread(LevelSet(pools), kinds.count(kind))
    return chosen
