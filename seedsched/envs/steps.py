"""Remembers a vector environment's own steps, so that scoring them needs only the critic."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from seedsched.envs.engines.protocol import Step
from seedsched.envs.lanes import Lanes
from seedsched.errors import InvalidArgumentError, LimitError, SnapshotError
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


class StepMemory:
    """The steps since the last report or reset."""

    def __init__(self, lanes: int, same_step: bool) -> None:
        self._row, self._same_step = np.zeros(lanes, _STEP), same_step
        self._scorer = ChunkScorer("value_l1", 1.0, 1.0)  # each report brings its own settings
        self.clear()

    def clear(self) -> None:
        self._rows, self._count = bytearray(), 0

    def add(self, lanes: Lanes, step: Step) -> None:
        """Call this before the lanes whose episodes ended start their next."""
        self._count += 1
        if self._count * len(self._row) > _MOST_STEPS:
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
        run: Run,
        values: ArrayLike | None,
        last_values: ArrayLike | None,
        *,
        gamma: float | None,
        gae_lambda: float | None,
        rewards: ArrayLike | None,
        logits: ArrayLike | None,
    ) -> list[Fragment]:
        if self._count * len(self._row) > _MOST_STEPS:
            raise LimitError(
                f"the environment remembers at most {_MOST_STEPS:,} steps over all its lanes, and "
                "has taken more; call report_values() after every rollout"
            )
        if values is not None:
            values = array("values", values, float)
            self._check_rows(values, has_last_row=last_values is None)
        steps = np.frombuffer(bytes(self._rows), _STEP).reshape(-1, len(self._row))
        score = stretches.default_score(run)
        scorer = ChunkScorer(score, *learner_settings(score, gamma, gae_lambda))
        scorer.load_state_dict(self._scorer.state_dict())
        signals = Signals.read(
            scorer.score,
            steps.shape,
            rewards=steps["reward"] if rewards is None else rewards,
            values=values,
            last_values=last_values,
            logits=logits,
            raw_rewards=None if rewards is None else steps["reward"],
        )
        fragments = stretches.report(run, scorer, _stretches(steps), signals)
        self._scorer = scorer
        self.clear()
        check_finite(scorer.score, fragments)
        return fragments

    def _check_rows(self, values: np.ndarray, has_last_row: bool) -> None:
        if values.shape[:1] not in ((self._count,), (self._count + has_last_row,)):
            raise InvalidArgumentError(
                f"values should have the shape {(self._count, len(self._row))}, got "
                f"{values.shape}: the environment has taken {self._count} steps since its last "
                "reset() or report_values(). Call report_values() once after every rollout"
            )

    def state_dict(self) -> dict[str, Any]:
        rows = zlib.compress(self._rows, 1)
        return {"rows": rows, "count": self._count, "scorer": self._scorer.state_dict()}

    def loaded(self, state: dict[str, Any] | None) -> StepMemory:
        """A memory like this one, with a saved state. An environment's version 1 state has none."""
        memory = StepMemory(len(self._row), self._same_step)
        if state is not None:
            try:
                memory._rows = bytearray(zlib.decompress(state["rows"]))
                memory._count = state["count"]
                memory._scorer.load_state_dict(state["scorer"])
            except (KeyError, TypeError, ValueError, zlib.error) as error:
                raise SnapshotError(
                    f"this state's remembered steps are damaged: {error!r}"
                ) from None
        return memory


def _stretches(steps: np.ndarray) -> Iterator[Stretch]:
    for lane, column in enumerate(steps.T):
        # Within an episode, each step's length is one more than the one before.
        starts = np.flatnonzero((column["length"] <= 1) | (np.arange(len(column)) == 0)).tolist()
        for start, stop in zip(starts, [*starts[1:], len(column)], strict=False):
            ticket, level, length, *_ = column[start].tolist()
            *_, ends, terminal = column[stop - 1].tolist()
            if length:
                yield Stretch(lane, start, stop, ticket, level, length - 1, ends, terminal)
