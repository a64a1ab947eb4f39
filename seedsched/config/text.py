"""Reads a text file in whatever encoding an editor or spreadsheet gave it."""

from __future__ import annotations

import codecs
from pathlib import Path

from seedsched.errors import ConfigError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x93NUMPY", b"\x1f\x8b", b"PAR1")


def read_text(path: Path, max_bytes: int) -> str:
    """The file's text, with every kind of line end turned into a newline."""
    try:
        with open(path, "rb") as file:
            too_large = path.stat().st_size > max_bytes
            data = b"" if too_large else file.read(max_bytes + 1)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if too_large or len(data) > max_bytes:
        raise ConfigError(f"{path} is too large: the limit is {max_bytes >> 20} MiB")
    try:
        text = _decode(data)
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not valid {error.encoding} text; save it as UTF-8") from None
    if data.startswith(_NOT_TEXT) or "\0" in text:
        raise ConfigError(f"{path} is not a text file; from a spreadsheet, save it as CSV")
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _decode(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return data.decode(encoding)
    head = data[:200]
    if head.count(0) * 3 > len(head):  # UTF-16 with no mark: every other byte of ASCII is 0
        return data.decode("utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be")
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")
