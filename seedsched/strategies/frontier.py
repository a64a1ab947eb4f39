"""Frontier: favour the levels on which the agent does well some of the time, but not yet always.

With returns scaled to run from 0 to 1, a level has had N episodes, whose mean return is M. Its
recent returns have the mean m and the standard deviation s. Then

    p        = exp(-(N - 1) (r²_length + r²_time) / 2)
    alpha    = 1 / (1 + 4 N M²)²
    priority = s (1 - m)³ min(1, alpha / p)
    share    = (1 - uniform_share) Σ priority / (Σ priority + 0.1)
    P(level) = share priority / Σ priority + (1 - share) / levels

p tests whether the returns are chance: r² is the part of their variance that goes with the
episodes' lengths, or with their order. P divides the draws that do not go to new levels.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pydantic

from seedsched.core import snapshot
from seedsched.core.distributions import Distribution, Mixture, Proportional, Uniform
from seedsched.core.registry import register_strategy
from seedsched.core.strategies import Batch, LevelHistory
from seedsched.core.validation import Int, Probability
from seedsched.strategies.adaptive import SMALL_BUDGET, Adaptive, AdaptiveOptions
from seedsched.strategies.return_bounds import ReturnBounds

_ROOM_POWER = 3
_ALPHA_RATE, _ALPHA_POWER = 4, 2
_HALF_SHARE_PRIORITY = 0.1  # of all levels together. With much less, the draws are uniform
_ROUNDING = 1e-12  # of a sum of squares


class Returns(NamedTuple):
    """What is known of some levels' returns, with an entry for each level in each field."""

    recent_mean: np.ndarray
    recent_variance: np.ndarray
    # Sums over all episodes. y is the return, x the length, and t the number of episodes before.
    episodes: np.ndarray
    y: np.ndarray
    yy: np.ndarray
    x: np.ndarray
    xx: np.ndarray
    xy: np.ndarray
    ty: np.ndarray


@register_strategy("frontier")
class Frontier(Adaptive):
    """Needs only returns and lengths. O(log levels) an episode."""

    class Options(AdaptiveOptions):
        uniform_share: Probability = pydantic.Field(
            0.15, description="The least that is drawn evenly, of what new levels do not take."
        )
        window: Int = pydantic.Field(
            10, ge=3, lt=2**31, description="Episodes that a level's mean and variance recall."
        )

    def setup(self) -> None:
        super().setup()
        self.bounds = ReturnBounds(self.context.levels)
        self.returns = np.zeros((self.context.size, len(Returns._fields)))
        self.by_priority = Proportional(np.zeros(self.context.size))

    def learn(self, batch: Batch, first_time: np.ndarray) -> None:
        returns, low, span = self.bounds.observe(batch)
        before = Returns(*self.returns[batch.played].T)
        after = _with_episodes(before, batch, returns, self.options.window)
        self.returns[batch.played] = np.transpose(after)

        low, span = batch.total(low) / batch.counts, batch.total(span) / batch.counts
        self.by_priority.tree.set(batch.played, _priorities(after, low, span, self.options.window))

    def _share(self) -> float:
        total = self.by_priority.tree.total
        return (1 - self.options.uniform_share) * total / (total + _HALF_SHARE_PRIORITY)

    def among_seen(self) -> Distribution:
        share = self._share()
        return Mixture([(share, self.by_priority), (1 - share, Uniform(self.context.size))])

    def probabilities_of(self, levels: np.ndarray) -> np.ndarray | None:
        if self.options.max_probability is not None:
            return None
        share, tree = self._share(), self.by_priority.tree
        among_seen = share * tree.leaves[levels] / (tree.total or 1) + (1 - share) / tree.size
        left = 1 - self.unseen_share(self.context.draws_per_round)
        return np.where(self.seen[levels], left * among_seen, np.nan)

    def why_uniform(self) -> str | None:
        if self.by_priority.tree.total > _HALF_SHARE_PRIORITY / 1000:
            return None
        episodes = Returns(*self.returns[self.seen].T).episodes.sum()
        if episodes < min(2 * self.context.size, SMALL_BUDGET):  # too few to show any variance
            return None
        return (
            "no level's return varies much from episode to episode, other than by chance. If the "
            "agent never wins, add easier levels, and if it always does, harder ones"
        )

    # Most of a large budget is never played, so the state has rows only for the seen levels.

    def state_dict(self) -> dict[str, Any]:
        return {
            "seen": self.seen,
            "returns": self.returns[self.seen],
            "priorities": self.by_priority.tree.leaves[self.seen],
            "records": self.bounds.records,
            "holders": self.bounds.holders,
            "longest": self.bounds.longest,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seen = snapshot.like(state["seen"], self.seen, "seen")
        for name, template in self.state_dict().items():
            snapshot.like(state[name], template, name)
        self.bounds.records, self.bounds.holders = state["records"], state["holders"]
        self.bounds.longest = state["longest"]
        self._start_from(np.flatnonzero(self.seen), state["returns"], state["priorities"])

    def inherit(self, past: LevelHistory) -> None:
        """After another strategy every level is new, since a mean return shows no variance."""
        if (before := past.previous) is None:
            return
        old, kept = before.state, np.flatnonzero(before.places >= 0)
        self.bounds.take_over(before)
        levels = kept[old["seen"][before.places[kept]]]
        rows = np.flatnonzero(old["seen"]).searchsorted(before.places[levels])
        self._start_from(levels, old["returns"][rows], old["priorities"][rows])

    def _start_from(self, levels: np.ndarray, returns: np.ndarray, priorities: np.ndarray) -> None:
        self.seen[levels] = True
        self.returns[levels] = returns
        self.by_priority.tree.set(levels, priorities)
        self.invalidate()
        self.rebuild()


def _with_episodes(old: Returns, batch: Batch, returns: np.ndarray, window: int) -> Returns:
    """Add a batch's episodes. Those of one level have no order, so they all weigh the same."""
    counts, lengths, total = batch.counts, batch.lengths.astype(float), batch.total(returns)
    episodes, mean = old.episodes + counts, total / counts
    variance = batch.total((returns - mean[batch.groups]) ** 2) / counts
    decay = 1 - 1 / window
    weight, change = (1 - decay**counts) / (1 - decay**episodes), mean - old.recent_mean
    earlier_variance = old.recent_variance + weight * change**2  # about the new mean
    return Returns(
        recent_mean=old.recent_mean + weight * change,
        recent_variance=(1 - weight) * earlier_variance + weight * variance,
        episodes=episodes,
        y=old.y + total,
        yy=old.yy + batch.total(returns * returns),
        x=old.x + batch.total(lengths),
        xx=old.xx + batch.total(lengths * lengths),
        xy=old.xy + batch.total(lengths * returns),
        ty=old.ty + (old.episodes + (counts - 1) / 2) * total,
    )


def _priorities(levels: Returns, low: np.ndarray, span: np.ndarray, window: int) -> np.ndarray:
    """Return each level's priority. Returns are scaled so that `low` is 0, and `span` is 1."""
    mean = ((levels.recent_mean - low) / span).clip(0, 1)
    # No returns within the range vary by more than this, so an early outlier cannot stand out.
    variance = np.minimum(np.sqrt(levels.recent_variance) / span, np.sqrt(mean * (1 - mean))) ** 2

    # A level starts with an imaginary episode at the lowest return, so its first win has a spread.
    left = (1 - 1 / window) ** levels.episodes
    imaginary = left / (left + window * (1 - left))  # its share of the weight
    deviation = np.sqrt((1 - imaginary) * (variance + imaginary * mean**2))
    room = 1 - (1 - imaginary) * mean

    # Rare wins show little in hundreds of episodes, so alpha falls slowly where the mean is low.
    overall_mean = ((levels.y / levels.episodes - low) / span).clip(0, 1)
    log_alpha = -_ALPHA_POWER * np.log1p(_ALPHA_RATE * levels.episodes * overall_mean**2)
    trust = np.exp(np.minimum(0, log_alpha - _log_p_of_chance(levels)))
    return deviation * room**_ROOM_POWER * trust


def _log_p_of_chance(levels: Returns) -> np.ndarray:
    """Regress each level's returns on its episodes' lengths, and on their order.

    Under chance, N - 1 times the sum of the two r² is chi-squared, with two degrees of freedom.
    """
    _, _, count, y, yy, x, xx, xy, ty = levels
    # Sums of squared deviations. Those of whole numbers are 0.5 or more, unless all are the same.
    of_returns = np.maximum(yy - y * y / count, _ROUNDING * yy + 1e-300)
    of_lengths = np.maximum(xx - x * x / count, 0.5)
    of_times = np.maximum(count * (count * count - 1) / 12, 0.5)
    r2_length = np.minimum((xy - x * y / count) ** 2 / of_lengths / of_returns, 1)
    r2_time = np.minimum((ty - y * (count - 1) / 2) ** 2 / of_times / of_returns, 1)
    return -(count - 1) * (r2_length + r2_time) / 2
