"""CSV files that open safely in a spreadsheet, and logs that can be cut back to a checkpoint."""

from __future__ import annotations

import contextlib
import csv
import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from seedsched import files
from seedsched.errors import SnapshotError

_LONGEST_ROW = 1 << 14  # bytes


def escaped(value: Any) -> Any:
    # A spreadsheet would run text that starts like a formula.
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return "'" + value
    return value


def text_of(cell: str) -> str:
    """Return the text that was written as `cell`."""
    return cell[1:] if escaped(cell[1:]) == cell else cell


def heading(name: str, kind: str, taken: Sequence[str]) -> str:
    """Return the heading of a user's column, with a prefix only if it would repeat another."""
    return f"{kind}_{name}" if name in taken else name


def write_rows(file: TextIO, rows: Iterable[Sequence[Any]]) -> None:
    csv.writer(file, lineterminator="\n").writerows(map(escaped, row) for row in rows)


def cell_text(value: str | None) -> str:
    """Return a cell as it stands in the file."""
    text = io.StringIO()
    write_rows(text, [(value, None)])  # alone, an empty cell would be quoted
    return text.getvalue().removesuffix(",\n")


def number_cells(values: np.ndarray, blank: np.ndarray | None = None) -> list[str]:
    """Return numbers as they stand in the file. NaN is blank, and so is what `blank` marks."""
    distinct, places = np.unique(values, return_inverse=True)  # most columns have few
    cells = np.array([*map(repr, distinct.tolist())], object)[places]
    cells[np.isnan(values) if blank is None else blank] = ""
    return cells.tolist()


class CsvLog:
    """An append-only table whose first column is a whole number that never falls."""

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self.path, self.columns = path, columns

    def rewind(self, last: int) -> None:
        """Drop the rows after `last`, and a row that a crash cut short."""
        with open(self.path, "a+b") as file:
            file.seek(0)
            end = 0
            for number, line in enumerate(file):
                key = line.partition(b",")[0]
                if not line.endswith(b"\n") or b"\0" in line:
                    break
                if number and not key.isdigit():
                    raise SnapshotError(f"{self.path}, line {number + 1}, was edited or damaged")
                if number and int(key) > last:
                    break
                end += len(line)
            file.truncate(end)
        if not end:
            self.append([self.columns])

    def is_foreign(self) -> bool:
        """Return whether a file of this name exists that is not this table, in any version."""
        if not self.path.exists():
            return False
        with open(self.path, "rb") as file:
            start, header = file.read(64), ",".join(self.columns[:3]).encode()
        return not (start.startswith(header) or header.startswith(start.rstrip(b"\0")))

    def last_key(self) -> int:
        """Return the first cell of the last whole row; -1 if there is none."""
        if not self.path.exists():
            return -1
        with open(self.path, "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _LONGEST_ROW))
            keys = [line.partition(b",")[0] for line in file.read().split(b"\n")[1:-1]]
        return next((int(key) for key in reversed(keys) if key.isdigit()), -1)

    def put(
        self, key: int, rows: Iterable[Sequence[Any]], keeps: Callable[[bytes], bool] | None = None
    ) -> None:
        """Write the rows of `key`, in place of its lines but for those that it `keeps`."""
        if self.path.exists() and self.last_key() < key and self._ends_whole():
            self.append(rows)
            return
        self.rewind(sys.maxsize)
        header, *lines = self.path.read_bytes().splitlines(keepends=True)
        keyed = [(int(line.partition(b",")[0]), line) for line in lines]
        text = io.StringIO()
        write_rows(text, rows)
        before = [x for k, x in keyed if k < key or (k == key and keeps and keeps(x))]
        after = [x for k, x in keyed if k > key]
        files.write_atomically(
            self.path, b"".join([header, *before, text.getvalue().encode(), *after])
        )

    def _ends_whole(self) -> bool:
        with open(self.path, "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 1))
            return file.read() == b"\n"

    def widen(self, columns: Sequence[str]) -> list[str]:
        """Add any of these columns that the file lacks, and return all that it then has."""
        with open(self.path, encoding="utf-8", newline="") as file:
            table = csv.reader(file)
            header = list(map(text_of, next(table)))
            if new := [column for column in dict.fromkeys(columns) if column not in header]:
                header += new
                text = io.StringIO()
                write_rows(text, [header])
                csv.writer(text, lineterminator="\n").writerows(r + [""] * len(new) for r in table)
        if new:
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
        """Return all rows, or those that start with `key`; none if there is no file."""
        return list(csv.DictReader(self.content(key).decode().split("\n")[:-1]))

    def points(self, x: str, y: str) -> list[tuple[float, float]]:
        """Return two columns of numbers, less the rows in which `y` is blank."""
        with self.reading():
            header, *rows = [*csv.reader(self.content().decode().splitlines())] or [[]]
            if y not in header:
                return []
            first, second = header.index(x), header.index(y)
            return [(float(row[first]), float(row[second])) for row in rows if row[second]]

    def content(self, key: int | None = None) -> bytes:
        """Return the header and those rows, without a last one that is still being written."""
        data = self.path.read_bytes() if self.path.exists() else b""
        data = data[: data.rfind(b"\n") + 1]
        if key is None:
            return data
        header, start = data[: data.find(b"\n") + 1], b"\n%d," % key
        first, last = data.find(start), data.rfind(start)
        return header if first < 0 else header + data[first + 1 : data.index(b"\n", last + 1) + 1]

    def append(self, rows: Iterable[Sequence[Any]]) -> None:
        with open(self.path, "a", encoding="utf-8", newline="") as file:
            write_rows(file, rows)

    def append_columns(self, columns: Sequence[Iterable[str]]) -> None:
        """Add many rows, from columns that `cell_text` or `number_cells` made.

        It is several times as fast as `append`. A column may be endless, to repeat one cell.
        """
        if lines := "\n".join(map(",".join, zip(*columns, strict=False))):
            with open(self.path, "a", encoding="utf-8", newline="") as file:
                file.write(lines + "\n")
