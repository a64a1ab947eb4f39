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
    agent: Callable[[Worker, PPOSettings, int], Agent]  # the int is a seed
    ppo: PPOSettings
    episodes: int = 400  # of the last evaluation

    def with_levels(self, count: int) -> SuiteTask:
        """Return the task with about `count` levels, split among its pools as before."""
        pools = []
        for pool in self.pools:
            size = max(1, round(pool.size * count / LEVELS))
            pools.append(pool.model_copy(update={"num_levels": size}))
        return replace(self, pools=tuple(pools))

    def with_training(self, longer: int, lr: float | None) -> SuiteTask:
        """Return the task with `longer` times the steps, and perhaps another learning rate."""
        ppo = replace(self.ppo, iterations=longer * self.ppo.iterations, lr=lr or self.ppo.lr)
        return replace(self, ppo=ppo)


def _grid_task(
    pool_sizes: dict[str, int],
    rules: grids.Rules,
    world: type[grids.Grids] = grids.Grids,
    entropy: float = 0.01,
) -> SuiteTask:
    pools = tuple(
        Pool(env_name=f"MiniGrid-{name}", num_levels=size, success_return=0.01)
        for name, size in pool_sizes.items()
    )
    agent = partial(ArrayAgent, partial(world, rules))
    return SuiteTask(pools, agent, PPOSettings(entropy_coeff=entropy))


def _coins_task(world: type[coins.Coins], iterations: int) -> SuiteTask:
    pools = tuple(
        Pool(env_name=f"{world.__name__}{hazard_percent}-v0", num_levels=50, success_return=5)
        for hazard_percent in (5, 15, 25, 35)
    )
    ppo = PPOSettings(iterations=iterations, normalize_returns=True)
    return SuiteTask(pools, partial(ArrayAgent, world), ppo)


_LAVA = [f"LavaCrossing{kind}-v0" for kind in ("S9N1", "S9N2", "S9N3", "S11N5")]
_TWO_ROOMS = "MultiRoom-N2-S4-v0"
_FOUR_ROOMS = "MultiRoom-N4-S5-v1"
_SIX_ROOMS = "MultiRoom-N4-S5-v0"  # despite its name
_DOOR_KEY = [f"DoorKey-{side}x{side}-v0" for side in (5, 6, 8, 16)]
_HIGH_ENTROPY = 0.04  # with less, noise or a rare reward stalls half of all runs
QUICK = {
    "lava": _grid_task(dict.fromkeys(_LAVA, 50), grids.CROSSINGS),
    "rooms": _grid_task({_TWO_ROOMS: 4, _SIX_ROOMS: 196}, grids.ROOMS, entropy=_HIGH_ENTROPY),
    "more_rooms": _grid_task(
        {_TWO_ROOMS: 20, _FOUR_ROOMS: 90, _SIX_ROOMS: 90}, grids.ROOMS, entropy=_HIGH_ENTROPY
    ),
    "keys": _grid_task(dict.fromkeys(_DOOR_KEY, 50), grids.KEYS),
    "alike": _grid_task({_LAVA[0]: 200}, grids.CROSSINGS),
    "unwinnable": _grid_task(dict.fromkeys(_LAVA[:2], 100), grids.CROSSINGS, grids.UnwinnableGrids),
    "chance": _grid_task(
        dict.fromkeys(_DOOR_KEY[:3], 66), grids.KEYS, grids.ChanceGrids, entropy=_HIGH_ENTROPY
    ),
    "step_cost": _grid_task(
        dict.fromkeys(_DOOR_KEY[:3], 66), grids.KEYS, grids.StepCostGrids, entropy=_HIGH_ENTROPY
    ),
    "coins": _coins_task(coins.Coins, iterations=20),
    "harvest": _coins_task(coins.Harvest, iterations=12),
    "noise": _coins_task(coins.NoisyHarvest, iterations=12),
}

_PLAIN_SHAPES = {
    "use_backgrounds": False,
    "use_monochrome_assets": True,
    "restrict_themes": True,
    "num_threads": 0,  # the other cores are busy with other runs
}
_TINY_PPO = PPOSettings(
    iterations=160, rollout_steps=128, epochs=2, value_coeff=0.25, normalize_returns=True
)
_CENTRED_PPO = replace(_TINY_PPO, iterations=500, rollout_steps=64)
# By the suffix of a Procgen task's name: the size of its pool of each distribution mode.
_POOL_SIZES = {"easy": {"easy": 200}, "hard": {"hard": 200}, "mixed": {"easy": 10, "hard": 190}}


def _procgen_task(game: str, pool_sizes: dict[str, int]) -> SuiteTask:
    pools = tuple(
        Pool(env_name=game, distribution_mode=mode, num_levels=size)
        for mode, size in pool_sizes.items()
    )
    if game in SIGHTS:
        agent = partial(centred_agent, SIGHTS[game], _PLAIN_SHAPES)
        return SuiteTask(pools, agent, _CENTRED_PPO, episodes=1000)
    agent = partial(pixel_agent, "tiny", _PLAIN_SHAPES | {"paint_vel_info": True})
    return SuiteTask(pools, agent, _TINY_PPO, episodes=2000)


def find(name: str) -> SuiteTask:
    """Return a quick task, or a Procgen task in plain shapes, such as ninja_hard."""
    if name in QUICK:
        return QUICK[name]
    game, _, suffix = name.rpartition("_")
    if game in GAMES and suffix in _POOL_SIZES:
        return _procgen_task(game, _POOL_SIZES[suffix])
    hint = f"write {name}_easy or {name}_hard" if name in GAMES else suggest(name, QUICK)
    raise ConfigError(f"unknown task {name!r}; {hint}")
