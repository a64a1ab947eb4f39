"""`RolloutScorer`: from the arrays of a rollout to the scores of its episodes."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from seedsched.errors import InvalidArgumentError
from seedsched.migrations.checkpoints import upgrade_scorer
from seedsched.run import arguments
from seedsched.run.run import Run
from seedsched.scoring.scores import (
    DEFAULT_SCORE,
    STEP,
    EpisodePart,
    PartScorer,
    Signals,
    as_array,
    check_finite,
    report_scores,
    split_episodes,
)

# Whether the step after an episode's end belongs to no episode. The capitalised names are the
# values of Gymnasium's AutoresetMode.
_SKIPS = {
    "next_step": True,
    "NextStep": True,
    "same_step": False,
    "disabled": False,
    "SameStep": False,
    "Disabled": False,
}
# A lane's ticket, that episode's steps so far, and whether it just ended.
_LANE = np.dtype([("ticket", np.int64), ("steps", np.int64), ("ended", bool)])


class RolloutScorer:
    """Computes each episode's score from your rollout's arrays, and reports it to the run.

    seedsched's vector environments do this with less to get wrong: see their `report_values`.
    This class is for environments in other processes, or of your own making.

    Call `report` after each rollout, before `run.advance()`. An episode that is still running is
    carried over to the next rollout.

    Args:
        run: The run that the episodes belong to.
        gamma: Your trainer's discount.
        gae_lambda: The λ of its advantage estimate.
        score: Which score to compute, such as "value_l1". By default, the strategy's.
        autoreset_mode: The environment's, as a string or as Gymnasium's `AutoresetMode`. With
            "next_step", the step after an episode's end belongs to no episode. With "same_step",
            every step counts. It may be left out only if the tickets show "next_step".

    """

    def __init__(
        self,
        run: Run,
        *,
        gamma: float,
        gae_lambda: float,
        score: str | None = None,
        autoreset_mode: str | enum.Enum | None = None,
    ) -> None:
        mode = str(getattr(autoreset_mode, "value", autoreset_mode or "next_step"))
        if mode not in _SKIPS:
            raise InvalidArgumentError(
                f"autoreset_mode is either 'next_step' or 'same_step', got {autoreset_mode!r}"
            )
        self._run, self._chosen_score = run.view, score
        self._skips, self._mode_given = _SKIPS[mode], autoreset_mode is not None
        self._scorer = PartScorer(self.score, gamma, gae_lambda)
        self._lanes = np.empty(0, _LANE)
        self._whole: set[int] = set()  # running episodes whose first step is sure to have been seen

    @property
    def score(self) -> str:
        """The score that it computes. If the strategy chose that, it follows a `reconfigure`."""
        return self._chosen_score or self._run.learner_needs().score or DEFAULT_SCORE

    def report(
        self,
        *,
        tickets: ArrayLike,
        dones: ArrayLike,
        rewards: ArrayLike | None = None,
        values: ArrayLike | None = None,
        last_values: ArrayLike | None = None,
        logits: ArrayLike | None = None,
        truncated: ArrayLike | None = None,
        levels: ArrayLike | None = None,
        raw_rewards: ArrayLike | None = None,
    ) -> list[tuple[int, float, int, int]]:
        """Report one rollout. Arrays are NumPy or torch, shaped (steps, lanes).

        `tickets[t]`, `values[t]` and `logits[t]` belong to the observation acted on at step t;
        `rewards[t]` and `dones[t]` to what that action led to. `last_values` are of the
        observations after the last step, or pass `values` with one more row. With next-step
        autoreset, steps marked in `truncated` bootstrap from the final observation's value.
        Only the max_mc score and `score_unfinished` need `levels` (from `info["level_id"]`). If
        you normalise `rewards`, max_mc needs the `raw_rewards` too.

        Returns:
            What it reported, as `Run.report_scores` takes it.

        Raises:
            InvalidArgumentError: An array has the wrong shape, or `dones` and `tickets` are a
                step apart. Or an episode has a number that is not finite; it then gets no score,
                and all the others still get theirs.
        """
        self._run.refresh()
        score = self._scorer.score = self.score
        ids = self._tickets(tickets)
        steps = np.zeros(ids.shape, STEP)
        steps["ticket"] = ids
        steps["ends"] = steps["terminal"] = as_array("dones", dones, bool, ids.shape)
        signals = Signals.read(
            score,
            ids.shape,
            rewards=rewards,
            values=values,
            last_values=last_values,
            logits=logits,
            raw_rewards=raw_rewards,
        )
        if truncated is not None and self._skips:
            steps["terminal"] &= ~as_array("truncated", truncated, bool, ids.shape)
        if score == "max_mc" or self._run.learner_needs().scores_unfinished:
            steps["level"] = as_array("levels", levels, np.int64, ids.shape)
        lanes_after = self._count_steps(steps)
        parts = split_episodes(steps)
        self._check_lengths(parts, len(steps) + 1)
        fragments = report_scores(self._run, self._scorer, parts, signals)
        self._lanes = lanes_after
        check_finite(score, fragments)
        return fragments[["ticket", "total", "steps", "first_step"]].tolist()

    def _tickets(self, tickets: ArrayLike) -> np.ndarray:
        ids = as_array("tickets", tickets, None)
        if ids.dtype.kind not in "iu":
            raise InvalidArgumentError("tickets must be int64: a float cannot hold one exactly")
        if ids.ndim != 2 or (len(self._lanes) and ids.shape[1] != len(self._lanes)):
            lanes = len(self._lanes) or "lanes"
            raise InvalidArgumentError(
                f"tickets should have the shape (steps, {lanes}), got {ids.shape}"
            )
        return ids.astype(np.int64)

    def _count_steps(self, steps: np.ndarray) -> np.ndarray:
        """Fill in each step's `length`, and return the lanes' state after the last one."""
        lanes = self._lanes if len(self._lanes) else np.array([(-1, 0, 0)] * steps.shape[1], _LANE)
        ticket, length, ended = lanes["ticket"], lanes["steps"], lanes["ended"]
        resets = ended & self._skips
        for row, (now, ends) in enumerate(zip(steps["ticket"], steps["ends"], strict=True)):
            is_new = now != ticket
            if ended.any():
                self._check_row(row, resets, ended, is_new, ends)
            plays = ~resets
            length = np.where(is_new & plays, 0, length) + plays
            steps["length"][row] = length * plays
            ticket = np.where(plays, now, ticket)
            ended, resets = ends | resets, ends & self._skips
        after = np.empty(len(lanes), _LANE)
        after["ticket"], after["steps"] = ticket, length
        after["ended"] = resets if self._skips else ended
        return after

    def _check_row(
        self, row: int, resets: np.ndarray, ended: np.ndarray, is_new: np.ndarray, ends: np.ndarray
    ) -> None:
        """Raise if a row cannot follow the episodes that have `ended` before it."""
        if (wrong := resets & ends).any():
            raise self._a_step_off(wrong.argmax(), row, "a step that only resets is marked done")
        if (wrong := resets & is_new).any() and not self._mode_given:
            raise InvalidArgumentError(
                f"in row {row} of lane {wrong.argmax()}, a new ticket follows an episode's end at "
                "once. Pass autoreset_mode='same_step' if that row is the next episode's first "
                "step, or 'next_step' if it only resets"
            )
        if (wrong := ended & ~resets & ~is_new).any():
            raise self._a_step_off(
                wrong.argmax(), row, "an episode's ticket goes on after its done"
            )

    def _check_lengths(self, parts: Sequence[EpisodePart], rows_per_lane: int) -> None:
        """Raise if an episode is a step longer or shorter than its worker reported."""
        lengths = self._run.reported_lengths()
        whole = self._whole | {
            part.ticket
            for before, part in itertools.pairwise(parts)
            if before.ends and before.start // rows_per_lane == part.start // rows_per_lane
        }
        for part in parts:
            seen = part.first_step + part.steps
            extra = seen - lengths.get(part.ticket, seen)
            # One step short may be honest: a scorer can start late, or miss a reset.
            if part.ends and (extra == 1 or (extra == -1 and part.ticket in whole)):
                lane, row = divmod(part.rows.stop - 1, rows_per_lane)
                fault = f"an episode of {lengths[part.ticket]} steps has {seen} rows"
                raise self._a_step_off(lane, row, fault)
        self._whole = whole & {part.ticket for part in parts if not part.ends}

    def _a_step_off(self, lane: int | np.integer, row: int, fault: str) -> InvalidArgumentError:
        mode = "next_step" if self._skips else "same_step"
        return InvalidArgumentError(
            f"dones and tickets are a step off: in row {row} of lane {lane}, {fault}. tickets[t] "
            "must be read before step t, and dones[t] must be what step t returned (CleanRL's "
            f"dones are of the step before). Check too that autoreset_mode is {mode!r} on the "
            "environment, as it is here. envs.report_values() needs none of these"
        )

    def state_dict(self) -> dict[str, Any]:
        """Return what is carried over to the next rollout, to put in your checkpoint."""
        return {
            "kind": "scorer",
            "version": 2,
            "lanes": self._lanes.tolist(),
            **self._scorer.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a `state_dict()`."""
        arguments.saved_state(state, "scorer", 2)
        self._scorer.load_state_dict(upgrade_scorer(state))
        self._lanes, self._whole = np.array(list(map(tuple, state["lanes"])), _LANE), set()
