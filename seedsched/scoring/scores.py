"""The scores of Prioritized Level Replay, computed on parts of episodes."""

from __future__ import annotations

import math
import typing
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from seedsched.core import tickets
from seedsched.core.reports import FRAGMENT, OUTCOME, UNKNOWN, Reports
from seedsched.core.strategies import POLICY_SCORES, ScoreName
from seedsched.errors import ConfigError, InvalidArgumentError, suggest
from seedsched.run.arguments import as_array
from seedsched.run.view import RunView

SCORES = typing.get_args(ScoreName)

DEFAULT_SCORE = "value_l1"  # where the strategy names none

# One lane's step. `length` counts the episode's steps so far, and is 0 on a step that only resets.
STEP = np.dtype(
    [
        ("ticket", "<i8"),
        ("level", "<i4"),
        ("length", "<i4"),
        ("reward", "<f8"),
        ("ends", "?"),
        ("terminal", "?"),
    ]
)


class Signals(NamedTuple):
    """What scores are computed from, with a row for each step.

    The row after an `EpisodePart` holds the value of the observation that follows it.
    """

    rewards: np.ndarray
    values: np.ndarray
    logits: np.ndarray | None
    raw_rewards: np.ndarray | None  # if `rewards` were normalised

    @classmethod
    def read(
        cls,
        score: str,
        shape: tuple[int, ...],
        *,
        rewards: ArrayLike | None,
        values: ArrayLike | None,
        last_values: ArrayLike | None,
        logits: ArrayLike | None,
        raw_rewards: ArrayLike | None,
    ) -> Signals:
        """Read the arrays that `score` needs, shaped (steps, lanes), and lay them out by lane."""
        raw = None
        if raw_rewards is not None:
            raw = _by_lane(as_array("raw_rewards", raw_rewards, float, shape))
        if score not in POLICY_SCORES:
            rewards = _by_lane(as_array("rewards", rewards, float, shape))
            # The last values fill the spare row that follows each lane.
            values = _values_with_last(values, last_values, shape).T.ravel()
            return cls(rewards, values, None, raw)
        logits = as_array("logits", logits, float)
        if logits.ndim != 3 or logits.shape[:2] != shape:
            raise InvalidArgumentError(
                f"logits should have the shape {(*shape, 'actions')}, got {logits.shape}"
            )
        unused = _by_lane(np.zeros(shape))
        return cls(unused, unused, _by_lane(logits), raw)


def _by_lane(array: np.ndarray) -> np.ndarray:
    """Put the lanes' steps one after another, with a spare row after each lane."""
    steps, lanes, *rest = array.shape
    rows = np.zeros((lanes, steps + 1, *rest), array.dtype)
    rows[:, :steps] = array.swapaxes(0, 1)
    return rows.reshape(lanes * (steps + 1), *rest)


def _values_with_last(
    values: ArrayLike | None, last_values: ArrayLike | None, shape: tuple[int, ...]
) -> np.ndarray:
    """Return the values of a rollout's steps and of the observations after it, as one array."""
    steps, lanes = shape
    values = as_array("values", values, float)
    if last_values is None:
        if values.shape[:1] == (steps,):
            raise InvalidArgumentError("pass last_values, or values with one row more than rewards")
        return as_array("values", values, float, (steps + 1, lanes))
    flat = as_array("last_values", last_values, float).reshape(-1)
    last_row = as_array("last_values", flat, float, (lanes,))
    return np.vstack([as_array("values", values, float, shape), last_row])


class EpisodePart(NamedTuple):
    """The steps of one episode that lie in one rollout. Its score is reported as a fragment."""

    ticket: int
    level: int  # the level id
    first_step: int  # how many steps of the episode came before
    start: int  # its first row in the rollout's `Signals`
    steps: int
    ends: bool
    terminal: bool  # it ends, and nothing is bootstrapped from the next row's value

    @property
    def rows(self) -> slice:
        return slice(self.start, self.start + self.steps)


def split_episodes(steps: np.ndarray) -> list[EpisodePart]:
    """Split `STEP` records, shaped (steps, lanes), into the parts of episodes, lane by lane."""
    rows = _by_lane(steps)
    lengths = rows["length"]
    played = lengths > 0
    continues_previous_row = np.r_[False, played[:-1]] & (lengths > 1)
    continues_in_next_row = np.r_[continues_previous_row[1:], False]
    starts = np.flatnonzero(played & ~continues_previous_row)
    lasts = np.flatnonzero(played & ~continues_in_next_row)
    columns = (  # in the order of the fields of `EpisodePart`
        rows["ticket"][starts],
        rows["level"][starts],
        lengths[starts] - 1,
        starts,
        lasts - starts + 1,
        rows["ends"][lasts],
        rows["terminal"][lasts],
    )
    return list(map(EpisodePart, *(column.tolist() for column in columns)))


def td_errors(part: EpisodePart, signals: Signals, gamma: float) -> np.ndarray:
    next_values = signals.values[part.start + 1 : part.start + part.steps + 1].copy()
    if part.terminal:
        next_values[-1] = 0.0
    return signals.rewards[part.rows] + gamma * next_values - signals.values[part.rows]


def advantages(errors: np.ndarray, decay: float) -> np.ndarray:
    """Return the GAE of these TD errors, not standardised. `decay` is γλ."""
    advantage = 0.0
    backwards = []
    for error in errors[::-1].tolist():
        advantage = error + decay * advantage
        backwards.append(advantage)
    return np.array(backwards[::-1])


def _entropy(probabilities: np.ndarray) -> np.ndarray:
    return -(probabilities * np.log(np.maximum(probabilities, 1e-300))).sum(axis=-1)


def _least_confidence(probabilities: np.ndarray) -> np.ndarray:
    return 1 - probabilities.max(axis=-1)


def _margin(probabilities: np.ndarray) -> np.ndarray:
    ordered = np.sort(probabilities, axis=-1)
    return 1 - ordered[:, -1] + ordered[:, -2]


# Each step's score, from an episode part's TD errors and γλ.
_FROM_ERRORS: dict[str, Callable[[np.ndarray, float], np.ndarray]] = {
    "value_l1": lambda errors, decay: np.abs(advantages(errors, decay)),
    "gae": advantages,
    "positive_value_loss": lambda errors, decay: np.maximum(advantages(errors, decay), 0),
    "one_step_td_error": lambda errors, decay: np.abs(errors),
}
# Or from the policy's probabilities, shaped (steps, actions). max_mc is in `PartScorer`.
_FROM_PROBABILITIES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "policy_entropy": _entropy,
    "least_confidence": _least_confidence,
    "min_margin": _margin,
}


def learner_settings(
    score: str, gamma: float | None, gae_lambda: float | None
) -> tuple[float, float]:
    """Return γ and λ, or raise if the score needs a setting that is missing."""
    if score == "max_mc" or score in POLICY_SCORES:  # these scores use neither
        return 1.0, 1.0
    if score == "one_step_td_error":
        gae_lambda = 1.0  # not used
    if gamma is not None and gae_lambda is not None:
        return gamma, gae_lambda
    missing = []
    if gamma is None:
        missing.append("gamma=")
    if gae_lambda is None:
        missing.append("gae_lambda=")
    raise InvalidArgumentError(
        f"the {score} score depends on your learner's settings; pass its {' and '.join(missing)}"
    )


class PartScorer:
    """Computes one kind of score for the parts of episodes."""

    def __init__(self, score: str, gamma: float, gae_lambda: float) -> None:
        if score not in SCORES:
            raise ConfigError(f"unknown score {score!r}; {suggest(score, SCORES)}")
        self.score = score
        self.gamma = gamma
        self.gae_lambda = gae_lambda
        # max_mc needs an episode's return, so its steps are held back until it ends. It keeps
        # returns and values in raw units, because a normaliser's scale drifts.
        self._best: dict[int, float] = {}  # level id -> best return
        # lane id -> ticket, return so far, and sum of values so far
        self._running: dict[int, tuple[int, float, float]] = {}
        self._scale: float | None = None  # of normalised rewards to raw ones, once it is known

    def scores(
        self, parts: Sequence[EpisodePart], signals: Signals, unfinished: bool = False
    ) -> Reports:
        """Return the parts' fragments, whose totals are not finite where their signals are not.

        With `unfinished`, an episode's last part stands for all of it. The earlier parts are
        probes of their levels, and come as the `outcomes`.
        """
        fragments = []
        probes = []
        with np.errstate(invalid="ignore", over="ignore"):
            if self.score == "max_mc":
                self._update_scale(parts, signals)
                for part in parts:
                    fragment = self._max_mc(part, signals)
                    if fragment is not None:
                        fragments.append(fragment)
                return Reports(fragments=np.array(fragments, FRAGMENT))
            for part in parts:
                total = float(self._per_step(part, signals).sum())
                mean = total / part.steps
                length = part.first_step + part.steps
                if not unfinished:
                    fragments.append((part.ticket, part.first_step, part.steps, total))
                elif part.ends or not math.isfinite(mean):  # `check_finite` must see such a score
                    fragments.append((part.ticket, 0, length, mean * length))
                else:
                    probes.append((0, part.level, part.steps, 0.0, mean, UNKNOWN))
        return Reports(np.array(probes, OUTCOME), np.array(fragments, FRAGMENT))

    def _update_scale(self, parts: Sequence[EpisodePart], signals: Signals) -> None:
        """Estimate the ratio of normalised to raw rewards from this rollout."""
        if signals.raw_rewards is None:
            return
        scaled_sizes = np.abs(signals.rewards)
        raw_sizes = np.abs(signals.raw_rewards)
        sums_by_part = np.array(
            [[scaled_sizes[part.rows].sum(), raw_sizes[part.rows].sum()] for part in parts]
        ).reshape(-1, 2)
        is_finite = np.isfinite(sums_by_part).all(axis=1)
        scaled, raw = sums_by_part[is_finite].sum(axis=0).tolist()
        if not scaled or not raw:
            return
        if self._scale is None:  # all that is kept is 0, or in an unknown scale
            self._best.clear()
            self._running = {
                lane_id: (ticket, episode_return * raw / scaled, value_sum * raw / scaled)
                for lane_id, (ticket, episode_return, value_sum) in self._running.items()
            }
        self._scale = scaled / raw

    def _per_step(self, part: EpisodePart, signals: Signals) -> np.ndarray:
        if self.score in POLICY_SCORES:
            assert signals.logits is not None
            logits = signals.logits[part.rows]
            weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
            probabilities = weights / weights.sum(axis=-1, keepdims=True)
            return _FROM_PROBABILITIES[self.score](probabilities)
        errors = td_errors(part, signals, self.gamma)
        return _FROM_ERRORS[self.score](errors, self.gamma * self.gae_lambda)

    def _max_mc(self, part: EpisodePart, signals: Signals) -> tuple[int, int, int, float] | None:
        """Return the `FRAGMENT` of the whole episode, once it has ended."""
        lane_id = tickets.lane_id(part.ticket)
        ticket, episode_return, value_sum = self._running.pop(lane_id, (-1, 0.0, 0.0))
        if ticket != part.ticket:  # a new episode
            episode_return = value_sum = 0.0
        scale = self._scale or 1.0
        rewards = signals.rewards if signals.raw_rewards is None else signals.raw_rewards
        episode_return += float(rewards[part.rows].sum())
        value_sum += float(signals.values[part.rows].sum()) / scale
        steps = part.first_step + part.steps
        if not part.ends:
            self._running[lane_id] = (part.ticket, episode_return, value_sum)
        if not math.isfinite(episode_return + value_sum):
            return part.ticket, 0, steps, math.nan
        if not part.ends:
            return None
        best = max(episode_return, self._best.get(part.level, episode_return))
        self._best[part.level] = best
        return part.ticket, 0, steps, scale * (steps * best - value_sum)

    def state_dict(self) -> dict[str, Any]:
        return {"best": dict(self._best), "running": dict(self._running), "scale": self._scale}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best = dict(state["best"])
        self._running = dict(state["running"])
        self._scale = state["scale"]


def check_finite(score: str, fragments: np.ndarray) -> None:
    faulty_tickets = fragments["ticket"][~np.isfinite(fragments["total"])]
    lanes = np.unique(tickets.lane(faulty_tickets)).tolist()
    if lanes:
        raise InvalidArgumentError(
            f"the {score} score is NaN or infinite on lane(s) {lanes}: their rewards, values or "
            "logits are not finite, so training has probably diverged"
        )


def report_scores(
    run: RunView, scorer: PartScorer, parts: Sequence[EpisodePart], signals: Signals
) -> np.ndarray:
    """Score the parts, and return all their fragments. Only finite scores go to the run."""
    scores = scorer.scores(parts, signals, run.learner_needs().scores_unfinished)
    finite = scores.fragments[np.isfinite(scores.fragments["total"])]
    run.report_scores(Reports(scores.outcomes, finite))
    return scores.fragments
