"""CSV files that open safely in a spreadsheet, and logs that can be cut back to a checkpoint."""

from __future__ import annotations

import contextlib
import csv
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from seedsched.errors import SnapshotError
from seedsched.storage import atomic


def _cell(value: Any) -> Any:
    # A spreadsheet would run text that starts like a formula.
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return "'" + value
    return value


def text_of(cell: str) -> str:
    """The text that was written as `cell`."""
    return cell[1:] if _cell(cell[1:]) == cell else cell


def heading(name: str, kind: str, taken: Sequence[str]) -> str:
    """That of a user's own column. It gets a prefix only if it would repeat another."""
    return f"{kind}_{name}" if name in taken else name


def write_rows(file: TextIO, rows: Iterable[Sequence[Any]]) -> None:
    csv.writer(file, lineterminator="\n").writerows(map(_cell, row) for row in rows)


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
            atomic.write_bytes(self.path, text.getvalue().encode())
        return header

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Within this block, a cell that is missing or not valid is reported as damage."""
        try:
            yield
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise SnapshotError(f"{self.path} was edited or damaged: {error!r}") from None

    def replace(self, rows: Iterable[Mapping[str, str]]) -> None:
        """Write the file anew with rows as `read` gives them. Columns that they lack are blank."""
        text = io.StringIO()
        table = csv.DictWriter(text, self.columns, lineterminator="\n")
        table.writeheader()
        table.writerows(rows)
        atomic.write_bytes(self.path, text.getvalue().encode())

    def read(self) -> list[dict[str, str]]:
        """The rows, if there is a file, without a last one that is still being written."""
        text = self.path.read_text(encoding="utf-8") if self.path.exists() else ""
        return list(csv.DictReader(text.split("\n")[:-1]))

    def append(self, rows: Iterable[Sequence[Any]]) -> None:
        with open(self.path, "a", encoding="utf-8", newline="") as file:
            write_rows(file, rows)
