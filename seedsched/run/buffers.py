"""What a worker holds between calls to its run: draws ahead, running episodes and reports."""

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
_NO_LENGTH = -2
_REPEATED = (
    "report_lanes() keeps repeating the outcomes of episodes that have ended, which count once. "
    "Call next_levels() for a lane before each of its episodes"
)
Draw = tuple[int, int, bool]
DRAW = np.dtype([("ticket", np.int64), ("level", np.int32), ("replay", bool)], align=True)


class Prefetched:
    """The draws that were fetched ahead: for each lane, a ring that is indexed by ordinal."""

    def __init__(self, lanes: int, depth: int = 0) -> None:
        self.depth = max(depth, MAX_DRAWS_PER_CALL // max(128, lanes))
        self.draws = np.empty(lanes * self.depth, DRAW)
        self.stops = np.zeros(lanes, np.int64)  # for each lane, the first ordinal that it lacks

    def add(self, got: Assigned, lanes: np.ndarray, firsts: np.ndarray, counts: np.ndarray) -> None:
        """Keep the answer to a request for these draws."""
        places = self._places(lanes.repeat(counts), tickets.ordinal(got.tickets))
        self.draws["ticket"][places] = got.tickets
        self.draws["level"][places] = got.levels
        self.draws["replay"][places] = got.replays
        self.stops[lanes] = firsts + counts

    def take(self, lanes: np.ndarray, ordinals: np.ndarray) -> np.ndarray:
        return self.draws.take(self._places(lanes, ordinals))

    def _places(self, lanes: np.ndarray, ordinals: np.ndarray) -> np.ndarray:
        return lanes * self.depth + ordinals % self.depth

    def clear(self) -> None:
        self.stops.fill(0)


class Shown(NamedTuple):
    """The draws that a worker's latest `upcoming` showed, as a row for each lane."""

    firsts: np.ndarray  # each row's first ordinal
    draws: np.ndarray

    def check(self, lanes: np.ndarray, ordinals: np.ndarray, draws: np.ndarray) -> None:
        """Raise unless these draws were shown. The caller has played what was."""
        count = self.draws.shape[1]
        turns = ordinals - self.firsts[lanes]
        inside = (turns >= 0) & (turns < count)
        if inside.all():
            shown = self.draws[lanes, turns]
            if ((shown["ticket"] == draws["ticket"]) & (shown["level"] == draws["level"])).all():
                return
        elif count and (turns >= count).any() and self._is_of_round(draws):
            raise InvalidArgumentError(
                f"lane {lanes[turns >= count][0]} has started more episodes than the {count} that "
                "upcoming() showed, so it cannot have played this level. Ask for as many as a lane "
                "can finish in a rollout"
            )
        raise InvalidArgumentError(
            "the levels that upcoming() last showed are no longer the next ones: the round has "
            "ended since, or the run was steered or loaded. In each round, call upcoming(), play "
            "its levels, report and draw all those episodes, and only then call advance()"
        )

    def _is_of_round(self, draws: np.ndarray) -> bool:
        return tickets.round_bits(draws["ticket"][0]) == tickets.round_bits(
            self.draws["ticket"][0, 0]
        )


def expected_draws(last_round: np.ndarray) -> np.ndarray:
    """Return how many draws to fetch ahead for each lane, given how many it has just used.

    Any lane may be the next to have short episodes, and one more call costs as much as hundreds
    of unused draws.
    """
    lanes, most = len(last_round), last_round.max()
    if last_round.min() == most:  # they keep in step
        return np.maximum(last_round, 1)
    median = np.partition(last_round, lanes // 2)[lanes // 2]
    return np.maximum(last_round, min(most, 3 * median // 2 + 512 // lanes) + 1)


class Running:
    """Each lane's last draw, and its last report, which tells a retry from a mistake."""

    def __init__(self, lanes: int) -> None:
        self.tickets, self.levels = np.full(lanes, NOT_DRAWN), np.zeros(lanes, np.int64)
        self.replays = np.zeros(lanes, bool)
        self._reported = np.full(lanes, NOT_DRAWN)
        self._returns, self._lengths = np.zeros(lanes), np.full(lanes, _NO_LENGTH)
        self._skipped: dict[int, int] = {}  # by lane, the unreported ticket before its last draw
        self._repeats = 0
        # For one lane, these are faster than the arrays.
        self._draws = self.tickets.data, self.levels.data, self.replays.data
        self._reports = self._reported.data, self._returns.data, self._lengths.data

    def set(self, lane: int, draw: Draw) -> None:
        drawn, levels, replays = self._draws
        if drawn[lane] != self._reports[0][lane]:
            self._skipped[lane] = drawn[lane]
        elif self._skipped:
            self._skipped.pop(lane, None)
        drawn[lane], levels[lane], replays[lane] = draw

    def resume(self, lane: int, draw: Draw) -> None:
        self.set(lane, draw)
        self._skipped.pop(lane, None)

    def get(self, lane: int) -> Draw:
        drawn, levels, replays = self._draws
        return drawn[lane], levels[lane], bool(replays[lane])

    def unfinished(self, lanes: Iterable[int]) -> list[Draw]:
        """Return each lane's draw, with no ticket if it has been reported."""
        reported = self._reports[0]
        draws = ((self.get(lane), reported[lane]) for lane in lanes)
        return [(NOT_DRAWN, 0, False) if draw[0] == last else draw for draw, last in draws]

    def end(self, lane: int, ticket: int, outcome: Outcome) -> bool:
        """Note a single report, and return whether it is of the lane's last draw."""
        if is_last := self._draws[0][lane] == ticket:
            reported, returns, lengths = self._reports
            reported[lane], lengths[lane], returns[lane] = ticket, outcome[0], outcome[1]  # type: ignore[call-overload]
        elif self._skipped.get(lane) == ticket:
            del self._skipped[lane]
        return is_last

    def among(self, lanes: np.ndarray) -> np.ndarray:
        """Return those of these lanes whose last draw has been neither reported nor abandoned."""
        return lanes[self.tickets[lanes] != self._reported[lanes]]

    def begin(
        self, lanes: np.ndarray, drawn: np.ndarray, levels: np.ndarray, replays: np.ndarray
    ) -> None:
        self._forget_skipped(lanes)
        self.tickets[lanes], self.levels[lanes], self.replays[lanes] = drawn, levels, replays

    def _forget_skipped(self, lanes: Iterable[int]) -> None:
        if self._skipped:
            for lane in lanes:
                self._skipped.pop(lane, None)

    def load(self, lanes: Sequence[int], draws: np.ndarray) -> None:
        self.tickets[lanes], self.levels[lanes] = draws["ticket"], draws["level"]
        self.replays[lanes] = draws["replay"]
        self._reported[lanes], self._lengths[lanes] = NOT_DRAWN, _NO_LENGTH
        self._forget_skipped(lanes)

    def check_single(self, lanes: np.ndarray) -> None:
        """Raise if a report by lane could be meant for the episode before a lane's last draw."""
        if self._skipped and (unclear := self._skipped.keys() & lanes.tolist()):
            raise InvalidArgumentError(
                f"lane {min(unclear)} drew with next_level() before its last episode was reported, "
                "so a report by lane could mean either. Report before you draw, or use report()"
            )

    def finish(self, lanes: np.ndarray, outcomes: np.ndarray) -> list[str]:
        """Fill in the outcomes' tickets and levels, and return warnings.

        Raises unless each is its episode's first outcome, or repeats that.
        """
        warnings = []
        drawn, returns = self.tickets[lanes], outcomes["episode_return"].copy()
        lengths = outcomes["length"].astype(np.int64)
        if np.count_nonzero(again := self._reported[lanes] == drawn):
            same = (self._returns[lanes] == returns) & (self._lengths[lanes] == lengths)
            if (wrong := again & ~same).any():
                raise no_episode(lanes[wrong][0])
            self._repeats += 1
            if self._repeats > 1:
                warnings.append(_REPEATED)
        else:
            self._repeats = 0
        self._reported[lanes], self._returns[lanes], self._lengths[lanes] = drawn, returns, lengths
        outcomes["ticket"], outcomes["level"] = drawn, self.levels[lanes]
        return warnings


def no_episode(lane: int) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"lane {lane} has no running episode. Call next_levels() for a lane before each of its "
        "episodes, those that upcoming() showed too. After a resume, load the worker's state"
    )


class Outbox:
    """What a worker has yet to tell its run."""

    def __init__(self) -> None:
        self.started: set[int] = set()  # levels that were started, of which the run may not know
        self.reserving: set[int] = set()  # lanes for which the run holds levels in reserve
        self._unsent = RecordBuffer(OUTCOME)
        self._rows: list[tuple[object, ...]] = []  # later ones; converted together

    @property
    def size(self) -> int:
        """The number of unsent outcomes."""
        return len(self._unsent) + len(self._rows)

    def add(self, ticket: int, level: int, outcome: Outcome, metrics: Sequence[float]) -> None:
        if metrics:
            dtype = with_metrics(OUTCOME, len(metrics))
            self.extend(np.array([(ticket, level, *outcome, metrics)], dtype))
        else:
            self._rows.append((ticket, level, *outcome))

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
        """Send all outcomes. If `send` fails, those stay that might be taken later."""
        self._convert_rows()
        size, refusal = REPORTS_PER_CALL, None
        while self._unsent:
            outcomes = self._unsent.records[:size]
            try:
                send(Reports(outcomes))
            except FencedError:
                self._unsent.take()
                raise
            except InvalidArgumentError as error:
                if len(outcomes) > 1:  # narrow it down, so that the valid reports still count
                    size = len(outcomes) // 2
                    continue
                refusal, size = error, REPORTS_PER_CALL
            self._unsent.drop(len(outcomes))
        if refusal is not None:
            raise refusal
