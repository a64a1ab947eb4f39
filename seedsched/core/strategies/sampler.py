"""`Sampler`: everything that a run asks of its strategy."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal

import numpy as np

from seedsched.core.strategies.inheritance import Past
from seedsched.core.strategies.inputs import Batch, Conditions, Context, Draws
from seedsched.core.strategies.options import StrategyOptions
from seedsched.errors import ConfigError


class Sampler(ABC):
    """The whole contract between a run and a strategy. `Strategy` has a default for each method.

    A class that stands in front of other strategies derives from this one instead. It then cannot
    be built until it forwards every method, those that are added later included.
    """

    Options: ClassVar[type[StrategyOptions]] = StrategyOptions
    needs: Literal["score", "success"] | None = None

    @abstractmethod
    def __init__(self, options: Any, context: Context) -> None:
        """Create the state of a new run. `options` is an instance of the class's `Options`."""

    @abstractmethod
    def set_conditions(self, conditions: Conditions) -> None:
        """Called before each `update`, `begin_round` and `load_state_dict`."""

    @abstractmethod
    def update(self, batch: Batch) -> None:
        """Learn from finished episodes."""

    @abstractmethod
    def begin_round(self, round: int) -> None:
        """Called as `round` begins, after the last `update` of the round before."""

    @abstractmethod
    def draw(self, draws: Draws) -> np.ndarray:
        """Return a level for each draw. This must change nothing: it may be asked twice."""

    @abstractmethod
    def replays(self, draws: Draws) -> np.ndarray | None:
        """Flag the draws that are replays. None flags those on levels that were seen before."""

    @abstractmethod
    def draw_probabilities(self) -> np.ndarray | None:
        """Each level's chance in one draw, for status and warnings. None if it is not known."""

    @abstractmethod
    def level_scores(self) -> np.ndarray | None:
        """The score to show for each level. None, or NaN for one level, shows its last score."""

    @abstractmethod
    def signals(self) -> set[str]:
        """Which of "score" and "success" must now be reported for the strategy to work."""

    @abstractmethod
    def why_uniform(self) -> str | None:
        """The cause and the cure, if the reports so far give it no reason to favour any level.

        This is asked after `draw_probabilities`.
        """

    @abstractmethod
    def stage_number(self) -> int:
        """The stage that status shows, counted from 0."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """All that a restore needs, as arrays, numbers, text, lists and dicts with text keys."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a `state_dict()`. It is called once, on a new instance."""

    @abstractmethod
    def inherit(self, past: Past) -> None:
        """Take over a run that has already begun. It is called in place of `load_state_dict`."""


def checked_draws(drawn: np.ndarray, draws: Draws, size: int, name: str) -> np.ndarray:
    """The result of `Sampler.draw`, if it has one of `size` levels for each draw."""
    levels = np.asarray(drawn)
    fits = levels.shape == draws.u.shape and levels.dtype.kind in "iu"
    if not fits or ((levels < 0) | (levels >= size)).any():
        raise ConfigError(f"strategy {name!r} drew outside the budget")
    return levels
