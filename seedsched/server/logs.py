"""Structured logs: one event a line on stderr, as JSON or as key=value text."""

from __future__ import annotations

import datetime
import json
import logging
from typing import Any

logger = logging.getLogger("seedsched.daemon")


def event(name: str, level: int = logging.INFO, *, exc_info: bool = False, **fields: Any) -> None:
    logger.log(level, name, extra={"fields": fields}, exc_info=exc_info)


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.datetime.fromtimestamp(record.created, datetime.timezone.utc)
        head = {
            "time": moment.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
        }
        fields = dict(getattr(record, "fields", {}))
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        if self._as_json:
            return json.dumps(head | fields)
        return " ".join([*head.values(), *(f"{k}={json.dumps(v)}" for k, v in fields.items())])


def configure(as_json: bool, level: int) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json))
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(level)
