"""Reads the tasks in a file, which is a table, an export, or a list in JSON or YAML."""

from __future__ import annotations

from pathlib import Path

from seedsched.config import table as tables
from seedsched.config.table import Columns, Game, LineError, Table
from seedsched.config.text import SAVE_AS_UTF8, UNDECODED, read_text
from seedsched.config.yaml_file import Document
from seedsched.core.plain import TaskEntry
from seedsched.errors import ConfigError

_NAMES = ("name", "task", "task_name")


def read_tasks(path: Path, game: Game) -> tuple[list[TaskEntry], Columns]:
    """Return the tasks, and the columns that an export holds beside their parameters."""
    text = read_text(path, tables.MAX_BYTES)
    is_json = text.lstrip().startswith("{")
    if not is_json and path.suffix.lower() in (".json", ".yaml", ".yml"):
        listed = Document.read(path).data
        if not isinstance(listed, list):
            raise ConfigError(f"{path} should hold a list of tasks")
        return listed, {}
    with tables.errors_in(path, is_json):
        table = _read_json_export(text) if is_json else _read_table(text.split("\n"))
        keys = [heading for name in _NAMES for heading in table.find([name])]
        if not keys:
            raise LineError(table.line, "found no column headed `name`, for the tasks' names")
        if table.is_export:
            _refuse_undivided(table)
            table.keep_game(game)
            table.rows = [row for row in table.rows if row.cells.get(keys[0])]
            parameters = table.sections["parameters:"]
        else:
            parameters = {heading: heading for heading in table.headings if heading != keys[0]}
        tasks = _tasks(table, keys[0], parameters)
        if not tasks:
            raise ValueError(f"it lists no tasks of {game[0]}")
        columns = {}
        for name, heading in table.sections["columns:"].items():
            if values := table.column(heading):
                columns[name] = [values.get(row.line) for row in table.rows]
    return tasks, columns


def _read_json_export(text: str) -> Table:
    rows = tables.parse_json(text).get("levels")
    if isinstance(rows, list) and all(isinstance(row, dict) for row in rows):
        table = tables.from_objects(rows)
        if table.is_export:
            return table
    raise ValueError("it should hold a list of tasks")


def _read_table(lines: list[str]) -> Table:
    header = tables.find_header(lines, _NAMES)
    if header is None:
        raise ValueError("found no column headed `name`, for the tasks' names")
    table = tables.read_csv(lines, *header)
    if table.is_export:
        return table
    for row in table.rows:
        written = lines[row.line - 1].lstrip(' "')
        alone = sum(map(bool, row.cells.values())) == 1
        undivided = len(table.headings) > 1 and table.delimiter not in written
        if undivided or written.startswith("#" if alone else "# "):
            raise LineError(
                row.line, "is this row a comment, or a task? Delete it, or write it as the others"
            )
    table.refuse_summaries()
    return table


def _refuse_undivided(table: Table) -> None:
    """Older exports have no dividers, so their parameters would be lost among the statistics."""
    for heading in table.headings:
        if heading not in {"name", "probes", "retired", *tables.EXPORT_HEADINGS}:
            raise LineError(
                table.line,
                f"is {heading!r} a parameter? Export the run again, or put the parameters last, "
                "after an empty column headed 'parameters:'",
            )


def _tasks(table: Table, key: str, parameters: dict[str, str]) -> list[TaskEntry]:
    if UNDECODED.search("".join(parameters)):
        raise LineError(table.line, SAVE_AS_UTF8)
    if "name" in parameters:
        raise LineError(table.line, "two columns are headed 'name'")
    values = {parameter: table.column(heading) for parameter, heading in parameters.items()}
    tasks: dict[str, TaskEntry] = {}
    for row in table.rows:
        name = table.text(row, key)
        if not name:
            raise LineError(row.line, "a name is missing")
        if name in tasks:
            raise LineError(row.line, f"task {name!r} is listed twice")
        given = {parameter: x[row.line] for parameter, x in values.items() if row.line in x}
        tasks[name] = {"name": name, **given}
    return list(tasks.values())
