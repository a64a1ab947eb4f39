"""Reads a text file as an editor or a spreadsheet saved it."""

from __future__ import annotations

import re
from pathlib import Path

import chardet

from seedsched.errors import ConfigError

_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_CODE_PAGES = ["cp1252", "cp1251"]
# In a short file, chardet confuses these. They are listed so that none passes for the two above.
_REFUSED = ["cp1250", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874", "cp932", "cp949"]
_REFUSED += ["gb18030", "big5", "mac-roman", "cp850", "cp866", "koi8-r"]
# What Turkish, Baltic, Mac and damaged UTF-8 text turn into where they pass for Windows-1252.
_GARBLED = re.compile("[ðÐþÞýÝšŠžŽŸƒ‚¤÷]|[ÂÃ][^\0-\x7f]")
_NOT_TEXT = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x93NUMPY", b"\x1f\x8b", b"PAR1")

UNDECODED = re.compile("[\udc80-\udcff]")
SAVE_AS_UTF8 = "the encoding of this text cannot be told; save the file as UTF-8"


def read_text(path: Path, max_bytes: int) -> str:
    """Return the file's text, with every kind of line end turned into a newline.

    A byte whose meaning is uncertain matches `UNDECODED`. It is harmless in a comment or a title;
    the caller must refuse it in any text that it uses.
    """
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
    except UnicodeError:
        raise ConfigError(f"{path}: {SAVE_AS_UTF8}") from None
    if data.startswith(_NOT_TEXT) or "\0" in text:
        raise ConfigError(
            f"{path} is not a text file; save it as UTF-8 or, from a spreadsheet, save it as CSV"
        )
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _decode(data: bytes) -> str:
    known = [*_UNICODE, *_CODE_PAGES, *_REFUSED]
    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=known)
    encoding = (found["encoding"] or "utf-8").lower()
    text = data.decode(encoding, "surrogateescape")
    accepted = any(text == data.decode(page, "surrogateescape") for page in _CODE_PAGES)
    if encoding in _UNICODE or (accepted and not _GARBLED.search(text)):
        return text
    return data.decode("ascii", "surrogateescape")
