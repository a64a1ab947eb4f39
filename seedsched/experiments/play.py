"""The one evaluation loop, behind `evaluate`, `replay` and every trainer's own evaluations."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from seedsched.core.levels import Level, one_of_each_game
from seedsched.core.reports import UNKNOWN
from seedsched.envs.engines.protocol import Engine
from seedsched.envs.recipe import Recipe
from seedsched.experiments.player import ROWS, Player, Seat, Sight
from seedsched.experiments.results import Played
from seedsched.repro import generators

Watch = Callable[[np.ndarray | None], None]


def play(
    player: Player,
    recipe: Recipe,
    levels: Mapping[int, Level],
    num_envs: int = ROWS,
    watch: Watch | None = None,
) -> list[Played]:
    """Play each numbered level to its end. `watch` is given a picture of every step."""
    lanes = min(num_envs, ROWS, len(levels))
    if not lanes:
        return []
    recipe = dataclasses.replace(recipe, render_mode="rgb_array" if watch else None, isolated=True)
    with (
        generators.preserved(),
        player.playing(),
        contextlib.closing(recipe.engine(one_of_each_game(levels.values()), lanes)) as engine,
    ):
        played = _Table(player, engine, lanes, levels, watch).play()
        return sorted(played, key=lambda episode: episode.number)


class _Table:
    """Seats the episodes on an engine's lanes, and steps them together."""

    def __init__(
        self,
        player: Player,
        engine: Engine,
        lanes: int,
        levels: Mapping[int, Level],
        watch: Watch | None,
    ) -> None:
        self.player, self.engine, self.levels, self.watch = player, engine, levels, watch
        self.lanes = lanes
        self.queues = [deque(n for n in levels if n % ROWS == row) for row in range(ROWS)]
        self.seats: dict[int, Seat] = {}  # by lane
        self.actions: list[Any] = [None] * lanes
        self.returns, self.lengths = [0.0] * lanes, [0] * lanes

    def play(self) -> Iterator[Played]:
        while self._seat():
            actions = self.player.act(list(self.seats.values()))
            for lane, action in zip(self.seats, actions, strict=True):
                self.actions[lane] = action
            yield from self._step()

    def _seat(self) -> bool:
        """Start episodes on idle lanes, in rows that are free. False when all were played."""
        if len(self.seats) < self.lanes:
            taken = {seat.row for seat in self.seats.values()}
            queues = [queue for row, queue in enumerate(self.queues) if queue and row not in taken]
            idle = [lane for lane in range(self.lanes) if lane not in self.seats]
            for lane, queue in zip(idle, queues, strict=False):
                seat = self.seats[lane] = Seat(queue.popleft(), lane)
                self.returns[lane], self.lengths[lane] = 0.0, 0
                info = self.engine.start(lane, self.levels[seat.number])
                self.player.begin(seat, Sight(self._look(lane), info | self._facts(seat)))
        return bool(self.seats)

    def _look(self, lane: int) -> Any:
        if self.watch:
            self.watch(self.engine.render(lane))
        return self.engine.observe_lane(lane)

    def _facts(self, seat: Seat) -> dict[str, str | int | None]:
        level = self.levels[seat.number]
        keys = ("env_name", "distribution_mode", "start_level")
        return {key: getattr(level, key) for key in keys} | (
            {"task": level.name} if level.name else {}
        )

    def _step(self) -> Iterator[Played]:
        space, filler = self.engine.action_space, self.actions[next(iter(self.seats))]
        actions = [filler if action is None else action for action in self.actions]
        active = np.array([lane in self.seats for lane in range(self.lanes)])
        batch = concatenate(space, actions, create_empty_array(space, self.lanes))
        step = self.engine.step(self.engine.checked(batch), active, {})
        for lane, seat in list(self.seats.items()):
            sight = Sight(
                self._look(lane),
                step.infos.get(lane, {}) | self._facts(seat),
                float(step.rewards[lane]),
                bool(step.terminated[lane]),
                bool(step.truncated[lane]),
            )
            self.returns[lane] += sight.reward
            self.lengths[lane] += 1
            self.player.observe(seat, sight)
            if sight.terminated or sight.truncated:
                del self.seats[lane]
                success = None if step.successes[lane] == UNKNOWN else bool(step.successes[lane])
                level = self.levels[seat.number]
                totals = self.returns[lane], self.lengths[lane]
                yield Played(seat.number, level, *totals, success, sight.info)
