"""Reads a level file, which is JSON, a table or a list. What could be read two ways is refused."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from seedsched.config import level_table
from seedsched.config.level_table import COLUMNS, Cell, Game, LineError, column_name
from seedsched.config.seeds import FORMULA_ERROR, clean, is_seed, parse_seeds, split_seeds
from seedsched.config.text import read_text
from seedsched.core.levels import game_label
from seedsched.core.limits import MAX_LEVELS
from seedsched.errors import ConfigError

MAX_BYTES = 128 << 20
_NO_CELLS: dict[str, str] = {}
_TITLE = re.compile(r"\W*[^\W\d_]{2}")  # starts with a word, so it is no mistyped number
_LEVELS_IN_TITLE = re.compile(r"(?i)^\W*(seed|level)s?\W*[0-9]+\W*$|[:=]\W*[0-9]+ *[-,; ] *[0-9]")


class Table(NamedTuple):
    seeds: list[int]
    rows: list[dict[str, str]]  # for each seed, the other cells of its row
    delimiter: str


def read_levels(path: Path, game: Game, column: str | None = None) -> list[int]:
    return read_table(path, game, column).seeds


def read_table(path: Path, game: Game, column: str | None = None) -> Table:
    """The file's seeds in order. Rows that name another game or mode are left out."""
    seeds: dict[int, int] = {}  # each with its line
    line, rows = 1, []
    try:
        cells, delimiter = _cells(read_text(path, MAX_BYTES), game, column)
        for line, text, row in cells:
            found = parse_seeds(text)
            if len(seeds) + len(found) > MAX_LEVELS:
                raise ValueError(f"a run holds at most {MAX_LEVELS:,} levels")
            for seed in found:
                if seed in seeds:
                    raise ValueError(f"level {seed} is listed twice (first on line {seeds[seed]})")
                seeds[seed] = line
                rows.append(row)
    except ValueError as error:
        line = error.line if isinstance(error, LineError) else line
        raise ConfigError(f"{path}, line {line}: {error}") from None
    if not seeds:
        raise ConfigError(f"{path} lists no levels of {game_label(*game)}")
    return Table(list(seeds), rows, delimiter)


def _cells(text: str, game: Game, column: str | None) -> tuple[Iterator[Cell], str]:
    wanted = (column_name(column),) if column else COLUMNS
    if re.match(r"\s*(\[\s*)?\{", text):
        return _json(text, game, wanted), ","
    lines = text.split("\n")
    header = level_table.find_header(lines, wanted)
    if header is None and column:
        raise ValueError(f"no column is named {column!r}")
    if header is not None and len(header.names) > 1:
        return level_table.cells(lines, header, wanted, game), header.delimiter
    return _list(lines, header.line if header else 0), ","


def _list(lines: list[str], header_line: int) -> Iterator[Cell]:
    """Seeds and ranges, one a line or in a row. `#` starts a comment."""
    for line, text in enumerate(lines, 1):
        if FORMULA_ERROR.fullmatch(text.strip(', ;\t"')):
            raise LineError(line, f"{text.strip()!r} is a spreadsheet's error, not a level")
    texts = (line.partition("#")[0].strip() for line in lines[header_line:])
    rows = [(n, text) for n, text in enumerate(texts, header_line + 1) if text.strip(',;|" \t')]
    start = 0
    while not header_line and start < len(rows) and _TITLE.match(rows[start][1]):
        if _LEVELS_IN_TITLE.search(rows[start][1]):
            raise LineError(rows[start][0], "is this a title, or levels? Leave out the words")
        start += 1
    if rows and start == len(rows):
        raise ValueError("found no level numbers, and no column named seed, level or start_level")
    rows = rows[start:]
    one_row = _is_one_row([text for _, text in rows])
    for line, text in rows:
        try:
            tokens = (
                [text] if len(rows) > 1 and re.fullmatch('"[^"]*"', text) else split_seeds(text)
            )
        except ValueError as error:
            raise LineError(line, str(error)) from None
        if len(tokens) > 1 and not one_row:
            raise LineError(
                line,
                f"which column holds the levels, or is {text[:40]!r} several of them? Put one on "
                "each line, or all in one row; or head a table's column with seed or level",
            )
        yield from ((line, token, _NO_CELLS) for token in map(clean, tokens) if token)


def _is_one_row(texts: list[str]) -> bool:
    """Whether several numbers on a line are all levels, and not the columns of a table."""
    if len(texts) <= 1 or texts[0].startswith(("[", "(")):
        return sum(text.count("[") + text.count("(") for text in texts) <= 1
    if all(text.endswith(",") for text in texts[:-1]) and not texts[-1].endswith(","):
        return True
    # A table's rows are equally long, and "1 912" among plain numbers may be one number.
    several = [text for text in texts if not is_seed(clean(text))]
    return (
        bool(several)
        and len({len(re.findall("[,;]", text)) for text in texts}) > 1
        and any(re.search("[0-9] ?[-–] ?[0-9]", text) for text in several)
    )


def _json(text: str, game: Game, wanted: tuple[str, ...]) -> Iterator[Cell]:
    """A list of objects, as `seedsched levels` exports it; or an object that holds lists."""
    try:
        data = json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise ValueError("this JSON is nested too deeply") from None
    except json.JSONDecodeError as error:
        raise LineError(error.lineno, f"this is not valid JSON: {error.msg}") from None
    for item in _named_list(data, wanted) if isinstance(data, dict) else data:
        if not isinstance(item, dict):
            yield 1, str(item), _NO_CELLS
            continue
        keys = [key for key in item if column_name(key) in wanted]
        keys = keys or [key for key in item if column_name(key) in COLUMNS and _holds(data, wanted)]
        if len(keys) != 1:
            raise ValueError(f"each object needs exactly one of these keys: {', '.join(wanted)}")
        named = {column_name(key): str(value or "").lower() for key, value in item.items()}
        if all(named.get(key, value) == value for key, value in level_table.game_columns(game)):
            skipped = {column_name(keys[0]), *dict(level_table.game_columns(game))}
            row = {column_name(key): "" if x is None else str(x) for key, x in item.items()}
            yield 1, str(item[keys[0]]), {key: row[key] for key in row if key not in skipped}


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("an object repeats a key, and JSON would keep only the last")
    return found


def _holds(data: object, wanted: tuple[str, ...]) -> bool:
    """Whether `column` named a list in `data`, and not a key of the objects in that list."""
    return isinstance(data, dict) and any(column_name(key) in wanted for key in data)


def _named_list(data: dict[str, object], wanted: tuple[str, ...]) -> list[object]:
    lists = {column_name(key): value for key, value in data.items() if isinstance(value, list)}
    chosen = [name for name in lists if name in wanted]
    rows = lists.get("levels")
    if not chosen and rows and isinstance(rows[0], dict):
        return rows
    if len(chosen) != 1:
        raise ValueError(
            f"which list holds the levels? Name one with `column:` beside `file:`; this file has "
            f"{', '.join(map(repr, list(lists)[:10])) or 'none'}"
        )
    return lists[chosen[0]]
