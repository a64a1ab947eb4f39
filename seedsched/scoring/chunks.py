"""The scores of Prioritized Level Replay, computed on stretches of episodes."""

from __future__ import annotations

import math
import typing
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from seedsched.core import tickets
from seedsched.core.strategies.plr import POLICY_SCORES, ScoreName
from seedsched.errors import ConfigError, InvalidArgumentError, suggest

SCORES = typing.get_args(ScoreName)
Fragment = tuple[int, float, int, int]  # ticket, total, steps, first step


class Chunk(NamedTuple):
    """Consecutive steps of one episode."""

    ticket: int
    level: int
    first_step: int
    rewards: np.ndarray
    values: np.ndarray  # one more than rewards: the last is of the next state, 0 if terminal
    logits: np.ndarray | None
    ends: bool
    raw_rewards: np.ndarray | None = None  # where `rewards` were normalised


def td_errors(chunk: Chunk, gamma: float) -> np.ndarray:
    return chunk.rewards + gamma * chunk.values[1:] - chunk.values[:-1]


def advantages(chunk: Chunk, gamma: float, gae_lambda: float) -> np.ndarray:
    """Raw GAE: not standardised."""
    running, decay, result = 0.0, gamma * gae_lambda, []
    for error in td_errors(chunk, gamma)[::-1].tolist():
        running = error + decay * running
        result.append(running)
    return np.array(result[::-1])


def _uncertainty(score: str, logits: np.ndarray) -> np.ndarray:
    p = np.exp(logits - logits.max(axis=-1, keepdims=True), dtype=np.float64)
    p /= p.sum(axis=-1, keepdims=True)
    if score == "policy_entropy":
        return -(p * np.log(np.maximum(p, 1e-300))).sum(axis=-1)
    top = np.sort(p, axis=-1)
    return 1 - top[:, -1] + (top[:, -2] if score == "min_margin" else 0)


def learner_settings(
    score: str, gamma: float | None, gae_lambda: float | None
) -> tuple[float, float]:
    """Return γ and λ, or raise if the score uses one that is missing."""
    used = {"gamma": gamma, "gae_lambda": gae_lambda}
    if score == "one_step_td_error":
        used["gae_lambda"] = 1.0
    elif score == "max_mc" or score in POLICY_SCORES:
        return 1.0, 1.0
    if used["gamma"] is None or used["gae_lambda"] is None:
        missing = " and ".join(f"{name}=" for name, value in used.items() if value is None)
        raise InvalidArgumentError(
            f"the {score} score depends on your learner's settings; pass its {missing}"
        )
    return used["gamma"], used["gae_lambda"]


class ChunkScorer:
    def __init__(self, score: str, gamma: float, gae_lambda: float) -> None:
        if score not in SCORES:
            raise ConfigError(f"unknown score {score!r}; {suggest(score, SCORES)}")
        self.score, self.gamma, self.gae_lambda = score, gamma, gae_lambda
        # max_mc needs an episode's return, so its steps are held back until it ends. It keeps
        # returns and values in raw units, because a normaliser's scale drifts.
        self._best: dict[int, float] = {}
        self._running: dict[int, tuple[int, float, float]] = {}  # slot -> ticket, return, values
        self._scale: float | None = None  # of normalised rewards to raw ones, once it is known

    def fragments(self, chunks: Iterable[Chunk]) -> list[Fragment]:
        """A fragment's total is NaN or infinite where its chunk's numbers are."""
        with np.errstate(invalid="ignore", over="ignore"):
            if self.score != "max_mc":
                return [
                    (c.ticket, float(self._per_step(c).sum()), len(c.rewards), c.first_step)
                    for c in chunks
                ]
            chunks = list(chunks)
            self._update_scale(chunks)
            return [fragment for chunk in chunks if (fragment := self._max_mc(chunk))]

    def _update_scale(self, chunks: list[Chunk]) -> None:
        sizes = np.array(
            [
                (np.abs(chunk.rewards).sum(), np.abs(chunk.raw_rewards).sum())
                for chunk in chunks
                if chunk.raw_rewards is not None
            ]
        ).reshape(-1, 2)
        scaled, raw = sizes[np.isfinite(sizes).all(axis=1)].sum(axis=0).tolist()
        if scaled and raw:
            if self._scale is None:  # all that is kept is 0, or in an unknown scale
                self._best.clear()
                self._running = {
                    slot: (ticket, total * raw / scaled, values * raw / scaled)
                    for slot, (ticket, total, values) in self._running.items()
                }
            self._scale = scaled / raw

    def _per_step(self, chunk: Chunk) -> np.ndarray:
        if self.score in POLICY_SCORES:
            assert chunk.logits is not None
            return _uncertainty(self.score, chunk.logits)
        if self.score == "one_step_td_error":
            return np.abs(td_errors(chunk, self.gamma))
        gae = advantages(chunk, self.gamma, self.gae_lambda)
        if self.score == "positive_value_loss":
            return np.maximum(gae, 0)
        return gae if self.score == "gae" else np.abs(gae)

    def _max_mc(self, chunk: Chunk) -> Fragment | None:
        slot = tickets.slot(chunk.ticket)
        ticket, total, values = self._running.pop(slot, (-1, 0.0, 0.0))
        if ticket != chunk.ticket:
            total = values = 0.0
        scale = self._scale or 1.0
        total += float((chunk.rewards if chunk.raw_rewards is None else chunk.raw_rewards).sum())
        values += float(chunk.values[:-1].sum()) / scale
        steps = chunk.first_step + len(chunk.rewards)
        if not chunk.ends:
            self._running[slot] = (chunk.ticket, total, values)
        if not math.isfinite(total + values):
            return chunk.ticket, math.nan, steps, 0
        if not chunk.ends:
            return None
        best = self._best[chunk.level] = max(total, self._best.get(chunk.level, total))
        return chunk.ticket, scale * (steps * best - values), steps, 0

    def state_dict(self) -> dict[str, Any]:
        return {"best": dict(self._best), "running": dict(self._running), "scale": self._scale}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best, self._running = dict(state["best"]), dict(state["running"])
        self._scale = state.get("scale")  # version 1 has none


def check_finite(score: str, fragments: list[Fragment]) -> None:
    if lanes := sorted({tickets.lane(f[0]) for f in fragments if not math.isfinite(f[1])}):
        raise InvalidArgumentError(
            f"the {score} score is NaN or infinite on lane(s) {lanes}: their rewards, values or "
            "logits are not finite, so training has probably diverged"
        )
