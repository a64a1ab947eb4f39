"""Reads the level files and task files that pools name, and expands ranges of seeds."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from seedsched.config import tables
from seedsched.config.tables import Columns, Game, LineError, Row, Table, column_name
from seedsched.config.text import SAVE_AS_UTF8, UNDECODED, read_text
from seedsched.config.yaml_file import Document
from seedsched.core import games
from seedsched.core.features import Features
from seedsched.core.levels import TaskEntry, checked_column, checked_task, columns_fit, game_label
from seedsched.core.limits import MAX_LEVELS, MAX_START_LEVEL
from seedsched.errors import ConfigError, SeedschedWarning, suggest

_LEVEL_HEADINGS = ("seed", "seeds", "level", "levels", "start_level", "level_seed")
_RANGE = re.compile(r"([0-9]{1,20}) ?(?:-|–|\.\.) ?([0-9]{1,20})")
_WHOLE_NUMBER = re.compile(r"([0-9]{1,20})([.,]0*)?")
# NumPy's savetxt writes every digit, whereas a spreadsheet's 1.23E+09 has lost some.
_SCIENTIFIC = re.compile(r"[0-9]\.[0-9]{9,}[eE]\+0[0-9]")

_TASK_HEADINGS = ("name", "task", "task_name")
_TASK_KEYS = ("tasks", "held_out_tasks")


def expand_pools(pools: object, folder: Path) -> Any:
    """Return the pools with their files read and their ranges of seeds expanded.

    A value that is not a pool or a list of pools is returned unchanged, for validation to refuse.
    """
    if isinstance(pools, Mapping):
        pools = [pools]
    if not isinstance(pools, list | tuple):
        return pools
    expanded = []
    for index, pool in enumerate(pools):
        try:
            expanded.append(_expand(dict(pool), folder) if isinstance(pool, Mapping) else pool)
        except (ConfigError, ValueError) as error:
            raise ConfigError(f"levels[{index}]: {error}", f"levels[{index}]") from None
    # Columns that the user did not ask for must not make the config too large.
    with_unrequested_columns = [
        pool
        for written, pool in zip(pools, expanded, strict=True)
        if isinstance(pool, dict) and "columns" in pool and "columns" not in written
    ]
    if not columns_fit([pool["columns"] for pool in with_unrequested_columns]):
        message = "the level files' other columns are too large to keep; name a few under `columns`"
        warnings.warn(message, SeedschedWarning, stacklevel=2)
        for pool in with_unrequested_columns:
            del pool["columns"]
    return expanded


def _path(key: str, file: object, folder: Path) -> Path:
    if not isinstance(file, str | os.PathLike):
        raise ValueError(f"{key} should be a path, got {file!r:.60}")
    path = folder / os.path.expanduser(file)
    if not path.exists() and "\\" in str(file):  # written on Windows
        return folder / str(file).replace("\\", "/")
    return path


def _column_names(columns: object) -> list[str] | None:
    """Return the columns that a pool asks for by name.

    Return None if the pool gives the columns' values itself, or has no `columns`.
    """
    if isinstance(columns, str):
        return [columns]
    if isinstance(columns, list | tuple):
        return [str(name) for name in columns]
    return None


def _game(pool: dict[str, Any]) -> Game:
    if "env_name" not in pool:
        raise ValueError("env_name is required")
    mode = pool.get("distribution_mode")
    return games.resolve(str(pool["env_name"]), None if mode is None else str(mode))


def _fill_seeds(pool: dict[str, Any], folder: Path, column: str | None) -> None:
    """Replace the pool's `file` with the file's seeds and columns."""
    path = _path("file", pool.pop("file"), folder)
    if pool.keys() & {"seeds", "start_level", "num_levels"}:
        raise ValueError("give either a file, or seeds, or start_level and num_levels")
    has_column_values = isinstance(pool.get("columns"), Mapping)
    wanted = [] if has_column_values else _column_names(pool.pop("columns", None))
    pool["seeds"], columns = read_levels(path, _game(pool), column, wanted)
    if columns:
        pool["columns"] = {name: checked_column(name, cells) for name, cells in columns.items()}


def _fill_tasks(pool: dict[str, Any], folder: Path, column: str | None) -> None:
    """Replace the pool's `tasks_file` and `held_out_tasks_file` with the files' tasks."""
    exported_columns: Columns = {}
    for key in _TASK_KEYS:
        file_key = f"{key}_file"
        if file_key not in pool:
            continue
        if key in pool:
            raise ValueError(f"give either {key} or {file_key}, not both")
        path = _path(file_key, pool.pop(file_key), folder)
        pool[key], columns = read_tasks(path, _game(pool), column)
        if key == "tasks":
            exported_columns = columns
    if exported_columns and pool.get("columns") is None:
        pool["columns"] = exported_columns
    wanted = _column_names(pool.get("columns"))
    if wanted is not None and isinstance(pool.get("tasks"), list | tuple):
        _move_parameters_to_columns(pool, wanted, exported_columns)


def _move_parameters_to_columns(
    pool: dict[str, Any], wanted: list[str], exported_columns: Columns
) -> None:
    """Fill the `wanted` columns, from an export's columns or else from the tasks' parameters.

    A column describes a task to the strategy, so its values no longer go to the environment.
    """
    tasks = [checked_task(task) for task in pool["tasks"]]
    parameters = {key for task in tasks for key in task if key != "name"}
    known = parameters | exported_columns.keys()
    columns: Columns = {}
    for name in wanted:
        if name not in known:
            raise ValueError(f"no task has {name!r}, which `columns` names; {suggest(name, known)}")
        columns[name] = exported_columns.get(name) or [task.get(name) for task in tasks]
    pool["columns"] = columns

    moved = set(wanted) - exported_columns.keys()
    for key in _TASK_KEYS:
        if isinstance(pool.get(key), list | tuple):
            pool[key] = [
                {name: value for name, value in checked_task(task).items() if name not in moved}
                for task in pool[key]
            ]


def _expand(pool: dict[str, Any], folder: Path) -> dict[str, Any]:
    has_file = pool.keys() & {"file", "tasks_file", "held_out_tasks_file"}
    column = pool.pop("column", None) if has_file else None
    if column is not None:
        column = str(column)
    if "file" in pool:
        _fill_seeds(pool, folder, column)
    _fill_tasks(pool, folder, column)
    if isinstance(pool.get("features"), str | os.PathLike):
        pool["features"] = _read_features(_path("features", pool["features"], folder))
    seeds = pool.get("seeds")
    if isinstance(seeds, str):
        seeds = [seeds]
    # A set of the types is the quickest test of a list that may have millions of seeds.
    if isinstance(seeds, list) and str in set(map(type, seeds)):
        pool["seeds"] = _expand_ranges(seeds)
    return pool


def _expand_ranges(seeds: list[object]) -> list[object]:
    """Replace each text, such as "3, 17-19", with its seeds."""
    parts: list[Sequence[object]] = []
    for item in seeds:
        if isinstance(item, str):
            text = item.replace("\n", " ").strip("[]() ")
            parts += [parse_seeds(cell) for cell in split_seeds(text)]
        else:
            parts.append([item])
    if sum(map(len, parts)) > MAX_LEVELS:
        raise ValueError(f"a run holds at most {MAX_LEVELS:,} levels")
    return [seed for part in parts for seed in part]


def _read_features(path: Path) -> dict[str, object]:
    try:
        return Features.of(np.lib.format.open_memmap(path, "r")).model_dump()
    except (OSError, ValueError) as error:
        raise ValueError(f"features: {path} should be a table from numpy.save: {error}") from None


def read_levels(
    path: Path, game: Game, column: str | None = None, wanted: Sequence[str] | None = None
) -> tuple[list[int], Columns]:
    """Return the seeds of `game`, and the `wanted` other columns (by default, all columns)."""
    text = read_text(path, tables.MAX_BYTES)
    is_json = bool(re.match(r"\s*(\[\s*)?\{", text))
    with tables.errors_in(path, is_json):
        if is_json:
            table, key = _read_json(text, column)
        else:
            table, key = _read_lines(text.split("\n"), column)
        table.keep_game(game)
        if table.is_export and "name" in table.headings:  # a row with a name is a task
            table.rows = [row for row in table.rows if not row.cells.get("name")]
        line_of_seed = _seed_lines(table, key)
        if not line_of_seed:
            raise ValueError(f"the file lists no levels of {game_label(*game)}")
        columns = {}
        for name, heading in _other_columns(table, key, wanted).items():
            written = heading + "".join(row.cells.get(heading, "") for row in table.rows)
            if wanted is None and UNDECODED.search(written):
                message = f"{path}: column {heading!r} is left out, because {SAVE_AS_UTF8}"
                warnings.warn(message, SeedschedWarning, stacklevel=2)
                continue
            try:
                values = table.column(heading)
            except tables.MixedColumnError as error:
                if wanted is not None:
                    raise
                message = f"{path}, line {error.line}: {error}. The column is left out"
                warnings.warn(message, SeedschedWarning, stacklevel=2)
                continue
            if values or wanted:
                columns[name] = [values.get(line) for line in line_of_seed.values()]
    return list(line_of_seed), columns


def _read_lines(lines: list[str], column: str | None) -> tuple[Table, str]:
    """Read a table or a plain list. Return the rows, and the heading of the levels' column."""
    header = tables.find_header(lines, [column_name(column)] if column else _LEVEL_HEADINGS)
    if header is None and column:
        raise ValueError(
            f"no column is named {column!r}; the file starts with {lines[0]!r:.80}. A plain list "
            "needs no `column:`"
        )
    if header is None:
        return _read_list(lines, 1), "seed"
    header_line, delimiter = header
    if delimiter not in lines[header_line - 1] and not column:  # a word alone heads a list
        tables.check_titles(lines[: header_line - 1], delimiter)
        return _read_list(lines, header_line), "seed"
    table = tables.read_csv(lines, header_line, delimiter)
    key = _level_heading(table, column)
    if not table.is_export:
        while table.rows and _is_total_without_level(table.rows[-1], key):
            table.rows.pop()
        table.refuse_total()
        for row in table.rows:
            if lines[row.line - 1].lstrip(' "').startswith("#"):
                raise LineError(row.line, "is this row a comment, or a level? Delete it, or its #")
    return table, key


def _is_total_without_level(row: Row, key: str) -> bool:
    return row.is_total and row.cells[key] in ("", row.label)


def _read_list(lines: list[str], first_line: int) -> Table:
    """Read a plain list of seeds as a table with the one column `seed`."""
    title = ""
    texts: dict[int, str] = {}  # by line, without comments
    for line, written in enumerate(lines[first_line - 1 :], first_line):
        if tables.SPREADSHEET_ERROR.fullmatch(written.strip(', ;\t"')):
            raise LineError(line, f"{written.strip()!r} is a spreadsheet's error, not a level")
        text = written.partition("#")[0].strip()
        if not text.strip(',;|" \t'):
            continue
        may_start_list = re.search(r"\d", text) or text in ("[", "(")
        if texts or may_start_list:
            texts[line] = text
        else:
            title = text
    if not texts:
        raise ValueError("found no levels, and no column named seed, level or start_level")

    first, last = min(texts), max(texts)
    in_brackets = texts[first][0] + texts[last][-1] in ("[]", "()")
    if in_brackets:
        texts[first] = texts[first][1:]
        texts[last] = texts[last][:-1]
    table = Table(["seed"])
    for line, text in texts.items():
        try:
            cells = split_seeds(text)
        except ValueError as error:
            raise LineError(line, str(error)) from None
        # A line with several cells may be a table's row: if there are other lines, or if the
        # title has as many cells.
        if len(cells) > 1 and not in_brackets:
            headings = tables.split_line(title, _delimiter(text))
            if len(texts) > 1 or len(headings) == len(cells):
                raise LineError(
                    line,
                    f"is {text!r:.40} a list of levels, a title or a table's row? Put one level on "
                    "each line or all levels in one row, and put # before a title. A table needs "
                    "commas, and a column that is headed seed or that `column:` names",
                )
        table.rows += [Row(line, {"seed": cell}) for cell in cells]
    return table


def _read_json(text: str, column: str | None) -> tuple[Table, str]:
    """Return a row for each item of the chosen list, and the heading of its levels."""
    items, column = tables.chosen_list(tables.parse_json(text), column, _LEVEL_HEADINGS)
    objects = [item if isinstance(item, dict) else {"seed": item} for item in items]
    table = tables.from_objects(objects)
    return table, _level_heading(table, column)


def _level_heading(table: Table, column: str | None) -> str:
    usual = ["start_level"] if table.is_export else _LEVEL_HEADINGS
    return table.key_heading(column, usual, "the levels")


def _seed_lines(table: Table, key: str) -> dict[int, int]:
    """Return the line of each seed, in the file's order."""
    lines: dict[int, int] = {}
    for row in table.rows:
        try:
            seeds = parse_seeds(table.text(row, key))
        except ValueError as error:
            raise LineError(row.line, str(error)) from None
        if len(lines) + len(seeds) > MAX_LEVELS:
            raise LineError(
                row.line, f"this line takes the file past the limit of {MAX_LEVELS:,} levels"
            )
        for seed in seeds:
            if seed in lines:
                raise LineError(row.line, f"level {seed} is listed twice (first at {lines[seed]})")
            lines[seed] = row.line
    return lines


def _other_columns(table: Table, key: str, wanted: Sequence[str] | None) -> dict[str, str]:
    """Return the heading of each column to keep, by the name that the pool gives it."""
    headings: dict[str, str] = {}
    for heading in table.headings + list(table.sections["metrics:"].values()):
        name = column_name(heading)
        if name in headings and not table.is_export:
            raise LineError(table.line, f"two columns are headed {name!r}")
        if heading != key and name not in tables.GAME_HEADINGS and not tables.is_index(heading):
            headings[name] = heading
    if wanted is None:
        return table.sections["columns:"] if table.is_export else headings
    headings |= table.sections["columns:"]
    names = [name if name in headings else column_name(name) for name in wanted]
    for name in names:
        if name not in headings:
            raise ValueError(f"the file has no column {name!r}; {suggest(name, headings)}")
    return {name: headings[name] for name in names}


def _delimiter(text: str) -> str:
    return next((mark for mark in ";|\t," if mark in text), " ")


def split_seeds(text: str) -> list[str]:
    """Return the seeds and ranges in one row of text, which has one kind of delimiter."""
    if text.isdecimal():
        return [text]
    zeros_follow = re.search(r"\b[1-9][0-9]{0,2}[, ]0[0-9]{2}\b", text)  # 1,000
    commas_differ = ", " in text and re.search(r"[0-9],[0-9]{3}\b", text)  # 3, 1,912
    if zeros_follow or commas_differ:
        raise ValueError(f"{text!r:.40} may have a mark for thousands; write digits only")
    text = re.sub(r" ([-–]|\.\.) ", r"\1", text)
    return [cell for cell in tables.split_line(text, _delimiter(text)) if cell]


def parse_seeds(cell: str) -> range:
    """Return the seeds of one number or one range. Raises ValueError with the cause."""
    whole_number = _WHOLE_NUMBER.fullmatch(cell)
    if whole_number and not tables.THOUSANDS.fullmatch(cell):
        first = last = int(whole_number[1])
    elif ends := _RANGE.fullmatch(cell):
        first, last = int(ends[1]), int(ends[2])
    elif _SCIENTIFIC.fullmatch(cell) and float(cell).is_integer():
        first = last = int(float(cell))
    else:
        raise ValueError(f"{cell!r:.40} is not a level; write digits only, as in 1912 or 0-199")
    if not first <= last <= MAX_START_LEVEL:
        raise ValueError(f"{cell!r} runs backwards, or past the last level, {MAX_START_LEVEL}")
    return range(first, last + 1)


def read_tasks(path: Path, game: Game, column: str | None) -> tuple[list[TaskEntry], Columns]:
    """Return the tasks, and the columns that an export holds beside their parameters."""
    text = read_text(path, tables.MAX_BYTES)
    is_object = text.lstrip().startswith("{")
    is_structured = is_object or path.suffix.lower() in (".json", ".yaml", ".yml")
    with tables.errors_in(path, is_structured):
        if is_structured:
            data = tables.parse_json(text) if is_object else Document.read(path).data
            items, column = tables.chosen_list(data, column, ("tasks", "levels"))
            is_export = items and isinstance(items[0], dict) and tables.is_export(items[0])
            if not is_export:
                return [_named_by(column, item) for item in items], {}
            table = tables.from_objects(items)
        else:
            table = _read_task_table(text.split("\n"), column)
        # `name` wins over a column headed `task`, which is then a parameter.
        usual = [name for name in _TASK_HEADINGS if table.find([name])][:1]
        key = table.key_heading(column, usual, "the tasks' names")
        if table.is_export:
            _refuse_undivided(table)
            table.keep_game(game)
            table.rows = [row for row in table.rows if row.cells.get(key)]
            parameters = table.sections["parameters:"]
        else:
            parameters = {heading: heading for heading in table.headings if heading != key}
        tasks = _tasks_in(table, key, parameters)
        if not tasks:
            raise ValueError(f"the file lists no tasks of {game[0]}")
        columns = {}
        for name, heading in table.sections["columns:"].items():
            values = table.column(heading)
            if values:
                columns[name] = [values.get(row.line) for row in table.rows]
    return tasks, columns


def _named_by(column: str | None, task: Any) -> Any:
    """Return a task from a JSON or YAML list, with its key `column` renamed to `name`."""
    if column is None or not isinstance(task, dict):
        return task
    matches = [key for key in task if column_name(str(key)) == column_name(column)]
    has_value = len(matches) == 1 and task[matches[0]] is not None
    has_other_name = "name" in task and matches != ["name"]
    if not has_value or has_other_name:
        raise ValueError(f"each task should have a value for {column!r}, and no other name")
    [name_key] = matches
    parameters = {key: value for key, value in task.items() if key != name_key}
    return parameters | {"name": str(task[name_key])}


def _read_task_table(lines: list[str], column: str | None) -> Table:
    header = tables.find_header(lines, [column_name(column)] if column else _TASK_HEADINGS)
    if header is None:
        raise ValueError(
            f"found no column headed `{column or 'name'}`, for the tasks' names. To use another "
            "column, name it with `column:` beside the file"
        )
    table = tables.read_csv(lines, *header)
    if table.is_export:
        return table
    for row in table.rows:
        written = lines[row.line - 1].lstrip(' "')
        filled_cells = [cell for cell in row.cells.values() if cell]
        comment_mark = "#" if len(filled_cells) == 1 else "# "  # a task may be named #2
        lacks_delimiter = len(table.headings) > 1 and table.delimiter not in written
        if lacks_delimiter or written.startswith(comment_mark):
            raise LineError(
                row.line,
                "is this row a comment, or a task? Delete it, or write it like the other rows",
            )
    table.refuse_total()
    return table


def _refuse_undivided(table: Table) -> None:
    """Refuse an export with no dividers, whose parameters would be lost among the statistics."""
    for heading in table.headings:
        if heading not in {"name", "probes", "retired", *tables.EXPORT_HEADINGS}:
            raise LineError(
                table.line,
                f"is {heading!r} a parameter? Export the run again, or put the parameters last, "
                "after an empty column headed 'parameters:'",
            )


def _tasks_in(table: Table, key: str, parameters: dict[str, str]) -> list[TaskEntry]:
    if UNDECODED.search("".join(parameters)):
        raise LineError(table.line, SAVE_AS_UTF8)
    if "name" in parameters:
        raise LineError(table.line, "a parameter cannot be headed 'name'; rename that column")
    columns = {parameter: table.column(heading) for parameter, heading in parameters.items()}
    tasks: dict[str, TaskEntry] = {}
    for row in table.rows:
        name = table.text(row, key)
        if not name:
            raise LineError(row.line, "a name is missing")
        if name in tasks:
            raise LineError(row.line, f"task {name!r} is listed twice")
        given = {
            parameter: values[row.line]
            for parameter, values in columns.items()
            if row.line in values
        }
        tasks[name] = {"name": name, **given}
    return list(tasks.values())
