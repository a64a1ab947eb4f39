"""The one evaluation loop, behind `evaluate`, `train`'s evaluations and RLlib's own."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from seedsched.core.levels import Level, LevelSet, Pool
from seedsched.core.reports import UNKNOWN
from seedsched.envs.engine import Engine
from seedsched.rllib import settings
from seedsched.rllib.environment import recipe_of
from seedsched.rllib.policy import Playthrough, Policy
from seedsched.training import generators

# Episode i always takes row i % ROWS of a batch of ROWS, so that its arithmetic is the same
# however many others play beside it.
ROWS = 16

Hook = Callable[[str, int, Any], None]


class Played(NamedTuple):
    number: int
    level: Level
    episode_return: float
    length: int
    success: bool | None
    episode: Any


def spread(levels: LevelSet | list[Level], count: int) -> list[Level]:
    """`count` levels: evenly spaced if there are more, in turn if there are fewer."""
    if count >= len(levels):
        return [levels[i % len(levels)] for i in range(count)]
    return [levels[i * len(levels) // count] for i in range(count)]


def evaluation_levels(config: Any, count: int) -> list[Level]:
    pools = settings.options_of(config).evaluation_levels
    if pools is None:
        return settings.levels_of(config).held_out(count)
    return spread(LevelSet([Pool(**pool) for pool in pools]), count)


def play(
    policy: Policy,
    levels: Mapping[int, Level],
    num_envs: int = ROWS,
    hook: Hook | None = None,
    watch: Callable[[Any], None] | None = None,
) -> list[Played]:
    """Play each numbered level to its end. `hook` gets RLlib's callbacks, `watch` the frames."""
    lanes = min(num_envs, ROWS, len(levels))
    if not lanes:
        return []
    samples = list({(lv.env_name, lv.distribution_mode): lv for lv in levels.values()}.values())
    render_mode = "rgb_array" if watch else None
    recipe = dataclasses.replace(recipe_of(policy.config), render_mode=render_mode, isolated=True)
    with (
        generators.preserved(),
        policy.evaluating(),
        contextlib.closing(recipe.engine(samples, lanes)) as engine,
    ):
        return sorted(
            _Table(policy, engine, lanes, levels, hook, watch).play(), key=lambda p: p.number
        )


class _Table:
    def __init__(
        self,
        policy: Policy,
        engine: Engine,
        lanes: int,
        levels: Mapping[int, Level],
        hook: Hook | None,
        watch: Callable[[Any], None] | None,
    ) -> None:
        self.policy, self.engine, self.lanes, self.levels = policy, engine, lanes, levels
        self.keep, self.hook, self.watch = hook is not None, hook or (lambda *_: None), watch
        self.queues = [deque(n for n in levels if n % ROWS == row) for row in range(ROWS)]
        self.playing: dict[int, Playthrough] = {}  # by lane
        self.actions: list[Any] = [None] * lanes

    def play(self) -> Iterator[Played]:
        while self._seat():
            rows = {p.number % ROWS: p for p in self.playing.values()}
            for lane, action in zip(self.playing, self.policy.act(rows, ROWS), strict=True):
                self.actions[lane] = action
            yield from self._step()

    def _seat(self) -> bool:
        """Start episodes on idle lanes, in rows that are free. False when all were played."""
        if len(self.playing) < self.lanes:
            taken = {p.number % ROWS for p in self.playing.values()}
            queues = [queue for row, queue in enumerate(self.queues) if queue and row not in taken]
            idle = [lane for lane in range(self.lanes) if lane not in self.playing]
            for lane, queue in zip(idle, queues, strict=False):
                p = self.playing[lane] = Playthrough(
                    self.policy, self.policy.seed, queue.popleft(), self.keep
                )
                self.hook("on_episode_created", lane, p.episode)
                info = self.engine.start(lane, self.levels[p.number])
                p.observe(self._look(lane), info=info | self._facts(p))
                self.hook("on_episode_start", lane, p.episode)
        return bool(self.playing)

    def _look(self, lane: int) -> Any:
        if self.watch:
            self.watch(self.engine.render(lane))
        return self.engine.observe_lane(lane)

    def _facts(self, playthrough: Playthrough) -> dict[str, Any]:
        level = self.levels[playthrough.number]
        return {
            key: getattr(level, key) for key in ("env_name", "distribution_mode", "start_level")
        }

    def _step(self) -> Iterator[Played]:
        space, filler = self.engine.action_space, self.actions[next(iter(self.playing))]
        actions = [filler if action is None else action for action in self.actions]
        active = np.array([lane in self.playing for lane in range(self.lanes)])
        batch = concatenate(space, actions, create_empty_array(space, self.lanes))
        step = self.engine.step(self.engine.checked(batch), active, {})
        for lane, p in list(self.playing.items()):
            ends = {
                "terminated": bool(step.terminated[lane]),
                "truncated": bool(step.truncated[lane]),
            }
            info = step.infos.get(lane, {}) | self._facts(p)
            p.observe(self._look(lane), float(step.rewards[lane]), info, **ends)
            self.hook("on_episode_step", lane, p.episode)
            if any(ends.values()):
                self.hook("on_episode_end", lane, p.episode)
                del self.playing[lane]
                success = None if step.successes[lane] == UNKNOWN else bool(step.successes[lane])
                episode = p.episode if self.keep else None
                yield Played(p.number, self.levels[p.number], p.total, p.length, success, episode)
