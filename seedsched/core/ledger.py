"""Makes each ticket count once, and joins score fragments to their episodes.

A ticket is *open* until its outcome has been counted or it is abandoned, and *closed* afterwards.
A *fragment* is the sum of a score over some consecutive steps of one episode.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from seedsched.core import tickets
from seedsched.core.level_ids import Catalog
from seedsched.core.limits import MAX_PENDING
from seedsched.core.part import Part
from seedsched.core.reports import ABANDONED, FRAGMENT, Reports, first_of_each, from_bytes, to_bytes

# Closed tickets are remembered one by one for this many rounds. An older ticket is open only if
# its lane has closed nothing since, so memory follows the lanes and not the length of the run.
EXACT_ROUNDS = 16
# How long a finished episode waits for the fragments of its score.
SCORE_ROUNDS = 32


class ClosedTickets:
    """A set of tickets. Each round has a sorted array, so a large round slows no later round."""

    def __init__(self) -> None:
        self._rounds: dict[int, np.ndarray] = {}  # arrays are replaced, never changed in place

    def __len__(self) -> int:
        return sum(map(len, self._rounds.values()))

    def copy(self) -> ClosedTickets:
        clone = ClosedTickets()
        clone._rounds = self._rounds.copy()
        return clone

    def add(self, new: np.ndarray) -> None:
        for round, in_round in _by_round(new):
            both = np.concatenate([self._rounds.get(round, new[:0]), new[in_round]])
            self._rounds[round] = np.sort(both, kind="stable")

    def has(self, candidates: np.ndarray) -> np.ndarray:
        is_closed = np.zeros(len(candidates), bool)
        for round, in_round in _by_round(candidates):
            closed = self._rounds.get(round)
            if closed is not None:
                wanted = candidates[in_round]
                positions = np.minimum(np.searchsorted(closed, wanted), len(closed) - 1)
                is_closed[in_round] = closed[positions] == wanted
        return is_closed

    def keep_last(self, rounds: int, now: int) -> None:
        """Forget the tickets that were drawn more than `rounds` before the round `now`."""
        self._rounds = {
            round: closed
            for round, closed in self._rounds.items()
            if tickets.age(int(closed[0]), now) <= rounds
        }

    def in_order(self) -> np.ndarray:
        arrays = [self._rounds[round] for round in sorted(self._rounds)]
        return np.concatenate([np.empty(0, np.int64), *arrays])


def _by_round(ticket_array: np.ndarray) -> Iterator[tuple[int, np.ndarray | slice]]:
    """Yield the round bits of each round among the tickets, and an index that selects them."""
    rounds = tickets.round_bits(ticket_array)
    distinct = set(rounds[first_of_each(rounds)].tolist())
    if len(distinct) == 1:  # the usual case, in which a slice saves a copy
        yield distinct.pop(), slice(None)
        return
    for round in distinct:
        yield round, rounds == round


class UnscoredEpisodes:
    """Episodes that ended with no score, as rows of ticket, level and length.

    Most runs never send a fragment, so the rows are sorted only when a ticket is looked up.
    """

    def __init__(self) -> None:
        self._rounds: dict[int, list[np.ndarray]] = {}  # by the round of their end, oldest first
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def copy(self) -> UnscoredEpisodes:
        clone = copy.copy(self)
        clone._rounds = {ended: parts.copy() for ended, parts in self._rounds.items()}
        return clone

    def add(self, rows: np.ndarray, ended: int) -> None:
        """Add rows, sorted by ticket, for episodes that ended in the round `ended`."""
        self._rounds.setdefault(ended, []).append(rows)
        self._count += len(rows)

    def _sorted(self, ended: int) -> np.ndarray:
        parts = self._rounds[ended]
        if len(parts) > 1:
            rows = np.concatenate(parts)
            parts[:] = [rows[np.argsort(rows[:, 0], kind="stable")]]
        return parts[0]

    def _search(self, wanted: Collection[int], now: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yield rounds, the newest first, each with the positions of the `wanted` in its rows."""
        remaining = np.fromiter(wanted, np.int64, len(wanted))
        for ended in list(reversed(self._rounds)):  # a copy, since `remove` deletes rounds
            # No episode ends before its ticket is drawn.
            remaining = remaining[tickets.age(remaining, now) >= now - ended]
            if not len(remaining):
                return
            known = self._sorted(ended)[:, 0]
            positions = np.minimum(known.searchsorted(remaining), len(known) - 1)
            matches = known[positions] == remaining
            remaining = remaining[~matches]
            yield ended, positions[matches]

    def find(self, wanted: Collection[int], now: int) -> dict[int, tuple[int, int]]:
        """Return, by ticket, the level id and length of each `wanted` episode that is unscored."""
        return {
            ticket: (level, length)
            for ended, positions in self._search(wanted, now)
            for ticket, level, length in self._sorted(ended)[positions].tolist()
        }

    def remove(self, scored: Collection[int], now: int) -> None:
        for ended, positions in self._search(scored, now):
            rows = np.delete(self._sorted(ended), positions, axis=0)
            self._count -= len(positions)
            if len(rows):
                self._rounds[ended] = [rows]
            else:
                del self._rounds[ended]

    def expire(self, now: int) -> list[np.ndarray]:
        """Remove the rows that have waited too long, and return them."""
        removed: list[np.ndarray] = []
        for ended in list(self._rounds):
            if now - ended <= SCORE_ROUNDS and self._count <= MAX_PENDING:
                break
            parts = self._rounds.pop(ended)
            self._count -= sum(map(len, parts))
            removed += parts
        return removed

    def table(self) -> np.ndarray:
        """Return all rows, each with the round of its end as a fourth column."""
        tables = [np.insert(self._sorted(ended), 3, ended, axis=1) for ended in self._rounds]
        return np.concatenate([np.empty((0, 4), np.int64), *tables])


class Settled(NamedTuple):
    """What counts of a batch of reports. Levels are given by level id."""

    outcomes: np.ndarray  # the new outcomes, sorted by ticket, with the scores of their fragments
    late_tickets: np.ndarray  # episodes that ended earlier and got their score now
    late_levels: np.ndarray
    late_scores: np.ndarray
    abandoned: np.ndarray  # the level of each ticket that was given up
    fragments: int  # how many tickets got a new fragment
    expired: int  # how many reports came too late to count
    conflicts: int  # how many repeated outcomes of a ticket differ from the first


class Ledger(Part):
    def __init__(self, ticket_rounds: int) -> None:
        self.ticket_rounds = ticket_rounds
        self.closed = ClosedTickets()
        self.lane_ids = np.empty(0, np.int64)  # sorted: the lanes that have closed a ticket
        self.last_serials = np.empty(0, np.int64)  # `tickets.serial` of each lane's last closed
        self.unscored = UnscoredEpisodes()
        # By ticket and then by first step: a fragment's count of steps, and its total score.
        self.fragments: dict[int, dict[int, tuple[int, float]]] = {}
        self.fragment_count = 0

    @property
    def first_worker(self) -> int | None:
        """The worker of the lowest lane id that has closed a ticket; None before any report."""
        return tickets.worker_of_id(self.lane_ids.item(0)) if len(self.lane_ids) else None

    def ranks(self, lane_ids: np.ndarray) -> np.ndarray:
        """Return each lane's position in `self.lane_ids`, or -1 if it has closed no ticket."""
        if not len(self.lane_ids):
            return np.full(len(lane_ids), -1)
        first = self.lane_ids.item(0)
        consecutive = self.lane_ids.item(-1) - first == len(self.lane_ids) - 1
        # One worker's lanes are consecutive, and then no search is needed.
        ranks = lane_ids - first if consecutive else self.lane_ids.searchsorted(lane_ids)
        return np.where(self.lane_ids.take(ranks, mode="clip") == lane_ids, ranks, -1)

    def settle(self, reports: Reports, round: int) -> Settled:
        """Drop the reports whose ticket was already counted, and record the rest.

        The result does not depend on the order in which the reports arrived.
        """
        outcomes = reports.outcomes.take(np.argsort(reports.outcomes["ticket"], kind="stable"))
        conflicts = 0
        is_first = first_of_each(outcomes["ticket"])
        if not is_first.all():
            results = outcomes[["length", "episode_return"]]
            repeats = np.flatnonzero(~is_first)
            conflicts = int(np.count_nonzero(results[repeats] != results[repeats - 1]))
            outcomes = outcomes[is_first]
        is_open, expired = self._classify(outcomes["ticket"], round)
        outcomes = _where(outcomes, is_open)
        # The tickets whose fragments may now cover their whole episode.
        maybe_complete = self._keep_fragments(reports.fragments, round)
        counts = (len(maybe_complete), expired, conflicts)  # the last three fields of `Settled`
        self._close(outcomes["ticket"].copy(), round)

        played = outcomes["length"] != ABANDONED
        lacks_score = played & np.isnan(outcomes["score"])
        if self.fragments:
            for ticket in outcomes["ticket"][~lacks_score].tolist():
                self._drop_fragments(ticket)
        if lacks_score.any():
            unscored = _where(outcomes, lacks_score)
            rows = np.column_stack([unscored["ticket"], unscored["level"], unscored["length"]])
            self.unscored.add(rows, round)
            if self.fragments:
                maybe_complete.update(unscored["ticket"].tolist())
        abandoned = outcomes["level"][~played].astype(np.int64)
        outcomes = _where(outcomes, played)
        if not maybe_complete:
            empty = np.empty(0, np.int64)
            return Settled(outcomes, empty, empty, np.empty(0), abandoned, *counts)

        scored, levels, scores = self._complete(maybe_complete, round)
        ended_now = np.isin(scored, outcomes["ticket"])
        positions = np.searchsorted(outcomes["ticket"], scored[ended_now])
        outcomes["score"][positions] = scores[ended_now]
        late = ~ended_now
        return Settled(outcomes, scored[late], levels[late], scores[late], abandoned, *counts)

    def _classify(self, candidates: np.ndarray, round: int) -> tuple[np.ndarray, int]:
        """Return which tickets are still open, and how many of the others are too old to tell.

        However old a ticket is, it is open while its lane has closed no later ticket.
        """
        ages = tickets.age(candidates, round)
        is_open = (ages <= round) & ~self.closed.has(candidates)
        old = np.flatnonzero(is_open & (ages > min(EXACT_ROUNDS, self.ticket_rounds)))
        if not len(old):
            return is_open, 0
        leads = self._leads(candidates[old], round)
        is_open[old] = leads > 0
        return is_open, int(np.count_nonzero(leads < 0))

    def _leads(self, candidates: np.ndarray, round: int) -> np.ndarray:
        """Return how far each ticket is ahead of the last ticket that its lane closed.

        The lead is 0 for the last closed ticket itself, and negative for an earlier ticket.
        """
        ranks = self.ranks(tickets.lane_id(candidates))
        last_closed = np.append(self.last_serials, -1)[ranks]  # an unknown lane's rank is -1
        return tickets.serial(candidates, round) - last_closed

    def _close(self, closing: np.ndarray, round: int) -> None:
        self.closed.add(closing)
        lane_ids = tickets.lane_id(closing)
        ranks = self.ranks(lane_ids)
        if ranks.min(initial=0) < 0:
            new_lanes = np.unique(lane_ids[ranks < 0])
            positions = self.lane_ids.searchsorted(new_lanes)
            self.lane_ids = np.insert(self.lane_ids, positions, new_lanes)
            self.last_serials = np.insert(self.last_serials, positions, -1)
            ranks = self.ranks(lane_ids)
        np.maximum.at(self.last_serials, ranks, tickets.serial(closing, round))

    def _keep_fragments(self, fragments: np.ndarray, round: int) -> set[int]:
        """Store the new fragments that can still count, and return their tickets."""
        stored: set[int] = set()
        if not len(fragments):
            return stored
        is_open, _ = self._classify(fragments["ticket"], round)
        unscored = self.unscored.find(fragments["ticket"][~is_open].tolist(), round)
        for fragment, ticket_is_open in zip(fragments.tolist(), is_open.tolist(), strict=True):
            ticket, first_step, steps, total = fragment
            if ticket_is_open or ticket in unscored:
                by_first_step = self.fragments.setdefault(ticket, {})
                if first_step not in by_first_step:
                    by_first_step[first_step] = (steps, total)
                    self.fragment_count += 1
                    stored.add(ticket)
        return stored

    def _complete(
        self, candidates: set[int], now: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the tickets, levels and scores of episodes that their fragments now cover."""
        done = []
        levels = []
        scores = []
        ended = self.unscored.find(candidates & self.fragments.keys(), now)
        for ticket, (level, length) in sorted(ended.items()):
            by_first_step = self.fragments[ticket]
            steps_to_cover = max(length, 1)
            step = 0
            score_sum = 0.0
            while step in by_first_step and step < steps_to_cover:
                steps, total = by_first_step[step]
                step += steps
                score_sum += total
            if step >= steps_to_cover:
                done.append(ticket)
                levels.append(level)
                scores.append(score_sum / step)
                self._drop_fragments(ticket)
        self.unscored.remove(done, now)
        return np.array(done, np.int64), np.array(levels, np.int64), np.array(scores, np.float64)

    def _drop_fragments(self, ticket: int) -> None:
        self.fragment_count -= len(self.fragments.pop(ticket, ()))

    def expire(self, round: int) -> None:
        """Drop what can no longer be completed, as `round` begins."""
        self.closed.keep_last(EXACT_ROUNDS, round)
        removed = self.unscored.expire(round)
        if not self.fragments:
            return
        old = {t for t in self.fragments if tickets.age(t, round) > self.ticket_rounds}
        if old:
            old -= self._running(round)
        stale = old - self.unscored.find(old, round).keys()
        for rows in removed:
            stale.update(rows[:, 0].tolist())
        for ticket in stale:
            self._drop_fragments(ticket)

    def _running(self, round: int) -> set[int]:
        """Return the tickets of running episodes: each lane's last open ticket with fragments."""
        known = np.fromiter(self.fragments, np.int64)
        known = known[self._leads(known, round) > 0]
        known = known[np.argsort(tickets.serial(known, round))]
        last_by_lane = dict(zip(tickets.lane_id(known).tolist(), known.tolist(), strict=True))
        return set(last_by_lane.values())

    def copy(self) -> Ledger:
        clone = copy.copy(self)
        clone.closed = self.closed.copy()
        clone.last_serials = self.last_serials.copy()
        clone.unscored = self.unscored.copy()
        clone.fragments = {ticket: pieces.copy() for ticket, pieces in self.fragments.items()}
        return clone

    def state_dict(self) -> dict[str, Any]:
        fragments = [
            (ticket, first_step, steps, total)
            for ticket, by_first_step in sorted(self.fragments.items())
            for first_step, (steps, total) in sorted(by_first_step.items())
        ]
        unscored = self.unscored.table()
        return {
            "closed": self.closed.in_order(),
            "latest": np.column_stack([self.lane_ids, self.last_serials]),
            "unscored_tickets": unscored[:, 0].copy(),
            "unscored": unscored[:, 1:].copy(),
            "fragments": to_bytes(np.array(fragments, FRAGMENT)),
        }

    def load_state_dict(self, state: dict[str, Any], catalog: Catalog) -> None:
        num_levels = len(catalog.ever)
        closed, latest, unscored_tickets, unscored = (
            state[key].astype(np.int64, casting="equiv")
            for key in ("closed", "latest", "unscored_tickets", "unscored")
        )
        level_ids = unscored[:, 0]
        if not ((level_ids >= 0) & (level_ids < num_levels)).all():
            raise ValueError("an episode is on a level outside the run")
        self.closed.add(closed.reshape(-1))
        self.lane_ids, first_rows = np.unique(latest[:, 0], return_index=True)
        self.last_serials = latest[first_rows, 1]

        # Rebuild `UnscoredEpisodes.table`, sorted by the round of the end and then by ticket.
        order = np.lexsort([unscored_tickets, unscored[:, 2]])
        table = np.column_stack([unscored_tickets, unscored])[order]
        round_starts = np.flatnonzero(first_of_each(table[:, 3]))
        for rows in np.split(table, round_starts)[1:]:  # the first split is empty
            self.unscored.add(rows[:, :3].copy(), ended=int(rows[0, 3]))

        fragments = from_bytes(state["fragments"], FRAGMENT)
        Reports(fragments=fragments).check(num_levels)
        for ticket, first_step, steps, total in fragments.tolist():
            self.fragments.setdefault(ticket, {})[first_step] = (steps, total)
        self.fragment_count = sum(map(len, self.fragments.values()))


def _where(records: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Return the records that are `kept`. Copying records is slow, and usually all are."""
    return records if kept.all() else records.compress(kept)
