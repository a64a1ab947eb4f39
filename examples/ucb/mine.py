"""An upper-confidence strategy over named tasks, with its own metric and a prior from a table.

seedsched train examples/ucb/run.yaml --out runs/ucb
"""

import gymnasium as gym
import numpy as np

import seedsched


class UCB(seedsched.Strategy):
    """Favours the tasks on which the pendulum may still be far from upright."""

    class Options(seedsched.StrategyOptions):
        exploration: float = 0.5

    def setup(self):
        # The table's guess counts as one episode. A blank cell is NaN.
        self.totals = np.nan_to_num(self.context.columns["prior"], nan=0.5)
        self.counts = np.ones(self.context.size)

    def update(self, batch):
        tilts = batch.metrics["tilt"]  # NaN where an episode did not report it
        self.totals[batch.played] += batch.total(np.nan_to_num(tilts))
        self.counts[batch.played] += batch.total(np.isfinite(tilts))

    def weights(self):
        bonus = self.options.exploration * np.sqrt(np.log(self.counts.sum()) / self.counts)
        bounds = self.totals / self.counts + bonus
        # A round has many draws, so the best task gets most of them, and not all.
        return np.exp(10 * (bounds - bounds.max()))


class Tilt(gym.Wrapper):
    """Puts in the info how far the pendulum is from upright, from 0 to 1."""

    def step(self, action):
        observation, *rest, info = self.env.step(action)
        return observation, *rest, info | {"tilt": (1 - observation[0]) / 2}


def make_env(level):
    return Tilt(gym.make(level.env_name, **level.params))
