"""Makes a task for the small PPO out of a world whose lanes all step in one array operation."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

import seedsched
from suite.mlp import MLP
from suite.ppo import Network, Step, sample

HELD_OUT = 2 * 10**9  # the first held-out seed, apart from those of `seedsched compare`
_HELD_OUT_PER_POOL, _EPISODES_PER_LEVEL = 50, 2


class World(Protocol):
    """Plays a fixed list of levels, which it knows by their places in that list."""

    features: int
    actions: int
    limit: int  # steps in an episode

    def open(self, lanes: int, rng: np.random.Generator) -> None: ...

    def begin(self, lanes: np.ndarray, levels: np.ndarray) -> None: ...

    def observe(self) -> np.ndarray: ...

    def step(self, actions: np.ndarray, ages: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rewards, and where the episode ended before its limit. Ages count this step."""


class ArrayTask:
    def __init__(self, file, make_world: Callable[[list[seedsched.Level]], World]) -> None:
        pools = file.curriculum.levels
        seeds = range(HELD_OUT, HELD_OUT + _HELD_OUT_PER_POOL)
        self.world = make_world(
            [seedsched.Level(p.env_name, None, n) for p in pools for n in p.start_levels().tolist()]
        )
        held_out = [seedsched.Level(p.env_name, None, n) for p in pools for n in seeds]
        self.held_out, self.held_out_count = make_world(held_out), len(held_out)

    def network(self, lr: float, grad_clip: float, seed: int) -> MLP:
        return MLP([self.world.features, 128, 128, self.world.actions + 1], lr, grad_clip, seed)

    def start(self, worker: seedsched.Worker, rng: np.random.Generator) -> None:
        self.worker, self.rng = worker, rng
        self.playing = [None] * worker.lanes
        self.draws = np.zeros((worker.lanes, 3), np.int64)
        self.ages, self.returns = np.zeros(worker.lanes, int), np.zeros(worker.lanes)
        self.world.open(worker.lanes, self.rng)
        self._begin(np.arange(worker.lanes))

    def _begin(self, lanes: np.ndarray) -> None:
        for lane in lanes.tolist():
            self.playing[lane] = drawn = self.worker.next_level(lane)
            self.draws[lane] = drawn.ticket, drawn.level_index, drawn.replay
        self.ages[lanes] = self.returns[lanes] = 0
        self.world.begin(lanes, self.draws[lanes, 1])

    def observe(self) -> np.ndarray:
        return self.world.observe()

    def drawn(self) -> np.ndarray:
        return self.draws.copy()

    def step(self, actions: np.ndarray) -> Step:
        self.ages += 1
        rewards, ended = self.world.step(actions, self.ages)
        self.returns += rewards
        cut = ~ended & (self.ages == self.world.limit)
        finals = self.world.observe()[cut] if cut.any() else None
        dones = ended | cut
        if len(lanes := dones.nonzero()[0]):
            for lane in lanes.tolist():
                self.worker.report(self.playing[lane], self.returns[lane], int(self.ages[lane]))
            self._begin(lanes)
        return Step(rewards, dones, cut, finals)

    def evaluate(self, network: Network, final: bool) -> float:
        world, levels = self.held_out, np.arange(self.held_out_count).repeat(_EPISODES_PER_LEVEL)
        world.open(len(levels), self.rng)
        world.begin(np.arange(len(levels)), levels)
        playing, total = np.ones(len(levels), bool), 0.0
        for age in range(1, world.limit + 1):
            actions = sample(network(world.observe()), self.rng)
            rewards, ended = world.step(actions, np.full(len(levels), age))
            total += rewards[playing].sum()
            playing &= ~ended
        return total / len(levels)

    def close(self) -> None:
        pass
