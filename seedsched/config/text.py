"""Reads a text file as an editor or a spreadsheet saved it."""

from __future__ import annotations

import json
import re
from pathlib import Path

from seedsched.errors import ConfigError

# The first bytes of .xlsx, .xls, .npy, gzip and Parquet files.
_BINARY_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x93NUMPY", b"\x1f\x8b", b"PAR1")

UNDECODED = re.compile("[\udc80-\udcff]")
SAVE_AS_UTF8 = "this text is in an older encoding, such as Windows-1252; save the file as UTF-8"


def read_text(path: Path, max_bytes: int) -> str:
    """Return the file's text, with every kind of line end turned into a newline.

    A byte that is not Unicode matches `UNDECODED`. Such a byte is harmless in a comment or a
    title, but the caller must refuse it in text that is used.
    """
    try:
        with open(path, "rb") as file:
            too_large = path.stat().st_size > max_bytes
            data = b"" if too_large else file.read(max_bytes + 1)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if too_large or len(data) > max_bytes:
        raise ConfigError(f"{path} is too large: the limit is {max_bytes // 2**20} MiB")
    try:
        text = data.decode(json.detect_encoding(data), "surrogateescape")
    except UnicodeError:
        raise ConfigError(f"{path}: {SAVE_AS_UTF8}") from None
    if data.startswith(_BINARY_SIGNATURES) or "\0" in text:
        raise ConfigError(
            f"{path} is not a text file; save it as UTF-8 or, from a spreadsheet, save it as CSV"
        )
    text = text.lstrip("\ufeff").rstrip("\x1a")  # a byte order mark; DOS's end-of-file mark
    return text.replace("\r\n", "\n").replace("\r", "\n")
