"""`RolloutScorer`: from the arrays of a rollout to the scores of its episodes."""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from seedsched.errors import InvalidArgumentError
from seedsched.run import arguments
from seedsched.run.handle import Run
from seedsched.run.worker import reported_lengths
from seedsched.scoring import stretches
from seedsched.scoring.chunks import ChunkScorer, Fragment, check_finite
from seedsched.scoring.signals import Signals, array
from seedsched.scoring.stretches import Stretch

# Whether the step after an episode's end belongs to no episode. The capitalised names are the
# values of Gymnasium's AutoresetMode.
_SKIPS = {
    "next_step": True,
    "NextStep": True,
    "same_step": False,
    "SameStep": False,
    "Disabled": False,
}
Lane = tuple[int, int, bool]  # its ticket, that episode's steps so far, and whether it just ended


def _version(run: Run) -> tuple[str, int]:
    """Changes whenever the run's config may have."""
    return run._link.epoch, run._link.catalog.generation


class _Rows(NamedTuple):
    """One lane's column of each array."""

    tickets: list[int]
    levels: list[int]
    dones: list[bool]
    terminals: list[bool]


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
        autoreset: Another name for `autoreset_mode`.
    """

    def __init__(
        self,
        run: Run,
        *,
        gamma: float,
        gae_lambda: float,
        score: str | None = None,
        autoreset_mode: str | enum.Enum | None = None,
        autoreset: str | enum.Enum | None = None,
    ) -> None:
        given = [mode for mode in (autoreset_mode, autoreset) if mode is not None]
        skips = {_SKIPS.get(str(getattr(mode, "value", mode))) for mode in given or ["next_step"]}
        if skips not in ({True}, {False}):
            raise InvalidArgumentError(
                "autoreset_mode is either 'next_step' or 'same_step', got "
                + " and ".join(map(repr, given))
            )
        self._run, self._skips, self._mode_given = run, True in skips, bool(given)
        self._chosen_under = None if score else _version(run)
        self._scorer = ChunkScorer(score or stretches.default_score(run), gamma, gae_lambda)
        self._lanes: list[Lane] = []
        self._whole: set[int] = set()  # running episodes whose first step is sure to have been seen

    @property
    def score(self) -> str:
        """The score that it computes. If the strategy chose that, it follows a `reconfigure`."""
        if self._chosen_under not in (None, _version(self._run)):
            self._scorer.score = stretches.default_score(self._run)
            self._chosen_under = _version(self._run)
        return self._scorer.score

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
    ) -> list[Fragment]:
        """Report one rollout. Arrays are NumPy or torch, shaped (steps, lanes).

        `tickets[t]`, `values[t]` and `logits[t]` belong to the observation acted on at step t;
        `rewards[t]` and `dones[t]` to what that action led to. `last_values` are of the
        observations after the last step, or pass `values` with one more row. With next-step
        autoreset, steps marked in `truncated` bootstrap from the final observation's value.
        Only the max_mc score and `score_unfinished` need `levels` (from `info["level_index"]`). If
        you normalise `rewards`, max_mc needs the `raw_rewards` too.

        Raises:
            InvalidArgumentError: An array has the wrong shape, or `dones` and `tickets` are a
                step apart. Or an episode has a number that is not finite; it then gets no score,
                and all the others still get theirs.
        """
        ids = self._tickets(tickets)
        ends = terminal = array("dones", dones, bool, ids.shape)
        signals = Signals.read(
            self.score,
            ids.shape,
            rewards=rewards,
            values=values,
            last_values=last_values,
            logits=logits,
            raw_rewards=raw_rewards,
        )
        if truncated is not None and self._skips:
            terminal = ends & ~array("truncated", truncated, bool, ids.shape)
        by_level = self.score == "max_mc" or stretches.scores_unfinished(self._run, self._scorer)
        indices = array("levels", levels, np.int64, ids.shape) if by_level else ids

        found, lanes_after, lengths = [], [], reported_lengths(self._run._link)
        for lane, before in enumerate(self._lanes or [(-1, 0, False)] * ids.shape[1]):
            rows = _Rows(*(column[:, lane].tolist() for column in (ids, indices, ends, terminal)))
            own, after = self._split(lane, rows, before, lengths)
            found += own
            lanes_after.append(after)
        fragments = stretches.report(self._run, self._scorer, found, signals)
        self._lanes = lanes_after
        check_finite(self.score, fragments)
        return fragments

    def _tickets(self, tickets: ArrayLike) -> np.ndarray:
        ids = array("tickets", tickets, None)
        if ids.dtype.kind not in "iu":
            raise InvalidArgumentError("tickets must be int64: a float cannot hold one exactly")
        if ids.ndim != 2 or (self._lanes and ids.shape[1] != len(self._lanes)):
            lanes = len(self._lanes) or "lanes"
            raise InvalidArgumentError(
                f"tickets should have the shape (steps, {lanes}), got {ids.shape}"
            )
        return ids.astype(np.int64)

    def _split(
        self, lane: int, rows: _Rows, before: Lane, lengths: dict[int, int]
    ) -> tuple[list[Stretch], Lane]:
        """A lane's stretches, and its state after them. `lengths` has those that were reported."""
        (ticket, steps, ended), row = before, 0
        found: list[Stretch] = []
        skipping = ended and self._skips
        while row < len(rows.tickets):
            if skipping:
                if rows.dones[row]:
                    raise self._a_step_off(lane, row, "a step that only resets is marked done")
                if rows.tickets[row] != ticket and not self._mode_given:
                    raise InvalidArgumentError(
                        f"in row {row} of lane {lane}, a new ticket follows an episode's end at "
                        "once. Pass autoreset_mode='same_step' if that row is the next episode's "
                        "first step, or 'next_step' if it only resets"
                    )
                skipping, row = False, row + 1
                continue
            if rows.tickets[row] != ticket:
                self._whole.discard(ticket)
                ticket, steps = rows.tickets[row], 0
                if found and found[-1].ends:
                    self._whole.add(ticket)
            elif ended:
                raise self._a_step_off(lane, row, "an episode's ticket goes on after its done")
            stop = row + 1
            while (
                stop < len(rows.tickets)
                and not rows.dones[stop - 1]
                and rows.tickets[stop] == ticket
            ):
                stop += 1
            ended, terminal = rows.dones[stop - 1], rows.terminals[stop - 1]
            found.append(Stretch(lane, row, stop, ticket, rows.levels[row], steps, ended, terminal))
            steps += stop - row
            # One step short may be honest: a scorer can start late, or miss a reset.
            extra = steps - lengths.get(ticket, steps)
            if ended and (extra == 1 or (extra == -1 and ticket in self._whole)):
                fault = f"an episode of {lengths[ticket]} steps has {steps} rows"
                raise self._a_step_off(lane, stop - 1, fault)
            skipping, row = ended and self._skips, stop
        return found, (ticket, steps, skipping if self._skips else ended)

    def _a_step_off(self, lane: int, row: int, fault: str) -> InvalidArgumentError:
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
            "lanes": self._lanes[:],
            **self._scorer.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a `state_dict()`."""
        arguments.saved_state(state, "scorer", 2)
        self._scorer.load_state_dict(state)
        self._lanes, self._whole = list(state["lanes"]), set()
