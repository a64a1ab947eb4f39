"""Frontier: favour the levels on which the agent does well some of the time, but not yet always."""

from __future__ import annotations

import numpy as np
import pydantic

from seedsched.core.distributions import Distribution, Mixture, Proportional, Uniform
from seedsched.core.model import Share, Whole
from seedsched.core.sizes import Size
from seedsched.core.strategies import chance
from seedsched.core.strategies.adaptive import Adaptive, AdaptiveOptions
from seedsched.core.strategies.inheritance import Past, carried
from seedsched.core.strategies.inputs import Batch
from seedsched.core.strategies.registry import register_strategy
from seedsched.core.strategies.return_bounds import ReturnBounds
from seedsched.core.trees import SumTree

_HALF_CLAIM = 0.15  # the share of the greatest variance that earns half of the full claim
_LEAST_ROOM = 0.05  # left to a level whose mean is at the top of the range
# Slow progress looks like chance, so while no level has shown more, those that vary get some draws.
_LEAST_BELIEF, _LEAST_GRANTED = 0.03, 0.45
_MOST_FAVOUR = 100  # a level's extra draws, as a multiple of its uniform share
_MANY_LEVELS = 10_000


@register_strategy("frontier")
class Frontier(Adaptive):
    """Needs only returns and lengths. O(log levels) an episode.

    A level has a claim to draws if its recent returns vary and leave room to improve. It is
    granted that claim as far as its returns are believed to depend on the agent. What is not
    granted goes back to uniform sampling, so in doubt the strategy is close to uniform.
    """

    class Options(AdaptiveOptions):
        uniform_share: Share = pydantic.Field(0.15, description="The least that is drawn evenly.")
        window: Whole = pydantic.Field(
            10, ge=3, lt=2**31, description="Episodes that a level's mean and variance recall."
        )

        def size_per_level(self) -> Size:
            return Size(saved=1 + 8 * (5 + chance.SUMS), derived=44)

    derived = ("bounds", "claim_tree", "known_tree", "by_grant")

    def setup(self) -> None:
        super().setup()
        size, self.bounds = self.context.size, ReturnBounds(self.context.levels)
        self.records, self.holders = self.bounds.records, self.bounds.holders
        self.recent = np.zeros((3, size))  # decayed count, sum and sum of squares of the returns
        self.history = np.zeros((chance.SUMS, size))
        self.claims, self.grants = np.zeros(size), np.zeros(size)

    def rebuild(self) -> None:
        super().rebuild()
        self.bounds.records, self.bounds.holders = self.records, self.holders
        self.claim_tree, self.by_grant = SumTree(self.claims), Proportional(self.grants)
        self.claims, self.grants = self.claim_tree.leaves, self.by_grant.tree.leaves  # shared
        self.known_tree = SumTree(_known(self.recent[0]))

    def inherit(self, past: Past) -> None:
        state = self.state_dict() | self.estimate(past)
        if before := past.predecessor:
            self.bounds.take_over(before, before.state["records"], before.state["holders"])
            bounds = {"records": self.bounds.records, "holders": self.bounds.holders}
            state = carried(before, state, last_axis=True) | bounds
        self.load_state_dict(state)

    def learn(self, batch: Batch, first_time: np.ndarray) -> None:
        levels = batch.played
        low, high = self.bounds.observe(batch.levels, batch.returns)
        span = high - low
        returns = batch.returns.clip(low - span, high + span)  # so an outlier is soon forgotten
        self.history[:, levels] = history = chance.added(self.history[:, levels], batch, returns)

        # A round's episodes have no order, so they share their weight evenly.
        kept = (1 - 1 / self.options.window) ** batch.counts
        new = np.array([batch.counts, batch.total(returns), batch.total(returns * returns)])
        weight = (1 - kept) * self.options.window / batch.counts
        self.recent[:, levels] = recent = kept * self.recent[:, levels] + weight * new

        low, span = batch.total(low) / batch.counts, batch.total(span) / batch.counts
        claims = _claims(recent, low, np.maximum(span, 1e-100))
        belief = np.maximum(chance.belief_in_skill(history), chance.patience(history, low))
        self.known_tree.set(levels, _known(recent[0]))
        self.claim_tree.set(levels, claims)
        self.by_grant.tree.set(levels, claims * np.maximum(belief, _LEAST_BELIEF))

    def favoured_share(self) -> float:
        """The share of the draws that goes by grant."""
        if not self.claim_tree.total:
            return 0.0
        # Levels that are not yet known are taken to claim as much as the others.
        mean_claim = max(self.claim_tree.total / self.known_tree.total, 1 / _MOST_FAVOUR)
        granted = max(self.by_grant.tree.total, _LEAST_GRANTED * self.claim_tree.total)
        return (1 - self.options.uniform_share) * granted / (mean_claim * self.context.size)

    def among_seen(self) -> Distribution:
        share = self.favoured_share()
        return Mixture([(share, self.by_grant), (1 - share, Uniform(self.context.size))])

    def why_uniform(self) -> str | None:
        size, known = self.context.size, self.known_tree.total
        if _MANY_LEVELS < size - len(self.unseen) < size / 2:
            return (
                "most levels are still unplayed, and it needs several episodes on a level to "
                "judge it. Use fewer levels, or `stages` to favour a pool"
            )
        if known < size / 2:
            return None
        if self.claim_tree.total < 0.01 * known / _MOST_FAVOUR:
            return (
                "no level's return varies much from episode to episode. If the agent never wins, "
                "add easier levels, and if it always does, harder ones"
            )
        return None


def _known(count: np.ndarray) -> np.ndarray:
    """How far a variance over this many episodes is trusted: not at all for one."""
    return np.where(count > 1.001, 1 - 1 / np.maximum(count, 1), 0.0)


def _claims(recent: np.ndarray, low: np.ndarray, span: np.ndarray) -> np.ndarray:
    count, total, squares = recent
    variance = chance.scatter(count, total, squares) / np.maximum(count - 1, 0.001)
    # A claim levels off below the variance of even odds of the lowest and the highest return, so
    # with dense rewards, where every level varies, none stands out by the luck of a few episodes.
    even_odds = span * span / 4
    room = _LEAST_ROOM + 1 - ((total / count - low) / span).clip(0, 1)
    return _known(count) * variance / (variance + _HALF_CLAIM * even_odds) * room * room
