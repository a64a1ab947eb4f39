"""Tells the levels whose returns depend on the agent from those that pay by chance.

It works on running sums, with a column for each level.
"""

from __future__ import annotations

import numpy as np

from seedsched.core.strategies import Batch

# For each level: episodes; Σy and Σy²; then Σx, Σx² and Σxy for each of the two causes.
HISTORY_SUMS = 9
_PRIOR_ODDS = 3.0  # that the agent matters, before any evidence
_EFFECT = 1.0  # Zellner's g for each episode: the larger, the sooner no effect counts as chance
_ROUNDING = 1e-13

_LEAST_TRUST = 0.03  # since slow progress looks like chance
_IMPATIENCE = 8  # with a level that may be chance, while there are always new ones to try
# New levels that won by luck keep coming, and would outnumber the few where skill has been shown.
_PROOF, _BONUS = 20, 60  # the odds of skill from which a level gets a bonus, and the largest
_BONUS_WINS = 20  # that use it up, so that a few levels are not learned by heart


def add_episodes(
    sums: np.ndarray, batch: Batch, returns: np.ndarray, new: np.ndarray
) -> np.ndarray:
    """Add the batch's episodes to `sums`, which has a column for each level in `batch.played`.

    `new` has their count, sum and sum of squares.
    """
    # The second cause is the level's episodes before the batch, which is the same for all of these.
    length, age, total = np.log1p(batch.lengths), np.log1p(sums[0]), new[1]
    sums[:3] += new
    sums[3:6] += [batch.total(term) for term in (length, length * length, length * returns)]
    sums[6:] += batch.counts * age, batch.counts * age * age, age * total
    return sums


def trust(sums: np.ndarray, low: np.ndarray, unplayed: float) -> np.ndarray:
    """Return what multiple of its claim a level is granted, while `unplayed` of all are new."""
    log_odds, count, rate = _log_odds_of_skill(sums), sums[0], win_rate(sums, low)
    belief = np.tanh(log_odds / 2)  # (odds - 1) / (odds + 1)
    # A hard level can be won once in twenty tries for hundreds of episodes, and then be learned.
    haste = 1 + _IMPATIENCE * unplayed
    patience = (1 - rate**2) * np.exp(-haste * count * rate**3 / 2)
    proven = 1 - np.exp(np.minimum(0, np.log(_PROOF) - log_odds))
    bonus = _BONUS * unplayed * proven * np.maximum(0, 1 - count * rate / _BONUS_WINS)
    return np.maximum(np.maximum(belief, patience), _LEAST_TRUST) + bonus


def _log_odds_of_skill(sums: np.ndarray) -> np.ndarray:
    """Return the log odds that a level's returns depend on the agent, not on chance.

    Where the agent matters, a level's returns go with its episodes' lengths, or they change as
    training goes on. Chance does neither. Each is tested by a regression over the level's episodes.
    """
    count, y, yy = sums[:3]
    x, xx, xy = sums[3::3], sums[4::3], sums[5::3]
    scatters = squared_deviations(count, x, xx) * squared_deviations(count, y, yy)
    testable = scatters > 0
    r_squared = np.minimum(1, (xy - x * y / count) ** 2 / np.where(testable, scatters, np.inf))
    # The Bayes factor of a line against a constant, under a g-prior (Liang et al., 2008).
    g = _EFFECT * count
    log_factors = (count - 2) * np.log1p(g) - (count - 1) * np.log1p(g * (1 - r_squared))
    return np.log(_PRIOR_ODDS) + (testable * log_factors).sum(axis=0) / 2


def win_rate(sums: np.ndarray, low: np.ndarray, least: np.ndarray | float = 0.0) -> np.ndarray:
    """Return the win rate if all wins pay alike and a loss pays `low`; near 1 for dense rewards.

    Returns much nearer to `low` than `least` count as losses.
    """
    count, total, squares = sums[:3]
    height = np.maximum(total / count - low, 0) ** 2
    variance = squared_deviations(count, total, squares) / count
    return height / np.maximum(height + variance + least * least, 1e-300)


def squared_deviations(count: np.ndarray, total: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """Return the sum of squared deviations from the mean.

    It is exactly 0 for values that are all the same.
    """
    deviations = squares - total * total / count
    return np.where(deviations > _ROUNDING * squares, deviations, 0.0)
