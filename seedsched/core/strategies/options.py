"""The base of every strategy's options."""

from __future__ import annotations

from collections.abc import Sequence

from seedsched.core.levels import Pool
from seedsched.core.model import Model
from seedsched.core.sizes import Size


class StrategyOptions(Model):
    """Subclass this as your strategy's `Options`, with a pydantic field for each option.

    A config sets them beside the strategy's name, and the strategy reads `self.options`:

        class Options(seedsched.StrategyOptions):
            sharpness: float = 1.0
    """

    def check_pools(self, pools: Sequence[Pool]) -> None:
        """Raise `ConfigError` if the options do not suit these pools."""

    def learner_score(self) -> str | None:
        """The name of the score that a learner should compute, if the strategy needs one."""
        return None

    def replays_only(self) -> bool:
        """Whether a learner should skip the episodes that were not drawn as replays."""
        return False

    def scores_unfinished(self) -> bool:
        """Whether a learner should report a score for an episode that has not yet ended."""
        return False

    def state_size(self, pools: Sequence[Pool]) -> Size:
        """The bytes that the strategy will hold, so that too large a run is refused early."""
        return Size(saved=0, derived=16).times(sum(pool.size for pool in pools))

    def why_slow(self, pools: Sequence[Pool], live: bool) -> str | None:
        """The cause and the cure, if these options make every episode slow on so many levels."""
        return None

    def inner_strategies(self) -> list[str]:
        """The names of the strategies that this one is made of."""
        return []
