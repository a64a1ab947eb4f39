"""Scores the parts of episodes that one rollout holds, and reports them to the run."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from seedsched.run.handle import Run
from seedsched.scoring import unfinished
from seedsched.scoring.chunks import Chunk, ChunkScorer, Fragment
from seedsched.scoring.signals import Signals


class Stretch(NamedTuple):
    """The rows from `start` to before `stop` of one lane, which all belong to one episode."""

    lane: int
    start: int
    stop: int
    ticket: int
    level: int
    first_step: int  # how many steps of the episode came before
    ends: bool
    terminal: bool  # it ends, and nothing is bootstrapped from the next row's value

    def chunk(self, signals: Signals) -> Chunk:
        rows = slice(self.start, self.stop), self.lane
        values = signals.values[self.start : self.stop + 1, self.lane].copy()
        if self.terminal:
            values[-1] = 0.0
        logits, raw = (
            None if x is None else x[rows] for x in (signals.logits, signals.raw_rewards)
        )
        rewards = signals.rewards[rows]
        return Chunk(
            self.ticket, self.level, self.first_step, rewards, values, logits, self.ends, raw
        )


def default_score(run: Run) -> str:
    return run.config.strategy.learner_score() or "value_l1"


def scores_unfinished(run: Run, scorer: ChunkScorer) -> bool:
    return scorer.score != "max_mc" and run.config.strategy.parsed().scores_unfinished()


def report(
    run: Run, scorer: ChunkScorer, stretches: Iterable[Stretch], signals: Signals
) -> list[Fragment]:
    """Returns every fragment, but sends only those that are finite."""
    chunks = [stretch.chunk(signals) for stretch in stretches]
    fragments = scorer.fragments(chunks)
    if scores_unfinished(run, scorer):
        fragments, parts = unfinished.split(chunks, fragments)
        unfinished.report(run, parts)
    run.report_scores(fragment for fragment in fragments if math.isfinite(fragment[1]))
    return fragments
