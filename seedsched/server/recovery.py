"""Loads the stored runs as the daemon starts. A run that cannot be loaded is set aside."""

from __future__ import annotations

import logging

from seedsched.core import loading, snapshot, stored
from seedsched.core.strategies import registry
from seedsched.errors import SnapshotError, StorageError
from seedsched.server import logs
from seedsched.server.served import Glance, Served
from seedsched.storage.writer import Writer


class Recovery:
    """The methods block, so call them in a thread."""

    def __init__(self, run: Served, writer: Writer) -> None:
        self.run = run
        self.damage: StorageError | None = None
        self.built_in = True  # whether `load` runs none of a user's code
        try:
            self._read(writer)
        except Exception as error:
            self._set_aside(error)
            if isinstance(error, SnapshotError | StorageError):
                path = writer.database.path
                self.damage = StorageError(f"cannot load run {run.name!r} from {path}: {error}")

    def _read(self, writer: Writer) -> None:
        """Learn enough to list the run, whatever happens next."""
        self._stored = writer.read(self.run.name)
        self._handles = snapshot.decode(self._stored.handles)
        self._outline, self._saved_bytes = snapshot.outline(self._stored.snapshot)
        config, history = self._outline["config"], stored.history_in(self._outline)
        self.run.described = lambda: (config, history)
        self.built_in = set(registry.names_in(config["strategy"])) <= registry.built_in_names()
        self.run.glance = Glance(
            self._handles["epoch"],
            self._outline["round"],
            sum(p.get("num_levels") or len(p.get("seeds") or p["tasks"]) for p in config["levels"]),
            self._outline["episodes"],
            config["strategy"]["name"],
            config["updates"],
            generation=history.get("generation", 0),
            metrics=tuple(config.get("metrics", ())),
        )

    def load(self) -> None:
        run = self.run
        if run.set_aside:
            return
        blob, _, journal = self._stored
        del self._stored
        try:
            run.reserve(loading.config_of(self._outline), self._saved_bytes)
            run.open(
                lambda build: loading.load(
                    blob, run.name, handles=self._handles, journal=journal, build=build
                )
            )
        except BaseException as error:  # importing a user's strategy may even call sys.exit()
            self._set_aside(error)
            return
        run.snapshot_bytes, run.entries = len(blob), len(journal)
        run.journal_bytes = sum(len(entry.payload) for entry in journal)
        logs.event("run_recovered", run=run.name, round=run.glance.round)

    def _set_aside(self, error: BaseException) -> None:
        self.run.load_failure = str(error) or type(error).__name__
        self.run.close(self.run.load_failure)
        logs.event("run_unusable", logging.ERROR, run=self.run.name, error=self.run.load_failure)
