"""Estimates of a run's size, made before anything is allocated."""

from __future__ import annotations

from typing import NamedTuple

BYTES_PER_LEVEL = 61  # of the statistics that every run keeps and saves


class Size(NamedTuple):
    saved: int  # bytes that go into a snapshot, before compression
    derived: int  # bytes in memory that a restore recomputes, such as sum trees

    def times(self, count: int) -> Size:
        return Size(self.saved * count, self.derived * count)

    def plus(self, other: Size) -> Size:
        return Size(self.saved + other.saved, self.derived + other.derived)

    @property
    def memory(self) -> int:
        """What is saved is held twice: in the run, and in the savepoint of its transactions."""
        return 2 * self.saved + self.derived
