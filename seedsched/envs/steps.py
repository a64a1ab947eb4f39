"""Remembers a vector environment's own steps, so that scoring them needs only the critic."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from seedsched.core.catalog import Catalog
from seedsched.envs.engines.protocol import Step
from seedsched.envs.lanes import Lanes
from seedsched.errors import ConfigError, InvalidArgumentError, LimitError, SnapshotError
from seedsched.run.handle import Run
from seedsched.scoring import stretches
from seedsched.scoring.chunks import ChunkScorer, Fragment, check_finite, learner_settings
from seedsched.scoring.signals import Signals, array
from seedsched.scoring.stretches import Stretch

# One lane's step. `length` counts the episode's steps so far, and is 0 on a step that only resets.
_STEP = np.dtype(
    [
        ("ticket", "<i8"),
        ("level", "<i4"),
        ("length", "<i4"),
        ("reward", "<f8"),
        ("ends", "?"),
        ("terminal", "?"),
    ]
)
_MOST_STEPS = 1 << 20  # of all lanes together; a script that never reports must not fill memory
# Under a strategy that needs no scores, most scripts never report. These bound what they pay.
_LONGEST_UNNEEDED, _LONGEST_UNNEEDED_SAVED = 4096, 256  # steps of each lane


class StepMemory:
    """The steps since the last report or reset.

    A report must cover all that were taken under a strategy that needs scores. It may leave out
    those before, so a run can change to such a strategy at any step.
    """

    def __init__(self, run: Run, lanes: int, same_step: bool) -> None:
        self._run, self._row, self._same_step = run, np.zeros(lanes, _STEP), same_step
        self._scorer = ChunkScorer("value_l1", 1.0, 1.0)  # each report brings its own settings
        self._catalog: Catalog | None = None  # of the config that `_needs_scores` is about
        self._needs_scores = self._has_reported = False
        self.clear()

    def clear(self) -> None:
        self._rows = bytearray()  # of the latest steps
        self._count = self._unneeded = 0  # steps, and those of them that need no score

    def add(self, lanes: Lanes, step: Step) -> None:
        """Call this before the lanes whose episodes ended start their next."""
        if self._catalog is not self._run._link.catalog:
            self._catalog, self._needs_scores = self._run._link.catalog, _needs_scores(self._run)
        self._count += 1
        if not self._needs_scores:
            self._unneeded = self._count
        forgotten = not self._needs_scores and self._count > _LONGEST_UNNEEDED
        if forgotten or (self._count - self._unneeded) * len(self._row) > _MOST_STEPS:
            self._rows.clear()
            return
        row = self._row
        row["ticket"], row["level"] = lanes.facts["ticket"], lanes.level_numbers
        row["length"], row["reward"], row["ends"] = lanes.lengths, step.rewards, ~lanes.playing
        # With same-step autoreset the critic never sees the final observation of a cut episode.
        row["terminal"] = row["ends"] if self._same_step else step.terminated
        self._rows += row.tobytes()

    def report(
        self,
        values: ArrayLike | None,
        last_values: ArrayLike | None,
        *,
        gamma: float | None,
        gae_lambda: float | None,
        rewards: ArrayLike | None,
        logits: ArrayLike | None,
    ) -> list[Fragment]:
        if (self._count - self._unneeded) * len(self._row) > _MOST_STEPS:
            self.clear()
            raise LimitError(
                f"the environment remembers at most {_MOST_STEPS:,} steps over all its lanes, and "
                "has taken more, so those get no scores; call report_values() after every rollout"
            )
        score = stretches.default_score(self._run)
        scorer = ChunkScorer(score, *learner_settings(score, gamma, gae_lambda))
        scorer.load_state_dict(self._scorer.state_dict())
        count = self._steps_in(values, last_values, logits)
        known = np.frombuffer(bytes(self._rows), _STEP).reshape(-1, len(self._row))
        steps = np.zeros((count, len(self._row)), _STEP)  # a step that was forgotten has no length
        if shared := min(count, len(known)):
            steps[-shared:] = known[-shared:]
        signals = Signals.read(
            scorer.score,
            steps.shape,
            rewards=steps["reward"] if rewards is None else rewards,
            values=values,
            last_values=last_values,
            logits=logits,
            raw_rewards=None if rewards is None else steps["reward"],
        )
        fragments = stretches.report(self._run, scorer, _stretches(steps), signals)
        self._scorer, self._has_reported = scorer, True
        self.clear()
        check_finite(scorer.score, fragments)
        return fragments

    def _steps_in(
        self, values: ArrayLike | None, last_values: ArrayLike | None, logits: ArrayLike | None
    ) -> int:
        """How many of the latest steps a report is about."""
        if values is None:
            given = len(np.atleast_1d(array("logits", logits, None))) if logits is not None else 0
            return min(max(given, self._count - self._unneeded), self._count)
        shape = array("values", values, None).shape
        given = shape[0] if shape else -1
        if last_values is None and given != self._count:
            given -= 1
        if not self._count - self._unneeded <= given <= self._count:
            raise InvalidArgumentError(
                f"values should have the shape {(self._count, len(self._row))}, got "
                f"{shape}: the environment has taken {self._count} steps since its last "
                "reset() or report_values(). Call report_values() once after every rollout"
            )
        return given

    def state_dict(self) -> dict[str, Any]:
        unused = self._unneeded == self._count > _LONGEST_UNNEEDED_SAVED and not self._has_reported
        return {
            "rows": zlib.compress(b"" if unused else self._rows, 1),
            "count": self._count,
            "unneeded": self._unneeded,
            "has_reported": self._has_reported,
            "scorer": self._scorer.state_dict(),
        }

    def loaded(self, state: dict[str, Any] | None) -> StepMemory:
        """A memory like this one, with a saved state. An environment's version 1 state has none."""
        memory = StepMemory(self._run, len(self._row), self._same_step)
        if state is not None:
            try:
                memory._rows = bytearray(zlib.decompress(state["rows"]))
                memory._count = state["count"]
                # Version 2 does not say, so a report may leave out any of its steps.
                memory._unneeded = state.get("unneeded", state["count"])
                memory._has_reported = state.get("has_reported", True)
                memory._scorer.load_state_dict(state["scorer"])
            except (KeyError, TypeError, ValueError, zlib.error) as error:
                raise SnapshotError(
                    f"this state's remembered steps are damaged: {error!r}"
                ) from None
        return memory


def _needs_scores(run: Run) -> bool:
    try:
        return run._link.config().strategy.learner_score() is not None
    except ConfigError:  # only the daemon has the strategy
        return True


def _stretches(steps: np.ndarray) -> Iterator[Stretch]:
    for lane, column in enumerate(steps.T):
        # Within an episode, each step's length is one more than the one before.
        lengths = column["length"]
        starts = np.flatnonzero((lengths <= 1) | (np.r_[0, lengths][:-1] == 0)).tolist()
        for start, stop in zip(starts, [*starts[1:], len(column)], strict=False):
            ticket, level, length, *_ = column[start].tolist()
            *_, ends, terminal = column[stop - 1].tolist()
            if length:
                yield Stretch(lane, start, stop, ticket, level, length - 1, ends, terminal)
