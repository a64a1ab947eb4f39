"""Reads a list of levels: one a line, a row, ranges, a table, or our own JSON export."""

from __future__ import annotations

import csv
import io
import itertools
import json
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from seedsched.config.seeds import parse_seeds, split_seeds
from seedsched.config.text import read_text
from seedsched.core.levels import game_label
from seedsched.core.limits import MAX_LEVELS
from seedsched.errors import ConfigError

MAX_BYTES = 128 << 20
_COLUMNS = ("seed", "seeds", "level", "levels", "start_level", "level_seed")
_HEADER_WITHIN = 50
_RANGE_IN_ROW = re.compile(r"[0-9] ?[-–] ?[0-9]+ *[,;] *[0-9]|[0-9][,;] *[0-9]+ ?[-–] ?[0-9]")
_TOTAL = re.compile(r"(grand |sub-?)?totals?:?|sum:?", re.IGNORECASE)
_TITLE = re.compile(r"\W*[^\W\d_]{2}")  # starts with a word, so it is no mistyped number

Game = tuple[str, str | None]
Cell = tuple[int, str]  # line number, text


def read_levels(path: Path, game: Game, column: str | None = None) -> list[int]:
    """The file's seeds in order. Rows that name another game or mode are left out."""
    reader = _Reader(read_text(path, MAX_BYTES), game, column)
    seeds: dict[int, int] = {}
    try:
        for line, text in reader.cells():
            reader.line = line
            plain = text.isascii() and text.isdecimal() and len(text) < 10
            found = (
                (int(text),) if plain else parse_seeds(text, comma_groups=reader.delimiter == ",")
            )
            if len(seeds) + len(found) > MAX_LEVELS:
                raise ValueError(f"a run holds at most {MAX_LEVELS:,} levels")
            for seed in found:
                if seed in seeds:
                    raise ValueError(f"level {seed} is listed twice (first on line {seeds[seed]})")
                seeds[seed] = line
    except (ValueError, csv.Error) as error:
        raise ConfigError(f"{path}, line {reader.line}: {error}") from None
    if not seeds:
        of_game = f" of {game_label(*game)}" if reader.other_games else ""
        raise ConfigError(f"{path} lists no levels{of_game}")
    return list(seeds)


def _name(cell: str) -> str:
    return re.sub(r"[\s_-]+", "_", cell.strip("\"'# ").lower())


def _clean(cell: str) -> str:
    cell = cell.strip()
    if not (cell.isascii() and cell.isalnum()):
        cell = unicodedata.normalize("NFKC", cell).replace("\u200b", "").strip("=\"'“” ")
    return cell


class _Reader:
    def __init__(self, text: str, game: Game, column: str | None) -> None:
        self.text, self.game = text, game
        self.wanted = (_name(column),) if column else _COLUMNS
        self.line = 1
        self.delimiter = ""
        self.other_games = False

    def _lines(self) -> Iterator[Cell]:
        for number, line in enumerate(io.StringIO(self.text), 1):
            if line.strip(' \t\n,;|"\xa0'):
                yield number, line.rstrip("\n")

    def cells(self) -> Iterator[Cell]:
        if re.match(r"\s*(\[\s*)?\{", self.text):
            return self._json()
        header = None
        for number, line in itertools.islice(self._lines(), _HEADER_WITHIN):
            found = self._header(line)
            # A title may hold the word "levels"; the header is the last candidate before the data.
            if found:
                header = (number, *found)
            elif header and not line.lstrip().startswith("#") and self._is_data(line, header[1]):
                break
        if header is None:
            if self.wanted != _COLUMNS:
                raise ValueError(f"no column is named {self.wanted[0]!r}")
            return self._list(0)
        self.line, delimiter, names = header
        return self._table(delimiter, names) if len(names) > 1 else self._list(self.line, True)

    @staticmethod
    def _is_data(line: str, delimiter: str) -> bool:
        return any(
            _clean(cell)[:1].isdecimal() for cell in line.split(delimiter.strip(" ") or None)
        )

    def _header(self, line: str) -> tuple[str, list[str]] | None:
        if len(line) > 100_000:
            return None
        splits = [
            (d, next(csv.reader([line], delimiter=d, skipinitialspace=True))) for d in "\t;,|"
        ]
        if all(len(cells) == 1 for _, cells in splits) and _name(line) not in self.wanted:
            splits = [] if line.lstrip().startswith("#") else [(" ", line.split())]
        for delimiter, cells in sorted(splits, key=lambda split: -len(split[1])):
            names = [_name(_clean(cell)) for cell in cells]
            if set(names) & set(self.wanted) and (delimiter != " " or self._spaced(len(names))):
                return delimiter, names
        return None

    def _spaced(self, columns: int) -> bool:
        """Whether words separated by spaces head a table, rather than being a title."""
        lines = [line for _, line in itertools.islice(self._lines(), _HEADER_WITHIN)]
        rows = [line.split() for line in lines if self._is_data(line, " ")][-2:]
        if len(rows) < 2 or re.search("[,;]| - ", lines[-1]):
            return False
        indexed = all(row[0].isdecimal() for row in rows) and int(rows[1][0]) - int(rows[0][0]) == 1
        return len(rows[0]) == len(rows[1]) and len(rows[1]) in (columns, columns + indexed)

    def _table(self, delimiter: str, names: list[str]) -> Iterator[Cell]:
        matches = [name for name in names if name in self.wanted]
        if len(matches) > 1:
            raise ValueError(
                f"which column holds the levels: {' or '.join(map(repr, matches))}? "
                "Name it with `column:` beside `file:`"
            )
        self.delimiter = delimiter
        header_line, place = self.line, names.index(matches[0])
        filters = [
            (names.index(key), _clean(value or "").lower())
            for key, value in zip(("env_name", "distribution_mode"), self.game, strict=True)
            if key in names
        ]
        lines = itertools.islice(io.StringIO(self.text), header_line, None)
        table: Any = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=False)
        for row in table:
            self.line = header_line + table.line_num
            cells = [_clean(cell) for cell in row if cell or delimiter != " "]
            if not "".join(cells).strip("-:+=") or cells[0].startswith("#"):
                continue
            if _TOTAL.fullmatch(next(filter(None, cells))):  # a sum of seeds is no level
                continue
            if delimiter == " " and len(cells) == len(names) + 1:  # pandas prints an index too
                cells = cells[1:]
            if any(cells[len(names) :]) or (delimiter == " " and len(cells) != len(names)):
                raise ValueError(f"this row has {len(cells)} cells, and the header {len(names)}")
            cells += [""] * (len(names) - len(cells))
            if all(cells[i].lower() in (value, "") for i, value in filters):
                if _name(cells[place]) != names[place]:  # files joined end to end repeat the header
                    yield self.line, cells[place]
            else:
                self.other_games = True

    def _list(self, after: int, headed: bool = False) -> Iterator[Cell]:
        texts = ((n, line.partition("#")[0].strip()) for n, line in self._lines() if n > after)
        rows = [(n, line) for n, line in texts if line]
        title = list(itertools.takewhile(lambda row: not headed and _TITLE.match(row[1]), rows))
        rows = rows[len(title) :]
        for self.line, line in title:
            if re.search(r"[:=]\W*[0-9]+ *[,;] *[0-9]", line):
                raise ValueError(
                    "is this a title, or levels? Put the numbers on lines of their own"
                )
        if title and not rows:
            raise ValueError(
                "found no level numbers, and no column named seed, level or start_level"
            )
        # Several numbers on several lines could be a table, unless they read as one list.
        ends = [line.endswith(",") for _, line in rows]
        one_list = (
            len(rows) <= 1 or rows[0][1].startswith(("[", "(")) or (all(ends[:-1]) and not ends[-1])
        )
        one_list = one_list or any(map(_RANGE_IN_ROW.search, (line for _, line in rows)))
        # Under a header, a lone "1 912" among plain numbers is one number; many are a table.
        spaced = sum(" " in line for _, line in rows) == len(rows)
        for self.line, line in rows:
            if len(rows) > 1 and re.fullmatch(r'"[^"]*"', line):
                self.delimiter = ","  # a spreadsheet quotes a cell that holds its separator
                tokens = [line]
            elif headed and not one_list and not spaced:
                tokens = [line.strip(",;|\t")]
            elif len(tokens := split_seeds(line)) > 1 and not one_list:
                raise ValueError(
                    "which column holds the levels? Head it with seed, level or start_level"
                )
            for token in filter(None, map(_clean, tokens)):
                yield self.line, token

    def _json(self) -> Iterator[Cell]:
        try:
            data = json.loads(self.text)
        except RecursionError:
            raise ValueError("this JSON is nested too deeply") from None
        except json.JSONDecodeError as error:
            self.line = error.lineno
            raise ValueError(f"this is not valid JSON: {error.msg}") from None
        rows = data.get("levels") if isinstance(data, dict) else data
        if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
            raise ValueError("JSON should be a list of objects with start_level")
        for row in rows:
            keys = [key for key in row if _name(key) in self.wanted]
            if len(keys) != 1:
                raise ValueError("each object needs exactly one of seed, level or start_level")
            game = (row.get("env_name", self.game[0]), row.get("distribution_mode", self.game[1]))
            if game == self.game:
                yield 1, str(row[keys[0]])
            else:
                self.other_games = True
