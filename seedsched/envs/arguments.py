"""Reads the arguments that the Gymnasium and Stable-Baselines3 environments share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from seedsched.config.training import HeldOutLevels
from seedsched.core.levels import Level
from seedsched.core.limits import MAX_LANES
from seedsched.envs.engines.gym_engine import MakeEnv
from seedsched.envs.episode_record import EpisodeRecord
from seedsched.envs.factory import EnvFactory, Wrap, check_render_mode
from seedsched.envs.lanes import Autoreset, Lanes
from seedsched.envs.playlist import Playlist
from seedsched.errors import ConfigError, InvalidArgumentError
from seedsched.run import arguments
from seedsched.run.worker import Worker


def build_lanes(
    worker: Worker | None,
    make_env: MakeEnv | None,
    autoreset: Autoreset | None,
    *,
    num_envs: int | None = None,
    wrap: Wrap | None = None,
    env_name: str | None = None,
    distribution_mode: str | None = None,
    start_level: int | None = None,
    levels: Iterable[Level | int] | None = None,
    render_mode: str | None = None,
    takes_values: bool = False,
    last_slot_first: bool = False,
    **options: Any,
) -> Lanes:
    """Build lanes from the arguments of `LevelVectorEnv`.

    With `last_slot_first`, the last slot plays the first of `levels`, and so on in reverse.
    """
    factory = EnvFactory(options, make_env, wrap, render_mode=check_render_mode(render_mode))
    if worker is None:
        slots = range(arguments.whole("num_envs", num_envs or 1, 1, MAX_LANES))
        order = slots[::-1] if last_slot_first else slots
        playlist = Playlist.of(env_name, distribution_mode, start_level, levels, order)
        held_out = levels if isinstance(levels, HeldOutLevels) else None
        if held_out and held_out.training:
            factory = factory.as_in(held_out.training)
        record = EpisodeRecord(factory, playlist, held_out)
        return Lanes(factory, playlist, slots, autoreset, record=record)
    if not isinstance(worker, Worker):
        raise InvalidArgumentError(
            f"expected what run.worker() returns, got {worker!r:.60}; "
            "to play without a curriculum, pass env_name= instead"
        )
    if any(value is not None for value in (env_name, distribution_mode, start_level, levels)):
        raise ConfigError(
            "with a worker, the curriculum chooses the levels, within its budget; "
            "set env_name, distribution_mode and start_level on its pools"
        )
    if num_envs not in (None, worker.lanes):
        raise ConfigError(f"num_envs is {num_envs}, but the worker has {worker.lanes} lanes")
    is_single = autoreset is None
    lane_numbers = range(1 if is_single else worker.lanes)
    return Lanes(factory, worker, lane_numbers, autoreset, takes_values=takes_values)
