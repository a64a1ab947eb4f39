"""`Strategy`, the class that users subclass."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

import numpy as np

from seedsched.core import snapshot
from seedsched.core.distributions import Distribution, Uniform, Weighted, checked_weights
from seedsched.core.strategies import (
    Batch,
    Conditions,
    Context,
    Draws,
    LevelHistory,
    PreviousStrategy,
    Sampler,
    StrategyOptions,
)
from seedsched.errors import ConfigError
from seedsched.pickling import pickled_as


class _AllZero(Uniform):
    """The uniform distribution that a strategy falls back on when all its weights are 0."""


@pickled_as("seedsched")
class Strategy(Sampler):
    """Your own rule for choosing levels. Define `setup`, `update` and `weights`.

    `setup` makes the starting state. The run then calls `update` with each round's episodes, of
    which there may be none, and draws the next round's levels in proportion to `weights`.

        @seedsched.register_strategy("least_played")
        class LeastPlayed(seedsched.Strategy):
            def setup(self):
                self.plays = np.zeros(self.context.size)

            def update(self, batch):
                self.plays[batch.played] += batch.counts

            def weights(self):
                return 1 / (1 + self.plays)

    For a resume to be exact, the strategy must use no clock, random generator or file, and only
    `update` may change its attributes. The attributes go into snapshots, so they must be numeric
    arrays, numbers, text, lists, or dicts with text keys. If the strategy raises, gives bad weights
    or cannot be saved, the call fails and the run stays as it was.

    Attributes:
        Options: Set this to a subclass of `StrategyOptions` to take options from the config.
        needs: Set this to "score" or "success", and the run warns when none arrives.
        options: The config's options, as an instance of `Options`.
        context: Facts about the run. `context.size` is the number of levels, `context.levels` lists
            them, and `context.columns` and `context.features` have the pools' data on each level.
    """

    Options: ClassVar[type[StrategyOptions]] = StrategyOptions
    needs: Literal["score", "success"] | None = None
    # The attributes that `rebuild` computes. Snapshots leave them out.
    derived: ClassVar[tuple[str, ...]] = ()
    # Whether the state keeps the shapes that `setup` gave it, so that a load can check the shapes.
    keeps_shapes: ClassVar[bool] = False
    stage = 0

    def __init__(self, options: Any, context: Context) -> None:
        self.options = options
        self.context = context
        self._current: Distribution | None = None
        self.setup()
        self.rebuild()

    def setup(self) -> None:
        """Create the starting state, as attributes. A restore calls this, then overwrites them."""

    def update(self, batch: Batch) -> None:
        """Learn from finished episodes: once a round, or as they arrive in a live run."""

    def weights(self) -> np.ndarray:
        """Return a finite weight of 0 or more for each level, in the order of `run.levels()`."""
        raise ConfigError(f"{type(self).__name__} must define weights() or distribution()")

    def rebuild(self) -> None:
        """Recompute the attributes that are named in `derived`, which snapshots leave out."""

    def distribution(self) -> Distribution:
        """Override this in place of `weights`, which costs O(levels) for each update."""
        source = f"{type(self).__name__}.weights()"
        weights = checked_weights(self.weights(), self.context.levels, source)
        return Weighted(weights) if weights.any() else _AllZero(len(weights))

    def current(self) -> Distribution:
        """Return `distribution()`, computed once after each change."""
        if self._current is None:
            self._current = self.distribution()
        return self._current

    def invalidate(self) -> None:
        """Forget `current()`."""
        self._current = None

    def set_conditions(self, conditions: Conditions) -> None:
        self.context.draws_per_round = conditions.draws_per_round
        self.context.stuck = conditions.stuck
        self.invalidate()

    def begin_round(self, round: int) -> None:
        pass

    def draw(self, draws: Draws) -> np.ndarray:
        return self.current().draw(draws.u)

    def replays(self, draws: Draws) -> np.ndarray | None:
        return None

    def draw_probabilities(self) -> np.ndarray | None:
        cls = type(self)
        if cls.weights is Strategy.weights and cls.distribution is Strategy.distribution:
            return None  # the subclass overrides only `draw`
        return self.current().probabilities()

    def probabilities_of(self, levels: np.ndarray) -> np.ndarray | None:
        return None

    def level_scores(self) -> np.ndarray | None:
        return None

    def signals(self) -> set[str]:
        return {self.needs} if self.needs else set()

    def why_uniform(self) -> str | None:
        if not isinstance(self._current, _AllZero):
            return None
        name = type(self).__name__
        return f"{name}.weights() is 0 for every level. Give some levels a weight above 0"

    def stage_number(self) -> int:
        return self.stage

    def state_dict(self) -> dict[str, Any]:
        skipped = {"options", "context", "_current"}
        for cls in type(self).__mro__:  # a subclass lists only the derived attributes that it adds
            skipped.update(vars(cls).get("derived", ()))
        state = {name: value for name, value in vars(self).items() if name not in skipped}
        _check_plain(state, type(self).__name__)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.keeps_shapes:
            fresh = self.state_dict()
            state = {name: snapshot.like(state[name], fresh[name], name) for name in fresh}
        views = _refilled_views(vars(self), state)
        vars(self).update(state | views)
        self.invalidate()
        self.rebuild()

    def inherit(self, past: LevelHistory) -> None:
        """Take over a run after `reconfigure` or `train --from`. `setup` is called first.

        By default, what the same strategy had learned is kept, and arrays and lists with an entry
        for each level follow their levels. Override this if you keep level indices, or to start
        from the run's statistics.
        """
        if past.previous is not None:
            self.load_state_dict(carry_over(past.previous, self.state_dict()))


def _refilled_views(fresh: dict[str, Any], saved: dict[str, Any]) -> dict[str, np.ndarray]:
    """Return the arrays that `setup` made as views of each other, with the saved values.

    A load replaces every other array. These are filled in place, or they would stop being views.
    If they cannot hold the saved values as views, the result is empty.
    """
    arrays = {
        name: array
        for name, array in fresh.items()
        if isinstance(array, np.ndarray)
        and isinstance(saved.get(name), np.ndarray)
        and (array.shape, array.dtype) == (saved[name].shape, saved[name].dtype)
    }
    views = {
        name: array
        for name, array in arrays.items()
        if any(np.shares_memory(array, arrays[other]) for other in arrays if other != name)
    }
    for name, array in views.items():
        if array.flags.writeable:
            array[...] = saved[name]
    for name, array in views.items():
        if not np.array_equal(array, saved[name], equal_nan=True):
            return {}
    return views


def _check_plain(value: object, path: str) -> None:
    """Refuse tuples and keys that are not text: JSON would restore them as something else."""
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


def carry_over(previous: PreviousStrategy, fresh: dict[str, Any]) -> dict[str, Any]:
    """Return `fresh` with all that the previous strategy had learned, at the levels' new indices.

    An array or list is "by level" if `setup` sizes it by the number of levels, or if it was made
    later and has an entry for each level. The helpers below compare four versions of each value:

        learned: The previous strategy's value.
        blank: The previous strategy's value before it had learned anything.
        new: The value in `fresh`.
        larger: A blank value for more levels, or None. It shows what is by level when the number
            of levels stays the same.
    """
    new_indices = np.flatnonzero(previous.places >= 0)  # of the levels that stay
    old_indices = previous.places[new_indices]
    old_size, new_size = len(previous.levels), len(previous.places)

    def reindexed(learned: np.ndarray, new: np.ndarray | None, axis: int) -> np.ndarray:
        """Move each level's entry along `axis`. An added level gets its entry in `new`, or 0."""
        learned = np.moveaxis(learned, axis, 0)
        result = np.zeros((new_size, *learned.shape[1:]), learned.dtype)
        if new is not None:
            new = np.moveaxis(new, axis, 0)
            if new.shape == result.shape:
                result[:] = new
        result[new_indices] = learned[old_indices]
        return np.ascontiguousarray(np.moveaxis(result, 0, axis))

    def carry_array(
        learned: np.ndarray, blank: np.ndarray, new: np.ndarray, larger: object
    ) -> np.ndarray:
        level_axes = [
            axis
            for axis in range(learned.ndim)
            if blank.shape[axis] == old_size and new.shape[axis] == new_size
        ]
        if isinstance(larger, np.ndarray):
            level_axes = [axis for axis in level_axes if larger.shape[axis] != blank.shape[axis]]
        if not level_axes:
            return learned if blank.shape == new.shape else new
        axis = level_axes[0]
        other_axes_match = np.array_equal(np.delete(blank.shape, axis), np.delete(new.shape, axis))
        if other_axes_match and learned.shape[axis] == old_size:
            return reindexed(learned, new, axis)
        return new

    def carry(learned: Any, blank: Any, new: Any, larger: Any) -> Any:
        if _same(learned, blank):  # the value came from the options or the levels, not from play
            return new
        versions = (learned, blank, new)
        if all(isinstance(version, dict) for version in versions):
            larger = larger or {}
            return new | {
                key: carry(learned[key], blank.get(key), new.get(key), larger.get(key))
                for key in learned
            }
        if isinstance(learned, np.ndarray):
            if all(isinstance(x, np.ndarray) and x.ndim == learned.ndim for x in (blank, new)):
                return carry_array(learned, blank, new, larger)
            made_after_setup = blank is None
            if made_after_setup and learned.shape[:1] == (old_size,):
                return reindexed(learned, None, 0)
        elif all(isinstance(version, list) for version in versions):
            sized_by_level = len(learned) == len(blank) == old_size and len(new) == new_size
            if sized_by_level and (larger is None or len(larger) != len(blank)):
                return [
                    learned[old_index] if old_index >= 0 else new_entry
                    for old_index, new_entry in zip(previous.places, new, strict=True)
                ]
        return learned

    return carry(previous.state, previous.blank, fresh, previous.larger)


def _same(a: object, b: object) -> bool:
    """Compare two values of a state in depth. In arrays, NaN equals NaN."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return np.array_equal(a, b, equal_nan=True)
    return type(a) is type(b) and a == b
