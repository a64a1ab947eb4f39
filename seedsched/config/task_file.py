"""Reads a table of tasks: a column of names, and a column for each parameter."""

from __future__ import annotations

from pathlib import Path

from seedsched.config import level_table
from seedsched.config.cells import check_one_kind, typed
from seedsched.config.level_table import Header, LineError, column_name
from seedsched.config.seeds import FORMULA_ERROR, clean
from seedsched.config.text import read_text
from seedsched.config.yaml_file import Document
from seedsched.core.limits import MAX_TASK_BYTES
from seedsched.core.plain import TaskEntry
from seedsched.errors import ConfigError

_NAMES = ("name", "task", "task_name")


def read_tasks(path: Path) -> list[TaskEntry]:
    """A blank cell leaves that parameter out. A JSON or YAML file holds the list itself."""
    if path.suffix.lower() in (".json", ".yaml", ".yml"):
        if not isinstance(tasks := Document.read(path).data, list):
            raise ConfigError(f"{path} should hold a list of tasks")
        return tasks
    lines = read_text(path, 4 * MAX_TASK_BYTES).split("\n")
    try:
        return _tasks(lines, _header(lines))
    except ValueError as error:
        where = f", line {error.line}" if isinstance(error, LineError) else ""
        raise ConfigError(f"{path}{where}: {error}") from None


def _header(lines: list[str]) -> Header:
    """The first line that has a column of names. Its names keep their case: they are keywords."""
    for number, line in enumerate(lines, 1):
        splits = ((mark, level_table.split(line, mark)) for mark in "\t;,|")
        delimiter, cells = max(splits, key=lambda split: len(split[1]))
        if set(map(column_name, cells)) & set(_NAMES):
            return Header(number, delimiter, [clean(cell).lstrip("# ") for cell in cells])
    raise ValueError("found no column headed `name`, which should hold the tasks' names")


def _tasks(lines: list[str], header: Header) -> list[TaskEntry]:
    heads = header.names
    key = next(head for name in _NAMES for head in heads if column_name(head) == name)
    used = [head for head in heads if head and not level_table.is_index(column_name(head))]
    if len(set(used)) < len(used):
        raise LineError(header.line, f"two columns are headed {max(used, key=used.count)!r}")
    rows: dict[str, dict[str, str]] = {}
    for line, row in level_table.rows(lines, header):
        cells = dict(zip(heads, row, strict=False))
        name, first = cells.get(key, ""), next(filter(None, row))
        if name == key or (first.startswith(("#", "```")) and not FORMULA_ERROR.fullmatch(first)):
            continue  # a repeated header, or a comment
        if any(row[len(heads) :]):
            raise LineError(line, f"this row has {len(row)} cells, and the header {len(heads)}")
        if failed := next(filter(FORMULA_ERROR.fullmatch, row), None):
            raise LineError(line, f"{failed!r} is a spreadsheet's error, not a value")
        if level_table.TOTAL.fullmatch(first):
            raise LineError(line, "is this a row of totals, or a task? Delete it, or rename it")
        if not name or name in rows:
            raise LineError(line, f"task {name!r} is listed twice" if name else "a name is missing")
        rows[name] = cells
    if not rows:
        raise ValueError("it lists no tasks")
    columns = {
        head: typed(head, [cells.get(head, "") for cells in rows.values()], header.delimiter)
        for head in used
        if head != key
    }
    for head, values in columns.items():
        check_one_kind(head, values)
    return [
        {"name": name} | {head: x[i] for head, x in columns.items() if x[i] is not None}
        for i, name in enumerate(rows)
    ]
