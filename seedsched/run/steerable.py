"""The methods of `Run` by which a user's own code steers it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from seedsched.config.curriculum import ConfigLike, given_keys
from seedsched.core import games, limits
from seedsched.core.catalog import Catalog
from seedsched.core.distributions import checked_weights
from seedsched.core.level import Level
from seedsched.core.levels import LevelSet
from seedsched.core.reports import OUTCOME, widened
from seedsched.core.steering import ALL_LANES
from seedsched.core.steering_commands import Pin, Probe, Reconfigure, SetWeights, Steer
from seedsched.errors import ConfigError, InvalidArgumentError, suggest
from seedsched.run import arguments, outcomes
from seedsched.run.link import Link, warn
from seedsched.run.worker import flush_workers, in_rollout

LevelLike = Level | int | str  # a bare seed, or a task's name
_IN_ROLLOUT = (
    "the run was steered while a rollout was open, so levels that were fetched ahead may still be "
    "played. Leave every `with worker.rollout()` block first"
)


class Steerable:
    """Each change holds from the next draw, and goes into snapshots and checkpoints."""

    _link: Link

    def pin(
        self, worker: int, levels: Iterable[LevelLike] | LevelLike | None, lane: int | None = None
    ) -> None:
        """Have a worker, or one of its lanes, play only these levels, each equally often.

            run.pin(worker=2, levels=[17])

        Running episodes go on. The strategy still learns from what pinned lanes play.

        Args:
            worker: Its number. It need not be open yet.
            levels: `Level`s, bare seeds or names of tasks. None lifts the pin; for a whole worker,
                those of its lanes too.
            lane: Only this lane. Its pin wins over its worker's, and both win over `set_weights`.

        Raises:
            InvalidArgumentError: A level is outside the pools, or a bare seed is in several games.
        """
        worker = arguments.whole("worker", worker, 0, limits.MAX_WORKERS - 1)
        place = (
            ALL_LANES if lane is None else arguments.whole("lane", lane, 0, limits.MAX_LANES - 1)
        )
        if isinstance(levels, Mapping):
            raise InvalidArgumentError("pinned levels are equally likely; for weights, set_weights")
        single = isinstance(levels, str) or not isinstance(levels, Iterable)
        listed: Any = [] if levels is None else [levels] if single else levels
        numbers = _numbers(self._link.synced(), listed)
        if levels is not None and not len(numbers):
            raise InvalidArgumentError(
                "levels is empty; give at least one, or None to lift the pin"
            )
        self._steer(Pin(worker, place, numbers))

    def set_weights(self, weights: Mapping[Any, float] | ArrayLike | None) -> None:
        """Draw levels in proportion to these weights, in place of the strategy's.

            run.set_weights({17: 3.0, 40: 1.0})

        The strategy goes on learning, and takes over again after `set_weights(None)`.

        Args:
            weights: By `Level`, bare seed or task name, where a level that is left out gets 0. Or
                an array in the order of `run.levels()`.

        Raises:
            InvalidArgumentError: A level is outside the pools, a weight is negative or not finite,
                or all are 0.
        """
        catalog = self._link.synced()
        if weights is None:
            numbers, values = np.empty(0, np.int64), np.empty(0)
        elif isinstance(weights, Mapping):
            numbers = _numbers(catalog, weights)
            values = np.array([arguments.finite("a weight", x) for x in weights.values()])
        else:
            values = _by_place(weights, catalog.current)
            numbers, values = catalog.numbers(np.flatnonzero(values)), values[values > 0]
        if weights is not None and not values.any():
            raise InvalidArgumentError("give some level a weight above 0, or pass None")
        self._steer(SetWeights(numbers, values))

    def reconfigure(self, config: ConfigLike) -> None:
        """Change the strategy, its options or the pools, and keep what the run has learned.

            run.reconfigure({"strategy": "frontier"})

        Levels that stay keep their statistics, and episodes in flight still count. A level that
        leaves is *retired*: if it was trained on, it counts toward the budget for good.

        Args:
            config: A `Config`, a mapping of its keys, or a file. Keys that it leaves out keep their
                values, so the budget rises only if you say so. `seed`, `updates` and
                `ticket_rounds` cannot change, and `metrics` can only grow.

        Raises:
            ConfigError: The result is not valid, is over the budget, or retires all of a pin.
        """
        changes = given_keys(config, must_import=self._link.in_process)
        flush_workers(self._link)  # so that they give up the levels that they fetched ahead
        self._steer(Reconfigure(changes))
        self._link.synced()

    def report_probe(
        self,
        level: LevelLike,
        episode_return: float,
        length: int,
        score: float | None = None,
        success: bool | None = None,
        metrics: Mapping[str, float] | None = None,
    ) -> None:
        """Tell the strategy of an episode that was played only to measure, and not trained on.

        It applies with the round's other reports. It counts in no episode total, mean, coverage or
        budget. The arguments are those of `Worker.report`, but for `level`, which must be in the
        pools. `plr` takes only a probe's `score`.
        """
        self.report_probes([(level, episode_return, length, score, success, metrics)])

    def report_probes(self, probes: Iterable[tuple[Any, ...]]) -> None:
        """`report_probe` for many at once. Each tuple has its arguments, in order."""
        catalog = self._link.synced()
        given: list[Any] = [(*probe, None, None, None)[:6] for probe in probes]
        rows = [
            (0, number, *outcomes.checked(*probe[1:5]))
            for number, probe in zip(_numbers(catalog, [p[0] for p in given]), given, strict=True)
        ]
        records = widened(np.array(rows, OUTCOME), len(catalog.metrics))
        for row, (*_, metrics) in enumerate(given):
            values = outcomes.checked_metrics(metrics or {}, catalog.metrics)
            if not all(map(math.isnan, values)):
                records["metrics"][row] = values
        if rows:
            warn(self._link.name, self._link.steer(Probe(records)))

    def _steer(self, command: Steer) -> None:
        warnings = self._link.steer(command)
        early = in_rollout(self._link) and not self._link.live
        warn(self._link.name, [*warnings, *([_IN_ROLLOUT] if early else [])])


def _by_place(weights: Any, levels: LevelSet) -> np.ndarray:
    weights = weights.detach().cpu() if hasattr(weights, "detach") else weights
    try:
        return checked_weights(weights, levels, "set_weights")
    except ConfigError as error:
        message = str(error).replace("must return", "takes").replace("but gave", "but got")
        raise InvalidArgumentError(message) from None


def _numbers(catalog: Catalog, levels: Iterable[object]) -> np.ndarray:
    return catalog.numbers(np.array([_place(catalog.current, x) for x in levels], np.int64))


def _place(levels: LevelSet, given: Any) -> int:
    given = getattr(given, "level", given)  # a row, or an assignment
    if isinstance(given, str):
        if given not in levels.task_indices:
            hint = suggest(given, levels.task_indices) if levels.has_tasks else "it has no tasks"
            raise InvalidArgumentError(f"the run's pools have no task named {given!r:.100}; {hint}")
        return levels.task_indices[given]
    if not isinstance(given, Level):
        candidates = [Level(*game, arguments.start_level(given)) for game in levels.games]
    elif given.name is None:
        game = games.resolve(given.env_name, given.distribution_mode)
        candidates = [Level(*game, given.start_level)]
    else:
        candidates = [given]
    found = [index for index in map(levels.index_of, candidates) if index >= 0]
    if not found:
        hint = "; name a task by its name" if levels.has_tasks else ""
        raise InvalidArgumentError(f"level {given} is outside the run's pools{hint}")
    if len(found) > 1:
        raise InvalidArgumentError(
            f"seed {given} is ambiguous: it is {levels[found[0]]} and {levels[found[1]]}. "
            "Pass a seedsched.Level"
        )
    return found[0]
