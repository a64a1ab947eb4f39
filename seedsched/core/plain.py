"""Checks the data that users attach to levels. A daemon stores it, and never acts on it."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from seedsched.core import limits
from seedsched.core.snapshot import parse_cost

Cell = float | str | None
TaskEntry = dict[str, Any]  # `name`, and beside it the parameters


def name(what: str, value: object) -> str:
    """A name that is safe in a line of text, and as a key in a snapshot."""
    text = str(value) if type(value) is int else value
    if not isinstance(text, str):
        raise ValueError(f"{what} should be text, got {value!r:.60}; put it in quotes")
    text = text.strip()
    if not (0 < len(text) <= limits.MAX_NAME_LENGTH and text.isprintable() and text[0] != "$"):
        raise ValueError(
            f"{what} should be 1 to {limits.MAX_NAME_LENGTH} printable characters that do not "
            f"start with $, got {value!r:.60}"
        )
    return text


def task(entry: object) -> TaskEntry:
    """A bare name is a task with no parameters."""
    given = dict(entry) if isinstance(entry, Mapping) else {"name": entry}
    if "name" not in given:
        raise ValueError(f"each task needs a `name`, and {entry!r:.60} has none")
    own = name("a task's name", given.pop("name"))
    try:
        return {"name": own, **_value(given, limits.MAX_PARAM_DEPTH)}
    except ValueError as error:
        raise ValueError(f"task {own!r}: {error}") from None


def _value(value: object, depth: int) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, Mapping | list | tuple):
        if depth < 0 or len(value) > limits.MAX_TASK_VALUES:
            raise ValueError(
                f"its parameters are past the limit of {limits.MAX_PARAM_DEPTH} nested lists or "
                f"mappings, or of {limits.MAX_TASK_VALUES:,} values"
            )
        if isinstance(value, Mapping):
            return {name("a key", key): _value(item, depth - 1) for key, item in value.items()}
        return [_value(item, depth - 1) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"a parameter is {value}, and numbers must be finite")
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise ValueError(
        "parameters are numbers, text, true, false, null, lists and mappings, but one is a "
        f"{type(value).__name__}. Give it a name here, and look that up in make_env"
    )


def check_tasks(tasks: list[TaskEntry]) -> None:
    """The limits on all the tasks of one run together."""
    text = json.dumps(tasks, separators=(",", ":")).encode()
    if (
        len(tasks) > limits.MAX_TASKS
        or len(text) > limits.MAX_TASK_BYTES
        or parse_cost(text) - len(text) // 16 > limits.MAX_TASK_VALUES
    ):
        raise ValueError(
            f"a run's tasks are limited to {limits.MAX_TASKS:,}, with about "
            f"{limits.MAX_TASK_VALUES:,} values and {limits.MAX_TASK_BYTES >> 20} MiB of JSON in "
            f"all; these are {len(tasks):,}, with {len(text):,} bytes. Keep large data in files, "
            "and name those"
        )


def column(key: str, cells: object) -> tuple[Cell, ...]:
    """NaN becomes None, which stands for a blank cell."""
    if isinstance(cells, str | Mapping) or not isinstance(cells, Iterable):
        raise ValueError(f"column {key!r} should be a list with a value for each level")
    return tuple(_cell(key, cell) for cell in cells)


def _cell(key: str, cell: object) -> Cell:
    cell = cell.item() if isinstance(cell, np.generic) else cell
    if cell is None or isinstance(cell, str):
        return cell
    if not isinstance(cell, int | float) or abs(cell) > limits.MAX_MAGNITUDE:
        raise ValueError(f"column {key!r} holds {cell!r:.60}, which is no finite number or text")
    return None if math.isnan(cell) else float(cell)


def columns_fit(tables: list[dict[str, tuple[Cell, ...]]]) -> bool:
    """Whether the columns of all pools of one run are within the limits."""
    names = {key for table in tables for key in table}
    return len(names) <= limits.MAX_COLUMNS and len(json.dumps(tables)) <= limits.MAX_COLUMN_BYTES
