"""Keeps the tokens that this process knows out of logs, snapshots and run folders."""

from __future__ import annotations

import hashlib
import json
import re

from pydantic import JsonValue

HIDDEN = "(hidden)"
_SECRET_NAME = re.compile(r"(^|[\W_])(token|secret|password|api_?key)$", re.IGNORECASE)
# A script's settings are only compared, and never applied again, so more names can be hidden there.
_CREDENTIAL = (
    r"(token|secret|password|passwd|pwd|(?<![a-z])pass|key|credential|auth|webhook(_url)?)s?"
)
# Matches `user:password` in a URL, and the value in a pair such as `token=...`.
_CREDENTIAL_IN_TEXT = re.compile(
    rf"(?<=://)[^\s?#]*(?=@)|(?P<name>({_CREDENTIAL}|\bsig|signature)=)[^\s&;]+", re.IGNORECASE
)
# A shorter token could be part of any word, so it is hidden only where it is the whole string.
_MIN_LENGTH_TO_HIDE_IN_TEXT = 8
_known_tokens: set[str] = set()


def remember(token: str) -> None:
    """Have `redacted` hide this token from now on."""
    _known_tokens.add(token)


def redacted(data: object) -> JsonValue:
    """Return `data` as JSON values, hiding known tokens and strings under keys like `password`."""
    return _redact(json.loads(json.dumps(data, default=str)))


def _redact(value: JsonValue, name: str = "") -> JsonValue:
    if isinstance(value, dict):
        return {key: _redact(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [_redact(item) for item in value]
    if not isinstance(value, str) or not value:
        return value
    if _SECRET_NAME.search(name) or value.strip() in _known_tokens:
        return HIDDEN
    for token in _known_tokens.copy():
        if len(token) >= _MIN_LENGTH_TO_HIDE_IN_TEXT:
            value = value.replace(token, HIDDEN)
    return value


def without_credentials(value: JsonValue, name: str = "") -> JsonValue:
    """Hide all text under a name such as `wandb_key`, and the credentials inside URLs."""
    is_secret = re.search(f"{_CREDENTIAL}$", name, re.IGNORECASE)
    if isinstance(value, dict):
        return {
            key: without_credentials(item, name if is_secret else key)
            for key, item in value.items()
        }
    if isinstance(value, list):  # it may be a command line, where a flag names the next item
        items = []
        flag = ""
        for item in value:
            items.append(without_credentials(item, name if is_secret else flag))
            flag = item if isinstance(item, str) and item.startswith("-") else ""
        return items
    if not isinstance(value, str) or not value:
        return value
    if value != HIDDEN and name.lower().endswith("key"):
        # The value may be an ordinary setting, such as `obs_key`. Two bytes of its hash show
        # whether the setting has changed, and are too few to reveal a real key.
        digest = hashlib.sha256(value.encode(errors="replace")).hexdigest()
        return f"(hidden {digest[:4]})"
    if is_secret:
        return HIDDEN
    return _CREDENTIAL_IN_TEXT.sub(rf"\g<name>{HIDDEN}", value)
