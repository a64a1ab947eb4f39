"""CSV files that open safely in a spreadsheet, and logs that can be cut back to a checkpoint."""

from __future__ import annotations

import contextlib
import csv
import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TextIO

import numpy as np

from seedsched import files
from seedsched.errors import SnapshotError

_LONGEST_ROW = 1 << 14  # bytes
_HEADER_START = 64  # bytes, enough for the first three columns of any table


def escaped(value: object) -> object:
    # A spreadsheet would run text that starts like a formula.
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return "'" + value
    return value


def text_of(cell: str) -> str:
    """Return a cell's text, without the quote that `escaped` may have added."""
    return cell[1:] if escaped(cell[1:]) == cell else cell


def heading(name: str, kind: str, taken: Sequence[str]) -> str:
    """Return the heading of a user's column, with a prefix only if its name is `taken`."""
    return f"{kind}_{name}" if name in taken else name


def write_rows(file: TextIO, rows: Iterable[Sequence[object]]) -> None:
    csv.writer(file, lineterminator="\n").writerows(map(escaped, row) for row in rows)


def cell_text(value: str | None) -> str:
    """Return a cell as it stands in the file."""
    text = io.StringIO()
    write_rows(text, [(value, None)])  # alone, an empty cell would be quoted
    return text.getvalue().removesuffix(",\n")


def number_cells(values: np.ndarray, blank: np.ndarray | None = None) -> list[str]:
    """Return numbers as they stand in the file. NaN is blank, and so is what `blank` marks."""
    # Most columns have few distinct values, so each is formatted once.
    distinct, positions = np.unique(values, return_inverse=True)
    cells = np.array(list(map(repr, distinct.tolist())), object)[positions]
    if blank is None:
        blank = np.isnan(values)
    cells[blank] = ""
    return cells.tolist()


def _first_cell(line: bytes) -> bytes:
    return line.partition(b",")[0]


class CsvLog:
    """An append-only table. A row's first cell is its *key*: a whole number that never falls."""

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self.path = path
        self.columns = columns

    def rewind(self, last: int) -> None:
        """Drop the rows whose key is above `last`, and a row that a crash cut short."""
        with open(self.path, "a+b") as file:
            file.seek(0)
            kept_bytes = 0
            for line_number, line in enumerate(file, start=1):
                if not line.endswith(b"\n") or b"\0" in line:
                    break
                if line_number > 1:  # the header has no key
                    key = _first_cell(line)
                    if not key.isdigit():
                        raise SnapshotError(
                            f"{self.path}, line {line_number}, was edited or damaged"
                        )
                    if int(key) > last:
                        break
                kept_bytes += len(line)
            file.truncate(kept_bytes)
        if not kept_bytes:
            self.append([self.columns])

    def is_foreign(self) -> bool:
        """Return whether a file of this name exists that is not this table, in any version."""
        if not self.path.exists():
            return False
        with open(self.path, "rb") as file:
            start = file.read(_HEADER_START)
        header = ",".join(self.columns[:3]).encode()
        cut_short = header.startswith(start.rstrip(b"\0"))  # by a crash
        return not (start.startswith(header) or cut_short)

    def last_key(self) -> int:
        """Return the key of the last whole row; -1 if there is none."""
        if not self.path.exists():
            return -1
        lines = self._last_bytes(_LONGEST_ROW).split(b"\n")
        # The first line is the header or part of a row. The last is empty or unfinished.
        for line in reversed(lines[1:-1]):
            key = _first_cell(line)
            if key.isdigit():
                return int(key)
        return -1

    def _last_bytes(self, count: int) -> bytes:
        with open(self.path, "rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - count))
            return file.read()

    def put(
        self,
        key: int,
        rows: Iterable[Sequence[object]],
        keeps: Callable[[bytes], bool] | None = None,
    ) -> None:
        """Write the rows of `key`. Old lines with that key stay only if `keeps` accepts them."""
        if self.path.exists() and self.last_key() < key and self._last_bytes(1) == b"\n":
            self.append(rows)
            return
        self.rewind(sys.maxsize)  # to drop an unfinished row, or write a missing header
        header, *lines = self.path.read_bytes().splitlines(keepends=True)
        before = []
        after = []
        for line in lines:
            line_key = int(_first_cell(line))
            if line_key > key:
                after.append(line)
            elif line_key < key or (keeps is not None and keeps(line)):
                before.append(line)
        text = io.StringIO()
        write_rows(text, rows)
        files.write_atomically(
            self.path, b"".join([header, *before, text.getvalue().encode(), *after])
        )

    def widen(self, columns: Sequence[str]) -> list[str]:
        """Add any of these columns that the file lacks, and return its whole header."""
        with open(self.path, encoding="utf-8", newline="") as file:
            table = csv.reader(file)
            header = [text_of(cell) for cell in next(table)]
            missing = [column for column in dict.fromkeys(columns) if column not in header]
            if not missing:
                return header
            header += missing
            blanks = [""] * len(missing)
            text = io.StringIO()
            write_rows(text, [header])
            # The old cells are already escaped, so they do not go through `write_rows`.
            csv.writer(text, lineterminator="\n").writerows(row + blanks for row in table)
        files.write_atomically(self.path, text.getvalue().encode())
        return header

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Report as damage any cell that this block finds missing or not valid."""
        try:
            yield
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise SnapshotError(f"{self.path} was edited or damaged: {error!r}") from None

    def replace(self, rows: Iterable[Mapping[str, str]]) -> None:
        """Write the file anew with rows as `read` gives them. Columns that they lack are blank."""
        text = io.StringIO()
        table = csv.DictWriter(text, self.columns, lineterminator="\n")
        table.writeheader()
        table.writerows(rows)
        files.write_atomically(self.path, text.getvalue().encode())

    def read(self, key: int | None = None) -> list[dict[str, str]]:
        """Return all rows, or the rows of `key`; none if there is no file."""
        return list(csv.DictReader(self.content(key).decode().split("\n")[:-1]))

    def points(self, x: str, y: str) -> list[tuple[float, float]]:
        """Return the numbers of the columns `x` and `y`, from each row whose `y` is not blank."""
        with self.reading():
            table = csv.reader(self.content().decode().splitlines())
            header = next(table, [])
            if y not in header:
                return []
            x_column = header.index(x)
            y_column = header.index(y)
            return [(float(row[x_column]), float(row[y_column])) for row in table if row[y_column]]

    def content(self, key: int | None = None) -> bytes:
        """Return the header, with all rows or the rows of `key`."""
        data = self.path.read_bytes() if self.path.exists() else b""
        data = data[: data.rfind(b"\n") + 1]  # a last row may still be being written
        if key is None:
            return data
        header = data[: data.find(b"\n") + 1]
        row_start = b"\n%d," % key
        before_first_row = data.find(row_start)
        if before_first_row < 0:
            return header
        before_last_row = data.rfind(row_start)
        after_last_row = data.index(b"\n", before_last_row + 1)
        return header + data[before_first_row + 1 : after_last_row + 1]

    def append(self, rows: Iterable[Sequence[object]]) -> None:
        with open(self.path, "a", encoding="utf-8", newline="") as file:
            write_rows(file, rows)

    def append_columns(self, columns: Sequence[Iterable[str]]) -> None:
        """Add many rows, from columns that `cell_text` or `number_cells` made.

        It is several times as fast as `append`. A column may be endless, to repeat one cell.
        """
        rows = zip(*columns, strict=False)
        lines = "\n".join(map(",".join, rows))
        if lines:
            with open(self.path, "a", encoding="utf-8", newline="") as file:
                file.write(lines + "\n")
