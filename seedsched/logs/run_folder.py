"""The files of a run folder."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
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
ASIDE = "earlier_"  # and a number: a subfolder with rows that were replaced
PICTURES, STATUS = "pictures.npz", "run_status.json"

# run.json has `origin`, `started_from`, `own_script` and `environments` only where they apply.
_LASTING = (  # keys of run.json that a resume keeps
    "id",
    "settings",  # an entry for the start, and one for each change
    "unseeded",  # the script gave its curriculum no seed
    "steps_from_episodes",  # some round's steps were not counted
    "starved",  # in some round, the strategy lacked what it needs reported
    "fed",  # in some round, it had that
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


def releases_of(record: Mapping[str, Any]) -> list[str]:
    """Return the versions of seedsched that trained a run, in order. `record` is its run.json."""
    return record.get("releases", ["0.1.0"])  # which was the last that did not record them


class RunFolder:
    """A run folder. Whoever writes to it locks it, and calls `begin`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.episodes = CsvLog(path / "episodes.csv", EPISODE_COLUMNS)
        self.progress = CsvLog(path / "progress.csv", PROGRESS_COLUMNS)
        self.evaluations = EvaluationLog(self)
        self._logs = (self.episodes, self.progress, *self.evaluations.tables)
        # These two exist only in a run that has use for them.
        self.steering = CsvLog(path / "steering.csv", STEERING_COLUMNS)
        self.sweeps = CsvLog(path / "sweeps.csv", SWEEP_COLUMNS)
        self._in_force, self._swept = "", 0
        self._record = path / "run.json"
        self._resumes = path / "resumes.json"

    def holds_run(self) -> bool:
        """Return whether it was trained. A start that failed early leaves nothing worth keeping."""
        self.check_own()
        return bool(checkpoints.in_folder(self.path)) or self.progress.last_key() > 0

    def check_own(self) -> None:
        """Raise if a file that seedsched did not write has the name of one that it would."""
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
        try:
            record = json.loads(self._record.read_bytes())
            return {"version", "system"} <= record.keys() and "curriculum" in record["config"]
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return False

    def record(self) -> dict[str, Any]:
        try:
            record = json.loads(self._record.read_text(encoding="utf-8"))
            version, _ = int(record["version"]), record["config"]["curriculum"]
        except (FileNotFoundError, NotADirectoryError):
            raise InvalidArgumentError(
                f"{self.path} is not a run folder: it has no run.json"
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
        if record | facts != record:
            self._write_record(record | facts)

    def settings(self) -> dict[str, object]:
        """Return the trainer's settings as they last were."""
        return settings_history(self.path, self.record())[-1]["values"]

    def log_settings(
        self, iteration: int, env_steps: int, values: Mapping[str, object], partial: bool = False
    ) -> None:
        """Record the settings of the rounds after `iteration`.

        With `partial`, one that is left out is as it was, and a new one is as it has always been.
        """
        record = self.record()
        history = settings_history(self.path, record)
        last, kept = history[-1]["values"], [x for x in history if x["iteration"] < iteration]
        if self.progress.last_key() < 1:  # nothing here was trained with the earlier ones
            kept = []
        if partial:
            kept = [each | {"values": dict(values) | each["values"]} for each in kept]
            values = last | dict(values)
        if not kept or kept[-1]["values"] != values:
            kept.append({"iteration": iteration, "env_steps": env_steps, "values": values})
        self.amend(settings=kept)
        if record.get("own_script") and values:
            self._describe_for_diff(record, values).rewind(iteration)

    def _describe_for_diff(
        self, record: dict[str, Any], settings: Mapping[str, object]
    ) -> FingerprintLog:
        described = record["config"] | ({"settings": settings} if settings else {})
        self.fingerprints = FingerprintLog(self.path, described, system=record["system"])
        return self.fingerprints

    def levels(self) -> LevelSet:
        """Return the config's levels or, if the run was reconfigured, all that it has had."""
        pools = self.record()["config"]["curriculum"]["levels"]
        if self.steering.path.exists():
            with contextlib.suppress(SeedschedError, OSError):  # it may have no checkpoint yet
                tree = restore.read_outline(checkpoints.snapshot_in(self.path).read_bytes())
                if (history := tree["catalog"])["generation"]:
                    pools = history["pools"] or tree["config"]["levels"]
        return LevelSet([Pool(**pool) for pool in pools])

    def training(self) -> tuple[LevelSet, Training]:
        """Return the run's present levels, and all the levels and environments that it has had."""
        record = self.record()
        current = ever = self.levels()
        with contextlib.suppress(InvalidArgumentError):  # it has no checkpoint yet
            catalog = restore.catalog_in(checkpoints.snapshot_in(self.path).read_bytes())
            current, ever = catalog.current, catalog.ever
        train, environments = record["config"]["train"], record.get("environments") or []
        options = train["config"].get("env_config", {})
        if not environments and (options or not record.get("own_script")):
            described = EnvironmentSpec.of(ever, options)
            environments = [
                described.model_copy(update={"make_env": train.get("make_env")}).to_json()
            ]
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
        """Make room for a new run. The files of one that got anywhere move to a subfolder."""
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

        `facts` go into run.json. The evaluations up to iteration
        `evaluated` stay too: a live run turns rounds that have no row.
        """
        self.check_own()
        self.upgrade()
        evaluated = max(iteration, evaluated)
        if self.progress.last_key() > iteration or self.evaluations.means.last_key() > evaluated:
            self.set_aside(copy=True)
        before = self.record() if self._record.exists() else {"id": secrets.token_hex(8)}
        record = {"version": VERSION, "run_name": run_name, "config": config, "system": system}
        record |= {key: before[key] for key in _LASTING if key in before}
        earlier_releases = releases_of(before) if iteration and "system" in before else []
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
        self._in_force = text_of(["", *(row["in_force"] for row in self.steering.read())][-1])
        self._swept = self.sweep_steps()

    def upgrade(self) -> None:
        """Bring the tables of an earlier version to today's, so that rows can be added."""
        if self._record.exists() and (record := self.record())["version"] < VERSION:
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
        names = (self.path / f"{ASIDE}{number}" for number in itertools.count(1))
        aside = next(name for name in names if not name.exists())
        self.transfer(aside, copy)
        return aside

    def transfer(self, target: Path, copy: bool = False) -> None:
        """Move or copy the files.

        The record arrives first and leaves last, so no table lacks one.
        """
        target.mkdir(exist_ok=True)
        files.write_atomically(target / self._record.name, self._record.read_bytes())
        for path in self.own_files():
            new = target / path.relative_to(self.path)
            new.parent.mkdir(exist_ok=True)
            if copy:
                shutil.copyfile(path, new)
                files.sync(new)
            else:
                path.replace(new)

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
        ids, drawn, levels = outcomes["level"], outcomes["ticket"], catalog.ever
        own: dict[str, list[str]] = {}
        if levels.has_tasks:
            distinct, places = np.unique(ids, return_inverse=True)
            names = [cell_text(levels[number].name) for number in distinct.tolist()]
            if any(names):
                own["task"] = [names[place] for place in places.tolist()]
        for place, name in enumerate(catalog.metrics if len(outcomes) else ()):
            known = place < metric_count(outcomes)
            column = number_cells(outcomes["metrics"][:, place]) if known else []
            own[heading(name, "metric", (*EPISODE_COLUMNS, "task"))] = column
        extra = self.episodes.widen([*own])[len(EPISODE_COLUMNS) :]

        pools, places = np.unique(levels.pool_of(ids), return_inverse=True)
        firsts = [levels[levels.offsets[pool]] for pool in pools.tolist()]
        games = [f"{cell_text(x.env_name)},{cell_text(x.distribution_mode)}" for x in firsts]
        self.episodes.append_columns(
            [
                itertools.repeat(str(round)),
                number_cells(tickets.worker(drawn)),
                number_cells(tickets.lane(drawn)),
                np.array(games, object)[places].tolist(),
                number_cells(catalog.start_levels(ids, drawn)),
                number_cells(outcomes["episode_return"]),
                number_cells(outcomes["length"]),
                number_cells(outcomes["success"], blank=outcomes["success"] < 0),
                number_cells(outcomes["score"]),
                itertools.repeat(str(env_steps)),
                *(own.get(name) or itertools.repeat("") for name in extra),
            ]
        )

    def log_steering(self, iteration: int, env_steps: int, lines: Sequence[str]) -> None:
        if (text := "; ".join(lines)) != self._in_force:
            self.steering.put(iteration, [(iteration, env_steps, text)])
            self._in_force = text

    def log_sweep(self, iteration: int, played: Sequence[Played]) -> int:
        """Write a sweep's row, and return the steps of all sweeps so far."""
        mean = sum(p.episode_return for p in played) / len(played)
        steps = sum(p.length for p in played)
        self.sweeps.put(iteration, [(iteration, len(played), steps, mean)])
        self._swept += steps
        return self._swept

    def sweep_steps(self) -> int:
        with self.sweeps.reading():
            return sum(int(row["steps"]) for row in self.sweeps.read())

    def log_progress(self, iteration: int, env_steps: int, metrics: Mapping[str, float]) -> None:
        values = [metrics.get(column, math.nan) for column in PROGRESS_COLUMNS[2:]]
        self.progress.append(
            [(iteration, env_steps, *(None if math.isnan(v) else v for v in values))]
        )

    def next_checkpoint(self, iteration: int) -> Path:
        """Return where to save.

        The logs reach the disk first, so no checkpoint is ahead of them.
        """
        logs = (*self._logs, *self._optional_logs())
        for path in (*(log.path for log in logs), self.fingerprints.path):
            files.sync(path)
        return self.path / "checkpoints" / f"checkpoint_{iteration:06d}"

    def prune(self, keep: int | None) -> None:
        """Delete all but the last `keep` checkpoints, and any that a crash left unfinished."""
        for draft in self.path.glob("checkpoints/.checkpoint_*"):
            shutil.rmtree(draft)
        for old in list(checkpoints.in_folder(self.path).values())[: -keep if keep else 0]:
            # Renamed first, so that a crash cannot leave half a checkpoint under its name.
            shutil.rmtree(old.rename(old.with_name(f".{old.name}.pruned")))


def runs_in(folder: Path) -> list[Path]:
    """Return the run folders at any depth, but none inside another run's or a hidden folder."""
    own = RunFolder(folder)
    # Other tools write a run.json too. Beside our tables, one that is not ours is damaged.
    has_tables = own.episodes.path.exists() and not own.episodes.is_foreign()
    if own.has_own_record() or (has_tables and (folder / "run.json").exists()):
        return [folder]
    inside = (path for path in sorted(folder.glob("[!.]*")) if path.is_dir())
    return [run for path in inside for run in runs_in(path)]


def _event_files(run_folder: Path) -> list[Path]:
    """Return our event files. Those of a user's own writer have no fraction of a second."""
    paths = run_folder.glob(f"{TENSORBOARD}/events.out.tfevents.*")
    return sorted(path for path in paths if re.fullmatch(r"\d{6}", [*path.name.split("."), ""][4]))
