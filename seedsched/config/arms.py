"""An arm of a comparison: a config file with one strategy and one seed."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

from seedsched.config.run_file import RunFile
from seedsched.config.train import EvaluationConfig


def load_arm(path: Path, strategy: str, seed: int, overrides: Sequence[str] = ()) -> RunFile:
    """A strategy is a name, then any `:option=value`. The file's own keeps the file's options."""
    base = RunFile.load(path, overrides)
    name, *options = strategy.split(":")
    changes = [f"curriculum.seed={seed}", f"train.config.seed={seed}"]
    if name != base.curriculum.strategy.name:
        changes.append(f"curriculum.strategy={json.dumps(name)}")
    changes += [f"curriculum.strategy.{option}" for option in options]
    if base.train.evaluation is None:
        changes.append(f"train.evaluation.every={EvaluationConfig().every}")
    return RunFile.load(path, [*overrides, *changes])
