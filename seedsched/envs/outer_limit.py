"""Records on the run that a wrapper or a loop cuts its episodes, so that `evaluate` can ask."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from seedsched.run.view import RunView


class OuterLimit:
    """There is a limit once two resets have cut episodes at one length, and none has outlasted it.

    A single reset is no limit: scripts reset between the phases of training.

    Attributes:
        cuts: The lengths at which a reset has cut an episode, and that none has outlasted since.
    """

    def __init__(self, run: RunView, cuts: Iterable[int] = ()) -> None:
        self._run = run
        self.cuts = {length for length in (*cuts, self.length) if length}

    @property
    def length(self) -> int | None:
        return self._run.training.cut_at

    def note_cut(self, length: int) -> None:
        if length in self.cuts and length > (self.length or 0):
            self._run.describe_surroundings(cut_at=length)
        self.cuts.add(length)

    def note_step(self, lengths: np.ndarray) -> None:
        if self.cuts and (longest := lengths.max()) > min(self.cuts):
            self.cuts = {length for length in self.cuts if length >= longest}
            if self.length and self.length < longest:
                self._run.describe_surroundings(cut_at=None)
