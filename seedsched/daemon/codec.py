"""Converts arrays, statuses and errors to and from the proto's messages."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence, Sized
from typing import Any, cast

import grpc
import numpy as np
from google.protobuf.message import Message
from numpy.typing import DTypeLike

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
_MAX_CONFIG_PARTS = 1_000_000  # lists and mappings; enough for a run with the most tasks allowed
_MAX_ERROR_BYTES = 2000

# For each column of a message, the field of the NumPy records that the column holds.
_OUTCOME_COLUMNS = {
    "tickets": "ticket",
    "levels": "level",
    "returns": "episode_return",
    "lengths": "length",
}
_FRAGMENT_COLUMNS = {
    "tickets": "ticket",
    "first_steps": "first_step",
    "steps": "steps",
    "totals": "total",
}
_LEVEL_ROW_COLUMNS = {
    "levels": "level",
    "episodes": "episodes",
    "scores": "score",
    "probabilities": "probability",
    "mean_returns": "mean_return",
    "mean_lengths": "mean_length",
    "success_rates": "success_rate",
}

TRAILER = "seedsched-error"  # the key of the trailing metadata that names an error's class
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


def array(column: Sequence[float], dtype: DTypeLike = np.int64) -> np.ndarray:
    return np.array(column, dtype)


def _to_columns(records: np.ndarray, fields: dict[str, str]) -> dict[str, Any]:
    return {column: records[field].tolist() for column, field in fields.items()}


def _check_length(column: Sized, size: int, name: str) -> None:
    if len(column) != size:
        raise InvalidArgumentError(f"the column {name} has {len(column)} entries, not {size}")


def _to_records(message: Message, fields: dict[str, str], dtype: np.dtype) -> np.ndarray:
    first_column = next(iter(fields))
    size = len(getattr(message, first_column))
    if size > MAX_PENDING:
        raise LimitError(f"at most {MAX_PENDING:,} reports may be pending")
    records = np.empty(size, dtype)
    for name, field in fields.items():
        column = getattr(message, name)
        _check_length(column, size, name)
        if size:
            values = array(column, np.float64 if dtype[field].kind == "f" else np.int64)
            is_32_bit = dtype[field].itemsize == 4  # a larger value would wrap around
            if is_32_bit and values.max() > MAX_STEPS:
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
        _check_length(column.values, len(records), column.name)
        records["metrics"][:, names.index(column.name)] = array(column.values, np.float64)


def encode_outcomes(outcomes: np.ndarray, metrics: Sequence[str] = ()) -> pb.Outcomes:
    """Turn records into columns. A column that would say nothing is left out."""
    scores = None
    has_scores = None  # left out if all outcomes have a score, or none has
    is_scored = ~np.isnan(outcomes["score"])
    if is_scored.any():
        scores = np.where(is_scored, outcomes["score"], 0.0).tolist()
        if not is_scored.all():
            has_scores = is_scored.tolist()
    successes = None
    if (outcomes["success"] != UNKNOWN).any():
        successes = outcomes["success"].tolist()
    return pb.Outcomes(
        **_to_columns(outcomes, _OUTCOME_COLUMNS),
        scores=scores,
        has_scores=has_scores,
        successes=successes,
        metrics=_encode_metrics(outcomes, metrics),
    )


def decode_outcomes(message: pb.Outcomes, metrics: Sequence[str] = ()) -> np.ndarray:
    """Turn columns into records. `metrics` are the names that the config declares."""
    outcomes = _to_records(message, _OUTCOME_COLUMNS, with_metrics(OUTCOME, len(metrics)))
    _decode_metrics(outcomes, message.metrics, metrics)
    outcomes["score"] = np.nan
    outcomes["success"] = UNKNOWN
    if message.scores or message.has_scores:
        _check_length(message.scores, len(outcomes), "scores")
        scored: slice | np.ndarray = slice(None)
        if message.has_scores:
            _check_length(message.has_scores, len(outcomes), "has_scores")
            scored = array(message.has_scores, bool)
        scores = array(message.scores, np.float64)[scored]
        if np.isnan(scores).any():
            raise InvalidArgumentError("the reports were refused: a score is NaN")
        outcomes["score"][scored] = scores
    if message.successes:
        _check_length(message.successes, len(outcomes), "successes")
        # Clipping keeps an invalid value invalid, where the cast to 8 bits could wrap it around.
        outcomes["success"] = array(message.successes).clip(-2, 2)
    return outcomes


def encode_fragments(fragments: np.ndarray) -> pb.Fragments:
    return pb.Fragments(**_to_columns(fragments, _FRAGMENT_COLUMNS))


def decode_fragments(message: pb.Fragments) -> np.ndarray:
    return _to_records(message, _FRAGMENT_COLUMNS, FRAGMENT)


def decode_config(text: str) -> dict[str, Any]:
    # Parsing holds up every run, and text like "[{},{},..." takes thirty times its size in memory.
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
    # The message has a field of the same name for each other field of `Advanced`.
    fields = {name: value for name, value in ended._asdict().items() if name != "outcomes"}
    outcomes = encode_outcomes(ended.outcomes, metrics) if episodes else None
    return pb.AdvanceRoundResponse(generation=generation, episodes=outcomes, **fields)


def decode_round(message: pb.AdvanceRoundResponse, metrics: Sequence[str]) -> Advanced:
    optional_fields = {name: getattr(message, name) for name in Advanced._field_defaults}
    outcomes = decode_outcomes(message.episodes, metrics)
    return Advanced(message.round, outcomes, list(message.warnings), **optional_fields)


class LevelNamer:
    """Turns level ids into games, seeds and tasks, for callers that do not hold the config."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        levels = catalog.ever
        self._game_of_pool = np.array([levels.games.index(pool.game) for pool in levels.pools])
        self._games = [
            pb.Game(env_name=env_name, distribution_mode=mode or "")
            for env_name, mode in levels.games
        ]
        tasks = (task for pool in levels.pools for task in pool.tasks or ())
        self._task_by_id = {levels.task_indices[task["name"]]: task for task in tasks}

    def __call__(self, ids: np.ndarray, tickets: np.ndarray | None = None) -> pb.LevelNames:
        tasks = []
        if self._task_by_id:
            tasks = [self._task_by_id.get(level_id) for level_id in ids.tolist()]
        return pb.LevelNames(
            games=self._games,
            game_indices=self._game_of_pool[self.catalog.ever.pool_of(ids)].tolist(),
            start_levels=self.catalog.start_levels(ids, tickets).tolist(),
            tasks_json=[json.dumps(task) if task else "" for task in tasks],
        )


def encode_rows(rows: np.ndarray, namer: LevelNamer) -> pb.LevelRows:
    return pb.LevelRows(
        **_to_columns(rows, _LEVEL_ROW_COLUMNS),
        names=namer(rows["level"]),
        probes=rows["probes"].tolist() if rows["probes"].any() else None,
        metrics=_encode_metrics(rows, namer.catalog.metrics),
    )


def decode_rows(message: pb.LevelRows) -> np.ndarray:
    rows = _to_records(message, _LEVEL_ROW_COLUMNS, with_metrics(LEVEL_ROW, len(message.metrics)))
    rows["probes"] = array(message.probes) if message.probes else 0
    _decode_metrics(rows, message.metrics, [column.name for column in message.metrics])
    return rows


# The fields of a status that need no conversion.
_PLAIN_STATUS_FIELDS = [
    field for field in pb.RunStatus.DESCRIPTOR.fields if field.message_type is None
]


def encode_status(status: RunStatus, state: RunState, namer: LevelNamer) -> pb.RunStatus:
    def ids_of(levels: Iterable[Level]) -> np.ndarray:
        return np.array([state.catalog.ever.index_of(level) for level in levels], np.int64)

    def encode_pin(pin: PinStatus) -> pb.PinStatus:
        ids = ids_of(pin.levels)
        return pb.PinStatus(
            worker=pin.worker, lane=pin.lane, levels=ids.tolist(), names=namer(ids), total=pin.total
        )

    top_rows = state.level_rows(ids_of(row.level for row in status.top_levels))
    return pb.RunStatus(
        **{field.name: getattr(status, field.name) for field in _PLAIN_STATUS_FIELDS},
        top_levels=encode_rows(top_rows, namer),
        workers=[pb.WorkerStatus(**vars(worker)) for worker in status.workers],
        pins=map(encode_pin, status.pins),
    )


def _field_or_none(message: Message, name: str) -> Any:
    """Return a field's value; None if the field is optional, and not set."""
    is_optional = message.DESCRIPTOR.fields_by_name[name].has_presence
    if is_optional and not message.HasField(name):
        return None
    return getattr(message, name)


def decode_status(message: pb.RunStatus, catalog: Catalog) -> RunStatus:
    plain = {field.name: _field_or_none(message, field.name) for field in _PLAIN_STATUS_FIELDS}
    plain["warnings"] = list(message.warnings)
    top_levels = level_rows(decode_rows(message.top_levels), catalog)
    workers = [
        WorkerStatus(
            worker=row.worker,
            lanes=row.lanes,
            last_heard_seconds=_field_or_none(row, "last_heard_seconds"),
            stuck_lanes=tuple(row.stuck_lanes),
        )
        for row in message.workers
    ]
    pins = [
        PinStatus(
            worker=pin.worker,
            lane=_field_or_none(pin, "lane"),
            levels=[catalog.ever[level_id] for level_id in pin.levels],
            total=pin.total,
        )
        for pin in message.pins
    ]
    return RunStatus(**plain, top_levels=top_levels, workers=workers, pins=pins)


def error_class(name: str) -> type[errors.SeedschedError]:
    """Return the error class of this name; `DaemonError` if the name is unknown."""
    for cls in _CODES:
        if cls.__name__ == name:
            return cls
    return errors.DaemonError


def wire_class(error: errors.SeedschedError) -> type[errors.SeedschedError]:
    """Return the class that a client raises for this error: its nearest base with a gRPC code."""
    for cls in type(error).__mro__:
        if cls in _CODES:
            return cls
    return errors.DaemonError


def encode_error(
    error: errors.SeedschedError,
) -> tuple[grpc.StatusCode, str, tuple[tuple[str, str]]]:
    """Return the arguments of gRPC's `abort`: a code, a message and the trailing metadata."""
    # The message travels in a header, and clients drop calls whose headers pass 8 KB.
    message = str(error).encode(errors="replace")[:_MAX_ERROR_BYTES].decode(errors="ignore")
    kind = wire_class(error)
    return _CODES[kind], message, ((TRAILER, kind.__name__),)


def decode_error(error: grpc.RpcError) -> errors.SeedschedError | None:
    """Return the error that the daemon raised; None if the call failed on the way."""
    # The metadata are pairs, though gRPC's type stubs give them the type of its asyncio API.
    trailers = dict(cast("Iterable[tuple[str, str]]", error.trailing_metadata() or ()))
    if TRAILER not in trailers:
        return None
    return error_class(trailers[TRAILER])(error.details())
