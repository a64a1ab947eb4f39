"""Structured logs: one event a line on stderr, as JSON or as key=value text."""

from __future__ import annotations

import logging

import structlog
from structlog import processors

_standard = logging.getLogger("seedsched.daemon")  # its handler survives a full disk


def event(name: str, level: int = logging.INFO, **fields: object) -> None:
    if _standard.isEnabledFor(level):
        structlog.wrap_logger(_standard).log(level, name, **fields)


def configure(as_json: bool, level: int) -> None:
    _standard.handlers, _standard.propagate = [logging.StreamHandler()], False
    _standard.setLevel(level)
    as_text = processors.KeyValueRenderer(key_order=["time", "level", "event"])
    structlog.configure(
        [
            processors.TimeStamper("%Y-%m-%dT%H:%M:%S.%f+00:00", key="time"),
            processors.add_log_level,
            processors.JSONRenderer() if as_json else as_text,
        ]
    )
