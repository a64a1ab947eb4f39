"""Reads the column of levels out of a table, as spreadsheets and pandas write one."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from seedsched.config.seeds import FORMULA_ERROR, clean, is_seed, parse_seeds

COLUMNS = ("seed", "seeds", "level", "levels", "start_level", "level_seed")
_HEADER_WITHIN = 50  # lines that are not empty
TOTAL = re.compile(r"(?i)((grand |sub-?)?totals?|sum):?")

Game = tuple[str, str | None]
Cell = tuple[int, str, dict[str, str]]  # line number, text, and by name the rest of its row


class LineError(ValueError):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def column_name(cell: str) -> str:
    return re.sub(r"[\s_-]+", "_", clean(cell).strip("# ").lower())


def is_index(name: str) -> bool:
    """Whether pandas or a spreadsheet wrote the column by itself."""
    return not name or name.startswith("unnamed:")


def game_columns(game: Game) -> list[tuple[str, str]]:
    """The columns that can limit a row to one game and mode, and their values for `game`."""
    return [("env_name", game[0].lower()), ("distribution_mode", game[1] or "")]


def split(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return line.split()
    return next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])


def find_header(lines: list[str], wanted: tuple[str, ...]) -> Header | None:
    """The last line before the data that names a wanted column. A title may name one too."""
    filled = ((n, line) for n, line in enumerate(lines, 1) if line.strip(' \t,;|"\xa0'))
    start, header = list(itertools.islice(filled, _HEADER_WITHIN)), None
    for place, (number, line) in enumerate(start):
        if header and _has_level(line, header, wanted):
            break
        header = (
            _as_header(number, line, [text for _, text in start[place + 1 :]], wanted) or header
        )
    for number, line in start if header else ():
        cells = [cell for cell in map(clean, re.split(r"[,;|\s]", line)) if cell]
        if header and number < header.line and cells and all(map(is_seed, cells)):
            raise LineError(number, f"is this a title, or levels? The header is line {header.line}")
    return header


def _has_level(line: str, header: Header, wanted: tuple[str, ...]) -> bool:
    pairs = zip(header.names, split(line, header.delimiter), strict=False)
    return any(name in wanted and clean(cell)[:1].isdecimal() for name, cell in pairs)


def _as_header(number: int, line: str, below: list[str], wanted: tuple[str, ...]) -> Header | None:
    splits = sorted(((d, split(line, d)) for d in "\t;,|"), key=lambda split: -len(split[1]))
    for delimiter, cells in splits:
        names = list(map(column_name, cells))
        if set(names) & set(wanted):
            return Header(number, delimiter, names)
    names = list(map(column_name, line.split()))
    if len(splits[0][1]) > 1 or line.lstrip().startswith("#") or not set(names) & set(wanted):
        return None
    firsts = [row for row in map(str.split, below) if any(cell[0].isdecimal() for cell in row)][:2]
    if not firsts or re.search("[,;]| - ", " ".join(firsts[-1])):
        return None
    # pandas prints an index before each row, and no name for it.
    indexed = [row[0] for row in firsts] in (["0", "1"], ["1", "2"])
    if {len(row) for row in firsts} not in ({len(names)}, {len(names) + indexed}):
        return None
    if {"seeds", "levels"} & set(names) and all(is_seed(cell) for row in firsts for cell in row):
        raise LineError(number, "is this a title, or a table's header? Put # before a title")
    return Header(number, " ", names)


def rows(lines: list[str], header: Header) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold anything, each with the line on which it ends."""
    delimiter, below = header.delimiter, (line + "\n" for line in lines[header.line :])
    table = csv.reader(below, delimiter=delimiter, skipinitialspace=True)
    try:
        for row in table:
            line = header.line + table.line_num
            if line == len(lines) and row and row[-1].endswith("\n"):  # it swallowed the rest
                raise LineError(line + 1 - row[-1].count("\n"), "this quotation is never closed")
            cells = [clean(cell) for cell in row if cell or delimiter != " "]
            if "".join(cells).strip("-:+="):
                yield line, cells
    except csv.Error as error:
        raise LineError(header.line + table.line_num, str(error)) from None


def cells(lines: list[str], header: Header, wanted: tuple[str, ...], game: Game) -> Iterator[Cell]:
    names = header.names
    matches = [name for name in names if name in wanted]
    if len(matches) > 1:
        raise LineError(
            header.line,
            f"which column holds the levels: {' or '.join(map(repr, matches))}? "
            "Name it with `column:` beside `file:`",
        )
    place = names.index(matches[0])
    filters = [(names.index(key), clean(text)) for key, text in game_columns(game) if key in names]
    skipped = {names[place], *dict(game_columns(game))}
    others = {i: name for i, name in enumerate(names) if name not in skipped and not is_index(name)}
    totals, blank_game, other_game = _Totals(), None, False
    for line, row in rows(lines, header):
        if header.delimiter == " " and len(row) == len(names) + 1:
            row = row[1:]
        level = row[place] if place < len(row) else ""
        if _is_comment(row, level, line) or totals.is_total(row, level, line):
            continue
        if any(row[len(names) :]) or (header.delimiter == " " and len(row) != len(names)):
            raise LineError(line, f"this row has {len(row)} cells, and the header {len(names)}")
        if column_name(level) == names[place]:  # files that were joined repeat the header
            continue
        given = [(row[i].lower() if i < len(row) else "", value) for i, value in filters]
        if any(cell not in ("", value) for cell, value in given):
            other_game = True
        else:
            blank_game = blank_game or (line if any(c != v for c, v in given) else None)
            yield line, level, {name: row[i] for i, name in others.items() if i < len(row)}
    if blank_game and other_game:
        raise LineError(blank_game, "this table has several games or modes; fill in this row's")


def _is_comment(row: list[str], level: str, line: int) -> bool:
    if FORMULA_ERROR.fullmatch(row[0]):
        return False
    if row[0].startswith("#") and is_seed(level.lstrip("# ")):
        raise LineError(line, "is this row a comment, or a level? Delete the row, or its #")
    return row[0].startswith("#")


class _Totals:
    """Tells a row of totals from a level that is named like one."""

    def __init__(self) -> None:
        self.count = self.sum = self.sum_at_last_total = 0

    def is_total(self, row: list[str], level: str, line: int) -> bool:
        value = parse_seeds(level)[0] if is_seed(level) else None
        if not TOTAL.fullmatch(next(filter(None, row))):
            self.count, self.sum = self.count + 1, self.sum + (value or 0)
            return False
        if value not in (None, self.count, self.sum, self.sum - self.sum_at_last_total):
            raise LineError(
                line,
                f"is this a row of totals, or a level? {value} is not the sum of the levels above "
                "it. Delete the row, or rename it",
            )
        self.sum_at_last_total = self.sum
        return True
