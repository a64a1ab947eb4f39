"""Procgen's options, and its library, called through the C interface libenv.

Procgen's Python wrapper opens the library anew for each instance, which leaks 11 KB every time,
and it imports `gym`. Calling it directly also lets instances draw into one shared batch.
"""

from __future__ import annotations

import ctypes
import functools
import os
import re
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

FRAME, LARGE_FRAME = (64, 64, 3), (512, 512, 3)
ACTIONS = 15
_VALID = frozenset(range(ACTIONS))
_RENDERING = (
    "center_agent",
    "paint_vel_info",
    "restrict_themes",
    "use_backgrounds",
    "use_generated_assets",
    "use_monochrome_assets",
)
_CHOSEN = "the curriculum chooses the levels, within its budget; set this on a pool instead"

_MODES = {"easy": 0, "hard": 1, "extreme": 2, "memory": 10}
_UINT8, _INT32 = 1, 2
_MAX_STATE = 1 << 20
_GENERATOR = re.compile(rb"(?:\d{1,10} ){16}")  # a Mersenne Twister as text, after its length


class ProcgenOptions(Model):
    refused_keys: ClassVar[Mapping[str, str]] = {
        "use_sequential_levels": "it adds 997 to the seed at each level's end, "
        "which leaves the budget; remove it",
        "rand_seed": "a level does not depend on it; set the curriculum's seed instead",
        **dict.fromkeys(("num_levels", "start_level", "distribution_mode", "env_name"), _CHOSEN),
    }

    # Procgen's own, with its defaults.
    center_agent: bool = True
    paint_vel_info: bool = False
    restrict_themes: bool = False
    use_backgrounds: bool = True
    use_generated_assets: bool = False
    use_monochrome_assets: bool = False
    num_threads: Int | None = pydantic.Field(None, ge=0, le=256)

    engine: str = "auto"  # or a name in the registry
    terminate_on_time_limit: bool = False
    cache_bytes: Int = pydantic.Field(256 << 20, ge=0)

    def rendering(self) -> dict[str, bool]:
        return {name: getattr(self, name) for name in _RENDERING}


def spaces() -> tuple[gym.Space[Any], gym.Space[Any]]:
    return gym.spaces.Box(0, 255, FRAME, np.uint8), gym.spaces.Discrete(ACTIONS)


def checked_actions(actions: Any, count: int) -> np.ndarray:
    """Return the actions, or raise: Procgen takes -1 for a reset, and stray values for moves."""
    values = np.asarray(actions).reshape(-1)
    whole = len(values) == count and values.dtype.kind in "iu"
    if not whole or not _VALID.issuperset(values.tolist()):
        raise InvalidArgumentError(
            f"expected {count} whole-number action(s) from 0 to {ACTIONS - 1}, got {actions!r:.80}"
        )
    return values


class _Option(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char * 128),
        ("dtype", ctypes.c_int),
        ("count", ctypes.c_int),
        ("data", ctypes.c_void_p),
    )


class _Options(ctypes.Structure):
    _fields_ = (("items", ctypes.POINTER(_Option)), ("count", ctypes.c_int))


@functools.cache
def load() -> tuple[ctypes.CDLL, str]:
    """Return the library, and the folder of its pictures.

    The first use on a machine fetches them.
    """
    files = procgen_files.find_or_fetch()
    return open_library(files.library), str(files.assets) + os.sep


def open_library(path: Path) -> ctypes.CDLL:
    try:
        # DEEPBIND keeps the Qt inside it apart from any other Qt in the process.
        return _declared(ctypes.CDLL(str(path), getattr(os, "RTLD_DEEPBIND", 0)))
    except (OSError, AttributeError) as error:
        if re.search("libglib|libgthread", str(error)):
            cure = (
                "It needs the system's glib 2: run `apt-get install libglib2.0-0` on Debian or "
                "Ubuntu, or `dnf install glib2` on Red Hat's systems. Without root, install "
                "conda-forge's `libglib`, and add its lib folder to LD_LIBRARY_PATH"
            )
        else:
            cure = (
                f"It should be Procgen {procgen_files.VERSION}, built for "
                f"{procgen_files.machine()}, on a file system that lets programs run; "
                "SEEDSCHED_PROCGEN_DIR chooses another folder. If the file is damaged, run "
                "`seedsched install-procgen`"
            )
        raise MissingDependencyError(
            f"Procgen's library {path} cannot be loaded: {error}. {cure}"
        ) from None


def _declared(library: ctypes.CDLL) -> ctypes.CDLL:
    handle, number = ctypes.c_void_p, ctypes.c_int
    signatures: dict[str, tuple[Any, list[Any]]] = {
        "libenv_make": (handle, [number, _Options]),
        "libenv_set_buffers": (None, [handle, handle]),
        "libenv_act": (None, [handle]),
        "libenv_observe": (None, [handle]),
        "libenv_close": (None, [handle]),
        "get_state": (number, [handle, number, handle, number]),
        "set_state": (None, [handle, number, ctypes.c_char_p, number]),
    }
    for function, (result, arguments) in signatures.items():
        getattr(library, function).restype = result
        getattr(library, function).argtypes = arguments
    return library


class Buffers:
    """The arrays through which Procgen reads actions and writes results, one row a lane."""

    def __init__(self, lanes: int) -> None:
        self.frames = np.zeros((lanes, *FRAME), np.uint8)
        self.rewards = np.zeros(lanes, np.float32)
        self.ended = np.zeros(lanes, bool)
        self.actions = np.zeros(lanes, np.int32)
        self.previous_seeds = np.zeros(lanes, np.int32)
        self.completed = np.zeros(lanes, np.int8)
        self.seeds = np.zeros(lanes, np.int32)


def _pointers(lanes: range, *arrays: np.ndarray) -> np.ndarray:
    rows = np.arange(lanes.start, lanes.stop)
    return np.concatenate([a.ctypes.data + rows * a.strides[0] for a in arrays]).astype(np.uintp)


def _trimmed(state: bytes) -> bytes:
    """Empty the two generators that cannot affect play. Parsing them is half of a restore.

    The first picks among one level, and the third is reseeded before each use.
    """
    spans = [(0, 0)]
    for _ in range(3):
        found = _GENERATOR.search(state, spans[-1][1])
        if found is None:
            return state
        start = found.start()
        spans.append((start - 4, start + int.from_bytes(state[start - 4 : start], sys.byteorder)))
    _, first, _, third = spans
    return bytes(4).join([state[: first[0]], state[first[1] : third[0]], state[third[1] :]])


class Instance:
    """Procgen built with `num_levels=1, start_level=L`, on some lanes of `buffers`."""

    def __init__(
        self,
        level: Level,
        rendering: dict[str, bool],
        buffers: Buffers,
        lanes: range,
        pictures: np.ndarray | None = None,
    ) -> None:
        """Make the instance.

        With `pictures`, `paint()` draws every lane there, 512 pixels a side.
        """
        self._pictures = pictures
        self._library, assets = load()
        self._first = lanes.start
        settings: dict[str, Any] = {
            "env_name": level.env_name,
            "distribution_mode": _MODES[level.distribution_mode or ""],
            "start_level": level.start_level,
            "num_levels": 1,
            "num_actions": ACTIONS,
            "num_threads": 0,
            "resource_root": assets,
            "render_human": pictures is not None,
            **rendering,
        }
        values = [
            np.frombuffer(os.fsencode(value), np.uint8)
            if isinstance(value, str)
            else np.array([value], np.uint8 if isinstance(value, bool) else np.int32)
            for value in settings.values()
        ]
        items = (_Option * len(values))()
        for item, name, value in zip(items, settings, values, strict=True):
            item.name, item.count, item.data = name.encode(), len(value), value.ctypes.data
            item.dtype = _UINT8 if value.dtype == np.uint8 else _INT32
        self._handle = self._library.libenv_make(len(lanes), _Options(items, len(items)))
        self.close = weakref.finalize(self, self._library.libenv_close, self._handle)
        self._buffers = buffers  # which Procgen writes to for as long as this lives

        frames, actions = _pointers(lanes, buffers.frames), _pointers(lanes, buffers.actions)
        large = () if pictures is None else (pictures,)
        infos = _pointers(lanes, buffers.previous_seeds, buffers.completed, buffers.seeds, *large)
        fields = (
            frames,
            buffers.rewards[lanes.start :],
            buffers.ended[lanes.start :],
            infos,
            actions,
        )
        table = np.array([field.ctypes.data for field in fields], np.uintp)  # struct libenv_buffers
        self._library.libenv_set_buffers(self._handle, table.ctypes.data)

    def act(self) -> None:
        """Step every lane. Other threads run meanwhile."""
        self._library.libenv_act(self._handle)

    def paint(self) -> None:
        self._library.libenv_observe(self._handle)

    def get_state(self, lane: int) -> bytes:
        scratch = np.empty(_MAX_STATE, np.uint8)
        size = self._library.get_state(
            self._handle, lane - self._first, scratch.ctypes.data, _MAX_STATE
        )
        return _trimmed(scratch[:size].tobytes())

    def set_state(self, lane: int, state: bytes) -> None:
        self._library.set_state(self._handle, lane - self._first, state, len(state))
