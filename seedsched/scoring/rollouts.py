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

_STATE_VERSION = 2
# Whether the step after an episode's end belongs to no episode. The capitalised names are the
# values of Gymnasium's AutoresetMode.
_HAS_RESET_STEP = {
    "next_step": True,
    "NextStep": True,
    "same_step": False,
    "disabled": False,
    "SameStep": False,
    "Disabled": False,
}
# A lane's ticket, that episode's steps so far, and whether it just ended.
_LANE = np.dtype([("ticket", np.int64), ("steps", np.int64), ("ended", bool)])
_NO_EPISODE = (-1, 0, False)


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
        mode = autoreset_mode or "next_step"
        mode = str(getattr(mode, "value", mode))  # a member of an enum stands for its value
        if mode not in _HAS_RESET_STEP:
            raise InvalidArgumentError(
                f"autoreset_mode is either 'next_step' or 'same_step', got {autoreset_mode!r}"
            )
        self._run = run.view
        self._chosen_score = score
        self._skips = _HAS_RESET_STEP[mode]  # whether to skip the step after an episode's end
        self._mode_given = autoreset_mode is not None
        self._scorer = PartScorer(self.score, gamma, gae_lambda)
        self._lanes = np.empty(0, _LANE)
        self._whole: set[int] = set()  # tickets of running episodes seen from their first step

    @property
    def score(self) -> str:
        """The score to compute: the one you chose, or the strategy's, even after `reconfigure`."""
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
            What was reported, as `Run.report_scores` takes it.

        Raises:
            InvalidArgumentError: An array has the wrong shape, or `dones` and `tickets` are a
                step apart. Or an episode has a number that is not finite; that episode then gets
                no score, and all the others still get theirs.
        """
        self._run.refresh()
        score = self.score
        self._scorer.score = score
        tickets = self._checked_tickets(tickets)
        shape = tickets.shape
        steps = np.zeros(shape, STEP)
        steps["ticket"] = tickets
        steps["ends"] = steps["terminal"] = as_array("dones", dones, bool, shape)
        signals = Signals.read(
            score,
            shape,
            rewards=rewards,
            values=values,
            last_values=last_values,
            logits=logits,
            raw_rewards=raw_rewards,
        )
        if truncated is not None and self._skips:
            steps["terminal"] &= ~as_array("truncated", truncated, bool, shape)
        if score == "max_mc" or self._run.learner_needs().scores_unfinished:
            steps["level"] = as_array("levels", levels, np.int64, shape)
        lanes_after = self._count_steps(steps)
        parts = split_episodes(steps)
        self._check_lengths(parts, rows_per_lane=len(steps) + 1)
        fragments = report_scores(self._run, self._scorer, parts, signals)
        self._lanes = lanes_after
        check_finite(score, fragments)
        return fragments[["ticket", "total", "steps", "first_step"]].tolist()

    def _checked_tickets(self, tickets: ArrayLike) -> np.ndarray:
        tickets = as_array("tickets", tickets, None)
        if tickets.dtype.kind not in "iu":
            raise InvalidArgumentError("tickets must be int64: a float cannot hold one exactly")
        lanes = len(self._lanes)  # 0 before the first rollout
        if tickets.ndim != 2 or (lanes and tickets.shape[1] != lanes):
            raise InvalidArgumentError(
                f"tickets should have the shape (steps, {lanes or 'lanes'}), got {tickets.shape}"
            )
        return tickets.astype(np.int64)

    def _count_steps(self, steps: np.ndarray) -> np.ndarray:
        """Fill in each step's `length`, and return the lanes' state after the last step."""
        lanes = self._lanes
        if not len(lanes):
            lanes = np.array([_NO_EPISODE] * steps.shape[1], _LANE)
        # Each of these has an entry for each lane.
        ticket = lanes["ticket"]  # of the last step that belonged to an episode
        length = lanes["steps"]
        ended = lanes["ended"]  # whether the episode of `ticket` has ended
        resets = ended & self._skips  # whether the coming step only resets
        rows = zip(steps["ticket"], steps["ends"], strict=True)
        for row, (row_ticket, ends) in enumerate(rows):
            is_new = row_ticket != ticket
            if ended.any():
                self._check_row(row, resets, ended, is_new, ends)
            plays = ~resets
            # As a number, `plays` is 1 on a lane that plays, and 0 on a lane that only resets.
            length = np.where(is_new & plays, 0, length) + plays
            steps["length"][row] = length * plays
            ticket = np.where(plays, row_ticket, ticket)
            ended = ends | resets
            resets = ends & self._skips
        after = np.empty(len(lanes), _LANE)
        after["ticket"] = ticket
        after["steps"] = length
        after["ended"] = resets if self._skips else ended
        return after

    def _check_row(
        self, row: int, resets: np.ndarray, ended: np.ndarray, is_new: np.ndarray, ends: np.ndarray
    ) -> None:
        """Raise if a row cannot follow the episodes that have `ended` before it."""
        done_on_reset = resets & ends
        if done_on_reset.any():
            lane = done_on_reset.argmax()
            raise self._off_by_one_error(lane, row, "a step that only resets is marked done")
        new_on_reset = resets & is_new
        if new_on_reset.any() and not self._mode_given:
            lane = new_on_reset.argmax()
            raise InvalidArgumentError(
                f"in row {row} of lane {lane}, a new ticket follows an episode's end at once. "
                "Pass autoreset_mode='same_step' if that row is the next episode's first step, "
                "or 'next_step' if it only resets"
            )
        goes_on_after_end = ended & ~resets & ~is_new
        if goes_on_after_end.any():
            lane = goes_on_after_end.argmax()
            raise self._off_by_one_error(lane, row, "an episode's ticket goes on after its done")

    def _check_lengths(self, parts: Sequence[EpisodePart], rows_per_lane: int) -> None:
        """Raise if an episode is a step longer or shorter than its worker reported."""
        lengths = self._run.reported_lengths()
        seen_from_start = set(self._whole)
        for previous, part in itertools.pairwise(parts):
            same_lane = previous.start // rows_per_lane == part.start // rows_per_lane
            if previous.ends and same_lane:
                seen_from_start.add(part.ticket)
        for part in parts:
            if not part.ends or part.ticket not in lengths:
                continue
            reported = lengths[part.ticket]
            seen = part.first_step + part.steps
            too_long = seen == reported + 1
            # Otherwise one step short may be right: a scorer can start late, or miss a reset.
            too_short = seen == reported - 1 and part.ticket in seen_from_start
            if too_long or too_short:
                lane, row = divmod(part.rows.stop - 1, rows_per_lane)
                raise self._off_by_one_error(
                    lane, row, f"an episode of {reported} steps has {seen} rows"
                )
        self._whole = seen_from_start & {part.ticket for part in parts if not part.ends}

    def _off_by_one_error(
        self, lane: int | np.integer, row: int, fault: str
    ) -> InvalidArgumentError:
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
            "version": _STATE_VERSION,
            "lanes": self._lanes.tolist(),
            **self._scorer.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a `state_dict()`."""
        arguments.saved_state(state, "scorer", _STATE_VERSION)
        self._scorer.load_state_dict(upgrade_scorer(state))
        self._lanes = np.array([tuple(lane) for lane in state["lanes"]], _LANE)
        self._whole = set()
