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
    """What weights become when none is above 0."""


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

    For a resume to be exact, it must use no clock, random generator or file, and only `update`
    may change its attributes. Those go into snapshots, so they must be numeric arrays, numbers,
    text, lists, or dicts with text keys. If it raises, gives bad weights or cannot be saved, the
    call fails and the run stays as it was.

    Attributes:
        Options: Set this to a subclass of `StrategyOptions` to take options from the config.
        needs: Set this to "score" or "success", and the run warns when none arrives.
        options: The config's options, as an instance of `Options`.
        context: Facts about the run. `context.size` is its number of levels, `context.levels` has
            them, and `context.columns` and `context.features` have what their pools say of them.
    """

    Options: ClassVar[type[StrategyOptions]] = StrategyOptions
    needs: Literal["score", "success"] | None = None
    derived: ClassVar[tuple[str, ...]] = ()
    # Whether its state keeps the shapes that `setup` gave it, so that a load can check them.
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
        """Override this in place of `weights` to avoid its cost of O(levels) an update."""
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
        vars(self.context).update(conditions._asdict())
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
            return None  # it overrides `draw` alone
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
        return f"{type(self).__name__}.weights() is 0 for every level. Give some a weight above 0"

    def stage_number(self) -> int:
        return self.stage

    def state_dict(self) -> dict[str, Any]:
        skipped = {"options", "context", "_current"}
        skipped.update(*(vars(cls).get("derived", ()) for cls in type(self).__mro__))
        state = {name: value for name, value in vars(self).items() if name not in skipped}
        _check_plain(state, type(self).__name__)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.keeps_shapes:
            fresh = self.state_dict()
            state = {name: snapshot.like(state[name], fresh[name], name) for name in fresh}
        vars(self).update(state | _refilled_views(vars(self), state))
        self.invalidate()
        self.rebuild()

    def inherit(self, past: LevelHistory) -> None:
        """Take over after `reconfigure` or `train --from`. It is called after `setup`.

        By default, what the same strategy had learned is kept, and arrays and lists with an entry
        for each level follow their levels. Override this if you keep level indices, or to start
        from the run's statistics.
        """
        if past.previous is not None:
            self.load_state_dict(carry_over(past.previous, self.state_dict()))


def _refilled_views(fresh: dict[str, Any], saved: dict[str, Any]) -> dict[str, np.ndarray]:
    """Return the arrays that `setup` made as views of each other, with the saved values.

    Loading replaces the others. If it replaced these too, they would stop being views.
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
    still_views = all(np.array_equal(a, saved[name], equal_nan=True) for name, a in views.items())
    return views if still_views else {}


def _check_plain(value: Any, path: str) -> None:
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


def carry_over(before: PreviousStrategy, fresh: dict[str, Any]) -> dict[str, Any]:
    """Return `fresh` with all that the previous strategy had learned, each level's at its index.

    An array or list is by level if `setup` sizes it by the levels, or if it was made later and has
    an entry for each.
    """
    now = np.flatnonzero(before.places >= 0)
    then, sizes = before.places[now], (len(before.levels), len(before.places))

    def moved(old: np.ndarray, new: np.ndarray | None, axis: int) -> np.ndarray:
        old = np.moveaxis(old, axis, 0)
        result = np.zeros((sizes[1], *old.shape[1:]), old.dtype)
        if new is not None and (start := np.moveaxis(new, axis, 0)).shape == result.shape:
            result[:] = start
        result[now] = old[then]
        return np.ascontiguousarray(np.moveaxis(result, 0, axis))

    def array(old: np.ndarray, blank: np.ndarray, new: np.ndarray, larger: object) -> np.ndarray:
        axes = [a for a in range(old.ndim) if (blank.shape[a], new.shape[a]) == sizes]
        if isinstance(larger, np.ndarray):
            axes = [a for a in axes if larger.shape[a] != blank.shape[a]]
        if not axes:
            return old if blank.shape == new.shape else new
        axis = axes[0]
        alike = np.array_equal(np.delete(blank.shape, axis), np.delete(new.shape, axis))
        return moved(old, new, axis) if alike and old.shape[axis] == sizes[0] else new

    def value(old: Any, blank: Any, new: Any, larger: Any) -> Any:
        if _same(old, blank):  # it came from the options or the levels, and was never learned
            return new
        three = (old, blank, new)
        if all(isinstance(x, dict) for x in three):
            others = (blank, new, larger or {})
            return new | {key: value(old[key], *(x.get(key) for x in others)) for key in old}
        if all(isinstance(x, np.ndarray) and x.ndim == old.ndim for x in three):
            return array(old, blank, new, larger)
        if isinstance(old, np.ndarray) and blank is None and old.shape[:1] == sizes[:1]:
            return moved(old, None, 0)
        lists = all(isinstance(x, list) for x in three) and (*map(len, three),) == (
            sizes[0],
            *sizes,
        )
        if lists and (larger is None or len(larger) != len(blank)):
            return [old[p] if p >= 0 else x for p, x in zip(before.places, new, strict=True)]
        return old

    return value(before.state, before.blank, fresh, before.larger)


def _same(a: object, b: object) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return np.array_equal(a, b, equal_nan=True)
    return type(a) is type(b) and a == b
