"""Frontier: favour the levels on which the agent does well some of the time, but not yet always."""

from __future__ import annotations

import numpy as np
import pydantic

from seedsched.core.distributions import Distribution, Mixture, Proportional, SumTree, Uniform
from seedsched.core.levels import LevelSet
from seedsched.core.limits import MAX_MAGNITUDE, Size
from seedsched.core.registry import register_strategy
from seedsched.core.strategies import Batch, Past, Predecessor
from seedsched.core.validation import Int, Probability
from seedsched.strategies.adaptive import Adaptive, AdaptiveOptions
from seedsched.strategies.base import carry_over

_HALF_CLAIM = 0.15  # the share of the greatest variance that earns half of the full claim
_LEAST_ROOM = 0.05  # left to a level whose mean is at the top of the range
# Slow progress looks like chance, so while no level has shown more, those that vary get some draws.
_LEAST_BELIEF, _LEAST_GRANTED = 0.03, 0.45
_MOST_FAVOUR = 100  # a level's extra draws, as a multiple of its uniform share
_MANY_LEVELS = 10_000

# For each level: episodes; Σy and Σy²; then Σx, Σx² and Σxy for each of the two causes.
_HISTORY_SUMS = 9
_PRIOR_ODDS = 3.0  # that the agent matters, before any evidence
_EFFECT = 1.0  # Zellner's g for each episode: the larger, the sooner no effect counts as chance
_ROUNDING = 1e-13

_HOLDERS = 3  # a bound counts once this many levels have reached it
_NO_RECORD = -2 * MAX_MAGNITUDE


@register_strategy("frontier")
class Frontier(Adaptive):
    """Needs only returns and lengths. O(log levels) an episode.

    A level has a claim to draws if its recent returns vary and leave room to improve. It is
    granted that claim as far as its returns are believed to depend on the agent. What is not
    granted goes back to uniform sampling, so in doubt the strategy is close to uniform.
    """

    class Options(AdaptiveOptions):
        uniform_share: Probability = pydantic.Field(
            0.15, description="The least that is drawn evenly."
        )
        window: Int = pydantic.Field(
            10, ge=3, lt=2**31, description="Episodes that a level's mean and variance recall."
        )

        def size_per_level(self) -> Size:
            return Size(saved=1 + 8 * (5 + _HISTORY_SUMS), derived=44)

    derived = ("bounds", "claim_tree", "known_tree", "by_grant")

    def setup(self) -> None:
        super().setup()
        size, self.bounds = self.context.size, ReturnBounds(self.context.levels)
        self.records, self.holders = self.bounds.records, self.bounds.holders
        self.recent = np.zeros((3, size))  # decayed count, sum and sum of squares of the returns
        self.history = np.zeros((_HISTORY_SUMS, size))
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
            state = carry_over(before, state, last_axis=True) | bounds
        self.load_state_dict(state)

    def learn(self, batch: Batch, first_time: np.ndarray) -> None:
        levels = batch.played
        low, high = self.bounds.observe(batch.levels, batch.returns)
        span = high - low
        returns = batch.returns.clip(low - span, high + span)  # so an outlier is soon forgotten
        self.history[:, levels] = history = _add_episodes(
            self.history.take(levels, 1), batch, returns
        )

        # A round's episodes have no order, so they share their weight evenly.
        kept = (1 - 1 / self.options.window) ** batch.counts
        new = np.array([batch.counts, batch.total(returns), batch.total(returns * returns)])
        weight = (1 - kept) * self.options.window / batch.counts
        self.recent[:, levels] = recent = kept * self.recent.take(levels, 1) + weight * new

        low, span = batch.total(low) / batch.counts, batch.total(span) / batch.counts
        claims = _claims(recent, low, np.maximum(span, 1e-100))
        belief = np.maximum(_belief_in_skill(history), _benefit_of_doubt(history, low))
        self.known_tree.set(levels, _known(recent[0]))
        self.claim_tree.set(levels, claims)
        self.by_grant.tree.set(levels, claims * np.maximum(belief, _LEAST_BELIEF))

    def favoured_share(self) -> float:
        """Return the share of the draws that goes by grant."""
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
    """Return how far a variance over this many episodes is trusted: not at all for one."""
    return np.where(count > 1.001, 1 - 1 / np.maximum(count, 1), 0.0)


def _claims(recent: np.ndarray, low: np.ndarray, span: np.ndarray) -> np.ndarray:
    count, total, squares = recent
    variance = _squared_deviations(count, total, squares) / np.maximum(count - 1, 0.001)
    # A claim levels off below the variance of even odds of the lowest and the highest return, so
    # with dense rewards, where every level varies, none stands out by the luck of a few episodes.
    even_odds = span * span / 4
    room = _LEAST_ROOM + 1 - ((total / count - low) / span).clip(0, 1)
    return _known(count) * variance / (variance + _HALF_CLAIM * even_odds) * room * room


def _add_episodes(sums: np.ndarray, batch: Batch, returns: np.ndarray) -> np.ndarray:
    """Add the batch's episodes to `sums`, which has a column for each level in `batch.played`."""
    # The second cause is the level's episodes before the batch, which is the same for all of these.
    length, age, total = np.log1p(batch.lengths), np.log1p(sums[0]), batch.total(returns)
    sums[:3] += batch.counts, total, batch.total(returns * returns)
    sums[3:6] += [batch.total(term) for term in (length, length * length, length * returns)]
    sums[6:] += batch.counts * age, batch.counts * age * age, age * total
    return sums


def _squared_deviations(count: np.ndarray, total: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """Return the sum of squared deviations from the mean.

    It is exactly 0 for values that are all the same.
    """
    deviations = squares - total * total / count
    return np.where(deviations > _ROUNDING * squares, deviations, 0.0)


def _belief_in_skill(sums: np.ndarray) -> np.ndarray:
    """Return, for each column, by how much skill is more probable than chance; 0 if it is not.

    Where the agent matters, a level's returns go with its episodes' lengths, or they change as
    training goes on. Chance does neither. Each is tested by a regression over the level's episodes.
    """
    count, y, yy = sums[:3]
    x, xx, xy = sums[3::3], sums[4::3], sums[5::3]
    scatters = _squared_deviations(count, x, xx) * _squared_deviations(count, y, yy)
    testable = scatters > 0
    r_squared = np.minimum(1, (xy - x * y / count) ** 2 / np.where(testable, scatters, np.inf))
    # The Bayes factor of a line against a constant, under a g-prior (Liang et al., 2008).
    g = _EFFECT * count
    log_factors = (count - 2) * np.log1p(g) - (count - 1) * np.log1p(g * (1 - r_squared))
    log_odds = np.log(_PRIOR_ODDS) + (testable * log_factors).sum(axis=0) / 2
    return np.tanh(np.maximum(log_odds, 0) / 2)  # (odds - 1) / (odds + 1)


def _benefit_of_doubt(sums: np.ndarray, low: np.ndarray) -> np.ndarray:
    """Return, for each column, the belief that a level keeps while it is won too rarely.

    A hard level can be won once in twenty tries for hundreds of episodes, and then be learned.
    """
    count, total, squares = sums[:3]
    height = np.maximum(total / count - low, 0) ** 2
    # Exactly the win rate if all wins pay alike and a loss pays `low`; near 1 for dense rewards.
    win_rate = height / np.maximum(
        height + _squared_deviations(count, total, squares) / count, 1e-300
    )
    return (1 - win_rate**2) * np.exp(-count * win_rate**3 / 2)


class ReturnBounds:
    """A pool's `return_range` if it has one; else the range that its environment has shown."""

    def __init__(self, levels: LevelSet) -> None:
        self._levels = levels
        keys = [(pool.env_name, pool.return_range) for pool in levels.pools]
        self._groups = numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        self._group_of_pool = np.array([numbers[key] for key in keys])
        self._declared = [declared for _, declared in numbers]
        # For each group, the best records of distinct levels, best first. The lows are negated.
        self.records = np.full((len(numbers), 2, _HOLDERS), _NO_RECORD)
        self.holders = np.full(self.records.shape, -1)

    def take_over(self, before: Predecessor, records: np.ndarray, holders: np.ndarray) -> None:
        """Keep the records of the environments that stay. Those of retired levels still hold."""
        kept = np.flatnonzero(before.places >= 0)
        places = -2 - np.arange(len(before.levels))  # distinct, and of no level
        places[before.places[kept]] = kept
        # A holder that was retired earlier moves out of that range.
        earlier = np.where(holders == -1, -1, holders - len(places))
        holders = np.where(holders >= 0, places[holders.clip(0)], earlier)
        for key, old in ReturnBounds(before.levels)._groups.items():
            if (group := self._groups.get(key)) is not None:
                self.records[group], self.holders[group] = records[old], holders[old]

    def observe(self, levels: np.ndarray, returns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Take in these episodes, and return the lower and the upper bound for each."""
        groups = self._group_of_pool[self._levels.pool_of(levels)]
        low, high = np.empty((2, len(levels)))
        present = np.bincount(groups).nonzero()[0].tolist()
        for group in present:
            mine = groups == group if len(present) > 1 else slice(None)
            self._record(group, 0, levels[mine], -returns[mine])
            self._record(group, 1, levels[mine], returns[mine])
            low[mine], high[mine] = self._declared[group] or self._learned(group)
        return low, high

    def _record(self, group: int, side: int, levels: np.ndarray, values: np.ndarray) -> None:
        records, holders = self.records[group, side], self.holders[group, side]
        if not (better := values > records[-1]).any():
            return
        values, levels = np.r_[records, values[better]], np.r_[holders, levels[better]]
        order = np.argsort(-values, kind="stable")
        firsts = np.sort(np.unique(levels[order], return_index=True)[1])
        kept = order[firsts[:_HOLDERS]]
        records[: len(kept)], holders[: len(kept)] = values[kept], levels[kept]

    def _learned(self, group: int) -> tuple[float, float]:
        """Return the best attested range that is not empty.

        A first win has only one level behind it.
        """
        ranges = [(-low, high) for low, high in self.records[group].T.tolist()]
        return next(((low, high) for low, high in reversed(ranges) if low < high), ranges[0])
