"""`plr`'s `score_unfinished`: each rollout's part of an episode counts as a score of its own."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from seedsched.run.handle import Run
from seedsched.scoring.chunks import Chunk, Fragment

Unfinished = tuple[int, int, float]  # the level's number, steps, score


def split(
    chunks: Sequence[Chunk], fragments: Sequence[Fragment]
) -> tuple[list[Fragment], list[Unfinished]]:
    """An episode's last part stands for all of it. The others are scores of their level alone."""
    last, unfinished = [], []
    for chunk, (ticket, total, steps, first_step) in zip(chunks, fragments, strict=True):
        score, length = total / steps, first_step + steps
        if chunk.ends or not math.isfinite(score):  # the caller's check must see such a score
            last.append((ticket, score * length, length, 0))
        else:
            unfinished.append((chunk.level, steps, score))
    return last, unfinished


def report(run: Run, unfinished: Sequence[Unfinished]) -> None:
    """As probes, of which `plr` reads only the score. A level that was retired needs none."""
    if unfinished:
        catalog = run._link.synced()
        run.report_probes(
            (catalog.ever[number], 0.0, steps, score)
            for number, steps, score in unfinished
            if catalog.places(np.array(number)) >= 0
        )
