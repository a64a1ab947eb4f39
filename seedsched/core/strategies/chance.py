"""Tells returns that depend on the agent from those that are pure chance.

Where the agent matters, a level's returns go with its episodes' lengths, or they change as training
goes on. Chance does neither. Each of the two is tested by a regression over the level's episodes.
"""

from __future__ import annotations

import numpy as np

from seedsched.core.strategies.inputs import Batch

SUMS = 9  # for each level: episodes; Σy and Σy²; then Σx, Σx² and Σxy for each of the two causes
_PRIOR_ODDS = 3.0  # that the agent matters, before any evidence
_EFFECT = 1.0  # Zellner's g for each episode: the larger, the sooner no effect counts as chance
_ROUNDING = 1e-13


def added(sums: np.ndarray, batch: Batch, returns: np.ndarray) -> np.ndarray:
    """`sums` has a column for each level in `batch.played`. Returns them with its episodes."""
    terms = [np.ones(len(returns)), returns, returns * returns]
    for cause in np.log1p([batch.lengths, sums[0, batch.groups]]):
        terms += [cause, cause * cause, cause * returns]
    return sums + [batch.total(term) for term in terms]


def scatter(count: np.ndarray, total: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """The sum of squared deviations from the mean; exactly 0 for values that are all the same."""
    deviations = squares - total * total / count
    return np.where(deviations > _ROUNDING * squares, deviations, 0.0)


def belief_in_skill(sums: np.ndarray) -> np.ndarray:
    """For each column, by how much skill is more probable than chance; 0 if it is not."""
    count, y, yy = sums[:3]
    x, xx, xy = sums[3::3], sums[4::3], sums[5::3]
    scatters = scatter(count, x, xx) * scatter(count, y, yy)
    testable = scatters > 0
    r_squared = np.minimum(1, (xy - x * y / count) ** 2 / np.where(testable, scatters, np.inf))
    # The Bayes factor of a line against a constant, under a g-prior (Liang et al., 2008).
    g = _EFFECT * count
    log_factors = (count - 2) * np.log1p(g) - (count - 1) * np.log1p(g * (1 - r_squared))
    log_odds = np.log(_PRIOR_ODDS) + (testable * log_factors).sum(axis=0) / 2
    return np.tanh(np.maximum(log_odds, 0) / 2)  # (odds - 1) / (odds + 1)


def patience(sums: np.ndarray, low: np.ndarray) -> np.ndarray:
    """For each column, the belief that a level keeps while it is won too rarely to be judged.

    A hard level can be won once in twenty tries for hundreds of episodes, and then be learned.
    """
    count, total, squares = sums[:3]
    height = np.maximum(total / count - low, 0) ** 2
    # Exactly the win rate if all wins pay alike and a loss pays `low`; near 1 for dense rewards.
    win_rate = height / np.maximum(height + scatter(count, total, squares) / count, 1e-300)
    return (1 - win_rate**2) * np.exp(-count * win_rate**3 / 2)
