"""Reads a text file in whatever encoding an editor or spreadsheet gave it."""

from __future__ import annotations

from pathlib import Path

import chardet

from seedsched.errors import ConfigError

# Only digits, Latin headers and a few marks carry meaning, so cp1252 serves for all code pages.
# A longer list would only add wrong guesses, because most of these files are short.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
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
    found = chardet.detect(data, max_bytes=max_bytes, include_encodings=_ENCODINGS)
    text = data.decode(found["encoding"] or "utf-8", errors="replace")
    if data.startswith(_NOT_TEXT) or "\0" in text:
        raise ConfigError(
            f"{path} is not a text file; save it as UTF-8 or, from a spreadsheet, save it as CSV"
        )
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
