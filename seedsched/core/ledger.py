"""Makes each ticket count once, and joins score fragments to their episodes."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from seedsched.core import tickets
from seedsched.core.limits import MAX_PENDING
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


def _by_round(some: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    rounds = tickets.round_bits(some)
    for round in set(rounds.tolist()):
        yield round, rounds == round


class Settled(NamedTuple):
    outcomes: np.ndarray  # new ones, by ticket, with the scores that fragments completed
    late_tickets: np.ndarray  # episodes that ended earlier and got their score now
    late_levels: np.ndarray
    late_scores: np.ndarray
    abandoned: np.ndarray  # the level of each ticket that was given up
    fragments: int  # tickets that got a new fragment
    expired: int  # reports that came too late to count
    conflicts: int  # second outcomes of a ticket that differ from the first


class Ledger:
    def __init__(self, ticket_rounds: int) -> None:
        self.ticket_rounds = ticket_rounds
        self.closed = ClosedTickets()
        self.latest: dict[int, int] = {}  # lane id -> serial of its last closed ticket
        self.unscored: dict[int, tuple[int, int, int]] = {}  # ticket -> level, length, round ended
        self.fragments: dict[int, dict[int, tuple[int, float]]] = {}  # ticket -> first step -> ...
        self.fragment_count = 0
        self._lane_ids = np.empty(0, np.int64)  # the keys of `latest`, sorted

    def _known_lane_ids(self) -> np.ndarray:
        if len(self._lane_ids) != len(self.latest):
            self._lane_ids = np.array(sorted(self.latest), np.int64)
        return self._lane_ids

    @property
    def first_worker(self) -> int | None:
        """The lowest that has closed a ticket."""
        return int(self._known_lane_ids()[0]) >> tickets.LANE_BITS if self.latest else None

    def ranks(self, worker: int, lanes: np.ndarray) -> np.ndarray:
        """Return each lane's rank among all the lanes that have closed a ticket.

        It is -1 if it has not.
        """
        known, lane_ids = self._known_lane_ids(), worker << tickets.LANE_BITS | lanes
        ranks = known.searchsorted(lane_ids)
        return np.where(known.searchsorted(lane_ids, "right") > ranks, ranks, -1)

    def settle(self, reports: Reports, round: int) -> Settled:
        """Drop the reports whose ticket was already counted, and record the rest.

        The result does not depend on the order in which the reports arrived.
        """
        outcomes = reports.outcomes[np.argsort(reports.outcomes["ticket"], kind="stable")]
        first = first_of_each(outcomes["ticket"])
        facts = outcomes[["length", "episode_return"]]
        again = np.flatnonzero(~first)
        conflicts = int(np.count_nonzero(facts[again] != facts[again - 1])) if len(again) else 0
        outcomes = outcomes[first]
        is_open, expired = self._classify(outcomes["ticket"], round)
        outcomes = outcomes[is_open]
        touched = self._keep_fragments(reports.fragments, round)
        counts = (len(touched), expired, conflicts)
        self._close(outcomes["ticket"], round)

        played = outcomes["length"] != ABANDONED
        waiting = played & np.isnan(outcomes["score"])
        if self.fragments:
            for ticket in outcomes["ticket"][~waiting].tolist():
                self._forget(ticket)
        if waiting.any():
            new = outcomes[waiting]
            ends = zip(new["level"].tolist(), new["length"].tolist(), itertools.repeat(round))
            self.unscored.update(zip(new["ticket"].tolist(), ends, strict=False))
            touched.update(new["ticket"].tolist() if self.fragments else ())
        outcomes, abandoned = outcomes[played], outcomes["level"][~played].astype(np.int64)
        if not touched:
            none = np.empty(0, np.int64)
            return Settled(outcomes, none, none, np.empty(0), abandoned, *counts)

        done, levels, scores = self._complete(touched)
        fresh = np.isin(done, outcomes["ticket"])
        outcomes["score"][np.searchsorted(outcomes["ticket"], done[fresh])] = scores[fresh]
        return Settled(outcomes, done[~fresh], levels[~fresh], scores[~fresh], abandoned, *counts)

    def _classify(self, candidates: np.ndarray, round: int) -> tuple[np.ndarray, int]:
        """Return which tickets are still open, and how many of the others are too old to tell."""
        ages = tickets.age(candidates, round)
        is_open = (ages <= min(self.ticket_rounds, round)) & ~self.closed.has(candidates)
        expired = int(np.count_nonzero(ages > self.ticket_rounds))
        for i in np.flatnonzero(is_open & (ages > EXACT_ROUNDS)).tolist():
            ticket = int(candidates[i])
            lead = tickets.serial(ticket, round) - self.latest.get(tickets.lane_id(ticket), -1)
            is_open[i] = lead > 0
            expired += lead < 0
        return is_open, expired

    def _close(self, closing: np.ndarray, round: int) -> None:
        self.closed.add(closing)
        # Sorted tickets end each run of one lane and round with its highest ordinal.
        ends = closing[first_of_each(closing[::-1] >> tickets.ORDINAL_BITS)[::-1]]
        lane_ids, serials = tickets.lane_id(ends).tolist(), tickets.serial(ends, round).tolist()
        for lane_id, serial in zip(lane_ids, serials, strict=True):
            if serial > self.latest.get(lane_id, -1):
                self.latest[lane_id] = serial

    def _keep_fragments(self, fragments: np.ndarray, round: int) -> set[int]:
        touched: set[int] = set()
        if len(fragments):
            is_open = self._classify(fragments["ticket"], round)[0].tolist()
            for (ticket, first, steps, total), keep in zip(
                fragments.tolist(), is_open, strict=True
            ):
                if keep or ticket in self.unscored:
                    pieces = self.fragments.setdefault(ticket, {})
                    if first not in pieces:
                        pieces[first] = (steps, total)
                        self.fragment_count += 1
                        touched.add(ticket)
        return touched

    def _complete(self, touched: set[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the tickets, levels and scores of episodes that their fragments now cover."""
        done, levels, scores = [], [], []
        for ticket in sorted(touched):
            if ticket not in self.unscored or ticket not in self.fragments:
                continue
            level, length, _ = self.unscored[ticket]
            pieces, step, score_sum = self.fragments[ticket], 0, 0.0
            while step in pieces and step < max(length, 1):
                steps, total = pieces[step]
                step, score_sum = step + steps, score_sum + total
            if step >= max(length, 1):
                done.append(ticket)
                levels.append(level)
                scores.append(score_sum / step)
                self._forget(ticket)
        return np.array(done, np.int64), np.array(levels, np.int64), np.array(scores, np.float64)

    def _forget(self, ticket: int) -> None:
        self.unscored.pop(ticket, None)
        self.fragment_count -= len(self.fragments.pop(ticket, ()))

    def expire(self, round: int) -> None:
        """Drop what can no longer be completed, as `round` begins."""
        self.closed.keep_last(EXACT_ROUNDS, round)
        excess = len(self.unscored) - MAX_PENDING
        stale: list[int] = []
        for ticket, (_, _, ended) in self.unscored.items():  # oldest first
            if round - ended <= SCORE_ROUNDS and len(stale) >= excess:
                break
            stale.append(ticket)
        stale += [
            ticket
            for ticket in self.fragments
            if tickets.age(ticket, round) > self.ticket_rounds and ticket not in self.unscored
        ]
        for ticket in stale:
            self._forget(ticket)

    def copy(self) -> Ledger:
        twin = copy.copy(self)
        twin.closed = self.closed.copy()
        twin.latest, twin.unscored = self.latest.copy(), self.unscored.copy()
        twin.fragments = {ticket: pieces.copy() for ticket, pieces in self.fragments.items()}
        return twin

    def saved_bytes(self) -> int:
        entries = len(self.closed) + 2 * len(self.latest) + 4 * len(self.unscored)
        return 8 * entries + FRAGMENT.itemsize * self.fragment_count

    def state_dict(self) -> dict[str, Any]:
        fragments = [
            (ticket, first, *piece)
            for ticket, pieces in sorted(self.fragments.items())
            for first, piece in sorted(pieces.items())
        ]
        return {
            "closed": self.closed.in_order(),
            "latest": np.array(sorted(self.latest.items()), np.int64).reshape(-1, 2),
            "unscored_tickets": np.fromiter(self.unscored, np.int64, len(self.unscored)),
            "unscored": np.array(list(self.unscored.values()), np.int64).reshape(-1, 3),
            "fragments": to_bytes(np.array(fragments, FRAGMENT)),
        }

    def load_state_dict(self, state: dict[str, Any], num_levels: int) -> None:
        closed, latest, waiting, facts = (
            state[key].astype(np.int64, casting="equiv")
            for key in ("closed", "latest", "unscored_tickets", "unscored")
        )
        if not ((facts[:, 0] >= 0) & (facts[:, 0] < num_levels)).all():
            raise ValueError("an episode is on a level outside the run")
        self.closed.add(closed.reshape(-1))
        self.latest = dict(latest.tolist())
        self.unscored = {
            int(ticket): (int(level), int(length), int(ended))
            for ticket, (level, length, ended) in zip(waiting.tolist(), facts.tolist(), strict=True)
        }
        fragments = from_bytes(state["fragments"], FRAGMENT)
        Reports(fragments=fragments).check(num_levels)
        for ticket, first, steps, total in fragments.tolist():
            self.fragments.setdefault(ticket, {})[first] = (steps, total)
        self.fragment_count = sum(map(len, self.fragments.values()))
