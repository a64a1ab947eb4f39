"""What a worker holds between calls to its run: prefetched draws, running episodes and reports.

A *draw* is a ticket, a level id and a replay flag. Its *ordinal* is the number of draws that its
lane had made before it in the same round.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from seedsched.core import tickets
from seedsched.core.limits import MAX_DRAWS_PER_CALL
from seedsched.core.reports import (
    OUTCOME,
    RecordBuffer,
    Reports,
    metric_count,
    widened,
    with_metrics,
)
from seedsched.core.run_state import Assigned
from seedsched.errors import FencedError, InvalidArgumentError
from seedsched.run.arguments import Outcome

REPORTS_PER_CALL = 1 << 14
NOT_DRAWN = -1  # in place of a ticket
_NO_LENGTH = -2  # in place of the length of a lane's last report
_SPARE_DRAWS = 512  # fetched beyond the expected need, over all lanes
_REPEATED = (
    "report_lanes() keeps repeating the outcomes of episodes that have ended, which count once. "
    "Call next_levels() for a lane before each of its episodes"
)
Draw = tuple[int, int, bool]  # ticket, level id and replay flag
DRAW = np.dtype([("ticket", np.int64), ("level", np.int32), ("replay", bool)], align=True)


class Prefetched:
    """The draws that were fetched ahead: for each lane, a ring buffer indexed by ordinal.

    Attributes:
        depth: The number of draws that a lane's ring holds.
        draws: The rings of all lanes, one after another.
        stops: For each lane, the first ordinal that has not been fetched.
    """

    def __init__(self, lanes: int, depth: int = 0) -> None:
        self.depth = max(depth, MAX_DRAWS_PER_CALL // max(128, lanes))
        self.draws = np.empty(lanes * self.depth, DRAW)
        self.stops = np.zeros(lanes, np.int64)

    def add(
        self, assigned: Assigned, lanes: np.ndarray, firsts: np.ndarray, counts: np.ndarray
    ) -> None:
        """Keep the run's answer to a request for `counts` draws from the ordinals `firsts`."""
        positions = self._positions(lanes.repeat(counts), tickets.ordinal(assigned.tickets))
        self.draws["ticket"][positions] = assigned.tickets
        self.draws["level"][positions] = assigned.levels
        self.draws["replay"][positions] = assigned.replays
        self.stops[lanes] = firsts + counts

    def take(self, lanes: np.ndarray, ordinals: np.ndarray) -> np.ndarray:
        return self.draws.take(self._positions(lanes, ordinals))

    def _positions(self, lanes: np.ndarray, ordinals: np.ndarray) -> np.ndarray:
        return lanes * self.depth + ordinals % self.depth

    def clear(self) -> None:
        self.stops.fill(0)


class Shown(NamedTuple):
    """The draws that a worker's latest `upcoming` showed, as a row for each lane."""

    firsts: np.ndarray  # each row's first ordinal
    draws: np.ndarray

    def check(self, lanes: np.ndarray, ordinals: np.ndarray, draws: np.ndarray) -> None:
        """Raise unless these draws were shown, since the caller has played the shown levels."""
        count = self.draws.shape[1]
        columns = ordinals - self.firsts[lanes]
        inside = (columns >= 0) & (columns < count)
        if inside.all():
            shown = self.draws[lanes, columns]
            same = (shown["ticket"] == draws["ticket"]) & (shown["level"] == draws["level"])
            if same.all():
                return
        elif count and (columns >= count).any() and self._is_same_round(draws):
            lane = lanes[columns >= count][0]
            raise InvalidArgumentError(
                f"lane {lane} has started more episodes than the {count} that upcoming() showed, "
                "so it cannot have played this level. Ask upcoming() for as many levels as a lane "
                "can finish in a rollout"
            )
        raise InvalidArgumentError(
            "the levels that upcoming() last showed are no longer the next ones: the round has "
            "ended since, or the run was steered or loaded. In each round, call upcoming(), play "
            "its levels, report and draw all those episodes, and only then call advance()"
        )

    def _is_same_round(self, draws: np.ndarray) -> bool:
        shown_round = tickets.round_bits(self.draws["ticket"][0, 0])
        return tickets.round_bits(draws["ticket"][0]) == shown_round


def expected_draws(last_round: np.ndarray) -> np.ndarray:
    """Return how many draws to fetch ahead for each lane, given how many it has just used.

    Any lane may be the next to have short episodes, and one more call costs as much as hundreds
    of unused draws.
    """
    lanes = len(last_round)
    most = last_round.max()
    if last_round.min() == most:  # the lanes keep in step
        return np.maximum(last_round, 1)
    median = np.partition(last_round, lanes // 2)[lanes // 2]
    generous = 3 * median // 2 + _SPARE_DRAWS // lanes
    return np.maximum(last_round, min(most, generous) + 1)


class Running:
    """Each lane's last draw and last report. The report tells a retry from a mistake."""

    def __init__(self, lanes: int) -> None:
        self.tickets = np.full(lanes, NOT_DRAWN)
        self.levels = np.zeros(lanes, np.int64)  # level ids
        self.replays = np.zeros(lanes, bool)
        self._reported = np.full(lanes, NOT_DRAWN)  # tickets
        self._returns = np.zeros(lanes)
        self._lengths = np.full(lanes, _NO_LENGTH)
        self._skipped: dict[int, int] = {}  # by lane, the unreported ticket before its last draw
        self._repeats = 0  # calls of `finish` in a row that repeated an outcome
        # For a single lane, memoryviews are faster than the arrays.
        self._draw_views = self.tickets.data, self.levels.data, self.replays.data
        self._report_views = self._reported.data, self._returns.data, self._lengths.data
        self._ticket_view = self.tickets.data
        self._reported_view = self._reported.data

    def set(self, lane: int, draw: Draw) -> None:
        """Note a lane's new draw."""
        last_tickets, level_ids, replays = self._draw_views
        if last_tickets[lane] != self._reported_view[lane]:
            self._skipped[lane] = last_tickets[lane]
        elif self._skipped:
            self._skipped.pop(lane, None)
        last_tickets[lane], level_ids[lane], replays[lane] = draw

    def resume(self, lane: int, draw: Draw) -> None:
        """Do as `set`, but do not count the lane's previous draw as skipped."""
        self.set(lane, draw)
        self._skipped.pop(lane, None)

    def get(self, lane: int) -> Draw:
        last_tickets, level_ids, replays = self._draw_views
        return last_tickets[lane], level_ids[lane], bool(replays[lane])

    def unfinished(self, lanes: Iterable[int]) -> list[Draw]:
        """Return each lane's last draw, with the ticket `NOT_DRAWN` if it has been reported."""
        draws = []
        for lane in lanes:
            if self._ticket_view[lane] == self._reported_view[lane]:
                draws.append((NOT_DRAWN, 0, False))
            else:
                draws.append(self.get(lane))
        return draws

    def end(self, lane: int, ticket: int, outcome: Outcome) -> bool:
        """Note a single report, and return whether it is of the lane's last draw."""
        is_last_draw = self._ticket_view[lane] == ticket
        if is_last_draw:
            reported, returns, lengths = self._report_views
            length, episode_return, _, _ = outcome
            lengths[lane] = length
            returns[lane] = episode_return  # type: ignore[call-overload]
            reported[lane] = ticket
        elif self._skipped.get(lane) == ticket:
            del self._skipped[lane]
        return is_last_draw

    def playing(self, lanes: np.ndarray) -> np.ndarray:
        """Return the given lanes whose last draw has been neither reported nor abandoned."""
        return lanes[self.tickets[lanes] != self._reported[lanes]]

    def begin(
        self, lanes: np.ndarray, new_tickets: np.ndarray, level_ids: np.ndarray, replays: np.ndarray
    ) -> None:
        """Note the new draws of many lanes."""
        self._forget_skipped(lanes)
        self.tickets[lanes] = new_tickets
        self.levels[lanes] = level_ids
        self.replays[lanes] = replays

    def _forget_skipped(self, lanes: Iterable[int]) -> None:
        if self._skipped:
            for lane in lanes:
                self._skipped.pop(lane, None)

    def load(self, lanes: Sequence[int], draws: np.ndarray) -> None:
        """Take back the draws that `unfinished` returned."""
        self.tickets[lanes] = draws["ticket"]
        self.levels[lanes] = draws["level"]
        self.replays[lanes] = draws["replay"]
        self._reported[lanes] = NOT_DRAWN
        self._lengths[lanes] = _NO_LENGTH
        self._forget_skipped(lanes)

    def check_unambiguous(self, lanes: np.ndarray) -> None:
        """Raise if a report by lane could be meant for the episode before a lane's last draw."""
        if not self._skipped:
            return
        ambiguous = self._skipped.keys() & lanes.tolist()
        if ambiguous:
            raise InvalidArgumentError(
                f"lane {min(ambiguous)} drew with next_level() before its last episode was "
                "reported, so a report by lane could mean either episode. Report before you draw, "
                "or use report()"
            )

    def finish(self, lanes: np.ndarray, outcomes: np.ndarray) -> list[str]:
        """Fill in the outcomes' tickets and level ids, and return warnings.

        Raises unless each outcome is the first of its episode, or is equal to the first.
        """
        warnings = []
        last_tickets = self.tickets[lanes]
        returns = outcomes["episode_return"].copy()
        lengths = outcomes["length"].astype(np.int64)
        already_reported = self._reported[lanes] == last_tickets
        if np.count_nonzero(already_reported):
            same = (self._returns[lanes] == returns) & (self._lengths[lanes] == lengths)
            contradicting = already_reported & ~same
            if contradicting.any():
                raise no_episode(lanes[contradicting][0])
            self._repeats += 1
            if self._repeats > 1:
                warnings.append(_REPEATED)
        else:
            self._repeats = 0
        self._returns[lanes] = returns
        self._lengths[lanes] = lengths
        self._reported[lanes] = last_tickets
        outcomes["ticket"] = last_tickets
        outcomes["level"] = self.levels[lanes]
        return warnings


def no_episode(lane: int) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"lane {lane} has no running episode. Call next_levels() for a lane before each of its "
        "episodes, even if upcoming() showed the level. After a resume, load the worker's state"
    )


class Outbox:
    """What a worker has yet to tell its run."""

    def __init__(self) -> None:
        self.started: set[int] = set()  # ids of started levels, of which the run may not know
        self.reserving: set[int] = set()  # lanes for which the run holds levels in reserve
        self._unsent = RecordBuffer(OUTCOME)
        self._rows: list[tuple[object, ...]] = []  # single reports, which follow `_unsent`

    @property
    def size(self) -> int:
        """The number of unsent outcomes."""
        return len(self._unsent) + len(self._rows)

    def add(self, ticket: int, level_id: int, outcome: Outcome, metrics: Sequence[float]) -> None:
        if metrics:
            dtype = with_metrics(OUTCOME, len(metrics))
            self.extend(np.array([(ticket, level_id, *outcome, metrics)], dtype))
        else:  # converting many rows to records at once is faster
            self._rows.append((ticket, level_id, *outcome))

    def extend(self, outcomes: np.ndarray) -> None:
        self._convert_rows()
        self._keep(outcomes)

    def _convert_rows(self) -> None:
        if self._rows:
            self._keep(np.array(self._rows, OUTCOME))
            self._rows = []

    def _keep(self, outcomes: np.ndarray) -> None:
        if outcomes.dtype != self._unsent.dtype:
            self._unsent.widen(metric_count(outcomes))
            outcomes = widened(outcomes, metric_count(self._unsent.records))
        self._unsent.extend(outcomes)

    def deliver(self, send: Callable[[Reports], None]) -> None:
        """Send all outcomes. If `send` fails, keep the outcomes that the run might take later."""
        self._convert_rows()
        batch_size = REPORTS_PER_CALL
        refusal = None
        while self._unsent:
            outcomes = self._unsent.records[:batch_size]
            try:
                send(Reports(outcomes))
            except FencedError:  # the run will never take a report of this worker again
                self._unsent.take()
                raise
            except InvalidArgumentError as error:
                if len(outcomes) > 1:  # bisect, so that the valid reports still count
                    batch_size = len(outcomes) // 2
                    continue
                refusal = error
                batch_size = REPORTS_PER_CALL
            self._unsent.drop(len(outcomes))
        if refusal is not None:
            raise refusal
