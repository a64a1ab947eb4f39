"""Lets the evaluation loop play a policy that is a plain function."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from seedsched.core.sequence import derive
from seedsched.envs.engines.seeded import refuse_running_statistics
from seedsched.errors import InvalidArgumentError
from seedsched.experiments.arena import Arena
from seedsched.experiments.player import ROWS, Seat, Sight
from seedsched.repro import generators


class FunctionPlayer:
    """A `Player`. The function always gets `ROWS` rows, and an episode keeps its row."""

    def __init__(
        self, function: Callable[..., Any], arena: Arena, *, recurrent: bool, seed: int
    ) -> None:
        self._function, self._recurrent, self._seed = function, recurrent, seed
        samples = arena.training.samples()
        with generators.preserved(), contextlib.closing(arena.recipe.engine(samples, 1)) as engine:
            refuse_running_statistics(engine)
            self._space, self._action_space = engine.observation_space, engine.action_space
            engine.start(0, samples[0])
            self._filler = engine.observe_lane(0)  # for rows with no episode; zeros may be invalid
        self._batch_actions = batch_space(self._action_space, ROWS)

    @contextlib.contextmanager
    def playing(self) -> Iterator[None]:
        self._observations, self._starts = [self._filler] * ROWS, np.ones(ROWS, bool)
        self._state = None
        generators.seed_generators(derive(self._seed, "evaluation"))  # `play` puts them back
        yield

    def begin(self, seat: Seat, sight: Sight) -> None:
        self._observations[seat.row], self._starts[seat.row] = sight.observation, True

    def observe(self, seat: Seat, sight: Sight) -> None:
        self._observations[seat.row] = sight.observation

    def act(self, seats: Sequence[Seat]) -> list[Any]:
        batch = concatenate(self._space, self._observations, create_empty_array(self._space, ROWS))
        if self._recurrent:
            result = self._function(batch, self._state, self._starts)
            if not (isinstance(result, tuple) and len(result) == 2):
                raise InvalidArgumentError("a recurrent policy must return (actions, state)")
            (actions, self._state), self._starts = result, np.zeros(ROWS, bool)
        else:
            actions = self._function(batch)
        rows = list(iterate(self._batch_actions, _as_arrays(actions, self._action_space)))
        return [rows[seat.row] for seat in seats]


def _as_arrays(actions: Any, space: gym.Space[Any]) -> Any:
    """A batch of actions in NumPy, nested as `space` is."""
    if isinstance(space, gym.spaces.Dict):
        return {key: _as_arrays(actions[key], part) for key, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(_as_arrays(*pair) for pair in zip(actions, space, strict=True))
    if isinstance(actions, tuple) and len(actions) != ROWS:
        raise InvalidArgumentError(
            f"the policy returned a tuple of {len(actions)}, where only the actions are wanted. "
            "If it is (observations, state, starts) -> (actions, state), as Stable-Baselines3's "
            "`predict` is, pass recurrent=True"
        )
    found = np.asarray(actions.detach().cpu() if hasattr(actions, "detach") else actions)
    shape = (ROWS, *(space.shape or ()))
    if found.shape not in (shape, (*shape, 1)):
        raise InvalidArgumentError(
            f"the policy gets a batch of {ROWS} observations, and must return actions of shape "
            f"{shape}, but it returned {found.shape}"
        )
    if isinstance(space, gym.spaces.Discrete) and found.dtype.kind not in "iub":
        raise InvalidArgumentError(f"the policy must return whole numbers, not {found.dtype}")
    return found.reshape(shape)
