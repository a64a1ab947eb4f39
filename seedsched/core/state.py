"""One run's state: draws levels, takes reports, and folds them in."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from seedsched.core import health, limits, sequence, snapshot, tickets
from seedsched.core.abandons import Abandons
from seedsched.core.curriculum import Curriculum
from seedsched.core.distributions import checked_weights
from seedsched.core.ledger import Ledger, Settled
from seedsched.core.reports import FRAGMENT, OUTCOME, Reports, from_bytes, to_bytes
from seedsched.core.statistics import Statistics
from seedsched.core.strategies import StrategyConfig
from seedsched.core.strategies.inputs import Batch, Conditions, Context, Draws
from seedsched.core.strategies.sampler import Sampler, checked_draws
from seedsched.core.watch import Picture, Watch
from seedsched.errors import ConfigError, InvalidArgumentError, LimitError, SnapshotError

# A live run turns the round by itself after this many reports, which bounds the ledger.
LIVE_ROUND = 4096
# The most episodes of a live run that wait to be returned by `advance()`.
LIVE_LOG = 1 << 18
# The most that one report adds to a snapshot: itself, and its entries in the ledger.
_REPORT_BYTES = OUTCOME.itemsize + 56

Builder = Callable[[StrategyConfig, Context], Sampler]


class Assigned(NamedTuple):
    round: int
    tickets: np.ndarray
    levels: np.ndarray
    replays: np.ndarray


class Advanced(NamedTuple):
    round: int  # the one that now begins
    outcomes: np.ndarray  # of the one that ended
    warnings: list[str]


class RunState:
    """Make one with `new` or `load`, and change it only through `transaction.Keeper`.

    A method that raises may leave it half changed.
    """

    strategy: Sampler  # set by `start_strategy`

    def __init__(self, config: Curriculum, build: Builder) -> None:
        self.config = config
        self.levels = config.level_set()
        self.live = config.updates == "live"
        self.custom = bool(config.strategy.custom_names())  # whether a user's code takes part
        self._build = build
        self.custom_bytes = 0  # of such a strategy's state, when it was last checked
        self._level_bytes = config.state_size().saved
        self.statistics = Statistics(len(self.levels))
        self.ledger = Ledger(config.ticket_rounds)
        self.abandons = Abandons()
        self.health = health.Health()
        self.watch = Watch()
        self.starved_rounds = 0  # in a row without what the strategy needs
        self._draws_per_round = 0
        self.round = 0
        self.episodes = 0
        self.revision = 0  # changes whenever a draw might
        self._outcomes = bytearray()  # waiting for `advance()`; in a live run, already applied
        self._fragments = bytearray()
        self._live_reports = 0
        self._offset = (-1, 0)
        self._probabilities: np.ndarray | None = None
        thresholds = [pool.success_return for pool in config.levels]
        self._thresholds = np.array(thresholds, float) if set(thresholds) != {None} else None

    @classmethod
    def new(cls, config: Curriculum, build: Builder = StrategyConfig.build) -> RunState:
        state = cls(config, build)
        state.start_strategy(None)
        if state.custom:
            state.check_strategy()
        return state

    def start_strategy(self, saved: dict[str, Any] | None) -> None:
        context = Context(self.levels, self.config.seed, self.live)
        self.strategy = self._build(self.config.strategy, context)
        if saved is not None:
            self.strategy.set_conditions(Conditions(self._draws_per_round, self.abandons.stuck))
            self.strategy.load_state_dict(saved)

    def without_strategy(self) -> RunState:
        """An independent copy, which needs `start_strategy` before it can be used."""
        twin = copy.copy(self)
        vars(twin).pop("strategy", None)
        twin.ledger, twin.abandons = self.ledger.copy(), self.abandons.copy()
        for name in ("statistics", "health", "watch", "_outcomes", "_fragments"):
            setattr(twin, name, copy.deepcopy(getattr(self, name)))
        twin._probabilities = None
        return twin

    def check_strategy(self) -> None:
        """Raise unless the strategy, as it stands, can be drawn from, shown and saved."""
        self.assign(0, np.array([0]), np.array([0]), np.array([8]))
        self.starved_rounds = self.health.starved_rounds(self.strategy.signals())
        if not self.custom:
            return
        self._known_probabilities()
        name = self.config.strategy.name
        try:
            self.custom_bytes, _ = snapshot.measure(self.strategy.state_dict())
        except SnapshotError as error:
            raise ConfigError(f"strategy {name!r} could not be saved: {error}") from None
        if self._saved_bytes() > limits.MAX_SNAPSHOT_BYTES:
            raise LimitError(
                f"strategy {name!r} could not be saved: its state of {self.custom_bytes:,} bytes "
                f"takes a snapshot past the limit of {limits.MAX_SNAPSHOT_BYTES:,}"
            )

    def _saved_bytes(self) -> int:
        """The most that a snapshot's payload can take, now or after the next advance."""
        waiting = _REPORT_BYTES * (len(self._outcomes) // OUTCOME.itemsize) + len(self._fragments)
        kept = self.ledger.saved_bytes() + 16 * len(self.abandons)
        return self._level_bytes + self.custom_bytes + waiting + kept

    @property
    def pending(self) -> int:
        return 0 if self.live else len(self._outcomes) // OUTCOME.itemsize

    def assign(
        self, worker: int, lanes: np.ndarray, firsts: np.ndarray, counts: np.ndarray
    ) -> Assigned:
        """Draw `counts[i]` levels for `lanes[i]`, from ordinal `firsts[i]` on. Changes nothing."""
        if counts.sum() > limits.MAX_DRAWS_PER_CALL:
            raise LimitError(f"one call may ask for at most {limits.MAX_DRAWS_PER_CALL:,} levels")
        if (firsts + counts).max(initial=0) > limits.MAX_DRAWS_PER_LANE:
            raise LimitError(
                f"a lane may draw at most {limits.MAX_DRAWS_PER_LANE:,} levels in one round; "
                "call run.advance()"
            )
        turns = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        lanes, ordinals = np.repeat(lanes, counts), np.repeat(firsts, counts) + turns
        if self._offset[0] != self.round:
            self._offset = (self.round, sequence.derive(self.config.seed, "round", self.round))
        u = sequence.points(self._offset[1], worker, lanes, ordinals)
        draws = Draws(u, worker, lanes, turns if self.live else ordinals)
        name = self.config.strategy.name
        levels = checked_draws(self.strategy.draw(draws), draws, len(self.levels), name)
        replays = self.strategy.replays(draws)
        if replays is None:
            replays = self.statistics.episodes[levels] > 0
        return Assigned(
            self.round, tickets.pack(self.round, worker, lanes, ordinals), levels, replays
        )

    def next_ordinals(self, worker: int, lanes: int) -> list[int]:
        """For each lane, one past the highest ordinal of this round that was reported on."""
        held = self._held()
        known = np.concatenate(
            [
                held.outcomes["ticket"],
                held.fragments["ticket"],
                self.ledger.closed,
                np.fromiter(self.ledger.fragments, np.int64),
            ]
        )
        low = tickets.pack(self.round, worker, 0, 0)
        known = known[(known >= low) & (known - low < lanes << tickets.ORDINAL_BITS)]
        ordinals = np.zeros(lanes, np.int64)
        np.maximum.at(ordinals, tickets.lane(known), tickets.ordinal(known) + 1)
        return ordinals.tolist()

    def check(self, reports: Reports, ahead: int = 0) -> None:
        """Raise unless `accept` can take these reports, once it has taken `ahead` others."""
        reports.check(len(self.levels))
        for records in (reports.outcomes, reports.fragments):
            if len(records) and tickets.age(records["ticket"], self.round).max() > self.round:
                raise InvalidArgumentError(
                    f"a ticket is from a later round than this run's ({self.round}): "
                    "it belongs to another run, or was drawn before the run was rolled back"
                )
        fragments = self.ledger.fragment_count + len(self._fragments) // FRAGMENT.itemsize
        for waiting, new in ((self.pending, reports.outcomes), (fragments, reports.fragments)):
            if len(new) and waiting + ahead + len(new) > limits.MAX_PENDING:
                raise LimitError(
                    f"at most {limits.MAX_PENDING:,} reports may be pending; "
                    "call run.advance() to fold them in"
                )
        if self._saved_bytes() + (ahead + len(reports)) * _REPORT_BYTES > limits.MAX_SNAPSHOT_BYTES:
            raise LimitError(
                "with these reports the run could not be saved: a snapshot holds at most "
                f"{limits.MAX_SNAPSHOT_BYTES:,} bytes. Call run.advance() more often"
            )

    def accept(self, reports: Reports) -> list[str]:
        """Take checked reports, and return warnings."""
        if not self.live:
            self._outcomes += reports.outcomes.tobytes()
            self._fragments += reports.fragments.tobytes()
            return self.health.piled_up(self.pending)
        closed = len(self.ledger.closed)
        settled = self._fold(reports)
        self._outcomes += settled.outcomes.tobytes()
        del self._outcomes[: -LIVE_LOG * OUTCOME.itemsize]
        if len(settled.late_tickets) and self._outcomes:
            log = np.frombuffer(self._outcomes, OUTCOME)
            rows = np.flatnonzero(np.isin(log["ticket"], settled.late_tickets))
            places = np.searchsorted(settled.late_tickets, log["ticket"][rows])
            log["score"][rows] = settled.late_scores[places]
        self._live_reports += len(self.ledger.closed) - closed  # a retry adds nothing
        return self._next_round() if self._live_reports >= LIVE_ROUND else []

    def advance(self) -> Advanced:
        held = self._held()
        outcomes = held.outcomes if self.live else self._fold(held).outcomes
        self._outcomes, self._fragments = bytearray(), bytearray()
        warnings = self._next_round()
        return Advanced(self.round, outcomes, warnings)

    def _held(self) -> Reports:
        return Reports(
            np.frombuffer(bytes(self._outcomes), OUTCOME),
            np.frombuffer(bytes(self._fragments), FRAGMENT),
        )

    def _fold(self, reports: Reports) -> Settled:
        settled = self.ledger.settle(reports, self.round)
        outcomes = settled.outcomes
        if self._thresholds is not None:
            bar = self._thresholds[self.levels.pool_of(outcomes["level"])]
            reached = outcomes["episode_return"] >= bar
            outcomes["success"] = np.where(np.isnan(bar), outcomes["success"], reached)
        batch = Batch.of(outcomes, settled.late_levels, settled.late_scores, settled.abandoned)
        self.abandons.update(batch)
        self.statistics.update(batch)
        self.episodes += len(outcomes)
        self.health.episodes += len(outcomes)
        self.health.expired += settled.expired
        self.health.conflicts += settled.conflicts
        self.health.successes += int(np.count_nonzero(batch.successes >= 0))
        self.health.scores += len(batch.scored)
        self.health.fragments += settled.fragments
        # In a live run, the draws that share one distribution are those of one episode a lane.
        if len(outcomes):
            self._draws_per_round = len(self.ledger.latest if self.live else outcomes)
        self._changed()
        self.strategy.update(batch)
        return settled

    def _next_round(self) -> list[str]:
        self.round += 1
        self._live_reports = 0
        self.ledger.expire(self.round)
        episodes, signals = self.health.episodes, self.strategy.signals()
        warnings = self.health.end_round(self.config.strategy.name, signals)
        self.starved_rounds = self.health.starved_rounds(signals)
        self._changed()
        self.strategy.begin_round(self.round)
        return warnings + self.watch.end_round(
            self.round, episodes, len(self.levels), self._picture
        )

    def _changed(self) -> None:
        self.revision += 1
        self._probabilities = None
        self.strategy.set_conditions(Conditions(self._draws_per_round, self.abandons.stuck))

    def _known_probabilities(self) -> np.ndarray | None:
        if self._probabilities is None:
            found = self.strategy.draw_probabilities()
            if self.custom and found is not None:
                source = f"the distribution of strategy {self.config.strategy.name!r}"
                found = checked_weights(found, self.levels, source)
            self._probabilities = found
        return self._probabilities

    def probabilities(self) -> np.ndarray:
        found = self._known_probabilities()
        if found is None:
            raise ConfigError(
                f"strategy {self.config.strategy.name!r} must define weights() or distribution()"
            )
        return found

    def _scores(self, levels: np.ndarray | slice) -> np.ndarray:
        own, last = self.strategy.level_scores(), self.statistics.score[levels]
        if own is None:
            return last
        own = np.asarray(own, float)[levels]
        return np.where(np.isnan(own), last, own)

    def level_rows(self, levels: np.ndarray) -> np.ndarray:
        return self.statistics.rows(levels, self._scores(levels), self.probabilities()[levels])

    def _picture(self) -> Picture | None:
        probabilities = self._known_probabilities()
        if probabilities is None:
            return None
        # A strategy that gets no scores at all has a warning of its own.
        starved = "score" in self.strategy.signals() and not self.statistics.scored.any()
        return Picture(
            self.config.strategy.name,
            self.round,
            self.levels,
            self.statistics,
            probabilities,
            self._scores(slice(None)),
            self.abandons.stuck,
            None if starved else self.strategy.why_uniform(),
        )

    def warnings(self) -> list[str]:
        """Those that hold now."""
        return [
            *self.health.starved(self.config.strategy.name, self.strategy.signals()),
            *self.health.piled_up(self.pending),
            *self.watch.standing(self._picture()),
        ]

    def snapshot(self) -> bytes:
        held = self._held()
        outcomes, fragments = held.outcomes, held.fragments
        if not self.live:  # equal states give equal bytes, whatever arrived first or twice
            outcomes = outcomes[np.unique(outcomes["ticket"], return_index=True)[1]]
            keys = fragments[["ticket", "first_step"]]
            fragments = fragments[np.unique(keys, return_index=True)[1]]
        return snapshot.encode(
            {
                "config": self.config.to_dict(),
                "round": self.round,
                "episodes": self.episodes,
                "live_reports": self._live_reports,
                "draws_per_round": self._draws_per_round,
                "outcomes": to_bytes(outcomes),
                "fragments": to_bytes(fragments),
                "health": dataclasses.asdict(self.health),
                "ledger": self.ledger.state_dict(),
                "statistics": self.statistics.state_dict(),
                "strategy": snapshot.keeping_scalars(self.strategy.state_dict()),
                **({"abandons": self.abandons.to_array()} if self.abandons else {}),
            }
        )

    @classmethod
    def load(cls, config: Curriculum, tree: dict[str, Any], build: Builder) -> RunState:
        """All of a decoded snapshot but the strategy's state, which `start_strategy` takes."""
        state = cls(config, build)
        state._load(tree)
        return state

    def _load(self, tree: dict[str, Any]) -> None:
        self.round, self.episodes, self._live_reports, self._draws_per_round = (
            snapshot.like(tree[key], 0, key)
            for key in ("round", "episodes", "live_reports", "draws_per_round")
        )
        if self.round >= 1 << 40:
            raise ValueError("the round is out of range")
        held = Reports(
            from_bytes(tree["outcomes"], OUTCOME), from_bytes(tree["fragments"], FRAGMENT)
        )
        held.check(len(self.levels))
        self._outcomes += held.outcomes.tobytes()
        self._fragments += held.fragments.tobytes()
        self.health = health.Health(
            **{k: snapshot.like(v, 0, k) for k, v in tree["health"].items()}
        )
        self.ledger.load_state_dict(tree["ledger"], len(self.levels))
        self.statistics.load_state_dict(tree["statistics"])
        if "abandons" in tree:
            self.abandons.load(tree["abandons"], len(self.levels))
