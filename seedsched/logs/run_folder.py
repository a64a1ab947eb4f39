"""The files of a run folder."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import seedsched
from seedsched import files
from seedsched.config.training import Training
from seedsched.core import tickets
from seedsched.core.environment import EnvironmentSpec
from seedsched.core.hashing import fingerprint
from seedsched.core.level_ids import Catalog
from seedsched.core.levels import LevelSet, Pool
from seedsched.core.reports import metric_count
from seedsched.daemon import access
from seedsched.errors import (
    InvalidArgumentError,
    RunExistsError,
    SeedschedError,
    SnapshotError,
    StorageError,
)
from seedsched.evaluation.results import Played
from seedsched.logs import checkpoints
from seedsched.logs.csv_log import CsvLog, cell_text, heading, number_cells, text_of
from seedsched.logs.evaluation_log import EvaluationLog
from seedsched.logs.settings import settings_history
from seedsched.migrations.run_folders import keep_original_tables, upgrade_record
from seedsched.repro import fingerprints
from seedsched.repro.fingerprints import FingerprintLog
from seedsched.run import restore

VERSION = 6
ASIDE = "earlier_"  # with a number, the name of a subfolder for rows that were replaced
PICTURES = "pictures.npz"
STATUS = "run_status.json"

# run.json has `origin`, `started_from`, `own_script` and `environments` only where they apply.
_KEPT_ON_RESUME = (  # keys of run.json
    "id",
    "settings",  # an entry for the start, and one for each change
    "unseeded",  # the script gave its curriculum no seed
    "steps_from_episodes",  # some round's steps were not counted
    "starved",  # in some round, the strategy lacked what it needs reported
    "fed",  # in some round, the strategy had what it needs
)
EPISODE_COLUMNS = (
    "round",
    "worker",
    "lane",
    "env_name",
    "distribution_mode",
    "start_level",
    "episode_return",
    "length",
    "success",
    "score",
    "env_steps",
)
PROGRESS_COLUMNS = (
    "iteration",
    "env_steps",
    "episodes",
    "mean_return",
    "mean_score",
    "coverage",
    "effective_levels",
    "top_probability",
    "stage",
    "train_return",
)
STEERING_COLUMNS = ("iteration", "env_steps", "in_force")  # a row for each change
SWEEP_COLUMNS = ("iteration", "episodes", "steps", "mean_return")

TENSORBOARD = "tensorboard"
_OUR_EVENT_FILE = re.compile(r"events\.out\.tfevents\.[^.]*\.\d{6}(\.|$)")  # seconds.microseconds


def releases_of(record: Mapping[str, Any]) -> list[str]:
    """Return the versions of seedsched that trained a run, in order. `record` is its run.json."""
    return record.get("releases", ["0.1.0"])  # 0.1.0 is the last release that recorded none


class RunFolder:
    """A run folder. Whoever writes to it locks it, and calls `begin`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.episodes = CsvLog(path / "episodes.csv", EPISODE_COLUMNS)
        self.progress = CsvLog(path / "progress.csv", PROGRESS_COLUMNS)
        self.evaluations = EvaluationLog(self)
        self._logs = (self.episodes, self.progress, *self.evaluations.tables)
        # These two files exist only in a run that has use for them.
        self.steering = CsvLog(path / "steering.csv", STEERING_COLUMNS)
        self.sweeps = CsvLog(path / "sweeps.csv", SWEEP_COLUMNS)
        self._in_force = ""  # the last text in steering.csv
        self._swept = 0  # the steps of all sweeps so far
        self._record = path / "run.json"
        self._resumes = path / "resumes.json"

    def holds_run(self) -> bool:
        """Return whether the folder holds a trained run. A start that failed early is no run."""
        self.check_own()
        return bool(checkpoints.in_folder(self.path)) or self.progress.last_key() > 0

    def check_own(self) -> None:
        """Raise if seedsched would overwrite a file that it did not write."""
        if self.has_own_record():
            logs = (*self._logs, self.steering, self.sweeps)
            foreign = [log.path for log in logs if log.is_foreign()]
        else:
            foreign = [path for path in self.own_files() if path.parent == self.path]
        if foreign:
            raise RunExistsError(
                f"{self.path} holds {', '.join(path.name for path in foreign)}, which seedsched "
                "did not write or cannot read, and would overwrite. Give the run a folder of its "
                f"own, such as {self.path / 'curriculum'}"
            )

    def has_own_record(self) -> bool:
        """Return whether the folder has a run.json that seedsched wrote."""
        try:
            record = json.loads(self._record.read_bytes())
            return {"version", "system"} <= record.keys() and "curriculum" in record["config"]
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return False

    def record(self) -> dict[str, Any]:
        """Return the contents of run.json, in today's format."""
        try:
            record = json.loads(self._record.read_text(encoding="utf-8"))
            version = int(record["version"])
            _ = record["config"]["curriculum"]  # a record without this key is damaged
        except (FileNotFoundError, NotADirectoryError):
            raise InvalidArgumentError(
                f"{self.path} is not a run folder: it has no run.json. A script writes a run "
                "folder only if it has a RunLog, or passes out="
            ) from None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise SnapshotError(f"{self._record} is damaged: {error!r}") from None
        if version > VERSION:
            raise SnapshotError(
                f"{self.path} has format version {version}, and this seedsched reads up to "
                f"{VERSION}; upgrade seedsched"
            )
        return upgrade_record(record)

    def amend(self, **facts: object) -> None:
        """Add to run.json what was not yet known when the run began."""
        record = self.record()
        amended = record | facts
        if amended != record:
            self._write_record(amended)

    def settings(self) -> dict[str, object]:
        """Return the trainer's settings as they last were."""
        return settings_history(self.path, self.record())[-1]["values"]

    def log_settings(
        self, iteration: int, env_steps: int, values: Mapping[str, object], partial: bool = False
    ) -> None:
        """Record the settings of the rounds after `iteration`.

        With `partial`, a setting that is left out keeps its last value, and a new setting is taken
        to have had its value from the start.
        """
        record = self.record()
        history = settings_history(self.path, record)
        last_values = history[-1]["values"]
        kept = [entry for entry in history if entry["iteration"] < iteration]
        if self.progress.last_key() < 1:  # nothing here was trained with the earlier settings
            kept = []
        if partial:
            kept = [entry | {"values": dict(values) | entry["values"]} for entry in kept]
            values = last_values | dict(values)
        if not kept or kept[-1]["values"] != values:
            kept.append({"iteration": iteration, "env_steps": env_steps, "values": values})
        self.amend(settings=kept)
        if record.get("own_script") and values:
            self._describe_for_diff(record, values).rewind(iteration)

    def _describe_for_diff(
        self, record: dict[str, Any], settings: Mapping[str, object]
    ) -> FingerprintLog:
        """Open the log of fingerprints, with the config that `seedsched diff` compares."""
        described = dict(record["config"])
        if settings:
            described["settings"] = settings
        self.fingerprints = FingerprintLog(self.path, described, system=record["system"])
        return self.fingerprints

    def levels(self) -> LevelSet:
        """Return the config's levels or, if the run was reconfigured, all that it has had."""
        pools = self.record()["config"]["curriculum"]["levels"]
        if self.steering.path.exists():
            with contextlib.suppress(SeedschedError, OSError):  # it may have no checkpoint yet
                tree = restore.read_outline(checkpoints.snapshot_in(self.path).read_bytes())
                catalog = tree["catalog"]
                if catalog["generation"]:  # it counts the calls of `reconfigure`
                    pools = catalog["pools"] or tree["config"]["levels"]
        return LevelSet([Pool(**pool) for pool in pools])

    def training(self) -> tuple[LevelSet, Training]:
        """Return the run's present levels, and all the levels and environments that it has had."""
        record = self.record()
        current = ever = self.levels()
        with contextlib.suppress(InvalidArgumentError):  # it has no checkpoint yet
            catalog = restore.catalog_in(checkpoints.snapshot_in(self.path).read_bytes())
            current = catalog.current
            ever = catalog.ever
        train = record["config"]["train"]
        environments = record.get("environments") or []
        options = train["config"].get("env_config", {})
        if not environments and (options or not record.get("own_script")):
            spec = EnvironmentSpec.of(ever, options)
            spec = spec.model_copy(update={"make_env": train.get("make_env")})
            environments = [spec.to_json()]
        return current, Training(ever, tuple(environments))

    def resumes(self) -> list[int]:
        """Return the iterations from which the run was resumed."""
        return json.loads(self._resumes.read_text()) if self._resumes.exists() else []

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other trainers out. A folder made here is removed if nothing was put in it."""
        made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        with contextlib.ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                held = files.hold_if_possible(self.path / ".lock", stack, wait=False)
            except OSError as error:
                raise StorageError(f"cannot write to {self.path}: {error.strerror}") from None
            if not held:
                raise RunExistsError(f"another trainer is writing to {self.path}")
            try:
                yield
            finally:
                if not self._record.exists():
                    (self.path / ".lock").unlink(missing_ok=True)
                    with contextlib.suppress(OSError):
                        for folder in made:
                            folder.rmdir()

    def place(self) -> str:
        """Return a hash that differs for any copy of this folder, even one mounted at its path."""
        return fingerprint(str(self.path.resolve()), self.path.stat().st_ino)

    def clear(self) -> None:
        """Make room for a new run. An old run that logged any row moves to a subfolder."""
        if not self._record.exists():
            return
        if self.progress.last_key() > 0 or self.evaluations.means.last_key() >= 0:
            self.set_aside()
        for path in self.own_files():
            if path.parent == self.path:  # headers, and the record of a start that failed
                path.unlink()

    def begin(
        self,
        config: dict[str, Any],
        run_name: str,
        iteration: int,
        system: dict[str, Any],
        facts: Mapping[str, object] = {},
        evaluated: int = 0,
    ) -> None:
        """Make the folder as it was after `iteration`. Later rows are first copied to a subfolder.

        `facts` go into run.json. The evaluations up to iteration `evaluated` stay too, because a
        live run ends rounds by itself, and those rounds have no row.
        """
        self.check_own()
        self.upgrade()
        evaluated = max(iteration, evaluated)
        if self.progress.last_key() > iteration or self.evaluations.means.last_key() > evaluated:
            self.set_aside(copy=True)
        old_record = self.record() if self._record.exists() else {"id": secrets.token_hex(8)}
        record = {"version": VERSION, "run_name": run_name, "config": config, "system": system}
        record |= {key: old_record[key] for key in _KEPT_ON_RESUME if key in old_record}
        earlier_releases = releases_of(old_record) if iteration and "system" in old_record else []
        record["releases"] = list(dict.fromkeys([*earlier_releases, seedsched.__version__]))
        self._write_record(record | {"place": self.place(), **facts})
        if iteration:
            resumes = sorted({*self.resumes(), iteration})
            files.write_atomically(self._resumes, json.dumps(resumes).encode())
        # First, so that after a crash this folder does not claim rounds that only its copy has.
        self._describe_for_diff(record, {}).rewind(iteration)
        self.episodes.rewind(iteration - 1)
        for log in (self.progress, *self._optional_logs()):
            log.rewind(iteration)
        for log in self.evaluations.tables:
            log.rewind(evaluated)
        steering_rows = self.steering.read()
        self._in_force = text_of(steering_rows[-1]["in_force"]) if steering_rows else ""
        self._swept = self.sweep_steps()

    def upgrade(self) -> None:
        """Bring the tables of an earlier version to today's, so that rows can be added."""
        if not self._record.exists():
            return
        record = self.record()
        if record["version"] < VERSION:
            keep_original_tables(self.path, record["version"])
            self.evaluations.upgrade()
            self.progress.replace(self.progress.read())
            added = {"id": secrets.token_hex(8), "settings": settings_history(self.path, record)}
            self._write_record(record | added | {"version": VERSION})

    def _write_record(self, record: dict[str, Any]) -> None:
        train = record["config"]["train"]
        train["config"] = access.redacted(train["config"])
        files.write_atomically(self._record, json.dumps(record, indent=1).encode())

    def set_aside(self, copy: bool = False) -> Path:
        """Move or copy the run's own files to a new subfolder, which is then a run folder too."""
        candidates = (self.path / f"{ASIDE}{number}" for number in itertools.count(1))
        aside = next(path for path in candidates if not path.exists())
        self.transfer(aside, copy)
        return aside

    def transfer(self, target: Path, copy: bool = False) -> None:
        """Move or copy the run's own files to the folder `target`.

        run.json arrives first and leaves last, so that no crash leaves a table without it.
        """
        target.mkdir(exist_ok=True)
        files.write_atomically(target / self._record.name, self._record.read_bytes())
        for path in self.own_files():
            destination = target / path.relative_to(self.path)
            destination.parent.mkdir(exist_ok=True)
            if copy:
                shutil.copyfile(path, destination)
                files.sync(destination)
            else:
                path.replace(destination)

    def _optional_logs(self) -> list[CsvLog]:
        return [log for log in (self.steering, self.sweeps) if log.path.exists()]

    def own_files(self) -> list[Path]:
        """Return the files that seedsched writes, apart from checkpoints. Users may add others."""
        names = (fingerprints.FILE_NAME, checkpoints.LOOSE_SNAPSHOT, PICTURES, STATUS)
        logs = (*self._logs, self.steering, self.sweeps)
        paths = [*(log.path for log in logs), *(self.path / name for name in names)]
        paths += [*_event_files(self.path), self._resumes, self._record]
        return [path for path in paths if path.exists()]

    def steps_logged(self) -> list[int]:
        """Return the environment steps at the end of each iteration."""
        with self.progress.reading():
            return [int(row["env_steps"]) for row in self.progress.read()]

    def last_steps(self) -> int:
        """Return the environment steps at the end of the last iteration; 0 if there is none."""
        with self.progress.reading():
            rows = self.progress.read(self.progress.last_key())
            return int(rows[-1]["env_steps"]) if rows else 0

    def log_episodes(
        self, round: int, env_steps: int, outcomes: np.ndarray, catalog: Catalog
    ) -> None:
        level_ids = outcomes["level"]
        episode_tickets = outcomes["ticket"]
        optional = _optional_columns(outcomes, catalog)
        optional_headings = self.episodes.widen(list(optional))[len(EPISODE_COLUMNS) :]
        columns: list[Iterable[str]] = [
            itertools.repeat(str(round)),
            number_cells(tickets.worker(episode_tickets)),
            number_cells(tickets.lane(episode_tickets)),
            _game_cells(level_ids, catalog.ever),
            number_cells(catalog.start_levels(level_ids, episode_tickets)),
            number_cells(outcomes["episode_return"]),
            number_cells(outcomes["length"]),
            number_cells(outcomes["success"], blank=outcomes["success"] < 0),
            number_cells(outcomes["score"]),
            itertools.repeat(str(env_steps)),
        ]
        for name in optional_headings:
            if optional.get(name):
                columns.append(optional[name])
            else:
                columns.append(itertools.repeat(""))
        self.episodes.append_columns(columns)

    def log_steering(self, iteration: int, env_steps: int, lines: Sequence[str]) -> None:
        text = "; ".join(lines)
        if text != self._in_force:
            self.steering.put(iteration, [(iteration, env_steps, text)])
            self._in_force = text

    def log_sweep(self, iteration: int, played: Sequence[Played]) -> int:
        """Write a sweep's row, and return the steps of all sweeps so far."""
        mean = sum(episode.episode_return for episode in played) / len(played)
        steps = sum(episode.length for episode in played)
        self.sweeps.put(iteration, [(iteration, len(played), steps, mean)])
        self._swept += steps
        return self._swept

    def sweep_steps(self) -> int:
        with self.sweeps.reading():
            return sum(int(row["steps"]) for row in self.sweeps.read())

    def log_progress(self, iteration: int, env_steps: int, metrics: Mapping[str, float]) -> None:
        values = [metrics.get(column, math.nan) for column in PROGRESS_COLUMNS[2:]]
        cells = [None if math.isnan(value) else value for value in values]
        self.progress.append([(iteration, env_steps, *cells)])

    def next_checkpoint(self, iteration: int) -> Path:
        """Return where to save, after syncing the logs so that no checkpoint is ahead of them."""
        for log in (*self._logs, *self._optional_logs()):
            files.sync(log.path)
        files.sync(self.fingerprints.path)
        return self.path / "checkpoints" / f"checkpoint_{iteration:06d}"

    def prune(self, keep: int | None) -> None:
        """Delete all but the last `keep` checkpoints, and any that a crash left unfinished."""
        for draft in self.path.glob("checkpoints/.checkpoint_*"):
            shutil.rmtree(draft)
        if not keep:  # all are kept
            return
        oldest_first = list(checkpoints.in_folder(self.path).values())
        for old in oldest_first[:-keep]:
            # Renamed first, so that a crash cannot leave half a checkpoint under its name.
            shutil.rmtree(old.rename(old.with_name(f".{old.name}.pruned")))


def _optional_columns(outcomes: np.ndarray, catalog: Catalog) -> dict[str, list[str]]:
    """Return the cells of the tasks' names and of the metrics, by heading.

    A metric that was declared after these outcomes were reported has no cells.
    """
    columns: dict[str, list[str]] = {}
    if not len(outcomes):
        return columns
    if catalog.ever.has_tasks:
        level_ids, positions = np.unique(outcomes["level"], return_inverse=True)
        names = [cell_text(catalog.ever[level_id].name) for level_id in level_ids.tolist()]
        if any(names):
            columns["task"] = [names[position] for position in positions.tolist()]
    for index, name in enumerate(catalog.metrics):
        is_reported = index < metric_count(outcomes)
        cells = number_cells(outcomes["metrics"][:, index]) if is_reported else []
        columns[heading(name, "metric", (*EPISODE_COLUMNS, "task"))] = cells
    return columns


def _game_cells(level_ids: np.ndarray, levels: LevelSet) -> list[str]:
    """Return each level's `env_name` and `distribution_mode` cells, joined by their comma."""
    pools, positions = np.unique(levels.pool_of(level_ids), return_inverse=True)
    games = []
    for pool in pools.tolist():
        first_level = levels[levels.offsets[pool]]
        games.append(
            f"{cell_text(first_level.env_name)},{cell_text(first_level.distribution_mode)}"
        )
    return np.array(games, object)[positions].tolist()


def runs_in(folder: Path) -> list[Path]:
    """Return the run folders at any depth, but none inside another run's or a hidden folder."""
    candidate = RunFolder(folder)
    # Other tools write a run.json too. But beside our tables, a run.json that does not look like
    # ours is a damaged one.
    has_tables = candidate.episodes.path.exists() and not candidate.episodes.is_foreign()
    if candidate.has_own_record() or (has_tables and (folder / "run.json").exists()):
        return [folder]
    subfolders = (path for path in sorted(folder.glob("[!.]*")) if path.is_dir())
    return [run for path in subfolders for run in runs_in(path)]


def _event_files(run_folder: Path) -> list[Path]:
    """Return our TensorBoard files. Other writers put no microseconds in a file's name."""
    paths = run_folder.glob(f"{TENSORBOARD}/events.out.tfevents.*")
    return sorted(path for path in paths if _OUR_EVENT_FILE.match(path.name))
