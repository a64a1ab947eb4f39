"""The tasks of the suite: their levels, what plays them, and the PPO's settings."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from seedsched.core.games import GAMES
from seedsched.core.levels import Pool
from seedsched.errors import ConfigError, suggest
from seedsched.run.worker import Worker
from seedsched.suite import coins, grids
from seedsched.suite.arrays import ArrayAgent
from seedsched.suite.centred import SIGHTS
from seedsched.suite.ppo import Agent, PPOSettings
from seedsched.suite.procgen import centred_agent, pixel_agent

LEVELS = 200  # of a task, unless the user chooses


@dataclass(frozen=True)
class SuiteTask:
    pools: tuple[Pool, ...]
    agent: Callable[[Worker, PPOSettings, int], Agent]  # the last is a seed
    ppo: PPOSettings
    episodes: int = 400  # of the last evaluation

    def with_levels(self, count: int) -> SuiteTask:
        """Return the task with about so many levels, split among its pools as before."""
        sizes = (max(1, round(pool.size * count / LEVELS)) for pool in self.pools)
        pools = (
            x.model_copy(update={"num_levels": n}) for x, n in zip(self.pools, sizes, strict=True)
        )
        return replace(self, pools=tuple(pools))

    def with_training(self, longer: int, lr: float | None) -> SuiteTask:
        """Return the task with `longer` times the steps, and perhaps another learning rate."""
        ppo = replace(self.ppo, iterations=longer * self.ppo.iterations, lr=lr or self.ppo.lr)
        return replace(self, ppo=ppo)


def _on_grids(
    sizes: dict[str, int],
    rules: grids.Rules,
    world: type[grids.Grids] = grids.Grids,
    entropy: float = 0.01,
) -> SuiteTask:
    pools = (
        Pool(env_name=f"MiniGrid-{x}", num_levels=n, success_return=0.01) for x, n in sizes.items()
    )
    agent = partial(ArrayAgent, partial(world, rules))
    return SuiteTask(tuple(pools), agent, PPOSettings(entropy_coeff=entropy))


def _on_fields(world: type[coins.Coins], iterations: int) -> SuiteTask:
    names = (f"{world.__name__}{percent}-v0" for percent in (5, 15, 25, 35))
    pools = tuple(Pool(env_name=name, num_levels=50, success_return=5) for name in names)
    return SuiteTask(
        pools, partial(ArrayAgent, world), PPOSettings(iterations, normalize_returns=True)
    )


_RIVERS = [f"LavaCrossing{kind}-v0" for kind in ("S9N1", "S9N2", "S9N3", "S11N5")]
_TWO_ROOMS, _FOUR_ROOMS, _SIX_ROOMS = (
    f"MultiRoom-{x}" for x in ("N2-S4-v0", "N4-S5-v1", "N4-S5-v0")
)
_DOORS = [f"DoorKey-{side}x{side}-v0" for side in (5, 6, 8, 16)]
_EXPLORING = 0.04  # with less entropy, noise or a rare reward freezes half of all runs
QUICK = {
    "lava": _on_grids(dict.fromkeys(_RIVERS, 50), grids.CROSSINGS),
    "rooms": _on_grids({_TWO_ROOMS: 4, _SIX_ROOMS: 196}, grids.ROOMS, entropy=_EXPLORING),
    "more_rooms": _on_grids(
        {_TWO_ROOMS: 20, _FOUR_ROOMS: 90, _SIX_ROOMS: 90}, grids.ROOMS, entropy=_EXPLORING
    ),
    "keys": _on_grids(dict.fromkeys(_DOORS, 50), grids.KEYS),
    "alike": _on_grids({_RIVERS[0]: 200}, grids.CROSSINGS),
    "unwinnable": _on_grids(
        dict.fromkeys(_RIVERS[:2], 100), grids.CROSSINGS, grids.UnwinnableGrids
    ),
    "chance": _on_grids(dict.fromkeys(_DOORS[:3], 66), grids.KEYS, grids.ChanceGrids, _EXPLORING),
    "step_cost": _on_grids(
        dict.fromkeys(_DOORS[:3], 66), grids.KEYS, grids.StepCostGrids, _EXPLORING
    ),
    "coins": _on_fields(coins.Coins, 20),
    "harvest": _on_fields(coins.Harvest, 12),
    "noise": _on_fields(coins.NoisyHarvest, 12),
}

_PLAIN_SHAPES = {
    "use_backgrounds": False,
    "use_monochrome_assets": True,
    "restrict_themes": True,
    "num_threads": 0,  # the other cores have other runs
}
_TINY = PPOSettings(160, rollout_steps=128, epochs=2, value_coeff=0.25, normalize_returns=True)
_CENTRED = replace(_TINY, iterations=500, rollout_steps=64)
_MODES = {"easy": {"easy": 200}, "hard": {"hard": 200}, "mixed": {"easy": 10, "hard": 190}}


def _on_procgen(game: str, sizes: dict[str, int]) -> SuiteTask:
    pools = (Pool(env_name=game, distribution_mode=x, num_levels=n) for x, n in sizes.items())
    if game in SIGHTS:
        agent = partial(centred_agent, SIGHTS[game], _PLAIN_SHAPES)
        return SuiteTask(tuple(pools), agent, _CENTRED, episodes=1000)
    agent = partial(pixel_agent, "tiny", _PLAIN_SHAPES | {"paint_vel_info": True})
    return SuiteTask(tuple(pools), agent, _TINY, episodes=2000)


def find(name: str) -> SuiteTask:
    """Return a quick task, or one of Procgen in plain shapes, such as ninja_hard."""
    game, _, mode = name.rpartition("_")
    if game in GAMES and mode in _MODES:
        return _on_procgen(game, _MODES[mode])
    if name not in QUICK:
        hint = suggest(name, QUICK) if name not in GAMES else f"write {name}_easy or {name}_hard"
        raise ConfigError(f"unknown task {name!r}; {hint}")
    return QUICK[name]
