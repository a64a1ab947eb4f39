"""Procgen's options, and its library, called through the C interface libenv.

Procgen's Python wrapper opens the library anew for each instance, which leaks 11 KB every time,
and it imports `gym`. Calling the library directly also lets instances draw into one shared batch.
"""

from __future__ import annotations

import ctypes
import functools
import os
import re
import struct
import sys
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
import pydantic

from seedsched.core.levels import Level
from seedsched.core.validation import Int, Model
from seedsched.envs.engines import procgen_files
from seedsched.errors import InvalidArgumentError, MissingDependencyError

FRAME = (64, 64, 3)
LARGE_FRAME = (512, 512, 3)
ACTIONS = 15
_VALID_ACTIONS = frozenset(range(ACTIONS))
_RENDERING = (
    "center_agent",
    "paint_vel_info",
    "restrict_themes",
    "use_backgrounds",
    "use_generated_assets",
    "use_monochrome_assets",
)
_SET_ON_A_POOL = "the curriculum chooses the levels, within its budget; set this on a pool instead"

_MODES = {"easy": 0, "hard": 1, "extreme": 2, "memory": 10}
# libenv's codes for the type of an option.
_UINT8 = 1
_INT32 = 2
_MAX_STATE_BYTES = 2**20
_LENGTH_BYTES = 4  # in a state, each string comes after its length
_GENERATOR = re.compile(rb" (?:\d{1,10} ){15}")  # a Mersenne Twister as text, from its first space


class ProcgenOptions(Model):
    refused_keys: ClassVar[Mapping[str, str]] = {
        "use_sequential_levels": "it adds 997 to the seed at each level's end, "
        "which leaves the budget; remove it",
        "rand_seed": "a level does not depend on it; set the curriculum's seed instead",
        "num_levels": _SET_ON_A_POOL,
        "start_level": _SET_ON_A_POOL,
        "distribution_mode": _SET_ON_A_POOL,
        "env_name": _SET_ON_A_POOL,
    }

    # Procgen's own, with its defaults.
    center_agent: bool = True
    paint_vel_info: bool = False
    restrict_themes: bool = False
    use_backgrounds: bool = True
    use_generated_assets: bool = False
    use_monochrome_assets: bool = False
    num_threads: Int | None = pydantic.Field(None, ge=0, le=256)

    engine: str = "auto"  # or "procgen" or "envpool"
    terminate_on_time_limit: bool = False
    cache_bytes: Int = pydantic.Field(256 * 2**20, ge=0)

    def rendering(self) -> dict[str, bool]:
        return {name: getattr(self, name) for name in _RENDERING}


def spaces() -> tuple[gym.Space[Any], gym.Space[Any]]:
    return gym.spaces.Box(0, 255, FRAME, np.uint8), gym.spaces.Discrete(ACTIONS)


def checked_actions(actions: object, count: int) -> np.ndarray:
    """Return the actions, or raise: Procgen takes -1 for a reset, and stray values for moves."""
    values = np.asarray(actions).reshape(-1)
    is_integer_batch = len(values) == count and values.dtype.kind in "iu"
    if not is_integer_batch or not _VALID_ACTIONS.issuperset(values.tolist()):
        raise InvalidArgumentError(
            f"expected {count} whole-number action(s) from 0 to {ACTIONS - 1}, got {actions!r:.80}"
        )
    return values


_OPTION = struct.Struct("128siiP")  # struct libenv_option: name, type, count and data


class _Options(ctypes.Structure):
    _fields_ = (("items", ctypes.c_char_p), ("count", ctypes.c_int))


def _option(name: str, value: str | int) -> tuple[bytes, object]:
    """Return an option as the library takes it, and the memory that it points to."""
    if isinstance(value, str):
        data = os.fsencode(value)
        kind, count = _UINT8, len(data)
    elif isinstance(value, bool):
        data = struct.pack("?", value)
        kind, count = _UINT8, 1
    else:
        data = struct.pack("i", value)
        kind, count = _INT32, 1
    memory = ctypes.create_string_buffer(data)
    return _OPTION.pack(name.encode(), kind, count, ctypes.addressof(memory)), memory


@functools.cache
def _usual_options(**settings: str | int) -> tuple[bytes, object]:
    """Do as `_option` for several options. Without the cache, this would take half of a build."""
    options = [_option(name, value) for name, value in settings.items()]
    packed, memory = zip(*options, strict=True)
    return b"".join(packed), memory


@functools.cache
def load() -> tuple[ctypes.CDLL, str]:
    """Return the library, and the folder of its pictures.

    The first use on a machine fetches both.
    """
    files = procgen_files.find_or_fetch()
    return open_library(files.library), str(files.assets) + os.sep


def open_library(path: Path) -> ctypes.CDLL:
    try:
        # DEEPBIND keeps the Qt inside it apart from any other Qt in the process.
        return _declared(ctypes.CDLL(str(path), getattr(os, "RTLD_DEEPBIND", 0)))
    except (OSError, AttributeError) as error:
        if re.search("libglib|libgthread", str(error)):
            fix = (
                "It needs the system's glib 2: run `apt-get install libglib2.0-0` on Debian or "
                "Ubuntu, or `dnf install glib2` on Red Hat's systems. Without root, install "
                "conda-forge's `libglib`, and add its lib folder to LD_LIBRARY_PATH"
            )
        else:
            fix = (
                f"It should be Procgen {procgen_files.VERSION}, built for "
                f"{procgen_files.machine()}, on a file system that lets programs run; "
                "SEEDSCHED_PROCGEN_DIR chooses another folder. If the file is damaged, run "
                "`seedsched install-procgen`"
            )
        raise MissingDependencyError(
            f"Procgen's library {path} cannot be loaded: {error}. {fix}"
        ) from None


def _declared(library: ctypes.CDLL) -> ctypes.CDLL:
    """Declare the result and argument types of the library's functions."""
    pointer = ctypes.c_void_p
    integer = ctypes.c_int
    signatures: dict[str, tuple[type | None, list[type]]] = {
        "libenv_make": (pointer, [integer, _Options]),
        "libenv_set_buffers": (None, [pointer, pointer]),
        "libenv_act": (None, [pointer]),
        "libenv_observe": (None, [pointer]),
        "libenv_close": (None, [pointer]),
        "get_state": (integer, [pointer, integer, pointer, integer]),
        "set_state": (None, [pointer, integer, ctypes.c_char_p, integer]),
    }
    for function, (result, arguments) in signatures.items():
        getattr(library, function).restype = result
        getattr(library, function).argtypes = arguments
    return library


class Buffers:
    """The arrays through which Procgen reads actions and writes results, one row a lane.

    With `pictures`, an instance's `paint()` also draws each lane 512 pixels a side.
    """

    def __init__(self, lanes: int, pictures: bool = False) -> None:
        self.frames = np.zeros((lanes, *FRAME), np.uint8)
        self.rewards = np.zeros(lanes, np.float32)
        self.ended = np.zeros(lanes, bool)
        self.actions = np.zeros(lanes, np.int32)
        self.previous_seeds = np.zeros(lanes, np.int32)
        self.completed = np.zeros(lanes, np.int8)
        self.seeds = np.zeros(lanes, np.int32)
        self.pictures = np.zeros((lanes, *LARGE_FRAME), np.uint8) if pictures else None
        self._tables: dict[range, tuple[bytes, object]] = {}

    def table(self, lanes: range) -> bytes:
        """Return the struct libenv_buffers of these lanes."""
        if lanes not in self._tables:
            infos: list[np.ndarray] = [self.previous_seeds, self.completed, self.seeds]
            if self.pictures is not None:
                infos.append(self.pictures)
            fields = (
                _pointers(lanes, self.frames),
                self.rewards[lanes.start :],
                self.ended[lanes.start :],
                _pointers(lanes, *infos),
                _pointers(lanes, self.actions),
            )
            table = struct.pack("5P", *(field.ctypes.data for field in fields))
            # Keep the fields alive, and never replace a table that another thread may be using.
            self._tables.setdefault(lanes, (table, fields))
        return self._tables[lanes][0]


def _pointers(lanes: range, *arrays: np.ndarray) -> np.ndarray:
    """Return the address of each lane's row, for one array after another."""
    rows = np.arange(lanes.start, lanes.stop)
    addresses = [array.ctypes.data + rows * array.strides[0] for array in arrays]
    return np.concatenate(addresses).astype(np.uintp)


def _trimmed(state: bytes) -> bytes:
    """Empty the two random generators that cannot affect play, since parsing them is slow.

    A state holds three generators as text. The first chooses among a single level, and the third
    is reseeded before each use. Parsing those two is half of a restore.
    """
    spans = []
    end = 0
    for _ in range(3):
        match = _GENERATOR.search(state, end)
        if match is None:
            return state
        text_start = state.rindex(0, 0, match.start()) + 1  # the length's last byte is zero
        start = text_start - _LENGTH_BYTES
        end = text_start + int.from_bytes(state[start:text_start], sys.byteorder)
        spans.append((start, end))
    (first_start, first_end), _, (third_start, third_end) = spans
    empty_text = bytes(_LENGTH_BYTES)
    return empty_text.join([state[:first_start], state[first_end:third_start], state[third_end:]])


class Instance:
    """Procgen built with `num_levels=1, start_level=L`, on some lanes of `buffers`."""

    def __init__(
        self, level: Level, rendering: dict[str, bool], buffers: Buffers, lanes: range
    ) -> None:
        self._library, assets = load()
        self._first_lane = lanes.start
        usual, _ = _usual_options(
            env_name=level.env_name,
            distribution_mode=_MODES[level.distribution_mode or ""],
            num_levels=1,
            num_actions=ACTIONS,
            num_threads=0,
            resource_root=assets,
            render_human=buffers.pictures is not None,
            **rendering,
        )
        # The name `_memory` keeps the seed's memory alive until Procgen has read it.
        seed, _memory = _option("start_level", int(level.start_level))
        options = usual + seed
        table = _Options(options, len(options) // _OPTION.size)
        self._handle = self._library.libenv_make(len(lanes), table)
        self.close = weakref.finalize(self, self._library.libenv_close, self._handle)
        self.close.atexit = False  # a thread may still be building with it
        self.buffers = buffers  # Procgen writes to them for as long as this instance lives
        self._library.libenv_set_buffers(self._handle, buffers.table(lanes))

    def act(self) -> None:
        """Step every lane. Other threads run meanwhile."""
        self._library.libenv_act(self._handle)

    def paint(self) -> None:
        self._library.libenv_observe(self._handle)

    def get_state(self, lane: int) -> bytes:
        scratch = np.empty(_MAX_STATE_BYTES, np.uint8)
        size = self._library.get_state(
            self._handle, lane - self._first_lane, scratch.ctypes.data, _MAX_STATE_BYTES
        )
        return _trimmed(scratch[:size].tobytes())

    def set_state(self, lane: int, state: bytes) -> None:
        self._library.set_state(self._handle, lane - self._first_lane, state, len(state))
