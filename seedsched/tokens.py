"""Keeps the tokens that this process knows out of logs, snapshots and run folders."""

from __future__ import annotations

import hashlib
import json
import re

from pydantic import JsonValue

HIDDEN = "(hidden)"
_SECRET_NAME = re.compile(r"(^|[\W_])(token|secret|password|api_?key)$", re.IGNORECASE)
# Settings are only compared, and never applied again, so more of them can be hidden.
_CREDENTIAL = (
    r"(token|secret|password|passwd|pwd|(?<![a-z])pass|key|credential|auth|webhook(_url)?)s?"
)
_INSIDE_TEXT = re.compile(
    rf"(?<=://)[^\s?#]*(?=@)|(?P<name>({_CREDENTIAL}|\bsig|signature)=)[^\s&;]+", re.IGNORECASE
)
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


def without_credentials(value: JsonValue, name: str = "") -> JsonValue:
    """Hide all text under a name such as `wandb_key`, and the credentials inside URLs."""
    is_secret = re.search(f"{_CREDENTIAL}$", name, re.IGNORECASE)
    if isinstance(value, dict):
        return {key: without_credentials(x, name if is_secret else key) for key, x in value.items()}
    if isinstance(value, list):  # it may be a command line, where a flag names what follows
        flags = [x if isinstance(x, str) and x.startswith("-") else "" for x in ["", *value]]
        return [
            without_credentials(x, name if is_secret else f)
            for f, x in zip(flags, value, strict=False)
        ]
    if not isinstance(value, str) or not value:
        return value
    if value != HIDDEN and name.lower().endswith("key"):
        # It may be a setting, such as `obs_key`. Two bytes tell those apart, and reveal no key.
        return f"(hidden {hashlib.sha256(value.encode(errors='replace')).hexdigest()[:4]})"
    return HIDDEN if is_secret else _INSIDE_TEXT.sub(rf"\g<name>{HIDDEN}", value)
