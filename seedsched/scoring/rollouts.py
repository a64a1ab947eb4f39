"""`RolloutScorer`: from the arrays of a rollout to the scores of its episodes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from seedsched.core.strategies.plr import POLICY_SCORES
from seedsched.errors import InvalidArgumentError
from seedsched.run import arguments
from seedsched.run.handle import Run
from seedsched.scoring.chunks import Chunk, ChunkScorer, Fragment, check_finite


def _array(name: str, value: Any, dtype: Any, shape: tuple[int, ...] | None = None) -> np.ndarray:
    if value is None:
        raise InvalidArgumentError(f"this score needs `{name}`")
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.double() if value.is_floating_point() else value).numpy()
    elif isinstance(value, list | tuple) and value and hasattr(value[0], "detach"):
        value = [_array(name, row, None) for row in value]
    array = np.asarray(value)
    if name == "tickets" and array.dtype.kind not in "iu":
        raise InvalidArgumentError("tickets must be int64: a float cannot hold one exactly")
    if shape is not None:
        if array.shape not in (shape, (*shape, 1)):
            raise InvalidArgumentError(f"{name} should have the shape {shape}, got {array.shape}")
        array = array.reshape(shape)
    return array.astype(dtype or array.dtype)


class RolloutScorer:
    """Computes each episode's score from your rollout's arrays, and reports it to the run.

    Call `report` after each rollout, before `run.advance()`. An episode that is still running is
    carried over to the next rollout.

    Args:
        run: The run that the episodes belong to.
        gamma, gae_lambda: Those of your trainer's advantage estimate.
        score: Which score to compute, such as "value_l1". By default, the strategy's.
        autoreset: How the environment resets. With "next_step", Gymnasium's default, the step
            after an episode's end belongs to no episode. With "same_step", every step counts.
    """

    def __init__(
        self,
        run: Run,
        *,
        gamma: float,
        gae_lambda: float,
        score: str | None = None,
        autoreset: Literal["next_step", "same_step"] = "next_step",
    ) -> None:
        if autoreset not in ("next_step", "same_step"):
            raise InvalidArgumentError(
                f"autoreset is 'next_step' or 'same_step', got {autoreset!r}"
            )
        self._run, self._skips = run, autoreset == "next_step"
        self.score = score or run.config.strategy.learner_score() or "value_l1"
        self._scorer = ChunkScorer(self.score, gamma, gae_lambda)
        self._lanes: list[tuple[int, int, bool]] = []  # ticket, steps so far, whether it just ended

    def report(
        self,
        *,
        tickets: Any,
        dones: Any,
        rewards: Any = None,
        values: Any = None,
        last_values: Any = None,
        logits: Any = None,
        truncated: Any = None,
        levels: Any = None,
        raw_rewards: Any = None,
    ) -> list[Fragment]:
        """Report one rollout. Arrays are NumPy or torch, shaped (steps, lanes).

        `tickets[t]`, `values[t]` and `logits[t]` belong to the observation acted on at step t;
        `rewards[t]` and `dones[t]` to what that action led to. `last_values` are of the
        observations after the last step, or pass `values` with one more row. With next-step
        autoreset, steps marked in `truncated` bootstrap from the final observation's value.
        The max_mc score alone needs `levels` (from `info["level_index"]`), and, if you normalise
        `rewards`, the `raw_rewards` too.

        Raises:
            InvalidArgumentError: An array has the wrong shape. Or an episode has a number that
                is not finite; it then gets no score, and all the others still get theirs.
        """
        ids = _array("tickets", tickets, np.int64)
        if ids.ndim != 2 or (self._lanes and ids.shape[1] != len(self._lanes)):
            lanes = len(self._lanes) or "lanes"
            raise InvalidArgumentError(
                f"tickets should have the shape (steps, {lanes}), got {ids.shape}"
            )
        shape, ends = ids.shape, _array("dones", dones, bool, ids.shape)
        policy, gains, worth = None, np.zeros(shape), np.zeros((shape[0] + 1, shape[1]))
        if self.score in POLICY_SCORES:
            policy = _array("logits", logits, np.float64)
            if policy.ndim != 3 or policy.shape[:2] != shape:
                raise InvalidArgumentError(f"logits should have the shape {(*shape, 'actions')}")
        else:
            gains, worth = (
                _array("rewards", rewards, np.float64, shape),
                self._values(values, last_values, shape),
            )
        terminal = ends
        if truncated is not None and self._skips:
            terminal = ends & ~_array("truncated", truncated, bool, shape)
        indices = _array("levels", levels, np.int64, shape) if self.score == "max_mc" else ids
        raw = None if raw_rewards is None else _array("raw_rewards", raw_rewards, float, shape)

        lanes_after, chunks = list(self._lanes or [(-1, 0, False)] * shape[1]), []
        for lane in range(shape[1]):
            for start, stop, first in self._stretches(
                ids[:, lane], ends[:, lane], lanes_after, lane
            ):
                estimates = worth[start : stop + 1, lane].copy()
                if terminal[stop - 1, lane]:
                    estimates[-1] = 0.0
                chunks.append(
                    Chunk(
                        int(ids[start, lane]),
                        int(indices[start, lane]),
                        first,
                        gains[start:stop, lane],
                        estimates,
                        None if policy is None else policy[start:stop, lane],
                        bool(ends[stop - 1, lane]),
                        None if raw is None else raw[start:stop, lane],
                    )
                )
        fragments = self._scorer.fragments(chunks)
        self._run.report_scores(f for f in fragments if math.isfinite(f[1]))
        self._lanes = lanes_after
        check_finite(self.score, fragments)
        return fragments

    @staticmethod
    def _values(values: Any, last_values: Any, shape: tuple[int, ...]) -> np.ndarray:
        given = _array("values", values, np.float64)
        if last_values is None:
            if len(given) == shape[0]:
                raise InvalidArgumentError(
                    "pass last_values, or values with one row more than rewards"
                )
            return _array("values", given, np.float64, (shape[0] + 1, shape[1]))
        last = _array(
            "last_values", _array("last_values", last_values, None).reshape(-1), None, shape[1:]
        )
        return np.vstack([_array("values", given, np.float64, shape), last])

    def _stretches(
        self, ids: np.ndarray, ends: np.ndarray, lanes: list[tuple[int, int, bool]], lane: int
    ) -> Iterator[tuple[int, int, int]]:
        """Start row, stop row and first step of each stretch of one episode; updates `lanes`."""
        ticket, steps, ended = lanes[lane]
        rows, done, row = ids.tolist(), ends.tolist(), 0
        while row < len(rows):
            if ended and self._skips:
                ended, row = False, row + 1
                continue
            if rows[row] != ticket:
                ticket, steps = rows[row], 0
            stop = row + 1
            while stop < len(rows) and not done[stop - 1] and rows[stop] == ticket:
                stop += 1
            yield row, stop, steps
            steps, ended, row = steps + stop - row, done[stop - 1], stop
        lanes[lane] = (ticket, steps, ended)

    def state_dict(self) -> dict[str, Any]:
        """Return what is carried over to the next rollout, to put in your checkpoint."""
        return {
            "kind": "scorer",
            "version": 2,
            "lanes": self._lanes[:],
            **self._scorer.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a `state_dict()`."""
        arguments.saved_state(state, "scorer", 2)
        self._scorer.load_state_dict(state)
        self._lanes = list(state["lanes"])
