"""Remembers a vector environment's own steps, so that scoring them needs only the critic."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from seedsched.core.strategies import POLICY_SCORES
from seedsched.errors import InvalidArgumentError, LimitError, SnapshotError
from seedsched.run.view import RunView
from seedsched.scoring.scores import (
    DEFAULT_SCORE,
    STEP,
    PartScorer,
    Signals,
    as_array,
    check_finite,
    learner_settings,
    report_scores,
    split_episodes,
)

_MOST_STEPS = 2**20  # of all lanes together; a script that never reports must not fill memory
# Under a strategy that needs no scores, most scripts never report. These two limits, in steps of
# each lane, bound what such scripts pay in memory and in the size of a state.
_MAX_UNNEEDED_KEPT = 4096
_MAX_UNNEEDED_SAVED = 256
# The fields that are the same in a packed step and in a `STEP` record.
_COMMON_FIELDS = {"ticket": np.int64, "level": np.int64, "length": np.int64, "reward": np.float64}


def _packed(lanes: int) -> np.dtype:
    """Return the layout of one step: whole arrays end to end, which is the cheapest to append."""
    fields = _COMMON_FIELDS | {"playing": np.bool_, "terminated": np.bool_}
    return np.dtype([(name, kind, (lanes,)) for name, kind in fields.items()])


class StepMemory:
    """The steps since the last report or reset.

    A report must cover every step that was taken under a strategy that needs scores. It may leave
    out the earlier, "unneeded" steps, so a run can change to such a strategy at any step.
    """

    def __init__(self, run: RunView, lanes: int, no_gaps: bool) -> None:
        """With `no_gaps`, no step lies between a lane's episodes."""
        self._run = run
        self._lanes = lanes
        self._no_gaps = no_gaps
        self._scorer = PartScorer(DEFAULT_SCORE, 1.0, 1.0)  # each report brings its own settings
        self._has_reported = False
        self.clear()

    def clear(self) -> None:
        self._steps: list[bytes] = []  # the latest, each as `_packed` lays it out
        self._count = 0  # all the steps, including forgotten steps
        self._unneeded = 0  # how many of the first steps need no score

    def add(self, *columns: np.ndarray) -> None:
        """Remember a step: the arrays of `_packed`, before ended episodes are replaced."""
        needs_scores = self._run.learner_needs().score is not None
        self._count += 1
        if not needs_scores:
            self._unneeded = self._count
        too_many_unneeded = not needs_scores and self._count > _MAX_UNNEEDED_KEPT
        too_many_needed = (self._count - self._unneeded) * self._lanes > _MOST_STEPS
        if too_many_unneeded or too_many_needed:
            self._steps.clear()
            return
        self._steps.append(b"".join([column.tobytes() for column in columns]))

    def _rows(self) -> np.ndarray:
        """Return the remembered steps as records, shaped (steps, lanes)."""
        steps = np.frombuffer(b"".join(self._steps), _packed(self._lanes))
        rows = np.empty((len(steps), self._lanes), STEP)
        for name in _COMMON_FIELDS:
            rows[name] = steps[name]
        rows["ends"] = ~steps["playing"]
        # With no step between episodes, the critic never sees a cut episode's final observation.
        rows["terminal"] = rows["ends"] if self._no_gaps else steps["terminated"]
        return rows

    def _set_rows(self, rows: np.ndarray) -> None:
        steps = np.empty(len(rows), _packed(self._lanes))
        for name in _COMMON_FIELDS:
            steps[name] = rows[name]
        steps["playing"] = ~rows["ends"]
        steps["terminated"] = rows["terminal"]
        self._steps = [steps.tobytes()]

    def report(
        self,
        values: ArrayLike | None = None,
        last_values: ArrayLike | None = None,
        *,
        gamma: float | None = None,
        gae_lambda: float | None = None,
        rewards: ArrayLike | None = None,
        logits: ArrayLike | None = None,
    ) -> None:
        """Score the remembered steps and forget them, as `LevelVectorEnv.report_values` says."""
        if (self._count - self._unneeded) * self._lanes > _MOST_STEPS:
            self.clear()
            raise LimitError(
                f"the environment remembers at most {_MOST_STEPS:,} steps over all its lanes, and "
                "has taken more, so these steps get no scores; "
                "call report_values() after every rollout"
            )
        self._run.refresh()
        score = self._run.learner_needs().score or DEFAULT_SCORE
        scorer = PartScorer(score, *learner_settings(score, gamma, gae_lambda))
        scorer.load_state_dict(self._scorer.state_dict())
        count = self._steps_in(values, last_values, logits)
        is_raw = isinstance(rewards, str) and rewards == "raw"
        has_rewards = is_raw or not isinstance(rewards, str | None)
        if not has_rewards and score not in POLICY_SCORES:
            raise InvalidArgumentError(
                f"the {score} score needs the rewards that your critic is trained on. Pass them as "
                'rewards=, or if you neither normalise nor clip them, pass rewards="raw"'
            )
        remembered = self._rows()
        steps = np.zeros((count, self._lanes), STEP)  # a step that was forgotten has no length
        overlap = min(count, len(remembered))
        if overlap:
            steps[-overlap:] = remembered[-overlap:]
        signals = Signals.read(
            scorer.score,
            steps.shape,
            rewards=steps["reward"] if is_raw else rewards,
            values=values,
            last_values=last_values,
            logits=logits,
            raw_rewards=None if is_raw else steps["reward"],
        )
        fragments = report_scores(self._run, scorer, split_episodes(steps), signals)
        self._scorer = scorer
        self._has_reported = True
        self.clear()
        check_finite(scorer.score, fragments)

    def _steps_in(
        self, values: ArrayLike | None, last_values: ArrayLike | None, logits: ArrayLike | None
    ) -> int:
        """Return how many of the latest steps a report is about."""
        needed = self._count - self._unneeded
        if values is None:
            given = 0 if logits is None else len(np.atleast_1d(as_array("logits", logits, None)))
            return min(max(given, needed), self._count)
        shape = as_array("values", values, None).shape
        given = shape[0] if shape else -1  # a scalar is refused below
        if last_values is None and given != self._count:
            given -= 1  # the last row stands for `last_values`
        if not needed <= given <= self._count:
            raise InvalidArgumentError(
                f"values should have the shape {(self._count, self._lanes)}, got "
                f"{shape}: the environment has taken {self._count} steps since its last "
                "reset() or report_values(). Call report_values() once after every rollout"
            )
        return given

    def state_dict(self) -> dict[str, Any]:
        unlikely_to_report = self._unneeded == self._count and not self._has_reported
        if unlikely_to_report and self._count > _MAX_UNNEEDED_SAVED:
            rows = b""
        else:
            rows = self._rows().tobytes()
        return {
            "rows": zlib.compress(rows, level=1),
            "count": self._count,
            "unneeded": self._unneeded,
            "has_reported": self._has_reported,
            "scorer": self._scorer.state_dict(),
        }

    def loaded(self, state: dict[str, Any] | None) -> StepMemory:
        """Return a new memory for the same lanes, which holds `state` unless `state` is None."""
        memory = StepMemory(self._run, self._lanes, self._no_gaps)
        if state is not None:
            try:
                rows = np.frombuffer(zlib.decompress(state["rows"]), STEP)
                memory._set_rows(rows.reshape(-1, self._lanes))
                memory._count = state["count"]
                memory._unneeded = state["unneeded"]
                memory._has_reported = state["has_reported"]
                memory._scorer.load_state_dict(state["scorer"])
            except (KeyError, TypeError, ValueError, zlib.error) as error:
                raise SnapshotError(
                    f"this state's remembered steps are damaged: {error!r}"
                ) from None
        return memory
