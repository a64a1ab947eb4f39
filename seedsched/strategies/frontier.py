"""Frontier: favour the levels on which the agent does well some of the time, but not yet always."""

from __future__ import annotations

import numpy as np
import pydantic

from seedsched.core.distributions import (
    Distribution,
    InPools,
    Mixture,
    Proportional,
    Renamed,
    SumTree,
    Uniform,
)
from seedsched.core.limits import FRONTIER_SLOTS
from seedsched.core.registry import register_strategy
from seedsched.core.strategies import Batch, Past, Predecessor
from seedsched.core.validation import Int, Probability
from seedsched.strategies import skill
from seedsched.strategies.adaptive import Adaptive, AdaptiveOptions
from seedsched.strategies.return_bounds import ReturnBounds

_HALF_CLAIM = 0.15  # the share of the greatest variance that earns half of the full claim
_LEAST_ROOM = 0.05  # left to a level whose mean is at the top of the range
# Slow progress looks like chance, so while no level has shown more, those that vary get some draws.
_LEAST_GRANTED = 0.45
_MOST_FAVOUR = 100  # a level's extra draws, as a multiple of its uniform share

_FEW_UNSEEN = 256  # with more, it does not play them all before it favours any level
_LEAST_FRESH = 0.4  # of the draws go to new levels, while nearly all are new
_POOL_WINDOW = 50  # first visits that a pool's mean and variance recall
_SURPRISE_EPISODES = 3  # of a level, for which it is also judged against its pool
_LEAST_WIN = 0.1  # of the range of returns
_HALF_LIFE = 1000  # in first visits, of a level's weight while it is not played
_RESCALE_AT = 2.0**32

_OF_SLOTS = ("recent", "history", "recency", "claims", "grants")
_OF_POOLS = ("first_visits", "pool_claims", "sparseness")


@register_strategy("frontier")
class Frontier(Adaptive):
    """Needs only returns and lengths. O(log levels) an episode.

    A level has a claim to draws if its recent returns vary and leave room to improve. It is
    granted that claim as far as its returns are believed to depend on the agent. Levels that were
    never played have the claim of their pool. What is not granted goes back to uniform sampling,
    so in doubt the strategy is close to uniform.

    What it knows of a level is in a slot, of which a very large run has fewer than levels.
    """

    class Options(AdaptiveOptions):
        uniform_share: Probability = pydantic.Field(
            0.15, description="The least that is drawn evenly."
        )
        window: Int = pydantic.Field(
            10, ge=3, lt=2**31, description="Episodes that a level's mean and variance recall."
        )

    derived = ("bounds", "pool_sizes", "recency_tree", "known_tree", "claim_tree", "by_grant")

    def setup(self) -> None:
        super().setup()
        self.bounds = ReturnBounds(self.context.levels)
        self.records, self.holders = self.bounds.records, self.bounds.holders
        self.pool_sizes = np.diff(self.context.levels.offsets)
        slots, pools = min(self.context.size, FRONTIER_SLOTS), len(self.pool_sizes)

        self.owners = np.arange(slots, dtype=np.int32)  # level i can have slot i % slots
        self.recent = np.zeros((3, slots))  # decayed count, sum and sum of squares of the returns
        self.history = np.zeros((skill.HISTORY_SUMS, slots))
        # A level's recency is `now` when it is played, and its claim and grant are multiplied by
        # that. `now` grows with each first visit, so what was learned long ago fades at no cost.
        self.now, self.recency = 1.0, np.zeros(slots)
        self.claims, self.grants = np.zeros(slots), np.zeros(slots)

        self.first_visits = np.zeros((3, pools))  # as `recent`
        self.pool_claims, self.sparseness = np.zeros(pools), np.zeros(pools)

    def rebuild(self) -> None:
        super().rebuild()
        self.bounds.records, self.bounds.holders = self.records, self.holders
        if (self.owners % len(self.owners) != np.arange(len(self.owners))).any() or not (
            0 <= self.owners.min() <= self.owners.max() < self.context.size
        ):
            raise ValueError("a slot has a level that is not its own")
        self._build_trees()

    def _build_trees(self) -> None:
        self.recency_tree, self.claim_tree = SumTree(self.recency), SumTree(self.claims)
        self.by_grant = Proportional(self.grants)
        self.known_tree = SumTree(self.recency * _known(self.recent[0]))
        self.recency, self.claims = self.recency_tree.leaves, self.claim_tree.leaves  # shared
        self.grants = self.by_grant.tree.leaves

    def inherit(self, past: Past) -> None:
        self.seen = self.estimate(past)["seen"]
        if before := past.predecessor:
            self._carry_over(before)
        self.load_state_dict(self.state_dict())

    def _carry_over(self, before: Predecessor) -> None:
        old, kept = before.state, np.flatnonzero(before.places >= 0)
        self.bounds.take_over(before, old["records"], old["holders"])
        self.seen[kept], self.now = old["seen"][before.places[kept]], old["now"]

        slots = before.places[kept] % len(old["owners"])
        known = (old["owners"][slots] == before.places[kept]) & (old["history"][0, slots] > 0)
        levels, slots = kept[known], slots[known]
        self.owners[levels % len(self.owners)] = levels
        for name in _OF_SLOTS:
            getattr(self, name)[..., levels % len(self.owners)] = old[name][..., slots]

        pools, firsts = np.unique(self.context.levels.pool_of(kept), return_index=True)
        old_pools = before.levels.pool_of(before.places[kept[firsts]])
        for name in _OF_POOLS:
            getattr(self, name)[..., pools] = old[name][..., old_pools]

    def learn(self, batch: Batch, first_time: np.ndarray) -> None:
        low, high = self.bounds.observe(batch.levels, batch.returns)
        span = high - low
        returns = batch.returns.clip(low - span, high + span)  # so an outlier is soon forgotten
        sums = np.array([batch.counts, batch.total(returns), batch.total(returns * returns)])
        low, span = batch.total(low) / batch.counts, batch.total(span) / batch.counts
        span = np.maximum(span, 1e-100)

        slots = self._slots_for(batch.played)
        history, pools = self.history.take(slots, 1), self.context.levels.pool_of(batch.played)
        if (new := history[0] == 0).any():
            self._count_first_visits(pools[new], sums[:, new], low[new], span[new])
        self.history[:, slots] = history = skill.add_episodes(history, batch, returns, sums)
        recent = _remembered(self.recent.take(slots, 1), sums, self.options.window)
        self.recent[:, slots] = recent

        claims = _claims(recent, low, span)
        if (history[0] <= _SURPRISE_EPISODES).any():
            claims += _surprise(history, self.first_visits.take(pools, 1), low, span)
        self.recency_tree.set(slots[self.recency[slots] != self.now], self.now)
        self.known_tree.set(slots, self.now * _known(recent[0]))
        self.claim_tree.set(slots, self.now * claims)
        self.by_grant.tree.set(
            slots, self.now * claims * skill.trust(history, low, self._unplayed())
        )

    def _slots_for(self, levels: np.ndarray) -> np.ndarray:
        """Give these levels their slots, and empty those that other levels had.

        Where two of them share one, the last has it, since NumPy assigns in order.
        """
        if len(self.owners) == self.context.size:
            return levels
        slots = levels % len(self.owners)
        taken = slots[self.owners[slots] != levels]
        self.history[:, taken] = self.recent[:, taken] = 0
        self.owners[slots] = levels
        return slots

    def _count_first_visits(
        self, pools: np.ndarray, sums: np.ndarray, low: np.ndarray, span: np.ndarray
    ) -> None:
        """Learn what a pool's unplayed levels are like, from an entry for each new level."""
        pools, firsts, groups = np.unique(pools, return_index=True, return_inverse=True)
        sums = np.array([np.bincount(groups, row / sums[0]) for row in sums])
        visits = _remembered(self.first_visits.take(pools, 1), sums, _POOL_WINDOW)
        self.first_visits[:, pools] = visits
        self.pool_claims[pools] = _claims(visits, low[firsts], span[firsts])
        self.sparseness[pools] = 1 - skill.win_rate(visits, low[firsts]) ** 2

        self.now *= 2 ** min(1, len(groups) / _HALF_LIFE)
        if self.now > _RESCALE_AT:
            self.now /= _RESCALE_AT
            for weights in (self.recency, self.claims, self.grants):
                weights /= _RESCALE_AT
            self._build_trees()

    def unseen_share(self, draws: float) -> float:
        return super().unseen_share(draws) if len(self.unseen) <= _FEW_UNSEEN else 0.0

    def _unplayed(self) -> float:
        return len(self.unseen) / self.context.size

    def _share_by_level(self) -> float:
        """Return the share of the draws that goes by grant."""
        claimed, played, unplayed = self.claim_tree.total, self.recency_tree.total, self._unplayed()
        if not claimed:
            return 0.0
        granted = max(min(1, self.by_grant.tree.total / claimed), _LEAST_GRANTED * (1 - unplayed))
        # While most levels are unplayed, one episode has to do to judge a level. With dense
        # rewards that is mostly noise, and a new level teaches as much as a replay.
        sparseness = float(self.pool_sizes @ self.sparseness) / self.context.size
        known = (1 - unplayed) * self.known_tree.total / played + unplayed * sparseness**2
        enough = min(1, _MOST_FAVOUR * claimed / played)
        share = (1 - self.options.uniform_share) * granted * known * enough
        return min(share, 1 - _LEAST_FRESH * unplayed)

    def among_seen(self) -> Distribution:
        size, of_pools = self.context.size, self.pool_sizes * self.pool_claims
        by_level = self._share_by_level()
        left = max(0.0, 1 - self.options.uniform_share - by_level)
        by_pool = self._unplayed() * min(left, _MOST_FAVOUR * float(of_pools.sum()) / size)
        return Mixture(
            [
                (by_level, Renamed(self.by_grant, self.owners, size)),
                (by_pool, InPools(of_pools, self.pool_sizes)),
                (1 - by_level - by_pool, Uniform(size)),
            ]
        )

    def why_uniform(self) -> str | None:
        played = self.recency_tree.total
        is_judged = (
            self.known_tree.total >= played / 2 or len(self.seen) - len(self.unseen) > _FEW_UNSEEN
        )
        if is_judged and self.claim_tree.total < 0.01 * played / _MOST_FAVOUR:
            return (
                "no level's return varies much from episode to episode. If the agent never wins, "
                "add easier levels, and if it always does, harder ones"
            )
        return None


def _remembered(sums: np.ndarray, new: np.ndarray, window: int) -> np.ndarray:
    """Add to a decayed count, sum and sum of squares. The new entries share their weight evenly."""
    kept = (1 - 1 / window) ** new[0]
    return kept * sums + (1 - kept) * window / new[0] * new


def _known(count: np.ndarray) -> np.ndarray:
    """Return how far a variance over this many episodes is trusted: not at all for one."""
    return np.where(count > 1.001, 1 - 1 / np.maximum(count, 1), 0.0)


def _claims(recent: np.ndarray, low: np.ndarray, span: np.ndarray) -> np.ndarray:
    count, total, squares = recent
    variance = skill.squared_deviations(count, total, squares) / np.maximum(count - 1, 0.001)
    # A claim levels off below the variance of even odds of the lowest and the highest return, so
    # with dense rewards, where every level varies, none stands out by the luck of a few episodes.
    even_odds = span * span / 4
    room = _LEAST_ROOM + 1 - ((total / count - low) / span).clip(0, 1)
    return _known(count) * variance / (variance + _HALF_CLAIM * even_odds) * room * room


def _surprise(
    history: np.ndarray, first_visits: np.ndarray, low: np.ndarray, span: np.ndarray
) -> np.ndarray:
    """Return the claim of a level's first episodes, by how far their win rate is from its pool's.

    A small win counts like a large one. By size, levels that pay by luck would hide real progress.
    """
    count, least = history[0], _LEAST_WIN * span
    own = skill.win_rate(history, low, least)
    usual = skill.win_rate(np.where(first_visits[0] > 0, first_visits, history[:3]), low, least)
    room = _LEAST_ROOM + 1 - (count * own + usual) / (count + 1)
    fading = np.maximum(0, 1 - (count - 1) / _SURPRISE_EPISODES)
    # With a lower power, the many ordinary losses would outweigh the few wins.
    return (own - usual) ** 4 * fading**2 * room
