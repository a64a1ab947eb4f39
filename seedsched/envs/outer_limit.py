"""Detects a time limit in a user's wrapper or loop, and records it on the run for `evaluate`."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from seedsched.run.view import RunView


class OuterLimit:
    """Infers a time limit from the lengths at which resets cut episodes.

    A length is the limit once two resets have cut episodes there, and no episode has been longer
    since. A single reset is not enough: scripts reset between the phases of training.

    Attributes:
        cuts: The lengths at which a reset has cut an episode, and that no episode has passed since.
    """

    def __init__(self, run: RunView, cuts: Iterable[int] = ()) -> None:
        self._run = run
        self.cuts = {length for length in (*cuts, self.length) if length}

    @property
    def length(self) -> int | None:
        """The limit that the run has recorded, if any."""
        return self._run.training.cut_at

    def note_cut(self, length: int) -> None:
        if length in self.cuts and length > (self.length or 0):
            self._run.describe_surroundings(cut_at=length)
        self.cuts.add(length)

    def note_step(self, lengths: np.ndarray) -> None:
        """Forget the cuts, and the limit, that a running episode has passed."""
        if not self.cuts:
            return
        longest = lengths.max()
        if longest > min(self.cuts):
            self.cuts = {length for length in self.cuts if length >= longest}
            if self.length and self.length < longest:
                self._run.describe_surroundings(cut_at=None)
