"""The interface between a run and its strategy. A level is its index in `run.levels()`."""

from __future__ import annotations

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from seedsched.core.levels import LevelSet, Pool
from seedsched.core.validation import Model
from seedsched.errors import ConfigError
from seedsched.pickling import pickled_as

# Stored pickles name submodules of this module, and Python looks for submodules only in a package.
__path__: list[str] = []

ScoreName = Literal[
    "value_l1",
    "gae",
    "one_step_td_error",
    "positive_value_loss",
    "max_mc",
    "policy_entropy",
    "least_confidence",
    "min_margin",
]
# These scores read logits, and have no unit. All other scores are in units of reward, and `plr`
# divides them by each game's range of returns.
POLICY_SCORES = ("policy_entropy", "least_confidence", "min_margin")


def no_levels() -> np.ndarray:
    return np.empty(0, np.int64)


def renumber(levels: np.ndarray, subset_indices: np.ndarray) -> np.ndarray:
    """Translate levels into a subset's own indices, and drop the levels outside the subset.

    `subset_indices` gives each level of the run its index in the subset, or -1. The subset keeps
    the run's order of levels.
    """
    translated = subset_indices[levels]
    return translated[translated >= 0]


class Conditions(NamedTuple):
    """The fields of `Context` that change while a run goes on."""

    draws_per_round: int
    stuck: np.ndarray

    def renumbered(self, subset_indices: np.ndarray) -> Conditions:
        return Conditions(self.draws_per_round, renumber(self.stuck, subset_indices))


class Context:
    """The facts about a run that a strategy may read, as `self.context`.

    Attributes:
        size: The number of levels.
        levels: The levels themselves: `levels[i]` is the `Level` of index i.
        columns: By name, an array with the pools' `columns`: floats with NaN for blanks, or text.
        features: The pools' `features`, as float32 with a row for each level.
        seed: The curriculum's seed.
        live: Whether the run has `updates: live`.
        draws_per_round: How many episodes ended in the last round that had any; 0 until then.
        stuck: The sorted levels whose episodes keep being abandoned.
    """

    def __init__(self, levels: LevelSet, seed: int, live: bool) -> None:
        self.levels = levels
        self.size = len(levels)
        self.seed = seed
        self.live = live
        self.draws_per_round = 0
        self.stuck = no_levels()
        bounds = levels.return_bounds
        self._spans = None if bounds is None else bounds[:, 1] - bounds[:, 0]

    @functools.cached_property
    def columns(self) -> dict[str, np.ndarray]:
        return self.levels.columns()

    @functools.cached_property
    def features(self) -> np.ndarray:
        rows = self.levels.features()
        if rows is None:
            raise ConfigError("the strategy reads context.features, so give each pool `features`")
        return rows

    def common_scale(self, levels: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Divide each level's value by its game's range of returns, if the run mixes games."""
        if self._spans is None:
            return values
        return values / self._spans[self.levels.pool_of(levels)]


@dataclass(frozen=True)
class Batch:
    """The episodes that ended since the last update, in an order that timing does not affect.

    Attributes:
        levels, returns, lengths, successes: One entry for each episode. A success is 1, 0, or
            -1 where it is unknown.
        played: The distinct levels of those episodes, sorted.
        counts: The number of episodes on each level in `played`.
        groups: For each episode, the position of its level in `played`.
        scored: The distinct levels that got scores, possibly for episodes of earlier batches.
        scores: The mean of the new scores of each level in `scored`.
        abandoned: The level of each episode that was given up. No other field has such episodes.
        metrics: By the names that the config declares, one value for each episode. It is NaN where
            the episode did not report it.
        probes: For each episode, whether it came from `report_probe`, and so was not trained on.
    """

    levels: np.ndarray
    returns: np.ndarray
    lengths: np.ndarray
    successes: np.ndarray
    played: np.ndarray
    groups: np.ndarray
    counts: np.ndarray
    scored: np.ndarray
    scores: np.ndarray
    abandoned: np.ndarray = field(default_factory=no_levels)
    metrics: dict[str, np.ndarray] = field(default_factory=dict)
    probes: np.ndarray = field(default_factory=no_levels)

    def __post_init__(self) -> None:
        if not len(self.probes):
            object.__setattr__(self, "probes", np.zeros(len(self.levels), bool))

    @classmethod
    def of(
        cls,
        outcomes: np.ndarray,
        late_levels: np.ndarray,
        late_scores: np.ndarray,
        abandoned: np.ndarray | None = None,
        metrics: Sequence[str] = (),
        probes: int = 0,
    ) -> Batch:
        """Group outcome records by level. Late scores are for episodes of earlier batches.

        The first `probes` records are probes.
        """
        levels = outcomes["level"].astype(np.int64)
        played, groups = np.unique(levels, return_inverse=True)
        counts = np.bincount(groups, minlength=len(played))
        has_score = ~np.isnan(outcomes["score"])
        if has_score.all() and not len(late_levels):
            scored = played
            scores = np.bincount(groups, outcomes["score"], len(played)) / counts
        else:
            level_of_score = np.r_[late_levels, levels[has_score]]
            scored, score_groups = np.unique(level_of_score, return_inverse=True)
            totals = np.bincount(score_groups, np.r_[late_scores, outcomes["score"][has_score]])
            scores = totals / np.bincount(score_groups)
        return cls(
            levels=levels,
            # Copies, so that a strategy that edits them does not alter the reported episodes.
            returns=outcomes["episode_return"].copy(),
            lengths=outcomes["length"].copy(),
            successes=outcomes["success"].copy(),
            played=played,
            groups=groups,
            counts=counts,
            scored=scored,
            scores=scores,
            abandoned=no_levels() if abandoned is None else abandoned,
            metrics={name: outcomes["metrics"][:, i].copy() for i, name in enumerate(metrics)},
            probes=np.arange(len(levels)) < probes,
        )

    def total(self, values: np.ndarray) -> np.ndarray:
        """Given a value for each episode, return their sum for each level in `played`."""
        return np.bincount(self.groups, values, len(self.played))

    def without_probes(self) -> Batch:
        """Return the episodes that were trained on. All scores stay, the probes' scores too."""
        if not self.probes.any():
            return self
        kept = ~self.probes
        played, groups, counts = np.unique(
            self.levels[kept], return_inverse=True, return_counts=True
        )
        return Batch(
            levels=self.levels[kept],
            returns=self.returns[kept],
            lengths=self.lengths[kept],
            successes=self.successes[kept],
            played=played,
            groups=groups,
            counts=counts,
            scored=self.scored,
            scores=self.scores,
            abandoned=self.abandoned,
            metrics={name: values[kept] for name, values in self.metrics.items()},
        )

    def renumbered(self, subset_indices: np.ndarray) -> Batch:
        """Keep only the episodes on a subset of the levels, numbered as `renumber` does."""
        kept = subset_indices[self.levels] >= 0
        kept_played = subset_indices[self.played] >= 0
        kept_scored = subset_indices[self.scored] >= 0
        new_groups = np.cumsum(kept_played) - 1  # by old group
        return Batch(
            levels=subset_indices[self.levels[kept]],
            returns=self.returns[kept],
            lengths=self.lengths[kept],
            successes=self.successes[kept],
            played=subset_indices[self.played[kept_played]],
            groups=new_groups[self.groups[kept]],
            counts=self.counts[kept_played],
            scored=subset_indices[self.scored[kept_scored]],
            scores=self.scores[kept_scored],
            abandoned=renumber(self.abandoned, subset_indices),
            metrics={name: values[kept] for name, values in self.metrics.items()},
            probes=self.probes[kept],
        )


class Draws(NamedTuple):
    """A request for levels. The arrays have one entry for each level asked for."""

    u: np.ndarray  # a quantile in [0, 1), which stands in for a random number
    worker: int
    lanes: np.ndarray
    turns: np.ndarray  # how many draws the lane has already made from this distribution
    ranks: np.ndarray  # the lane's position among the run's known lanes; -1 until it has reported
    known_lanes: int  # of all workers together


@pickled_as("seedsched")
class StrategyOptions(Model):
    """Subclass this as your strategy's `Options`, with a pydantic field for each option.

    A config sets them beside the strategy's name, and the strategy reads `self.options`:

        class Options(seedsched.StrategyOptions):
            sharpness: float = 1.0
    """

    def check_pools(self, pools: Sequence[Pool]) -> None:
        """Raise `ConfigError` if the options do not suit these pools."""

    def learner_score(self) -> str | None:
        """Return the name of the score that a learner should compute, or None if none is needed."""
        return None

    def replays_only(self) -> bool:
        """Return whether a learner should skip the episodes that were not drawn as replays."""
        return False

    def scores_unfinished(self) -> bool:
        """Return whether a learner should report a score for an episode that has not yet ended."""
        return False

    def check_playable(self) -> None:
        """Raise `ConfigError` if no new run should have these options. Stored runs skip this."""

    def why_slow(self, pools: Sequence[Pool], live: bool) -> str | None:
        """Return the cause and the fix, if these options are slow on so many levels."""
        return None

    def inner_strategies(self) -> list[str]:
        """Return the names of the strategies that this strategy is made of."""
        return []


class Sampler(ABC):
    """The whole contract between a run and a strategy. `Strategy` has a default for each method.

    A class that wraps other strategies derives from `Sampler`, and not from `Strategy`. The wrapper
    then cannot be built until it forwards every method, including any that is added later.
    """

    Options: ClassVar[type[StrategyOptions]] = StrategyOptions
    needs: Literal["score", "success"] | None = None

    @abstractmethod
    def __init__(self, options: Any, context: Context) -> None:
        """Create the state of a new run. `options` is an instance of the class's `Options`."""

    @abstractmethod
    def set_conditions(self, conditions: Conditions) -> None:
        """Take the run's conditions, before each `update`, `begin_round` and `load_state_dict`."""

    @abstractmethod
    def update(self, batch: Batch) -> None:
        """Learn from finished episodes."""

    @abstractmethod
    def begin_round(self, round: int) -> None:
        """Note that `round` begins, after the last `update` of the round before."""

    @abstractmethod
    def draw(self, draws: Draws) -> np.ndarray:
        """Return a level for each draw. This must change nothing: it may be asked twice."""

    @abstractmethod
    def replays(self, draws: Draws) -> np.ndarray | None:
        """Flag the draws that are replays. None flags every draw of a level that was seen."""

    @abstractmethod
    def draw_probabilities(self) -> np.ndarray | None:
        """Return each level's chance in one draw, for status and warnings.

        Return None if the chances are unknown.
        """

    @abstractmethod
    def probabilities_of(self, levels: np.ndarray) -> np.ndarray | None:
        """Return these levels' chances in one draw, for `train_return`, in less than O(levels).

        Give NaN for a level whose chance is unknown, or changes while the level is not played.
        Return None if that holds for all levels.
        """

    @abstractmethod
    def level_scores(self) -> np.ndarray | None:
        """Return the score to show for each level.

        Give NaN to show a level's last reported score. Return None to do so for all levels.
        """

    @abstractmethod
    def signals(self) -> set[str]:
        """Return which of "score" and "success" must now be reported for the strategy to work."""

    @abstractmethod
    def why_uniform(self) -> str | None:
        """Return the cause and the fix, if the reports give no reason to favour any level.

        This is asked after `draw_probabilities`.
        """

    @abstractmethod
    def stage_number(self) -> int:
        """Return the stage that status shows, counted from 0."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Return all that a restore needs: arrays, numbers, text, lists, dicts with text keys."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a `state_dict()`. It is called once, on a new instance."""

    @abstractmethod
    def inherit(self, past: LevelHistory) -> None:
        """Take over a run that has already started. It is called in place of `load_state_dict`."""


def checked_draws(drawn: np.ndarray, draws: Draws, size: int, name: str) -> np.ndarray:
    """Return the result of `Sampler.draw`. Raise unless each draw got an index below `size`."""
    levels = np.asarray(drawn)
    fits = levels.shape == draws.u.shape and levels.dtype.kind in "iu"
    if not fits or ((levels < 0) | (levels >= size)).any():
        raise ConfigError(f"strategy {name!r} drew outside the budget")
    return levels


class PreviousStrategy(NamedTuple):
    """The same strategy as it was before, perhaps with other options and levels."""

    options: dict[str, Any]
    levels: LevelSet
    state: dict[str, Any]
    blank: dict[str, Any]  # the strategy's state before it had learned anything
    places: np.ndarray  # for each current level, its index in `levels`, or -1
    # A blank state for more levels. If the count of levels has not changed, only this shows which
    # arrays have an entry for each level.
    larger: dict[str, Any] | None = None


@dataclass(frozen=True)
class LevelHistory:
    """What is known of the levels when a strategy takes over. NaN stands for unknown.

    Attributes:
        episodes, mean_returns, success_rates, scores: One entry for each level.
        round, steps: How far the run has come.
        previous: None, unless the previous strategy had the same name. `previous.state` has the
            previous strategy's attributes. `previous.places` gives each level its index in that
            state, or -1 if the level is new.
    """

    episodes: np.ndarray
    mean_returns: np.ndarray
    success_rates: np.ndarray
    scores: np.ndarray
    round: int
    steps: int
    previous: PreviousStrategy | None

    def among(self, levels: np.ndarray, previous: PreviousStrategy | None) -> LevelHistory:
        """Return the history of a subset of the levels."""
        return dataclasses.replace(
            self,
            episodes=self.episodes[levels],
            mean_returns=self.mean_returns[levels],
            success_rates=self.success_rates[levels],
            scores=self.scores[levels],
            previous=previous,
        )

    def without_previous(self) -> LevelHistory:
        """Return this history without the previous strategy's state."""
        return dataclasses.replace(self, previous=None)
