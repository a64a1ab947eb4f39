"""Plays training levels without learning from them, and reports the outcomes as probes."""

from __future__ import annotations

from seedsched.config.train import SweepConfig
from seedsched.core.level import Level, Task
from seedsched.core.levels import HELD_OUT_START
from seedsched.core.sequence import derive
from seedsched.envs.lanes import declared_metrics
from seedsched.envs.recipe import Recipe
from seedsched.experiments.play import play
from seedsched.experiments.player import Player
from seedsched.experiments.results import Played
from seedsched.run.handle import Run


def sweep(
    player: Player, recipe: Recipe, run: Run, wanted: SweepConfig, number: int
) -> list[Played]:
    """Play the sweep of this `number`, counted from 0. Each goes on where the one before ended."""
    catalog = run._link.synced()
    count = min(wanted.levels, len(catalog.current))
    chosen = [catalog.current[(number * count + i) % len(catalog.current)] for i in range(count)]

    def seeded(level: Level, episode: int) -> Level:
        seed = derive(catalog.seed, "sweep", number, episode) % HELD_OUT_START
        return level.seeded(seed) if isinstance(level, Task) else level

    levels = {n: seeded(level, n) for n, level in enumerate(chosen * wanted.episodes)}
    played = play(player, recipe, levels)
    run.report_probes(
        (
            p.level,
            p.episode_return,
            p.length,
            None,
            p.success,
            declared_metrics(p.last_info or {}, catalog.metrics),
        )
        for p in played
    )
    return played
