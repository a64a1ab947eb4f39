"""The tasks of the suite: each is a config file, some changes to it, and what plays its levels."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from seedsched.config.config import ConfigFile
from seedsched.config.imports import NamedFunction
from seedsched.core.games import GAMES
from suite import coins, grids
from suite.arrays import ArrayTask
from suite.ppo import Playable
from suite.procgen_task import ProcgenTask

EXAMPLES = Path(__file__).parents[2] / "examples"


def on_grids(file: ConfigFile, world: type[grids.Grids] = grids.Grids) -> ArrayTask:
    make_env = NamedFunction.checked(file.train.make_env, file.folder)
    return ArrayTask(file, functools.partial(world, make_env))


class Task(NamedTuple):
    about: str
    file: Path
    changes: tuple[str, ...] = ()
    build: Callable[[ConfigFile], Playable] = on_grids
    quick: bool = True


def _pools(size: int, success_return: float, *names: str) -> str:
    pools = [{"env_name": n, "num_levels": size, "success_return": success_return} for n in names]
    return f"curriculum.levels={json.dumps(pools)}"


def _crossings(size: int, *rivers: int) -> str:
    return _pools(size, 0.01, *(f"MiniGrid-LavaCrossingS9N{n}-v0" for n in rivers))


def _field(about: str, world: type[coins.Coins], iterations: int) -> Task:
    pools = _pools(50, 5, *(f"Hazards{percent}-v0" for percent in (5, 15, 25, 35)))
    changes = (pools, f"train.iterations={iterations}", "train.normalize_returns=true")
    return Task(about, _LAVA, changes, lambda file: ArrayTask(file, world))


_LAVA, _KEYS = EXAMPLES / "compare_lava.yaml", EXAMPLES / "compare_keys.yaml"
_EXPLORING = "train.config.entropy_coeff=0.04"  # with less, noise freezes half of all runs
NAMED_TASKS = {
    "lava": Task("crossings of one to five rivers", _LAVA),
    "rooms": Task("4 short levels among 196 long ones", EXAMPLES / "compare.yaml"),
    "more_rooms": Task("20 short levels among 180 longer", EXAMPLES / "compare_rooms.yaml"),
    "keys": Task("a key and a door, in four sizes", _KEYS),
    "alike": Task("200 crossings of one river", _LAVA, (_crossings(200, 1),)),
    "unwinnable": Task(
        "crossings, half of them with no goal",
        _LAVA,
        (_crossings(100, 1, 2),),
        lambda file: on_grids(file, grids.UnwinnableGrids),
    ),
    "chance": Task(
        "keys, a third of them paid by a coin toss",
        _KEYS,
        (_pools(66, 0.01, *(f"MiniGrid-DoorKey-{n}x{n}-v0" for n in (5, 6, 8))), _EXPLORING),
        lambda file: on_grids(file, grids.ChanceGrids),
    ),
    "coins": _field("dense rewards, among deadly pits", coins.Coins, 20),
    "harvest": _field("dense rewards, in episodes of one length", coins.Harvest, 12),
    "noise": _field("harvest, with a quarter paid in noise", coins.NoisyHarvest, 12),
    "coinrun": Task(
        "Procgen's coinrun, easy, in colour",
        EXAMPLES / "compare_procgen.yaml",
        build=ProcgenTask,
        quick=False,
    ),
}

_BUDGETS = {"easy": {"easy": 200}, "hard": {"hard": 200}, "mixed": {"easy": 10, "hard": 190}}


def _plain_procgen(game: str, budget: dict[str, int]) -> Task:
    pools = [{"env_name": game, "distribution_mode": m, "num_levels": n} for m, n in budget.items()]
    changes = (f"curriculum.levels={json.dumps(pools)}",)
    return Task(game, EXAMPLES / "compare_ninja.yaml", changes, ProcgenTask, quick=False)


PLAIN_PROCGEN = {
    f"{game}_{name}": _plain_procgen(game, budget)
    for game in GAMES
    for name, budget in _BUDGETS.items()
}
TASKS = NAMED_TASKS | PLAIN_PROCGEN
