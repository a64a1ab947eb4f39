"""A drop-in's `state_dict()` as the list of bytes that `get_state` and `set_state` deal in."""

from __future__ import annotations

import pickle
from collections.abc import Sequence

from seedsched.core.levels import game_label
from seedsched.envs.saving import State
from seedsched.errors import InvalidArgumentError, SnapshotError
from seedsched.run import arguments

_PREFIX = b"seedsched"
_KIND = "drop-in's lane"
_VERSION = 2  # version 1 also has a `stream` of levels, unused


def split(state: State) -> list[bytes]:
    """Return an entry for each lane. If there is a run, the first also holds the whole state."""
    entries = [
        {
            "kind": _KIND,
            "version": _VERSION,
            "slot": episode,
            "last_step": state["last_steps"][lane],
            "whole": state if lane == 0 and "run" in state else None,
        }
        for lane, episode in enumerate(state["envs"]["slots"])
    ]
    return [_PREFIX + pickle.dumps(entry) for entry in entries]


def joined(states: Sequence[bytes]) -> State:
    """Return the state that `split` was given, with its run."""
    entries = [_entry(lane_state) for lane_state in states]
    whole = entries[0]["whole"] if entries else None
    if whole is None or whole["envs"]["slots"] != [entry["slot"] for entry in entries]:
        raise InvalidArgumentError(
            "with num_levels, set_state needs the complete list that get_state() returned, in the "
            "same order. To mix states, set them on an environment with num_levels=0"
        )
    return whole


def put_into(state: State, states: Sequence[bytes]) -> State:
    """Return the `state` of an environment with unlimited levels, with `states` in its lanes."""
    entries = [_entry(lane_state) for lane_state in states]
    envs = state["envs"]
    if len(entries) != len(envs["slots"]):
        raise InvalidArgumentError(f"expected {len(envs['slots'])} states, got {len(entries)}")
    episodes = [entry["slot"] for entry in entries]
    for episode in episodes:
        game = game_label(episode["env_name"], episode["distribution_mode"])
        if game not in envs["settings"]["games"]:
            raise SnapshotError(f"a state is of {game}, but this environment does not play {game}")
    return state | {
        "envs": envs | {"slots": episodes},
        "last_steps": [entry["last_step"] for entry in entries],
    }


def _entry(state: bytes) -> State:
    if not isinstance(state, bytes) or not state.startswith(_PREFIX):
        raise SnapshotError(
            "set_state takes a list from this package's get_state(). For Procgen's own states, or "
            "states that you edit, build the environment with the procgen package"
        )
    try:
        entry = pickle.loads(state.removeprefix(_PREFIX))
    except (pickle.UnpicklingError, EOFError) as error:
        raise SnapshotError(f"this state is damaged: {error}") from None
    arguments.saved_state(entry, _KIND, _VERSION)
    return entry
