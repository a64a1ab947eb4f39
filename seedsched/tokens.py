"""Keeps the tokens that this process knows out of logs, snapshots and run folders."""

from __future__ import annotations

import json
import re

from pydantic import JsonValue

HIDDEN = "(hidden)"
_SECRET_NAME = re.compile(r"(^|[\W_])(token|secret|password|api_?key)$", re.IGNORECASE)
_SHORTEST_INSIDE = 8  # a shorter token could be part of any word
_known: set[str] = set()


def remember(token: str) -> None:
    _known.add(token)


def redacted(data: object) -> JsonValue:
    """Return `data` as JSON values, less the known tokens and any text named like a secret."""
    return _redact(json.loads(json.dumps(data, default=str)))


def _redact(value: JsonValue, name: str = "") -> JsonValue:
    if isinstance(value, dict):
        return {key: _redact(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_redact, value))
    if not isinstance(value, str) or not value:
        return value
    if _SECRET_NAME.search(name) or value.strip() in _known:
        return HIDDEN
    for token in _known.copy():
        if len(token) >= _SHORTEST_INSIDE:
            value = value.replace(token, HIDDEN)
    return value
