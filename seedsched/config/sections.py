"""Reads and validates both sections of a config file, with the command line's overrides."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from seedsched.config.pools import expand_pools
from seedsched.config.strategy_classes import load_classes
from seedsched.config.train import TrainConfig, check_sweep
from seedsched.config.yaml_file import Document
from seedsched.core.curriculum import DEFAULT_STRATEGY, Curriculum
from seedsched.core.model import keywords
from seedsched.errors import ConfigError, suggest

_SECTIONS = ("curriculum", "train")
C = TypeVar("C", bound=Curriculum)


def read_sections(path: Path, overrides: Sequence[str], kind: type[C]) -> tuple[C, TrainConfig]:
    """The `curriculum` section as a `kind`, and the `train` section."""
    document, folder = Document.read(path), path.parent
    with document.located():
        if document.data is None:
            raise ConfigError("the file is empty; `seedsched init` writes an example")
        data = keywords(document.data, "the file")
        bare = "levels" in data and "curriculum" not in data
        if bare:
            data = {"train": data.pop("train", None), "curriculum": data}
        for key in data.keys() - {*_SECTIONS, "$schema"}:
            raise ConfigError(f"unknown key {key!r}; {suggest(key, _SECTIONS)}")
        if "curriculum" not in data:
            raise ConfigError("the section `curriculum` is missing")
    for override in overrides:
        _apply(data, override)
    if overrides:
        document.source += " with " + ", ".join(overrides)
    with document.located("" if bare else "curriculum"):
        section = keywords(data["curriculum"], "curriculum")
        if "levels" in section:
            section["levels"] = expand_pools(section["levels"], folder)
        load_classes(section.get("strategy"), folder)
        curriculum = kind(**section)
    with document.located("train"):
        section = keywords(data.get("train") or {}, "train")
        evaluation = section.get("evaluation")
        if isinstance(evaluation, dict) and "levels" in evaluation:
            evaluation["levels"] = expand_pools(evaluation["levels"], folder)
        train = TrainConfig(**section)
    if train.sweep:
        check_sweep(curriculum.strategy)
    return curriculum, train


def _default_strategy(steps: list[str]) -> str | None:
    """The strategy that stands at this path when the file names none; None if none does."""
    if steps == ["curriculum", "strategy"]:
        return DEFAULT_STRATEGY
    in_stage = steps[:3] == ["curriculum", "strategy", "stages"] and steps[4:] == ["strategy"]
    return "uniform" if in_stage else None


def _apply(data: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    steps = re.findall(r"[^.\[\]\s]+", key)
    if not equals or not steps or not text.strip():
        raise ConfigError(f"--set {override}: write KEY=VALUE, such as train.config.lr=0.001")
    if steps[0] not in _SECTIONS:
        homes = {"curriculum": Curriculum.model_fields, "train": TrainConfig.model_fields}
        home = next((name for name, fields in homes.items() if steps[0] in fields), None)
        if home is None:
            known = [f"{name}.{each}" for name, fields in homes.items() for each in fields]
            hint = suggest(key, [*known, *_SECTIONS])
            raise ConfigError(f"--set {override}: unknown key {steps[0]!r}; {hint}")
        steps.insert(0, home)
    value = Document(text + "\n", f"--set {key}").data
    node: Any = data
    for depth, step in enumerate(steps, 1):
        place: Any = step
        if isinstance(node, list) and step.isdecimal() and int(step) < len(node):
            place = int(step)
        elif not isinstance(node, dict):
            raise ConfigError(f"--set {override}: {'.'.join(steps[: depth - 1])} has no {step!r}")
        elif (default := _default_strategy(steps[:depth])) and not isinstance(node.get(step), dict):
            node[step] = {"name": node.get(step) or default}
        elif node.get(step) is None:
            node[step] = {}
        if depth == len(steps):
            node[place] = value
        node = node[place]
    # A length given on the command line replaces the file's, in whichever unit that is.
    lengths = {"iterations", "total_steps"}
    if steps[0] == "train" and steps[-1] in lengths and len(steps) == 2 and value is not None:
        data["train"].pop((lengths - {steps[-1]}).pop(), None)
