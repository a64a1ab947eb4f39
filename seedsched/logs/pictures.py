"""Stores pictures of levels during training, where drawing them takes the user's own code.

A report then need not run that code. The pictures are drawn in a process of their own, so that a
renderer that crashes, hangs or draws random numbers cannot touch the training.
"""

from __future__ import annotations

import contextlib
import dataclasses
import io
import math
import pickle
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cloudpickle
import numpy as np

from seedsched import files
from seedsched.core.hashing import fingerprint
from seedsched.core.levels import Level, one_of_each_game
from seedsched.processes import python_command
from seedsched.run.run import Run

if TYPE_CHECKING:
    import gymnasium as gym

    from seedsched.envs.factory import EnvFactory

_MOST_PICTURES = 300  # as many as a report lists
_LONGEST_SIDE = 480  # pixels
_WAIT_SECONDS = 30


def imports_a_module(env_names: Iterable[str]) -> bool:
    """Return whether Gymnasium would import a module for an id, as for "package:Name-v0"."""
    return any(":" in name for name in env_names)


def key_of(level: Level) -> str:
    return fingerprint(level.name or level)


class PictureStore:
    """Draws all the levels of a small run as it starts, and the most played of a large run."""

    def __init__(self, path: Path, run: Run, draws_make_env: bool) -> None:
        self._path = path
        self._view = run.view
        self._draws_make_env = draws_make_env  # whether to draw levels of a user's `make_env`
        self._played: Counter[int] = Counter()  # episodes, by level id
        self._rounds = 0
        self._asked: set[str] = set()  # the keys of the levels that the last child was given
        self._child: subprocess.Popen[bytes] | None = None

    def _factory(self) -> EnvFactory | None:
        """Return what builds the levels; None if the report can draw them, or nothing here can."""
        factory = next(iter(self._view.training.factories.values()), None)
        if factory is not None and factory.make_env is not None:
            return factory if self._draws_make_env else None
        env_names = (env_name for env_name, _ in self._view.catalog.current.games)
        return factory if imports_a_module(env_names) else None

    def note(self, level_ids: np.ndarray) -> None:
        """Count the episodes of a round. Draw after rounds 1, 2, 4, 8 and so on."""
        if self._factory() is None:
            return
        self._played.update(level_ids.tolist())
        self._rounds += 1
        is_power_of_two = self._rounds.bit_count() == 1
        if is_power_of_two and not self._is_drawing():
            self._draw()

    def finish(self) -> None:
        self._wait()
        if self._rounds:
            self._draw()
            self._wait()

    def _is_drawing(self) -> bool:
        return self._child is not None and self._child.poll() is None

    def _wait(self) -> None:
        if self._child is not None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(_WAIT_SECONDS)
            self._child.kill()
            self._child.wait()

    def _draw(self) -> None:
        catalog = self._view.catalog
        if len(catalog.current) <= _MOST_PICTURES:
            wanted = list(catalog.current)
        else:
            most_played = self._played.most_common(_MOST_PICTURES)
            wanted = [catalog.ever[level_id] for level_id, _ in most_played]
        keys = {key_of(level) for level in wanted}
        if keys <= self._asked:
            return
        self._asked = keys
        with contextlib.suppress(pickle.PicklingError, TypeError), tempfile.TemporaryFile() as job:
            cloudpickle.dump((self._path, self._factory(), wanted), job)
            job.seek(0)
            self._child = subprocess.Popen(
                python_command(f"{__name__}:main"),
                stdin=job,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                close_fds=False,  # or an open gRPC channel can abort the child (grpc/grpc#43055)
            )


def read(path: Path) -> dict[str, np.ndarray]:
    """Return the pictures, by `key_of` a level. The file holds no pickle."""
    if not path.exists():
        return {}
    with np.load(path, allow_pickle=False) as stored:
        return dict(stored)


def _first_frames(factory: EnvFactory, levels: Sequence[Level]) -> dict[str, np.ndarray]:
    make_env = factory.make_env

    def make_rendering_env(level: Level) -> gym.Env[object, object]:
        assert make_env is not None
        env = make_env(level)  # written for training, so it seldom asks for pictures
        if "rgb_array" in env.metadata.get("render_modes", ()):
            env.unwrapped.render_mode = "rgb_array"
        return env

    factory = dataclasses.replace(
        factory,
        make_env=None if make_env is None else make_rendering_env,
        wrap=None,
        render_mode="rgb_array",
    )
    frames = {}
    with contextlib.closing(factory.engine(one_of_each_game(levels), 1)) as engine:
        for level in levels:
            engine.start(0, level)
            frame = np.asarray(engine.render(0), np.uint8)
            stride = math.ceil(max(frame.shape) / _LONGEST_SIDE)
            frames[key_of(level)] = frame[::stride, ::stride]
    return frames


def main() -> None:
    """Draw the missing pictures, in the child process."""
    path, factory, levels = pickle.load(sys.stdin.buffer)  # from the parent, never from a folder
    frames = read(path)
    missing = [level for level in levels if key_of(level) not in frames]
    if missing:
        frames |= _first_frames(factory, missing)
        archive = io.BytesIO()
        kept: dict[str, Any] = {key: frames[key] for key in map(key_of, levels)}
        np.savez_compressed(archive, **kept)
        files.write_atomically(path, archive.getvalue())
