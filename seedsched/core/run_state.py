"""One run's state: draws levels, takes reports, applies them, and saves itself."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from seedsched.core import limits, registry, snapshot, tickets
from seedsched.core.budget import Budget
from seedsched.core.config import Curriculum
from seedsched.core.diagnostics import Diagnostics
from seedsched.core.distributions import checked_weights
from seedsched.core.environment import EnvironmentSpec
from seedsched.core.findings import Finding, texts
from seedsched.core.hashing import fingerprint
from seedsched.core.ledger import Ledger, Settled
from seedsched.core.level_checks import RunFacts, check_levels
from seedsched.core.level_ids import Catalog
from seedsched.core.levels import LevelSet
from seedsched.core.part import Part
from seedsched.core.registry import StrategyConfig
from seedsched.core.reports import PendingReports, Reports, to_bytes
from seedsched.core.size import array_bytes
from seedsched.core.statistics import Abandons, Statistics, sample_episodes
from seedsched.core.steering import Steering
from seedsched.core.strategies import (
    Batch,
    Conditions,
    Context,
    Draws,
    LevelHistory,
    Sampler,
    checked_draws,
    no_levels,
)
from seedsched.core.tickets import quantiles
from seedsched.errors import ConfigError, InvalidArgumentError, LimitError, SnapshotError
from seedsched.pickling import Discarded

_HISTORIES_KEPT = 8  # a state may be saved before a log has written its last rounds

# A live run ends the round by itself after this many reports, which bounds the ledger.
LIVE_ROUND = 4096

Builder = Callable[[StrategyConfig, Context], Sampler]

# The attributes that are saved and loaded as plain whole numbers.
_COUNTERS = ("round", "episodes", "live_reports", "draws_per_round", "steps")
_MOST_ROUNDS = 1 << 40  # `tickets.serial` must fit in an int64


LogPosition = Discarded  # stored pickles of a daemon's handles name it here


class Assigned(NamedTuple):
    """Levels that were drawn. The arrays have one entry for each draw."""

    round: int
    tickets: np.ndarray
    levels: np.ndarray  # level ids
    replays: np.ndarray
    reserved: bool = False  # whether the caller must later say which levels its lanes started


class Advanced(NamedTuple):
    """The summary of a round that has ended. A daemon stores it under the names of the fields."""

    round: int  # the run's current round
    outcomes: np.ndarray
    warnings: list[str]
    iteration: int = 0  # the ended round, counted from 1; or 0 if the run has forgotten it
    steps_before: int = 0
    steps: int = 0
    exact: bool = True  # if false, `steps` counts only the steps of the episodes that ended
    history: str = ""  # a hash of all episodes so far
    starved: bool = False  # whether the strategy lacked the scores or successes that it needs
    steered: bool = False  # whether pins, weights or the config changed during the round


class Progress(NamedTuple):
    """How far a run has got. Unlike its status, this takes no pass over the levels."""

    round: int = 0
    steps: int = 0
    histories: tuple[str, ...] = ()
    workers: int = 0
    lanes: int = 0


class RunState:
    """A run's state. Create it with `new` or `restore.load`, and change it in `Transactions`.

    An attribute that changes in place must be a `Part`: parts are copied, saved and loaded. A
    method that raises may leave the state half changed.
    """

    strategy: Sampler  # set by `start_strategy`

    def __init__(self, config: Curriculum, build: Builder, catalog: Catalog | None = None) -> None:
        catalog = catalog or Catalog(config.level_set(), config.seed, config.metrics)
        self.live = config.updates == "live"
        self._build = build
        self.custom_bytes = 0  # of a user's strategy's state, when it was last checked
        self.stands_in = False  # whether the strategy is missing, so that the run can only be read
        self.statistics = Statistics(len(catalog.ever))
        self.waiting = PendingReports(self.live)
        self.ledger = Ledger(config.ticket_rounds)
        self.abandons = Abandons()
        self.steering = Steering()
        self.budget = Budget(len(catalog.ever))
        self.diagnostics = Diagnostics()
        self.environments: tuple[str, ...] = ()  # each an `EnvironmentSpec`, as JSON
        self.steps = 0  # of all environments, when the last round ended
        # For each recent round, a hash of all episodes so far. A log finds its rows by this hash.
        self.histories: tuple[str, ...] = ()
        self.starved_rounds = 0  # in a row without what the strategy needs
        self.draws_per_round = 0
        self.open_lanes = 0  # of all its workers; only warnings depend on it
        self.round = 0
        self.episodes = 0
        self.revision = 0  # changes whenever a draw might
        self.live_reports = 0
        self.shares: np.ndarray | None = None  # the strategy's probabilities, once asked for
        self.adopt(config, catalog)
        self._steered = False

    def adopt(self, config: Curriculum, catalog: Catalog) -> None:
        """Set all that follows from the config, apart from the strategy."""
        self.config = config
        self.catalog = catalog
        self.levels = catalog.current
        self._steered = True
        self.custom = bool(config.strategy.custom_names())  # whether a user's code takes part
        self._why_slow = config.why_slow()
        self.learner_needs = config.strategy.learner_needs()
        old_metrics = self.statistics.metric_sums.shape[1]
        metrics = [i if i < old_metrics else -1 for i in range(len(config.metrics))]
        self.statistics = self.statistics.with_metrics(metrics)
        self.waiting.widen(len(metrics))
        pools = config.levels + catalog.ever.pools
        self._has_success_return = any(pool.success_return is not None for pool in pools)

    @classmethod
    def new(cls, config: Curriculum, build: Builder = StrategyConfig.build) -> RunState:
        config.check_playable()
        state = cls(config, build)
        state.diagnostics.watch_lanes(state.ledger, 0)
        state.start_strategy(None)
        if state.custom:
            state.check_strategy()
        return state

    def new_strategy(self, levels: LevelSet | None = None) -> Sampler:
        context = Context(levels or self.levels, self.config.seed, self.live)
        return self._build(self.config.strategy, context)

    def start_strategy(self, saved: dict[str, Any] | None) -> None:
        self.strategy = self.new_strategy()
        if saved is not None:
            self.strategy.set_conditions(self._conditions())
            self.strategy.load_state_dict(saved)

    def take_over(self, past: LevelHistory) -> None:
        """Build the config's strategy anew, and tell it what is already known of the levels."""
        self.strategy = self.new_strategy()
        self.custom_bytes = 0
        self._changed()
        self.strategy.inherit(past)
        self._changed()
        if past.previous is None:
            counts = self.diagnostics.counts
            counts.rounds_without_score = counts.rounds_without_success = 0
            if self.round:
                self.strategy.begin_round(self.round)

    def _parts(self) -> dict[str, Part]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Part)}

    def copy_without_strategy(self) -> RunState:
        """Return a copy to roll back to. It needs `start_strategy` before it can be used."""
        clone = copy.copy(self)
        vars(clone).pop("strategy", None)
        for name, part in self._parts().items():
            setattr(clone, name, part.copy())
        clone.shares = self.shares if self.custom else None  # a snapshot may store the shares
        return clone

    def check_strategy(self) -> None:
        """Raise unless the strategy, as it stands, can be drawn from, shown and saved."""
        self.assign(worker=0, lanes=np.array([0]), firsts=np.array([0]), counts=np.array([8]))
        self.starved_rounds = self.diagnostics.starved_rounds(self._signals())
        if not self.custom:
            return
        self._known_probabilities()
        name = self.config.strategy.name
        try:
            self.custom_bytes = snapshot.measure(self.strategy.state_dict())
        except SnapshotError as error:
            raise ConfigError(f"strategy {name!r} could not be saved: {error}") from None
        if self.custom_bytes + array_bytes(self.statistics) > limits.MAX_SNAPSHOT_BYTES:
            raise LimitError(
                f"strategy {name!r} could not be saved: its state of {self.custom_bytes:,} bytes "
                f"takes a snapshot past the limit of {limits.MAX_SNAPSHOT_BYTES:,}"
            )

    @property
    def pending(self) -> int:
        return 0 if self.live else len(self.waiting.outcomes)

    def retired(self) -> np.ndarray:
        """Return the ids of the levels that left the pools, but still count toward the budget."""
        return self.budget.retired(self.catalog)

    def steer(self, steering: Steering) -> None:
        self.steering = steering
        self._steered = True
        self.revision += 1

    def assign(
        self, worker: int, lanes: np.ndarray, firsts: np.ndarray, counts: np.ndarray
    ) -> Assigned:
        """Draw `counts[i]` levels for `lanes[i]`, from ordinal `firsts[i]` on. Changes nothing."""
        if counts.sum() > limits.MAX_DRAWS_PER_CALL:
            raise LimitError(f"one call may ask for at most {limits.MAX_DRAWS_PER_CALL:,} levels")
        too_many = firsts + counts > tickets.most_draws(lanes)
        if too_many.any():
            lane = lanes[too_many][0]
            raise LimitError(
                f"lane {lane} may draw at most {tickets.most_draws(lane):,} levels in one round; "
                "call run.advance()"
            )
        # From here on, arrays have an entry for each draw. `offsets` counts from 0 in each lane.
        offsets = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        lanes = np.repeat(lanes, counts)
        ordinals = np.repeat(firsts, counts) + offsets
        ranks = self.ledger.ranks(tickets.id_of_lane(worker, lanes))
        u = self._quantiles(worker, lanes, ranks, ordinals)
        turns = offsets if self.live else ordinals
        draws = Draws(u, worker, lanes, turns, ranks, len(self.ledger.lane_ids))
        name = self.config.strategy.name
        indices = checked_draws(self.strategy.draw(draws), draws, len(self.levels), name)
        replays = self.strategy.replays(draws)
        if self.steering:
            indices, steered = self.steering.redirect(draws, indices)
            if replays is not None:
                # robust_plr trains only on replays, and a level that the user chose is trained on.
                replays = replays | steered
        ids = self.catalog.ids(indices)
        if replays is None:
            replays = self.statistics.episodes[ids] > 0
        new_tickets = tickets.pack(self.round, worker, lanes, ordinals)
        return Assigned(self.round, new_tickets, ids, replays)

    def _quantiles(
        self, worker: int, lanes: np.ndarray, ranks: np.ndarray, ordinals: np.ndarray
    ) -> np.ndarray:
        """Return quantiles that are spread evenly over all the lanes that have reported.

        The lanes that have not reported are spread evenly within each worker.
        """
        key = f"{self.config.seed}/round {self.round}"
        first_worker = self.ledger.first_worker
        if first_worker is None:
            return quantiles(f"{key}/worker {worker}", lanes, ordinals)
        # The first worker's key, so that a lone worker draws the same before and after it reports.
        u = quantiles(f"{key}/worker {first_worker}", ranks, ordinals)
        if ranks.min(initial=0) < 0:
            new = ranks < 0
            u[new] = quantiles(f"{key}/new in {worker}", lanes[new], ordinals[new])
        return u

    def next_ordinals(self, worker: int, lanes: int) -> list[int]:
        """Return, for each lane, one past its highest reported ordinal in this round."""
        pending = self.waiting.reports()
        reported = np.concatenate(
            [
                pending.outcomes["ticket"],
                pending.fragments["ticket"],
                self.ledger.closed.in_order(),
                np.fromiter(self.ledger.fragments, np.int64),
            ]
        )
        reported = reported[
            (tickets.age(reported, self.round) == 0) & (tickets.worker(reported) == worker)
        ]
        reported = reported[tickets.lane(reported) < lanes]
        ordinals = np.zeros(lanes, np.int64)
        np.maximum.at(ordinals, tickets.lane(reported), tickets.ordinal(reported) + 1)
        return ordinals.tolist()

    def check(self, reports: Reports, reports_ahead: int = 0, check_tickets: bool = True) -> None:
        """Raise unless `accept` can take these reports, after taking `reports_ahead` others."""
        reports.check(len(self.catalog.ever), len(self.config.metrics))
        if check_tickets:
            for records in (reports.outcomes, reports.fragments):
                if len(records) and tickets.age(records["ticket"], self.round).max() > self.round:
                    raise InvalidArgumentError(
                        f"a ticket is from a later round than this run's ({self.round}): "
                        "it belongs to another run, or was drawn before the run was rolled back"
                    )
        fragments = self.ledger.fragment_count + len(self.waiting.fragments)
        outcomes = self.pending + len(self.waiting.probes)
        for waiting, new in ((outcomes, reports.outcomes), (fragments, reports.fragments)):
            if len(new) and waiting + reports_ahead + len(new) > limits.MAX_PENDING:
                raise LimitError(
                    f"at most {limits.MAX_PENDING:,} reports may be pending; "
                    "call run.advance() to fold them in"
                )

    def accept(self, reports: Reports) -> list[str]:
        """Take checked reports, and return warnings."""
        self.budget.count(reports.outcomes["level"])  # even if a report is too late to count
        if not self.live:
            self.waiting.add(reports)
            return texts(self.diagnostics.pile_up(self.pending, self.open_lanes))
        closed_before = len(self.ledger.closed)
        settled = self._fold(Reports(self.waiting.fitted(reports.outcomes), reports.fragments))
        self.waiting.log(settled.outcomes, settled.late_tickets, settled.late_scores)
        self.live_reports += len(self.ledger.closed) - closed_before  # a retry adds nothing
        if self.live_reports >= LIVE_ROUND:
            return self._next_round()
        return []

    def accept_probes(self, probes: np.ndarray) -> None:
        """Take checked outcomes that were not trained on. Their tickets mean nothing."""
        self.waiting.add_probes(probes)
        if self.live:
            no_outcomes = self.waiting.fitted(probes[:0])
            self._fold(Reports(no_outcomes))  # which also applies the waiting probes

    def advance(self, steps: int | None = None) -> Advanced:
        """End the round. If the `steps` so far are not given, add the lengths of its episodes."""
        pending = self.waiting.take_reports()
        outcomes = pending.outcomes if self.live else self._fold(pending).outcomes
        warnings = self._next_round()
        steered = self._steered
        self._steered = False
        steps_before = self.steps
        self.steps = steps_before + int(outcomes["length"].sum()) if steps is None else steps
        history = fingerprint(self.config.seed, self.round, self.histories[-1:], to_bytes(outcomes))
        self.histories = (*self.histories, history)[-_HISTORIES_KEPT:]
        return Advanced(
            self.round,
            outcomes,
            warnings,
            iteration=self.round,
            steps_before=steps_before,
            steps=self.steps,
            exact=steps is not None or not len(outcomes),
            history=history,
            starved=self.starved_rounds > 0,
            steered=steered,
        )

    def _fold(self, reports: Reports) -> Settled:
        """Apply these reports and the waiting probes to the statistics and to the strategy."""
        settled = self.ledger.settle(reports, self.round)
        probes = self.waiting.take_probes()
        outcomes = settled.outcomes
        if self._has_success_return:
            _judge_successes(outcomes, self.catalog)
            _judge_successes(probes, self.catalog)
        # The statistics go by level id, and leave out the probes.
        batch = Batch.of(
            outcomes,
            settled.late_levels,
            settled.late_scores,
            settled.abandoned,
            self.config.metrics,
        )
        self.abandons.update(batch)
        now = self.episodes + len(outcomes)
        sample_size = sample_episodes(now, len(self.levels.pools), self.config.strategy.name)
        self.statistics.update(batch, now, sample_size, self._probabilities_of(batch.played))
        if len(probes):
            self.statistics.count_probes(probes["level"])
        if len(probes) or self.catalog.renumbered:
            batch = _strategy_batch(settled, probes, self.catalog)
        self.episodes += len(outcomes)
        counts = self.diagnostics.counts
        counts.episodes += len(outcomes)
        counts.expired += settled.expired
        counts.conflicts += settled.conflicts
        counts.successes += int(np.count_nonzero(batch.successes >= 0))
        counts.scores += len(batch.scored)
        counts.fragments += settled.fragments
        # In a live run, the draws that share one distribution are those of one episode a lane.
        if len(outcomes):
            self.draws_per_round = len(self.ledger.lane_ids if self.live else outcomes)
        self._changed()
        self.strategy.update(batch)
        return settled

    def _probabilities_of(self, ids: np.ndarray) -> np.ndarray | None:
        if self.steering:
            return None
        indices = self.catalog.indices(ids)  # -1 for a retired level, which no mean counts
        return self.strategy.probabilities_of(indices.clip(0))

    def _next_round(self) -> list[str]:
        self.round += 1
        self.live_reports = 0
        self.ledger.expire(self.round)
        self.diagnostics.watch_lanes(self.ledger, self.round)
        self.diagnostics.count_round()
        needs = self._signals()  # those of the round that ends, since a new stage may begin
        self.starved_rounds = self.diagnostics.starved_rounds(needs)
        self._changed()
        self.strategy.begin_round(self.round)
        name = self.config.strategy.name
        return self.diagnostics.end_round(self.round, name, needs, len(self.levels), self._facts)

    def _signals(self) -> set[str]:
        """Return what the strategy needs reported: nothing, while `set_weights` overrides it."""
        return set() if self.steering.overrides else self.strategy.signals()

    def _conditions(self) -> Conditions:
        stuck = self.catalog.indices(self.abandons.stuck)
        if self.catalog.renumbered:
            stuck = np.sort(stuck[stuck >= 0])
        return Conditions(self.draws_per_round, stuck)

    def _changed(self) -> None:
        """Note that draws may now differ, and give the strategy the current conditions."""
        self.revision += 1
        self.shares = None
        self.strategy.set_conditions(self._conditions())

    def _known_probabilities(self) -> np.ndarray | None:
        if self.shares is None:
            shares = self.strategy.draw_probabilities()
            if self.custom and shares is not None:
                source = f"the distribution of strategy {self.config.strategy.name!r}"
                shares = checked_weights(shares, self.levels, source)
            self.shares = shares
        return self.shares

    def probabilities(self) -> np.ndarray:
        """Return each level's chance on a lane that is not pinned, by index."""
        if self.steering.overrides:
            return self.steering.probabilities(len(self.levels))
        shares = self._known_probabilities()
        if shares is None:
            raise ConfigError(
                f"strategy {self.config.strategy.name!r} must define weights() or distribution()"
            )
        return shares

    def _scores(self, ids: np.ndarray) -> np.ndarray:
        """Return the strategy's score for each level, or else the level's last reported score."""
        by_index = self.strategy.level_scores()
        reported = self.statistics.score[ids]
        if by_index is None:
            return reported
        indices = self.catalog.indices(ids)
        scores = np.asarray(by_index, float)[indices]
        return np.where(np.isnan(scores) | (indices < 0), reported, scores)

    def level_rows(self, ids: np.ndarray, with_probabilities: bool = True) -> np.ndarray:
        indices = self.catalog.indices(ids)
        shares = self.probabilities()[indices] if with_probabilities else np.nan
        return self.statistics.rows(ids, self._scores(ids), np.where(indices < 0, 0, shares))

    def listing(self, start: int, count: int, retired: bool) -> tuple[np.ndarray, int]:
        """Return the rows of a page of `run.levels()`, and how many rows all pages have."""
        current = len(self.levels)
        retired_ids = self.retired() if retired else no_levels()  # listed after the current levels
        total = current + len(retired_ids)
        page = np.arange(start, min(start + count, total))
        current_on_page = self.catalog.ids(page[page < current])
        retired_on_page = retired_ids[page[page >= current] - current]
        return self.level_rows(np.r_[current_on_page, retired_on_page]), total

    def _facts(self) -> RunFacts:
        ids = self.catalog.ids(np.arange(len(self.levels)))
        statistics = self.statistics
        # While the user steers, the strategy's own faults do not show in the draws.
        probabilities = None if self.steering else self._known_probabilities()
        # A strategy that gets no scores at all has a warning of its own.
        starved = "score" in self._signals() and not statistics.scored.any()
        unreported = int(np.count_nonzero(self.budget.started & (statistics.episodes == 0)))
        return RunFacts(
            config=self.config,
            round=self.round,
            levels=self.levels,
            statistics=statistics.taken(ids) if self.catalog.renumbered else statistics,
            probabilities=no_levels() if probabilities is None else probabilities,
            scores=self._scores(ids),
            stuck=self._conditions().stuck,
            why_uniform=None if starved or probabilities is None else self.strategy.why_uniform(),
            why_slow=self._why_slow,
            retired=len(self.retired()),
            drops_episodes=unreported > self.open_lanes,
        )

    def findings(self, however_new: bool = False) -> list[Finding]:
        """Return what is wrong now. Some problems must last a while, unless `however_new`."""
        facts = self._facts()
        findings = list(
            self.diagnostics.missing_signals(self.config.strategy.name, self._signals())
        )
        findings += self.diagnostics.pile_up(self.pending, self.open_lanes)
        findings += check_levels(facts) if however_new else self.diagnostics.lasting(facts)
        return findings

    def snapshot(self, reserved: np.ndarray | None = None) -> bytes:
        """Return the run as bytes. The `reserved` levels are stored as started."""
        return snapshot.encode(self.state_dict(reserved))

    def state_dict(self, reserved: np.ndarray | None = None) -> dict[str, Any]:
        """Return all that a snapshot holds. A new key needs a step in migrations/snapshots.py."""
        budget = self.budget.copy()
        if reserved is not None:
            budget.count(reserved)
        parts = self._parts() | {"budget": budget}
        config = self.config.to_dict()
        names_a_class = any(":" in name for name in registry.names_in(config["strategy"]))
        return {
            "config": config,
            "catalog": self.catalog.history(),
            **{key: getattr(self, key) for key in _COUNTERS},
            **{name: part.state_dict() for name, part in parts.items()},
            "strategy": snapshot.keeping_scalars(self.strategy.state_dict()),
            "environments": self.environments,
            "histories": self.histories,
            # So that the run can be shown where the strategy's class is not loaded.
            "probabilities": self.shares if names_a_class else None,
            "journal": [],  # commands that are still to be applied: see `restore.with_journal`
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Load all but the config, the catalog and the strategy into a new state."""
        for key in _COUNTERS:
            setattr(self, key, snapshot.like(saved[key], 0, key))
        if self.round >= _MOST_ROUNDS:
            raise ValueError("the round is out of range")
        for name, part in self._parts().items():
            part.load_state_dict(saved[name], self.catalog)
        self.diagnostics.watch_lanes(self.ledger, self.round)
        self.environments = checked_environments(saved["environments"])
        self.histories = tuple(snapshot.like(text, "", "history") for text in saved["histories"])


def _judge_successes(outcomes: np.ndarray, catalog: Catalog) -> None:
    """Set the successes that a pool's `success_return` decides."""
    indices = catalog.indices(outcomes["level"])
    thresholds = _success_returns(catalog.current, indices.clip(0))
    if catalog.renumbered:
        if_retired = _success_returns(catalog.ever, outcomes["level"])
        thresholds = np.where(indices < 0, if_retired, thresholds)
    reached = outcomes["episode_return"] >= thresholds
    outcomes["success"] = np.where(np.isnan(thresholds), outcomes["success"], reached)


def _success_returns(levels: LevelSet, indices: np.ndarray) -> np.ndarray:
    """Return the `success_return` of each level's pool; NaN where the pool has none."""
    by_pool = np.array([pool.success_return for pool in levels.pools], float)
    return by_pool[levels.pool_of(indices)]


def _strategy_batch(settled: Settled, probes: np.ndarray, catalog: Catalog) -> Batch:
    """Return the strategy's batch: by index, with the probes, and without retired levels."""
    outcomes = np.concatenate([probes, settled.outcomes])
    outcomes["level"] = catalog.indices(outcomes["level"])
    kept = outcomes["level"] >= 0
    late = catalog.indices(settled.late_levels)
    abandoned = catalog.indices(settled.abandoned)
    return Batch.of(
        outcomes[kept],
        late[late >= 0],
        settled.late_scores[late >= 0],
        abandoned[abandoned >= 0],
        catalog.metrics,
        probes=int(kept[: len(probes)].sum()),
    )


def checked_environments(descriptions: Sequence[str]) -> tuple[str, ...]:
    """Check the descriptions, and sort them, so that it does not matter which worker came first."""
    for text in descriptions:
        EnvironmentSpec.from_json(text)
    return tuple(sorted(set(descriptions))[: limits.MAX_ENVIRONMENTS])
