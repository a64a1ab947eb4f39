"""The changes that a run's journal records, and how each is applied."""

from __future__ import annotations

import json
import struct
from typing import Any, NamedTuple

import numpy as np

from seedsched.core.host import Host, Session
from seedsched.core.reports import FRAGMENT, OUTCOME, Reports

_COUNT = struct.Struct("<Q")


class Entry(NamedTuple):
    kind: str
    payload: bytes

    @classmethod
    def open_worker(cls, session: Session) -> Entry:
        return cls("open", json.dumps(session).encode())

    @classmethod
    def report(cls, reports: Reports) -> Entry:
        count = _COUNT.pack(len(reports.outcomes))
        return cls("report", count + reports.outcomes.tobytes() + reports.fragments.tobytes())

    @classmethod
    def advance(cls, request_id: str) -> Entry:
        return cls("advance", request_id.encode())

    def apply(self, host: Host) -> Any:
        """Live calls and recovery both come through here, so the two cannot disagree."""
        if self.kind == "open":
            return host.open_worker(Session(*json.loads(self.payload)))
        if self.kind == "advance":
            return host.advance(self.payload.decode())
        outcomes = np.frombuffer(
            self.payload, OUTCOME, _COUNT.unpack_from(self.payload)[0], _COUNT.size
        )
        fragments = np.frombuffer(self.payload, FRAGMENT, offset=_COUNT.size + outcomes.nbytes)
        return host.state.round, host.state.accept(Reports(outcomes, fragments))
