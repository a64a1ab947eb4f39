"""Keeps modules importable under the names that they had in earlier releases.

Users' programs import these names, and the pickles in their checkpoints hold them. When you move a
released module or rename a name in it, add a line here. Never remove one.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

_INTEGRATION = "rllib.integration"

# A module's old name, and the modules that now hold its contents.
MODULES: dict[str, tuple[str, ...]] = {
    "config.arms": ("experiments.comparison",),
    "config.run_file": ("config.config_file",),
    "core.scheduler": ("core.state",),
    "envs.engine": ("envs.engines.protocol",),
    "envs.fresh_states": ("envs.engines.fresh_states",),
    "envs.procgen_engine": ("envs.engines.procgen",),
    "envs.procgen_library": ("envs.engines.procgen_library",),
    "envs.procgen_options": ("envs.engines.procgen_options",),
    "envs.rebuilt": ("envs.engines.rebuilt",),
    "envs.replay_engine": ("envs.engines.seeded",),
    "report": ("experiments.report",),
    "report.data": ("experiments.report.data",),
    "report.figures": ("experiments.report.figures",),
    "report.page": ("experiments.report.page",),
    "report.pictures": ("experiments.report.pictures",),
    "rllib.algorithm": (f"{_INTEGRATION}.subclasses",),
    "rllib.configure": (f"{_INTEGRATION}.configure",),
    "rllib.extend": (f"{_INTEGRATION}.extend",),
    "rllib.files": (f"{_INTEGRATION}.filesystems",),
    "rllib.from_file": ("rllib.commands.from_file",),
    "rllib.job": (f"{_INTEGRATION}.job",),
    "rllib.learner": (f"{_INTEGRATION}.subclasses",),
    "rllib.models": (f"{_INTEGRATION}.models",),
    "rllib.normalizers": (f"{_INTEGRATION}.normalizers",),
    "rllib.policy": (f"{_INTEGRATION}.policy",),
    "rllib.results": ("experiments.results",),
    "rllib.resume": ("experiments.resume",),
    "rllib.runner": (f"{_INTEGRATION}.runner", f"{_INTEGRATION}.subclasses"),
    "rllib.scoring": (f"{_INTEGRATION}.scoring",),
    "rllib.settings": (f"{_INTEGRATION}.plan",),
    "rllib.train": ("rllib.commands.train",),
    "run.local": ("run.scheduler",),
    "training": (),
    "training.checkpoints": ("experiments.checkpoints",),
    "training.determinism": ("repro.determinism",),
    "training.fingerprints": ("repro.fingerprints",),
    "training.generators": ("repro.generators",),
    "training.intervals": ("experiments.statistics",),
    "training.local_ray": ("rllib.local_ray",),
    "training.run_folder": ("experiments.run_folder",),
    "training.scores": ("scoring.rollouts",),
    "training.signals": ("scoring.chunks",),
    "training.summary": ("experiments.statistics",),
    "training.tables": ("experiments.tables",),
    "v1.access": ("transport.access",),
    "v1.columns": ("transport.columns",),
    "v1.failures": ("transport.failures",),
}

# Within an old module: a name, and what it is called now.
_RENAMED = {
    "config.run_file": {"RunFile": "ConfigFile"},
    "envs.replay_engine": {"ReplayEngine": "SeededEngine"},
}


class _Forwarder:
    """Python's import system asks this for a module only after it found no file of that name."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        if package != "seedsched" or old not in MODULES:
            return None
        has_children = any(other.startswith(f"{old}.") for other in MODULES)
        return ModuleSpec(name, _Loader(), is_package=has_children)


class _Loader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__.partition(".")[2]
        for home in MODULES[old]:
            contents = vars(importlib.import_module(f"seedsched.{home}"))
            for name, value in contents.items():
                if name == "__all__" or not name.startswith("__"):
                    setattr(module, name, value)
        for before, now in _RENAMED.get(old, {}).items():
            setattr(module, before, getattr(module, now))


def install() -> None:
    sys.meta_path.append(_Forwarder())
