"""Makes each ticket count once, and joins score fragments to their episodes."""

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
    """A sorted array for each round of draws, so that a large round does not slow the next ones."""

    def __init__(self) -> None:
        self._rounds: dict[int, np.ndarray] = {}  # arrays are replaced, never changed in place

    def __len__(self) -> int:
        return sum(map(len, self._rounds.values()))

    def copy(self) -> ClosedTickets:
        twin = ClosedTickets()
        twin._rounds = self._rounds.copy()
        return twin

    def add(self, new: np.ndarray) -> None:
        for round, chosen in _by_round(new):
            both = np.concatenate([self._rounds.get(round, new[:0]), new[chosen]])
            self._rounds[round] = np.sort(both, kind="stable")

    def has(self, candidates: np.ndarray) -> np.ndarray:
        found = np.zeros(len(candidates), bool)
        for round, chosen in _by_round(candidates):
            if (closed := self._rounds.get(round)) is not None:
                places = np.searchsorted(closed, candidates[chosen])
                found[chosen] = closed[np.minimum(places, len(closed) - 1)] == candidates[chosen]
        return found

    def keep_last(self, rounds: int, now: int) -> None:
        self._rounds = {
            round: closed
            for round, closed in self._rounds.items()
            if tickets.age(int(closed[0]), now) <= rounds
        }

    def in_order(self) -> np.ndarray:
        arrays = [self._rounds[round] for round in sorted(self._rounds)]
        return np.concatenate([np.empty(0, np.int64), *arrays])


def _by_round(some: np.ndarray) -> Iterator[tuple[int, np.ndarray | slice]]:
    rounds = tickets.round_bits(some)
    distinct = set(rounds[first_of_each(rounds)].tolist())
    for round in distinct:
        yield round, rounds == round if len(distinct) > 1 else slice(None)


class UnscoredEpisodes:
    """Episodes that ended with no score, as rows of ticket, level and length.

    Most runs never send a fragment, so rows are sorted only when one is looked for.
    """

    def __init__(self) -> None:
        self._rounds: dict[int, list[np.ndarray]] = {}  # by the round of their end, oldest first
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def copy(self) -> UnscoredEpisodes:
        twin = copy.copy(self)
        twin._rounds = {ended: parts[:] for ended, parts in self._rounds.items()}
        return twin

    def add(self, rows: np.ndarray, ended: int) -> None:
        """Add rows that are sorted by ticket."""
        self._rounds.setdefault(ended, []).append(rows)
        self._count += len(rows)

    def _sorted(self, ended: int) -> np.ndarray:
        parts = self._rounds[ended]
        if len(parts) > 1:
            rows = np.concatenate(parts)
            parts[:] = [rows[np.argsort(rows[:, 0], kind="stable")]]
        return parts[0]

    def _search(self, wanted: Collection[int], now: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each round that has some of these tickets, and their places in its rows."""
        left = np.fromiter(wanted, np.int64, len(wanted))
        for ended in [*reversed(self._rounds)]:
            left = left[tickets.age(left, now) >= now - ended]  # none ends before it is drawn
            if not len(left):
                return
            known = self._sorted(ended)[:, 0]
            places = np.minimum(known.searchsorted(left), len(known) - 1)
            found = known[places] == left
            left = left[~found]
            yield ended, places[found]

    def find(self, wanted: Collection[int], now: int) -> dict[int, tuple[int, int]]:
        """Return the level and length of those of these tickets that are here."""
        return {
            ticket: (level, length)
            for ended, places in self._search(wanted, now)
            for ticket, level, length in self._sorted(ended)[places].tolist()
        }

    def remove(self, scored: Collection[int], now: int) -> None:
        for ended, places in self._search(scored, now):
            self._rounds[ended] = [rows := np.delete(self._sorted(ended), places, axis=0)]
            self._count -= len(places)
            if not len(rows):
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
    outcomes: np.ndarray  # new ones, by ticket, with the scores that fragments completed
    late_tickets: np.ndarray  # episodes that ended earlier and got their score now
    late_levels: np.ndarray
    late_scores: np.ndarray
    abandoned: np.ndarray  # the level of each ticket that was given up
    fragments: int  # tickets that got a new fragment
    expired: int  # reports that came too late to count
    conflicts: int  # second outcomes of a ticket that differ from the first


class Ledger(Part):
    def __init__(self, ticket_rounds: int) -> None:
        self.ticket_rounds = ticket_rounds
        self.closed = ClosedTickets()
        self.lane_ids = np.empty(0, np.int64)  # sorted: the lanes that have closed a ticket
        self.latest = np.empty(0, np.int64)  # the serial of each one's last
        self.unscored = UnscoredEpisodes()
        self.fragments: dict[int, dict[int, tuple[int, float]]] = {}  # ticket -> first step -> ...
        self.fragment_count = 0

    @property
    def first_worker(self) -> int | None:
        """The worker of the lowest lane id that has closed a ticket; None before any report."""
        return tickets.worker_of_id(self.lane_ids.item(0)) if len(self.lane_ids) else None

    def ranks(self, lane_ids: np.ndarray) -> np.ndarray:
        """Return each lane's place in `lane_ids`, or -1 if it has closed no ticket."""
        if not len(self.lane_ids):
            return np.full(len(lane_ids), -1)
        first, count = self.lane_ids.item(0), len(self.lane_ids)
        if self.lane_ids.item(-1) - first == count - 1:  # one worker's lanes need no search
            ranks = lane_ids - first
        else:
            ranks = self.lane_ids.searchsorted(lane_ids)
        return np.where(self.lane_ids.take(ranks, mode="clip") == lane_ids, ranks, -1)

    def settle(self, reports: Reports, round: int) -> Settled:
        """Drop the reports whose ticket was already counted, and record the rest.

        The result does not depend on the order in which the reports arrived.
        """
        outcomes = reports.outcomes.take(np.argsort(reports.outcomes["ticket"], kind="stable"))
        first, conflicts = first_of_each(outcomes["ticket"]), 0
        if not first.all():
            facts, again = outcomes[["length", "episode_return"]], np.flatnonzero(~first)
            conflicts = int(np.count_nonzero(facts[again] != facts[again - 1]))
            outcomes = outcomes[first]
        is_open, expired = self._classify(outcomes["ticket"], round)
        outcomes = _where(outcomes, is_open)
        touched = self._keep_fragments(reports.fragments, round)
        counts = (len(touched), expired, conflicts)
        self._close(outcomes["ticket"].copy(), round)

        played = outcomes["length"] != ABANDONED
        waiting = played & np.isnan(outcomes["score"])
        if self.fragments:
            for ticket in outcomes["ticket"][~waiting].tolist():
                self._forget(ticket)
        if waiting.any():
            new = _where(outcomes, waiting)
            self.unscored.add(np.column_stack([new["ticket"], new["level"], new["length"]]), round)
            touched.update(new["ticket"].tolist() if self.fragments else ())
        outcomes, abandoned = _where(outcomes, played), outcomes["level"][~played].astype(np.int64)
        if not touched:
            none = np.empty(0, np.int64)
            return Settled(outcomes, none, none, np.empty(0), abandoned, *counts)

        done, levels, scores = self._complete(touched, round)
        fresh = np.isin(done, outcomes["ticket"])
        outcomes["score"][np.searchsorted(outcomes["ticket"], done[fresh])] = scores[fresh]
        return Settled(outcomes, done[~fresh], levels[~fresh], scores[~fresh], abandoned, *counts)

    def _classify(self, candidates: np.ndarray, round: int) -> tuple[np.ndarray, int]:
        """Return which tickets are still open, and how many of the others are too old to tell.

        However old a ticket is, it is open while its lane has closed no later one.
        """
        ages = tickets.age(candidates, round)
        is_open = (ages <= round) & ~self.closed.has(candidates)
        old = np.flatnonzero(is_open & (ages > min(EXACT_ROUNDS, self.ticket_rounds)))
        if not len(old):
            return is_open, 0
        leads = self._leads(candidates[old], round)
        is_open[old] = leads > 0
        return is_open, int(np.count_nonzero(leads < 0))

    def _leads(self, some: np.ndarray, round: int) -> np.ndarray:
        """Return a positive number for each ticket that is later than all that its lane closed."""
        latest = np.append(self.latest, -1)[self.ranks(tickets.lane_id(some))]
        return tickets.serial(some, round) - latest

    def _close(self, closing: np.ndarray, round: int) -> None:
        self.closed.add(closing)
        lane_ids = tickets.lane_id(closing)
        ranks = self.ranks(lane_ids)
        if ranks.min(initial=0) < 0:
            new = np.unique(lane_ids[ranks < 0])
            places = self.lane_ids.searchsorted(new)
            self.lane_ids = np.insert(self.lane_ids, places, new)
            self.latest = np.insert(self.latest, places, -1)
            ranks = self.ranks(lane_ids)
        np.maximum.at(self.latest, ranks, tickets.serial(closing, round))

    def _keep_fragments(self, fragments: np.ndarray, round: int) -> set[int]:
        touched: set[int] = set()
        if len(fragments):
            is_open = self._classify(fragments["ticket"], round)[0]
            unscored = self.unscored.find(fragments["ticket"][~is_open].tolist(), round)
            for (ticket, first, steps, total), keep in zip(
                fragments.tolist(), is_open.tolist(), strict=True
            ):
                if keep or ticket in unscored:
                    pieces = self.fragments.setdefault(ticket, {})
                    if first not in pieces:
                        pieces[first] = (steps, total)
                        self.fragment_count += 1
                        touched.add(ticket)
        return touched

    def _complete(self, touched: set[int], now: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the tickets, levels and scores of episodes that their fragments now cover."""
        done, levels, scores = [], [], []
        ended = self.unscored.find(touched & self.fragments.keys(), now)
        for ticket, (level, length) in sorted(ended.items()):
            pieces, step, score_sum = self.fragments[ticket], 0, 0.0
            while step in pieces and step < max(length, 1):
                steps, total = pieces[step]
                step, score_sum = step + steps, score_sum + total
            if step >= max(length, 1):
                done.append(ticket)
                levels.append(level)
                scores.append(score_sum / step)
                self._forget(ticket)
        self.unscored.remove(done, now)
        return np.array(done, np.int64), np.array(levels, np.int64), np.array(scores, np.float64)

    def _forget(self, ticket: int) -> None:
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
        stale.update(*(rows[:, 0].tolist() for rows in removed))
        for ticket in stale:
            self._forget(ticket)

    def _running(self, round: int) -> set[int]:
        """Return, of the tickets that have fragments, each lane's last, if that is still open."""
        known = np.fromiter(self.fragments, np.int64)
        known = known[self._leads(known, round) > 0]
        known = known[np.argsort(tickets.serial(known, round))]
        last_by_lane = dict(zip(tickets.lane_id(known).tolist(), known.tolist(), strict=True))
        return set(last_by_lane.values())

    def copy(self) -> Ledger:
        twin = copy.copy(self)
        twin.closed = self.closed.copy()
        twin.latest, twin.unscored = self.latest.copy(), self.unscored.copy()
        twin.fragments = {ticket: pieces.copy() for ticket, pieces in self.fragments.items()}
        return twin

    def state_dict(self) -> dict[str, Any]:
        fragments = [
            (ticket, first, *piece)
            for ticket, pieces in sorted(self.fragments.items())
            for first, piece in sorted(pieces.items())
        ]
        unscored = self.unscored.table()
        return {
            "closed": self.closed.in_order(),
            "latest": np.column_stack([self.lane_ids, self.latest]),
            "unscored_tickets": unscored[:, 0].copy(),
            "unscored": unscored[:, 1:].copy(),
            "fragments": to_bytes(np.array(fragments, FRAGMENT)),
        }

    def load_state_dict(self, state: dict[str, Any], catalog: Catalog) -> None:
        num_levels = len(catalog.ever)
        closed, latest, waiting, facts = (
            state[key].astype(np.int64, casting="equiv")
            for key in ("closed", "latest", "unscored_tickets", "unscored")
        )
        if not ((facts[:, 0] >= 0) & (facts[:, 0] < num_levels)).all():
            raise ValueError("an episode is on a level outside the run")
        self.closed.add(closed.reshape(-1))
        self.lane_ids, firsts = np.unique(latest[:, 0], return_index=True)
        self.latest = latest[firsts, 1]
        table = np.column_stack([waiting, facts])[np.lexsort([waiting, facts[:, 2]])]
        for rows in np.split(table, np.flatnonzero(first_of_each(table[:, 3])))[1:]:
            self.unscored.add(rows[:, :3].copy(), int(rows[0, 3]))
        fragments = from_bytes(state["fragments"], FRAGMENT)
        Reports(fragments=fragments).check(num_levels)
        for ticket, first, steps, total in fragments.tolist():
            self.fragments.setdefault(ticket, {})[first] = (steps, total)
        self.fragment_count = sum(map(len, self.fragments.values()))


def _where(records: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Return the records that are `kept`. Copying records is slow, and usually all are."""
    return records if kept.all() else records.compress(kept)
