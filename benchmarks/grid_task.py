"""A config file's MiniGrid levels, played from a table of states, as a task of small_ppo."""

import numpy as np
from grid_table import WON, GridTable
from small_ppo import sample
from torch import nn

import seedsched
from seedsched.config.named_function import NamedFunction

HELD_OUT = 2 * 10**9  # 50 levels for each pool, apart from those of `seedsched compare`


class GridTask:
    def __init__(self, file):
        make_env = NamedFunction.checked(file.train.make_env, file.folder)
        pools = file.curriculum.levels

        def table(seeds):
            levels = [seedsched.Level(p.env_name, None, n) for p in pools for n in seeds(p)]
            return GridTable(make_env, levels)

        self.table = table(lambda pool: pool.start_levels().tolist())
        self.held_out = table(lambda _: range(HELD_OUT, HELD_OUT + 50))

    def network(self):
        return nn.Sequential(
            *(nn.Linear(self.table.observations.shape[1], 128), nn.ReLU()),
            *(nn.Linear(128, 128), nn.ReLU()),
            nn.Linear(128, self.table.actions + 1),
        )

    def start(self, worker):
        self.worker = worker
        self.playing = [worker.next_level(lane) for lane in range(worker.lanes)]
        self.states = self.table.firsts[[a.level_index for a in self.playing]]
        self.ages = np.zeros(worker.lanes, int)

    def observe(self):
        return self.table.observations[self.states]

    def drawn(self):
        return [(a.ticket, a.level_index) for a in self.playing]

    def rewards(self, after, ages):
        return (after == WON) * (1 - 0.9 * ages / self.table.limit)

    def step(self, actions):
        self.states = after = self.table.step(self.states, actions)
        self.ages += 1
        rewards, late = self.rewards(after, self.ages), self.ages == self.table.limit
        dones, cut = (after < 0) | late, (after >= 0) & late
        finals = self.table.observations[after[cut]] if cut.any() else None
        for lane in dones.nonzero()[0].tolist():
            self.worker.report(self.playing[lane], rewards[lane], int(self.ages[lane]))
            self.playing[lane] = self.worker.next_level(lane)
            after[lane], self.ages[lane] = self.table.firsts[self.playing[lane].level_index], 0
        return rewards, dones, cut, finals

    def evaluate(self, network):
        table, total = self.held_out, 0.0
        states = np.tile(table.firsts, 2)
        for age in range(1, table.limit + 1):
            after = table.step(states, sample(network(table.observations[states])))
            states, total = after[after >= 0], total + self.rewards(after, age).sum()
        return total / (2 * len(table.firsts))
