"""Tables of levels or tasks. docs/level-files.md has the rules; anything else is refused."""

from __future__ import annotations

import contextlib
import csv
import itertools
import json
import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from seedsched.config.text import SAVE_AS_UTF8, UNDECODED
from seedsched.errors import ConfigError

Game = tuple[str, str | None]  # env_name and distribution_mode
Columns = dict[str, list[object]]

MAX_BYTES = 128 * 2**20
_MAX_LINES_TO_HEADER = 50  # not counting empty lines
GAME_HEADINGS = ("env_name", "distribution_mode")
EXPORT_HEADINGS = {*GAME_HEADINGS, "start_level", "episodes", "score", "probability"}
EXPORT_HEADINGS |= {"mean_return", "mean_length", "success_rate"}
# An export's empty divider columns, and the prefix that a heading after each may have.
PREFIXES = {"metrics:": "metric_", "columns:": "table_", "parameters:": "param_"}

SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|DIV/0!|[A-ZÄÖÜА-Я]+!|NV|Н/Д)")
# 1,500 or 1.500, where the mark may separate either thousands or decimals.
THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_NUMBER = re.compile(r"(?!0[0-9])[-+]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][-+]?[0-9]+)?")
# 50%, $5 and 1 500 are not read as numbers, but must not pass for text either.
_LIKE_A_NUMBER = re.compile(
    r"[-+−–]?[$€£¥]?(?!0\d)\d+([\s.,_'’]\d{3})*([.,．]\d+)?([eE][-+]?\d+)?\s?[%$€£¥]?|\([\d.]+\)"
)
_BLANKS = ("na", "n/a", "nan", "null", "-")
_FLAGS = {"true": True, "false": False, "wahr": True, "falsch": False, "vrai": True, "faux": False}
# The labels of a spreadsheet's row of totals, in English, German and French.
_TOTALS = {"total", "totals", "grand total", "sum", "mean", "average"}
_TOTALS |= {"summe", "gesamt", "mittelwert", "somme", "moyenne"}
# The labels of rows that may follow a row of totals.
_BELOW_TOTALS = {"count", "std", "stdev", "min", "max", "median"}


class LineError(ValueError):
    """A mistake in one line of a table, or in one item of a JSON list."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


class MixedColumnError(LineError):
    """A column has both text, and numbers or flags."""


@contextlib.contextmanager
def errors_in(path: Path, is_json: bool) -> Iterator[None]:
    """Turn a ValueError into a ConfigError that names the file, and the line if it is known."""
    try:
        yield
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
    except LineError as error:
        unit = "item" if is_json else "line"
        raise ConfigError(f"{path}, {unit} {error.line}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: {error}") from None


class Row(NamedTuple):
    line: int
    cells: dict[str, str]  # by heading
    label: str = ""  # the first cell with text, which may be in an index column

    @property
    def is_total(self) -> bool:
        return self.label.lower().rstrip(" :") in _TOTALS


class Table:
    """Rows of text cells, from CSV or JSON. An export is a table that `seedsched levels` wrote.

    Attributes:
        line: The header's line.
        headings: The headings before the first divider.
        sections: For each divider of an export, the headings that follow, by their unprefixed name.
    """

    def __init__(self, headings: list[str], line: int = 1, delimiter: str = ",") -> None:
        self.line = line
        self.delimiter = delimiter
        self.rows: list[Row] = []
        self.is_export = is_export(headings)
        if set(map(column_name, headings)) >= EXPORT_HEADINGS and not self.is_export:
            raise LineError(line, "this export's headings were changed; restore them")
        self.holds_json = self.is_export  # whether a cell may be written as JSON
        self.headings: list[str] = []
        self.sections: dict[str, dict[str, str]] = {divider: {} for divider in PREFIXES}
        divider = None
        for heading in headings:
            if heading in PREFIXES:
                divider = heading
            elif divider is None:
                self.headings.append(heading)
            elif heading in EXPORT_HEADINGS:
                raise LineError(line, f"the column {heading!r} belongs before {divider!r}")
            else:
                name = _without_formula_guard(heading).removeprefix(PREFIXES[divider])
                self.sections[divider][name] = heading

    def find(self, names: Collection[str]) -> list[str]:
        """Return the headings that are one of `names`, in any letter case."""
        return [heading for heading in self.headings if column_name(heading) in names]

    def text(self, row: Row, heading: str) -> str:
        """Return a cell as text, whatever it looks like."""
        cell = row.cells.get(heading, "")
        if UNDECODED.search(cell):
            raise LineError(row.line, SAVE_AS_UTF8)
        if self.holds_json:
            return (
                str(_from_json(row, cell)) if cell.startswith('"') else _without_formula_guard(cell)
            )
        if SPREADSHEET_ERROR.fullmatch(cell):
            raise LineError(row.line, f"{cell!r} is a spreadsheet's error; correct or delete it")
        return cell

    def column(self, heading: str) -> dict[int, object]:
        """Return the values of a column that are not blank, by line."""
        values: dict[int, object] = {}
        plain: dict[int, str] = {}  # the cells that are not JSON
        for row in self.rows:
            cell = row.cells.get(heading, "")
            text = self.text(row, heading)
            if self.holds_json and (cell == "null" or cell.startswith(('"', "[", "{"))):
                values[row.line] = _from_json(row, cell)
            elif text:
                plain[row.line] = text

        filled = {line: cell for line, cell in plain.items() if cell.lower() not in _BLANKS}
        numbers = {line: cell for line, cell in filled.items() if _looks_numeric(cell)}
        flags = {line: cell for line, cell in filled.items() if cell.lower() in _FLAGS}
        # JSON may mix numbers and flags. Any other column has the type of most of its cells.
        typed = numbers | flags if self.holds_json else max(numbers, flags, key=len)
        if filled and not typed:  # a column of text, in which NA is text too
            return values | plain
        for line, cell in filled.items():
            if line not in typed:
                typed_line, typed_cell = next(iter(typed.items()))
                raise MixedColumnError(
                    line,
                    f"column {heading!r} holds numbers or flags ({typed_cell!r:.20} in line "
                    f"{typed_line}), but also {cell!r:.40}. Correct the cell, or give the table "
                    "as JSON",
                )
        values |= {line: _FLAGS[cell.lower()] for line, cell in flags.items()}
        return values | self._numbers(numbers)

    def _decimal_mark(self, cells: Iterable[str]) -> str:
        """Infer a column's decimal mark from its cells or, failing that, from the delimiter."""
        unambiguous = "".join(cell for cell in cells if not THOUSANDS.fullmatch(cell))
        if "," in unambiguous:
            return ","
        if "." in unambiguous:
            return "."
        return "," if self.delimiter == ";" else "."

    def _numbers(self, cells: dict[int, str]) -> dict[int, float]:
        decimal_mark = self._decimal_mark(cells.values())
        numbers = {}
        for line, cell in cells.items():
            marks_thousands = THOUSANDS.fullmatch(cell) and decimal_mark not in cell
            if marks_thousands or not _is_number(cell):
                raise LineError(
                    line,
                    f"{cell!r:.40} is not a plain number. Write digits only, with no unit, "
                    "brackets or mark for thousands, and - for a minus. If the number has three "
                    "decimals, add a 0",
                )
            numbers[line] = _number(cell)
        if self.holds_json or all(isinstance(number, int) for number in numbers.values()):
            return numbers
        return {line: float(number) for line, number in numbers.items()}

    def keep_game(self, game: Game) -> None:
        """Drop the rows of other games and modes."""
        for name, value in zip(GAME_HEADINGS, game, strict=True):
            for heading in self.find([name]):
                for row in self.rows:
                    if value and not self.text(row, heading):
                        raise LineError(row.line, f"this row's {name} is missing; fill it in")
                wanted = (value or "").lower()
                self.rows = [row for row in self.rows if self.text(row, heading).lower() == wanted]

    def key_heading(self, column: str | None, usual: Sequence[str], what: str) -> str:
        """Return the heading that `column` names or, by default, the only `usual` heading.

        `what` describes the column's contents, for the error message.
        """
        matches = self.find([column_name(column)] if column else usual)
        if len(matches) != 1:
            candidates = matches or self.headings
            raise LineError(
                self.line,
                f"which column holds {what}? Name one of {candidates[:10]} with "
                "`column:` beside the file. For a list in a JSON object, write `column: list.key`",
            )
        return matches[0]

    def refuse_total(self) -> None:
        """Refuse a row of totals that is last, or is followed only by other statistics."""
        for row in reversed(self.rows):
            if row.is_total:
                raise LineError(
                    row.line,
                    "is this a row of totals or averages? If so, delete it. If not, move it up",
                )
            if row.label.lower() not in _BELOW_TOTALS:
                return


def is_export(headings: Collection[str]) -> bool:
    """Return whether `seedsched levels` wrote a table with these headings."""
    has_divider = any(divider in headings for divider in PREFIXES)
    return has_divider or set(headings) >= EXPORT_HEADINGS


def column_name(heading: str) -> str:
    """Return a heading in lower case, with underscores for spaces and hyphens."""
    return re.sub(r"[\s_-]+", "_", heading.strip("#\u200b ").lower())


def is_index(heading: str) -> bool:
    """Return whether pandas or a spreadsheet added the column, as an index of the rows."""
    return heading in ("", "#") or heading.lower().startswith("unnamed:")


def split_line(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:  # longer than any cell may be
        cells = [line]
    return [cell.strip() for cell in cells]


def find_header(lines: list[str], names: Collection[str]) -> tuple[int, str] | None:
    """Return the line number and delimiter of the first line that has one of `names` as a cell.

    A line with only one cell may be a title, so it counts only if no line with more cells matches.
    """
    single_cell_match = None
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip(' \t,;|"'))
    for line_number, line in itertools.islice(filled, _MAX_LINES_TO_HEADER):
        from_numpy = re.fullmatch(r"# [^ ]+[,;\t][^ ]+", line)  # savetxt writes `# seed,prior`
        if line.lstrip().startswith("# ") and not from_numpy:
            continue
        for delimiter in sorted(",;\t|", key=line.count, reverse=True):
            cells = [cell for cell in split_line(line, delimiter) if cell]
            if any(column_name(cell) in names for cell in cells):
                if len(cells) > 1 or line.startswith(delimiter):
                    return line_number, delimiter
                if single_cell_match is None:
                    single_cell_match = (line_number, delimiter)
    return single_cell_match


def check_titles(titles: list[str], delimiter: str) -> None:
    """Refuse a line above the header that has a number for a cell, or digits and no word."""
    for line, title in enumerate(titles, 1):
        only_digits = any(map(str.isdecimal, title)) and not any(map(str.isalpha, title))
        is_data = only_digits or any(map(_is_number, split_line(title, delimiter)))
        if is_data and not title.startswith("#"):
            raise LineError(line, "is this a title, or data? Put # before it, or move it down")


def read_csv(lines: list[str], header_line: int, delimiter: str) -> Table:
    """Return the rows below the header, without empty rows and index columns."""
    check_titles(lines[: header_line - 1], delimiter)
    (_, header), *records = _records(lines, header_line, delimiter)
    header[0] = header[0].removeprefix("# ")
    headings = [heading for heading in header if not is_index(heading)]
    if len(set(headings)) < len(headings):
        repeated = max(headings, key=header.count)
        raise LineError(header_line, f"two columns are headed {repeated!r}")
    table = Table(headings, header_line, delimiter)
    for line, cells in records:
        if len(cells) > len(header):
            raise LineError(line, f"this row has {len(cells)} cells, and the header {len(header)}")
        if cells == header or re.fullmatch("[-:+=]{3,}", "".join(cells)):
            raise LineError(line, "this row is a ruler, or repeats the header; delete it")
        label = next((cell for cell in cells if cell and not _is_number(cell)), "")
        pairs = itertools.zip_longest(header, cells, fillvalue="")
        by_heading = {heading: cell for heading, cell in pairs if not is_index(heading)}
        table.rows.append(Row(line, by_heading, label))
    return table


def _records(lines: list[str], first_line: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line and the cells of each row that holds anything, without empty last cells."""
    rest = (line + "\n" for line in lines[first_line - 1 :])
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = first_line
    try:
        for record in reader:
            cells = [cell.strip() for cell in record]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        raise LineError(line, f"{error}; quote a whole cell, and double quotes inside it") from None


def parse_json(text: str) -> object:
    """Parse JSON, but refuse an object that repeats a key."""

    def without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
        if len(dict(pairs)) < len(pairs):
            raise ValueError("an object repeats a key, and JSON would keep only the last")
        return dict(pairs)

    return json.loads(text, object_pairs_hook=without_repeats)


def chosen_list(
    data: object, column: str | None, usual: Collection[str]
) -> tuple[list[Any], str | None]:
    """Return the list that `column` or a `usual` key names, and what is left of `column`.

    `column` is a dotted path to the list, and may end with a key of the list's objects.
    """
    if isinstance(data, list):
        return data, column
    lists = dict(_lists_in(data, ""))
    if not lists:
        raise ValueError('the file holds no list. From pandas, save with orient="records"')
    parent, _, last_key = (column or "").rpartition(".")
    # Each reading is the names that the list may have, and what is then left of `column`.
    readings = (
        ([column_name(column or "")], None),
        ([column_name(parent)], last_key),
        (usual, column),
    )
    for names, remainder in readings:
        matches = [path for path in lists if column_name(path) in names]
        if len(matches) == 1:
            return lists[matches[0]], remainder
    raise ValueError(
        f"which list is meant? Name one of {list(lists)[:10]} with `column:` beside the file. To "
        "name a key of the list's objects too, write `column: list.key`"
    )


def _lists_in(data: object, path: str) -> Iterator[tuple[str, list[Any]]]:
    if isinstance(data, list):
        yield path.removeprefix("."), data
    elif isinstance(data, dict):
        for key, value in data.items():
            yield from _lists_in(value, f"{path}.{key}")


def from_objects(objects: list[dict[str, object]]) -> Table:
    """Return a row for each JSON object. Null is blank, except as a task's parameter."""
    table = Table(list(dict.fromkeys(key for item in objects for key in item)))
    table.holds_json = True
    parameters = set(table.sections["parameters:"].values())
    for item_number, item in enumerate(objects, 1):
        cells = {
            key: json.dumps(value, ensure_ascii=False)
            for key, value in item.items()
            if value is not None or key in parameters
        }
        table.rows.append(Row(item_number, cells))
    return table


def is_plain_text(text: str) -> bool:
    """Return whether this text reads back unchanged from an export's text column, unquoted."""
    if _looks_numeric(text) or text.lower() in (*_FLAGS, *_BLANKS, ""):
        return False
    return text.isprintable() and text == text.strip() and text[0] not in "'\"[{"


def _looks_numeric(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell) or _LIKE_A_NUMBER.fullmatch(cell))


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell)) and math.isfinite(float(cell.replace(",", ".")))


def _number(cell: str) -> float:
    return int(cell) if cell.lstrip("+-").isdecimal() else float(cell.replace(",", "."))


def _without_formula_guard(cell: str) -> str:
    """Remove the apostrophe that keeps a spreadsheet from running an export's text as a formula."""
    return cell[1:] if cell.startswith(("'=", "'+", "'-", "'@")) else cell


def _from_json(row: Row, cell: str) -> object:
    try:
        return json.loads(cell)
    except ValueError:
        raise LineError(row.line, f"{cell!r:.40} is not valid JSON") from None
