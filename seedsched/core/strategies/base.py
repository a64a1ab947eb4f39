"""What a strategy is given, and what it must provide."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from seedsched.core import snapshot
from seedsched.core.distributions import Distribution, Uniform, Weighted
from seedsched.core.levels import LevelSet, Pool
from seedsched.core.model import Model
from seedsched.errors import ConfigError


class Context:
    """The facts about a run that a strategy may use."""

    def __init__(self, levels: LevelSet, seed: int, live: bool) -> None:
        self.levels = levels
        self.size = len(levels)
        self.seed = seed
        self.live = live
        self.draws_per_round = 0  # estimated from the last round with episodes; 0 before it
        bounds = np.array([pool.returns() or (0.0, 1.0) for pool in levels.pools], float)
        mixed = len({pool.env_name for pool in levels.pools}) > 1
        self._spans = bounds[:, 1] - bounds[:, 0] if mixed else None

    def common_scale(self, levels: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Values in units of reward, made comparable if the run mixes games."""
        return values if self._spans is None else values / self._spans[self.levels.pool_of(levels)]


@dataclass(frozen=True)
class Batch:
    """The episodes that ended since the last update, in ticket order. Levels are indices."""

    levels: np.ndarray
    returns: np.ndarray
    lengths: np.ndarray
    successes: np.ndarray  # 1, 0, or -1 where unknown
    played: np.ndarray  # the distinct levels, sorted
    groups: np.ndarray  # for each episode, the place of its level in `played`
    counts: np.ndarray  # episodes of each level in `played`
    scored: np.ndarray  # distinct levels that got scores, possibly for earlier episodes
    scores: np.ndarray  # the mean of those scores

    @classmethod
    def of(cls, outcomes: np.ndarray, late_levels: np.ndarray, late_scores: np.ndarray) -> Batch:
        levels = outcomes["level"].astype(np.int64)
        played, groups = np.unique(levels, return_inverse=True)
        counts = np.bincount(groups, minlength=len(played))
        has_score = ~np.isnan(outcomes["score"])
        if has_score.all() and not len(late_levels):
            scored, scores = played, np.bincount(groups, outcomes["score"], len(played)) / counts
        else:
            scored, owner = np.unique(np.r_[late_levels, levels[has_score]], return_inverse=True)
            totals = np.bincount(owner, np.r_[late_scores, outcomes["score"][has_score]])
            scores = totals / np.bincount(owner)
        columns = (outcomes[name] for name in ("episode_return", "length", "success"))
        return cls(levels, *columns, played, groups, counts, scored, scores)  # type: ignore[call-arg]

    def total(self, values: np.ndarray) -> np.ndarray:
        """Sum a value of each episode over each level in `played`."""
        return np.bincount(self.groups, values, len(self.played))

    def renumbered(self, numbers: np.ndarray) -> Batch:
        """The batch for a subset of levels: `numbers` rises over the subset, and is -1 outside."""
        kept, played, scored = (numbers[x] >= 0 for x in (self.levels, self.played, self.scored))
        return Batch(
            numbers[self.levels[kept]],
            self.returns[kept],
            self.lengths[kept],
            self.successes[kept],
            numbers[self.played[played]],
            (np.cumsum(played) - 1)[self.groups[kept]],
            self.counts[played],
            numbers[self.scored[scored]],
            self.scores[scored],
        )


class Draws(NamedTuple):
    u: np.ndarray  # one quantile in [0, 1) for each draw
    worker: int
    lanes: np.ndarray
    turns: np.ndarray  # draws that the lane already made from this distribution


class StrategyOptions(Model):
    """Subclass this, with pydantic fields, to give a strategy options."""

    def check_pools(self, pools: Sequence[Pool]) -> None:
        """Raise `ConfigError` if the options do not suit these pools."""

    def learner_score(self) -> str | None:
        """The score that a learner should compute, if the strategy needs one."""
        return None

    def replays_only(self) -> bool:
        """Whether a learner should skip episodes that were not drawn as replays."""
        return False


class Strategy:
    """Chooses levels. Override `setup`, `update`, and `weights` or `distribution`.

    A strategy must be deterministic: no clock, no generator, no I/O. Every attribute is saved
    in snapshots, except those named in `derived`, which `rebuild` recomputes.
    """

    Options: ClassVar[type[StrategyOptions]] = StrategyOptions
    derived: ClassVar[tuple[str, ...]] = ()
    needs: Literal["score", "success"] | None = None  # the run warns when this does not arrive
    stage = 0

    def __init__(self, options: Any, context: Context) -> None:
        self.options = options
        self.context = context
        self._current: Distribution | None = None
        self.setup()
        self.rebuild()

    def setup(self) -> None:
        """Create the state of a new run."""

    def rebuild(self) -> None:
        """Recompute the `derived` attributes from the others."""

    def update(self, batch: Batch) -> None:
        """Learn from finished episodes: once a round, or on arrival in a live run."""

    def begin_round(self, round: int) -> None:
        """Called after the last `update` of the round before."""

    def weights(self) -> np.ndarray:
        """A non-negative weight for each level. Costs O(levels) after each update."""
        raise ConfigError(f"{type(self).__name__} must define weights() or distribution()")

    def distribution(self) -> Distribution:
        weights = np.asarray(self.weights(), dtype=np.float64)
        if (
            weights.shape != (self.context.size,)
            or not (np.isfinite(weights) & (weights >= 0)).all()
        ):
            raise ConfigError(
                f"{type(self).__name__}.weights() must return {self.context.size} finite, "
                "non-negative numbers"
            )
        return Weighted(weights) if weights.any() else Uniform(len(weights))

    def current(self) -> Distribution:
        if self._current is None:
            self._current = self.distribution()
        return self._current

    def invalidate(self) -> None:
        self._current = None

    def draw(self, draws: Draws) -> np.ndarray:
        return self.current().draw(draws.u)

    def replays(self, draws: Draws) -> np.ndarray | None:
        """Which draws are replays. None means those on levels that were seen before."""
        return None

    def signals(self) -> set[str]:
        """All that must arrive for the strategy to work now."""
        return {self.needs} if self.needs else set()

    def level_scores(self) -> np.ndarray | None:
        """The score to show for each level. None means the mean of its last scored round."""
        return None

    def state_dict(self) -> dict[str, Any]:
        skipped = {"options", "context", "_current"}
        skipped.update(*(vars(cls).get("derived", ()) for cls in type(self).__mro__))
        state = {name: value for name, value in vars(self).items() if name not in skipped}
        _check_plain(state, type(self).__name__)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.invalidate()
        self.rebuild()


class FixedShape(Strategy):
    """A strategy whose state keeps the shapes that `setup` gave it, so a load can check them."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        fresh = self.state_dict()
        super().load_state_dict({k: snapshot.like(state[k], v, k) for k, v in fresh.items()})


def _check_plain(value: Any, path: str) -> None:
    """JSON would change these in silence, and the restored run would differ."""
    if isinstance(value, dict | list | tuple) and type(value) not in (dict, list):
        raise ConfigError(f"{path} is a {type(value).__name__}; a snapshot needs a dict or a list")
    if isinstance(value, dict):
        for key, item in value.items():
            if not isinstance(key, str):
                raise ConfigError(f"{path} has the key {key!r}; a snapshot needs text keys")
            _check_plain(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            _check_plain(item, path)
