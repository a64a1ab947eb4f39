"""Converts arrays, statuses and errors to and from the proto's messages."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence, Sized
from typing import Any, cast

import grpc
import numpy as np
from google.protobuf.message import Message

from seedsched import errors
from seedsched.core.level_ids import Catalog
from seedsched.core.levels import Level
from seedsched.core.limits import MAX_PENDING, MAX_STEPS
from seedsched.core.reports import FRAGMENT, OUTCOME, UNKNOWN, metric_count, with_metrics
from seedsched.core.run_state import Advanced, RunState
from seedsched.core.statistics import LEVEL_ROW
from seedsched.core.validation import keywords
from seedsched.errors import ConfigError, InvalidArgumentError, LimitError
from seedsched.run.rows import PinStatus, RunStatus, WorkerStatus, level_rows
from seedsched.v1 import scheduler_pb2 as pb

CHUNK_BYTES = 1 << 20
_MAX_CONFIG_PARTS = 1_000_000  # lists and mappings; the most tasks that a run may have fit in it

_OUTCOME = {
    "tickets": "ticket",
    "levels": "level",
    "returns": "episode_return",
    "lengths": "length",
}
_FRAGMENT = {"tickets": "ticket", "first_steps": "first_step", "steps": "steps", "totals": "total"}
_ROW = {
    "levels": "level",
    "episodes": "episodes",
    "scores": "score",
    "probabilities": "probability",
    "mean_returns": "mean_return",
    "mean_lengths": "mean_length",
    "success_rates": "success_rate",
}

TRAILER = "seedsched-error"
_CODES: dict[type[errors.SeedschedError], grpc.StatusCode] = {
    errors.InvalidArgumentError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.ConfigError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.SnapshotError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.RunNotFoundError: grpc.StatusCode.NOT_FOUND,
    errors.RunExistsError: grpc.StatusCode.ALREADY_EXISTS,
    errors.FencedError: grpc.StatusCode.ABORTED,
    errors.LimitError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.StorageError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.AuthenticationError: grpc.StatusCode.UNAUTHENTICATED,
    errors.DaemonError: grpc.StatusCode.INTERNAL,
}


def array(column: Any, dtype: Any = np.int64) -> np.ndarray:
    return np.array(column, dtype)


def _lists(records: np.ndarray, fields: dict[str, str]) -> dict[str, Any]:
    return {column: records[field].tolist() for column, field in fields.items()}


def _fits(column: Sized, size: int, name: str) -> None:
    if len(column) != size:
        raise InvalidArgumentError(f"the column {name} has {len(column)} entries, not {size}")


def _records(message: Any, fields: dict[str, str], dtype: np.dtype) -> np.ndarray:
    size = len(getattr(message, next(iter(fields))))
    if size > MAX_PENDING:
        raise LimitError(f"at most {MAX_PENDING:,} reports may be pending")
    records = np.empty(size, dtype)
    for name, field in fields.items():
        column = getattr(message, name)
        _fits(column, size, name)
        if size:
            values = array(column, np.float64 if dtype[field].kind == "f" else np.int64)
            if dtype[field].itemsize == 4 and values.max() > MAX_STEPS:
                raise InvalidArgumentError(f"the column {name} has an entry out of range")
            records[field] = values
    return records


def _encode_metrics(records: np.ndarray, names: Sequence[str]) -> list[pb.MetricColumn]:
    return [
        pb.MetricColumn(name=name, values=records["metrics"][:, i].tolist())
        for i, name in enumerate(names[: metric_count(records)])
    ]


def _decode_metrics(
    records: np.ndarray, columns: Sequence[pb.MetricColumn], names: Sequence[str]
) -> None:
    if metric_count(records):
        records["metrics"] = np.nan
    for column in columns:
        if column.name not in names:
            raise InvalidArgumentError(
                f"the metric {column.name!r:.60} is not declared under `metrics` in the config"
            )
        _fits(column.values, len(records), column.name)
        records["metrics"][:, names.index(column.name)] = array(column.values, np.float64)


def encode_outcomes(outcomes: np.ndarray, metrics: Sequence[str] = ()) -> pb.Outcomes:
    has_scores = ~np.isnan(outcomes["score"])
    return pb.Outcomes(
        **_lists(outcomes, _OUTCOME),
        scores=np.where(has_scores, outcomes["score"], 0.0).tolist() if has_scores.any() else None,
        has_scores=None if has_scores.all() or not has_scores.any() else has_scores.tolist(),
        successes=outcomes["success"].tolist() if (outcomes["success"] != UNKNOWN).any() else None,
        metrics=_encode_metrics(outcomes, metrics),
    )


def decode_outcomes(message: pb.Outcomes, metrics: Sequence[str] = ()) -> np.ndarray:
    """Turn columns into records. `metrics` are the names that the config declares."""
    outcomes = _records(message, _OUTCOME, with_metrics(OUTCOME, len(metrics)))
    _decode_metrics(outcomes, message.metrics, metrics)
    outcomes["score"], outcomes["success"] = np.nan, UNKNOWN
    if message.scores or message.has_scores:
        _fits(message.scores, len(outcomes), "scores")
        given: Any = slice(None)
        if message.has_scores:
            _fits(message.has_scores, len(outcomes), "has_scores")
            given = array(message.has_scores, bool)
        scores = array(message.scores, np.float64)[given]
        if np.isnan(scores).any():
            raise InvalidArgumentError("the reports were refused: a score is NaN")
        outcomes["score"][given] = scores
    if message.successes:
        _fits(message.successes, len(outcomes), "successes")
        outcomes["success"] = array(message.successes).clip(-2, 2)  # still out of range in 8 bits
    return outcomes


def encode_fragments(fragments: np.ndarray) -> pb.Fragments:
    return pb.Fragments(**_lists(fragments, _FRAGMENT))


def decode_fragments(message: pb.Fragments) -> np.ndarray:
    return _records(message, _FRAGMENT, FRAGMENT)


def decode_config(text: str) -> dict[str, Any]:
    # Parsing holds up every run, and takes thirty times the memory of text like "[{},{},...".
    if text.count("[") + text.count("{") > _MAX_CONFIG_PARTS:
        raise LimitError(
            f"config_json is past the limit of {_MAX_CONFIG_PARTS:,} JSON lists and mappings"
        )
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"config_json is not valid JSON: {error}") from None
    return keywords(data, "config_json")


def encode_round(
    ended: Advanced, generation: int, metrics: Sequence[str], episodes: bool
) -> pb.AdvanceRoundResponse:
    facts = {name: value for name, value in ended._asdict().items() if name != "outcomes"}
    played = encode_outcomes(ended.outcomes, metrics) if episodes else None
    return pb.AdvanceRoundResponse(generation=generation, episodes=played, **facts)


def decode_round(message: pb.AdvanceRoundResponse, metrics: Sequence[str]) -> Advanced:
    facts = {name: getattr(message, name) for name in Advanced._field_defaults}
    outcomes = decode_outcomes(message.episodes, metrics)
    return Advanced(message.round, outcomes, list(message.warnings), **facts)


class Namer:
    """Spells out levels for callers that do not hold the config."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog, levels = catalog, catalog.ever
        self._game_of_pool = np.array([levels.games.index(pool.game) for pool in levels.pools])
        self._games = [pb.Game(env_name=n, distribution_mode=m or "") for n, m in levels.games]
        entries = (entry for pool in levels.pools for entry in pool.tasks or ())
        self._tasks = {levels.task_indices[entry["name"]]: entry for entry in entries}

    def __call__(self, ids: np.ndarray, tickets: np.ndarray | None = None) -> pb.LevelNames:
        tasks = [self._tasks.get(number) for number in ids.tolist()] if self._tasks else []
        return pb.LevelNames(
            games=self._games,
            game_indices=self._game_of_pool[self.catalog.ever.pool_of(ids)].tolist(),
            start_levels=self.catalog.start_levels(ids, tickets).tolist(),
            tasks_json=[json.dumps(task) if task else "" for task in tasks],
        )


def encode_rows(rows: np.ndarray, namer: Namer) -> pb.LevelRows:
    return pb.LevelRows(
        **_lists(rows, _ROW),
        names=namer(rows["level"]),
        probes=rows["probes"].tolist() if rows["probes"].any() else None,
        metrics=_encode_metrics(rows, namer.catalog.metrics),
    )


def decode_rows(message: pb.LevelRows) -> np.ndarray:
    rows = _records(message, _ROW, with_metrics(LEVEL_ROW, len(message.metrics)))
    rows["probes"] = array(message.probes) if message.probes else 0
    _decode_metrics(rows, message.metrics, [column.name for column in message.metrics])
    return rows


# The fields of a status that need no conversion.
_PLAIN_STATUS = [field for field in pb.RunStatus.DESCRIPTOR.fields if field.message_type is None]


def encode_status(status: RunStatus, state: RunState, namer: Namer) -> pb.RunStatus:
    def ids_of(levels: Iterable[Level]) -> np.ndarray:
        return np.array([state.catalog.ever.index_of(level) for level in levels], np.int64)

    def encode_pin(pin: PinStatus) -> pb.PinStatus:
        ids = ids_of(pin.levels)
        return pb.PinStatus(
            worker=pin.worker, lane=pin.lane, levels=ids.tolist(), names=namer(ids), total=pin.total
        )

    top = state.level_rows(ids_of(row.level for row in status.top_levels))
    return pb.RunStatus(
        **{field.name: getattr(status, field.name) for field in _PLAIN_STATUS},
        top_levels=encode_rows(top, namer),
        workers=[pb.WorkerStatus(**vars(worker)) for worker in status.workers],
        pins=map(encode_pin, status.pins),
    )


def _optional(message: Message, name: str) -> Any:
    unset = message.DESCRIPTOR.fields_by_name[name].has_presence and not message.HasField(name)
    return None if unset else getattr(message, name)


def decode_status(message: pb.RunStatus, catalog: Catalog) -> RunStatus:
    plain = {field.name: _optional(message, field.name) for field in _PLAIN_STATUS}
    plain["warnings"] = list(message.warnings)
    return RunStatus(
        **plain,
        top_levels=level_rows(decode_rows(message.top_levels), catalog),
        workers=[
            WorkerStatus(
                each.worker,
                each.lanes,
                _optional(each, "last_heard_seconds"),
                tuple(each.stuck_lanes),
            )
            for each in message.workers
        ],
        pins=[
            PinStatus(
                pin.worker, _optional(pin, "lane"), [catalog.ever[i] for i in pin.levels], pin.total
            )
            for pin in message.pins
        ],
    )


def error_class(name: str) -> type[errors.SeedschedError]:
    return next((cls for cls in _CODES if cls.__name__ == name), errors.DaemonError)


def wire_class(error: errors.SeedschedError) -> type[errors.SeedschedError]:
    return next((cls for cls in type(error).__mro__ if cls in _CODES), errors.DaemonError)


def encode_error(
    error: errors.SeedschedError,
) -> tuple[grpc.StatusCode, str, tuple[tuple[str, str]]]:
    # The message travels in a header, and clients drop calls whose headers pass 8 KB.
    message = str(error).encode(errors="replace")[:2000].decode(errors="ignore")
    kind = wire_class(error)
    return _CODES[kind], message, ((TRAILER, kind.__name__),)


def decode_error(error: grpc.RpcError) -> errors.SeedschedError | None:
    """Return the error that the daemon raised; None if the call failed on the way."""
    # The stubs give these pairs the type of the objects that gRPC's asyncio API has.
    trailers = dict(cast("Iterable[tuple[str, str]]", error.trailing_metadata() or ()))
    return error_class(trailers[TRAILER])(error.details()) if TRAILER in trailers else None
