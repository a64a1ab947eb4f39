"""Frontier: favour the levels on which the agent does well some of the time, but not yet always.

With returns scaled to run from 0 to 1, a level has had N episodes, whose mean return is M. Its
recent returns have the mean m and the standard deviation s. Then

    p        = exp(-(N - 1) (r²_length + r²_time) / 2)
    alpha    = 1 / (1 + 4 N M²)²
    priority = s (1 - m)³ min(1, alpha / p)
    share    = (1 - uniform_share) Σ priority / (Σ priority + 0.1)
    P(level) = share priority / Σ priority + (1 - share) / levels

p is the p-value of the hypothesis that the returns are chance, and alpha is the significance level.
r² is the squared correlation of the returns with the episodes' lengths, or with their order.
P divides the draws that are not set aside for unseen levels.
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

# The constants of the formulas above.
_HEADROOM_POWER = 3  # of 1 - m
_ALPHA_RATE = 4
_ALPHA_POWER = 2
# At this total priority, `share` is half of its maximum. With much less, the draws are uniform.
_HALF_SHARE_PRIORITY = 0.1

_NEGLIGIBLE_PRIORITY = _HALF_SHARE_PRIORITY / 1000  # up to this total, the run warns
_RELATIVE_ROUNDING_ERROR = 1e-12  # of a sum of squares


class Returns(NamedTuple):
    """The statistics of some levels' returns. Each field has an entry for each level."""

    recent_mean: np.ndarray
    recent_variance: np.ndarray
    episodes: np.ndarray
    # Sums over all the level's episodes, so `xy` is Σxy. y is an episode's return, x is its length,
    # and t is the number of episodes before it.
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
            0.15, description="The least fraction of draws that is uniform."
        )
        window: Int = pydantic.Field(
            10,
            ge=3,
            lt=2**31,
            description="A level's mean and variance cover about this many episodes.",
        )

    def setup(self) -> None:
        super().setup()
        self.bounds = ReturnBounds(self.context.levels)
        self.returns = np.zeros((self.context.size, len(Returns._fields)))
        self.by_priority = Proportional(np.zeros(self.context.size))

    def learn(self, batch: Batch, newly_seen: np.ndarray) -> None:
        window = self.options.window
        bounded = self.bounds.observe(batch)
        before = Returns(*self.returns[batch.played].T)
        after = _with_episodes(before, batch, bounded.returns, window)
        self.returns[batch.played] = np.transpose(after)

        # The bounds have an entry for each episode, and the priorities need one for each level.
        low = batch.total(bounded.low) / batch.counts
        span = batch.total(bounded.span) / batch.counts
        self.by_priority.tree.set(batch.played, _priorities(after, low, span, window))

    def _priority_share(self) -> float:
        """Return the share of `among_seen` that is drawn by priority. The rest is uniform."""
        total = self.by_priority.tree.total
        return (1 - self.options.uniform_share) * total / (total + _HALF_SHARE_PRIORITY)

    def among_seen(self) -> Distribution:
        share = self._priority_share()
        return Mixture([(share, self.by_priority), (1 - share, Uniform(self.context.size))])

    def probabilities_of(self, levels: np.ndarray) -> np.ndarray | None:
        if self.options.max_probability is not None:
            return None
        share = self._priority_share()
        priorities = self.by_priority.tree
        by_priority = share * priorities.leaves[levels] / (priorities.total or 1)
        among_seen = by_priority + (1 - share) / priorities.size
        seen_share = 1 - self.unseen_share(self.context.draws_per_round)
        return np.where(self.seen[levels], seen_share * among_seen, np.nan)

    def why_uniform(self) -> str | None:
        if self.by_priority.tree.total > _NEGLIGIBLE_PRIORITY:
            return None
        episodes = Returns(*self.returns[self.seen].T).episodes.sum()
        if episodes < min(2 * self.context.size, SMALL_BUDGET):  # too few to show any variance
            return None
        return (
            "no level's return varies much from episode to episode, other than by chance. If the "
            "agent never wins, add easier levels. If it always wins, add harder levels"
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
        for name, template in self.state_dict().items():  # its shapes follow from `seen`
            snapshot.like(state[name], template, name)
        self.bounds.records = state["records"]
        self.bounds.holders = state["holders"]
        self.bounds.longest = state["longest"]
        self._start_from(np.flatnonzero(self.seen), state["returns"], state["priorities"])

    def inherit(self, past: LevelHistory) -> None:
        """After another strategy every level is unseen, since a mean return shows no variance."""
        previous = past.previous
        if previous is None:
            return
        self.bounds.take_over(previous)
        state = previous.state
        kept = np.flatnonzero(previous.places >= 0)
        was_seen = state["seen"][previous.places[kept]]
        levels = kept[was_seen]
        rows = np.flatnonzero(state["seen"]).searchsorted(previous.places[levels])
        self._start_from(levels, state["returns"][rows], state["priorities"][rows])

    def _start_from(self, levels: np.ndarray, returns: np.ndarray, priorities: np.ndarray) -> None:
        self.seen[levels] = True
        self.returns[levels] = returns
        self.by_priority.tree.set(levels, priorities)
        self.invalidate()
        self.rebuild()


def _with_episodes(old: Returns, batch: Batch, returns: np.ndarray, window: int) -> Returns:
    """Add a batch's episodes. One level's episodes in a batch have no order, so weigh the same."""
    counts = batch.counts
    lengths = batch.lengths.astype(float)
    episodes = old.episodes + counts
    return_sum = batch.total(returns)
    batch_mean = return_sum / counts
    batch_variance = batch.total((returns - batch_mean[batch.groups]) ** 2) / counts
    mean_time = old.episodes + (counts - 1) / 2  # t, for each of the level's episodes in the batch

    decay = 1 - 1 / window
    batch_weight = (1 - decay**counts) / (1 - decay**episodes)
    change = batch_mean - old.recent_mean
    earlier_variance = old.recent_variance + batch_weight * change**2  # about the new mean
    return Returns(
        recent_mean=old.recent_mean + batch_weight * change,
        recent_variance=(1 - batch_weight) * earlier_variance + batch_weight * batch_variance,
        episodes=episodes,
        y=old.y + return_sum,
        yy=old.yy + batch.total(returns * returns),
        x=old.x + batch.total(lengths),
        xx=old.xx + batch.total(lengths * lengths),
        xy=old.xy + batch.total(lengths * returns),
        ty=old.ty + mean_time * return_sum,
    )


def _priorities(statistics: Returns, low: np.ndarray, span: np.ndarray, window: int) -> np.ndarray:
    """Return each level's priority. Returns are scaled so that `low` is 0 and `low + span` is 1."""
    mean = ((statistics.recent_mean - low) / span).clip(0, 1)
    # No returns within the range vary by more than this, so an early outlier cannot stand out.
    largest_deviation = np.sqrt(mean * (1 - mean))
    variance = np.minimum(np.sqrt(statistics.recent_variance) / span, largest_deviation) ** 2

    # A level starts with an imaginary episode at the lowest return, so its first win has a spread.
    imaginary_weight = (1 - 1 / window) ** statistics.episodes
    real_weight = window * (1 - imaginary_weight)
    imaginary_share = imaginary_weight / (imaginary_weight + real_weight)
    deviation = np.sqrt((1 - imaginary_share) * (variance + imaginary_share * mean**2))  # s
    headroom = 1 - (1 - imaginary_share) * mean  # 1 - m

    # Rare wins show little in hundreds of episodes, so alpha falls slowly where the mean is low.
    overall_mean = ((statistics.y / statistics.episodes - low) / span).clip(0, 1)  # M
    log_alpha = -_ALPHA_POWER * np.log1p(_ALPHA_RATE * statistics.episodes * overall_mean**2)
    log_p = _log_p_of_chance(statistics)
    skill_weight = np.exp(np.minimum(0, log_alpha - log_p))  # min(1, alpha / p)
    return deviation * headroom**_HEADROOM_POWER * skill_weight


def _log_p_of_chance(statistics: Returns) -> np.ndarray:
    """Return log p, from regressing a level's returns on its episodes' lengths and on their order.

    Under chance, N - 1 times the sum of the two r² is chi-squared, with two degrees of freedom.
    """
    count = statistics.episodes
    x, y = statistics.x, statistics.y
    # A scatter is a sum of squared deviations from the mean. The floors avoid a division by 0.
    # Whole numbers have a scatter of 0.5 or more, unless all are the same.
    rounding_error = _RELATIVE_ROUNDING_ERROR * statistics.yy + 1e-300
    return_scatter = np.maximum(statistics.yy - y * y / count, rounding_error)
    length_scatter = np.maximum(statistics.xx - x * x / count, 0.5)
    time_scatter = np.maximum(count * (count * count - 1) / 12, 0.5)
    # The sums of the products of two deviations.
    return_by_length = statistics.xy - x * y / count
    return_by_time = statistics.ty - y * (count - 1) / 2
    r2_length = np.minimum(return_by_length**2 / length_scatter / return_scatter, 1)
    r2_time = np.minimum(return_by_time**2 / time_scatter / return_scatter, 1)
    return -(count - 1) * (r2_length + r2_time) / 2
