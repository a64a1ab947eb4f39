from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Run(_message.Message):
    __slots__ = ("name", "epoch", "round", "levels", "episodes", "strategy", "updates", "fault", "set_aside", "generation")
    NAME_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    LEVELS_FIELD_NUMBER: _ClassVar[int]
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    STRATEGY_FIELD_NUMBER: _ClassVar[int]
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    FAULT_FIELD_NUMBER: _ClassVar[int]
    SET_ASIDE_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    name: str
    epoch: str
    round: int
    levels: int
    episodes: int
    strategy: str
    updates: str
    fault: str
    set_aside: bool
    generation: int
    def __init__(self, name: _Optional[str] = ..., epoch: _Optional[str] = ..., round: _Optional[int] = ..., levels: _Optional[int] = ..., episodes: _Optional[int] = ..., strategy: _Optional[str] = ..., updates: _Optional[str] = ..., fault: _Optional[str] = ..., set_aside: bool = ..., generation: _Optional[int] = ...) -> None: ...

class CreateRunRequest(_message.Message):
    __slots__ = ("run", "config_json")
    RUN_FIELD_NUMBER: _ClassVar[int]
    CONFIG_JSON_FIELD_NUMBER: _ClassVar[int]
    run: str
    config_json: str
    def __init__(self, run: _Optional[str] = ..., config_json: _Optional[str] = ...) -> None: ...

class CreateRunResponse(_message.Message):
    __slots__ = ("run",)
    RUN_FIELD_NUMBER: _ClassVar[int]
    run: Run
    def __init__(self, run: _Optional[_Union[Run, _Mapping]] = ...) -> None: ...

class GetRunRequest(_message.Message):
    __slots__ = ("run", "epoch", "include_config", "include_status", "top_levels", "no_wait")
    RUN_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    INCLUDE_CONFIG_FIELD_NUMBER: _ClassVar[int]
    INCLUDE_STATUS_FIELD_NUMBER: _ClassVar[int]
    TOP_LEVELS_FIELD_NUMBER: _ClassVar[int]
    NO_WAIT_FIELD_NUMBER: _ClassVar[int]
    run: str
    epoch: str
    include_config: bool
    include_status: bool
    top_levels: int
    no_wait: bool
    def __init__(self, run: _Optional[str] = ..., epoch: _Optional[str] = ..., include_config: bool = ..., include_status: bool = ..., top_levels: _Optional[int] = ..., no_wait: bool = ...) -> None: ...

class GetRunResponse(_message.Message):
    __slots__ = ("run", "config_json", "status", "catalog_json", "environments_json", "learner_needs", "env_steps", "histories", "workers", "lanes")
    RUN_FIELD_NUMBER: _ClassVar[int]
    CONFIG_JSON_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    CATALOG_JSON_FIELD_NUMBER: _ClassVar[int]
    ENVIRONMENTS_JSON_FIELD_NUMBER: _ClassVar[int]
    LEARNER_NEEDS_FIELD_NUMBER: _ClassVar[int]
    ENV_STEPS_FIELD_NUMBER: _ClassVar[int]
    HISTORIES_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    LANES_FIELD_NUMBER: _ClassVar[int]
    run: Run
    config_json: str
    status: RunStatus
    catalog_json: str
    environments_json: _containers.RepeatedScalarFieldContainer[str]
    learner_needs: LearnerNeeds
    env_steps: int
    histories: _containers.RepeatedScalarFieldContainer[str]
    workers: int
    lanes: int
    def __init__(self, run: _Optional[_Union[Run, _Mapping]] = ..., config_json: _Optional[str] = ..., status: _Optional[_Union[RunStatus, _Mapping]] = ..., catalog_json: _Optional[str] = ..., environments_json: _Optional[_Iterable[str]] = ..., learner_needs: _Optional[_Union[LearnerNeeds, _Mapping]] = ..., env_steps: _Optional[int] = ..., histories: _Optional[_Iterable[str]] = ..., workers: _Optional[int] = ..., lanes: _Optional[int] = ...) -> None: ...

class LearnerNeeds(_message.Message):
    __slots__ = ("score", "replays_only", "scores_unfinished")
    SCORE_FIELD_NUMBER: _ClassVar[int]
    REPLAYS_ONLY_FIELD_NUMBER: _ClassVar[int]
    SCORES_UNFINISHED_FIELD_NUMBER: _ClassVar[int]
    score: str
    replays_only: bool
    scores_unfinished: bool
    def __init__(self, score: _Optional[str] = ..., replays_only: bool = ..., scores_unfinished: bool = ...) -> None: ...

class RunStatus(_message.Message):
    __slots__ = ("levels_seen", "pending", "effective_levels", "top_probability", "stage", "episodes_per_second", "top_levels", "workers", "warnings", "budget", "retired", "probes", "weighted_levels", "pins", "train_return", "normalized", "name", "round", "levels", "coverage", "episodes", "strategy", "reconfigured")
    LEVELS_SEEN_FIELD_NUMBER: _ClassVar[int]
    PENDING_FIELD_NUMBER: _ClassVar[int]
    EFFECTIVE_LEVELS_FIELD_NUMBER: _ClassVar[int]
    TOP_PROBABILITY_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    EPISODES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    TOP_LEVELS_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    BUDGET_FIELD_NUMBER: _ClassVar[int]
    RETIRED_FIELD_NUMBER: _ClassVar[int]
    PROBES_FIELD_NUMBER: _ClassVar[int]
    WEIGHTED_LEVELS_FIELD_NUMBER: _ClassVar[int]
    PINS_FIELD_NUMBER: _ClassVar[int]
    TRAIN_RETURN_FIELD_NUMBER: _ClassVar[int]
    NORMALIZED_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    LEVELS_FIELD_NUMBER: _ClassVar[int]
    COVERAGE_FIELD_NUMBER: _ClassVar[int]
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    STRATEGY_FIELD_NUMBER: _ClassVar[int]
    RECONFIGURED_FIELD_NUMBER: _ClassVar[int]
    levels_seen: int
    pending: int
    effective_levels: float
    top_probability: float
    stage: int
    episodes_per_second: float
    top_levels: LevelRows
    workers: _containers.RepeatedCompositeFieldContainer[WorkerStatus]
    warnings: _containers.RepeatedScalarFieldContainer[str]
    budget: int
    retired: int
    probes: int
    weighted_levels: int
    pins: _containers.RepeatedCompositeFieldContainer[PinStatus]
    train_return: float
    normalized: bool
    name: str
    round: int
    levels: int
    coverage: float
    episodes: int
    strategy: str
    reconfigured: int
    def __init__(self, levels_seen: _Optional[int] = ..., pending: _Optional[int] = ..., effective_levels: _Optional[float] = ..., top_probability: _Optional[float] = ..., stage: _Optional[int] = ..., episodes_per_second: _Optional[float] = ..., top_levels: _Optional[_Union[LevelRows, _Mapping]] = ..., workers: _Optional[_Iterable[_Union[WorkerStatus, _Mapping]]] = ..., warnings: _Optional[_Iterable[str]] = ..., budget: _Optional[int] = ..., retired: _Optional[int] = ..., probes: _Optional[int] = ..., weighted_levels: _Optional[int] = ..., pins: _Optional[_Iterable[_Union[PinStatus, _Mapping]]] = ..., train_return: _Optional[float] = ..., normalized: bool = ..., name: _Optional[str] = ..., round: _Optional[int] = ..., levels: _Optional[int] = ..., coverage: _Optional[float] = ..., episodes: _Optional[int] = ..., strategy: _Optional[str] = ..., reconfigured: _Optional[int] = ...) -> None: ...

class PinStatus(_message.Message):
    __slots__ = ("worker", "lane", "levels", "names", "total")
    WORKER_FIELD_NUMBER: _ClassVar[int]
    LANE_FIELD_NUMBER: _ClassVar[int]
    LEVELS_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    worker: int
    lane: int
    levels: _containers.RepeatedScalarFieldContainer[int]
    names: LevelNames
    total: int
    def __init__(self, worker: _Optional[int] = ..., lane: _Optional[int] = ..., levels: _Optional[_Iterable[int]] = ..., names: _Optional[_Union[LevelNames, _Mapping]] = ..., total: _Optional[int] = ...) -> None: ...

class WorkerStatus(_message.Message):
    __slots__ = ("worker", "lanes", "last_heard_seconds", "stuck_lanes")
    WORKER_FIELD_NUMBER: _ClassVar[int]
    LANES_FIELD_NUMBER: _ClassVar[int]
    LAST_HEARD_SECONDS_FIELD_NUMBER: _ClassVar[int]
    STUCK_LANES_FIELD_NUMBER: _ClassVar[int]
    worker: int
    lanes: int
    last_heard_seconds: float
    stuck_lanes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, worker: _Optional[int] = ..., lanes: _Optional[int] = ..., last_heard_seconds: _Optional[float] = ..., stuck_lanes: _Optional[_Iterable[int]] = ...) -> None: ...

class ListRunsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListRunsResponse(_message.Message):
    __slots__ = ("runs",)
    RUNS_FIELD_NUMBER: _ClassVar[int]
    runs: _containers.RepeatedCompositeFieldContainer[Run]
    def __init__(self, runs: _Optional[_Iterable[_Union[Run, _Mapping]]] = ...) -> None: ...

class DeleteRunRequest(_message.Message):
    __slots__ = ("run", "epoch")
    RUN_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    run: str
    epoch: str
    def __init__(self, run: _Optional[str] = ..., epoch: _Optional[str] = ...) -> None: ...

class DeleteRunResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class OpenWorkerRequest(_message.Message):
    __slots__ = ("run", "epoch", "worker", "lanes", "session")
    RUN_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    LANES_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    run: str
    epoch: str
    worker: int
    lanes: int
    session: str
    def __init__(self, run: _Optional[str] = ..., epoch: _Optional[str] = ..., worker: _Optional[int] = ..., lanes: _Optional[int] = ..., session: _Optional[str] = ...) -> None: ...

class OpenWorkerResponse(_message.Message):
    __slots__ = ("round", "next_ordinals")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    NEXT_ORDINALS_FIELD_NUMBER: _ClassVar[int]
    round: int
    next_ordinals: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, round: _Optional[int] = ..., next_ordinals: _Optional[_Iterable[int]] = ...) -> None: ...

class ListProbabilitiesRequest(_message.Message):
    __slots__ = ("run", "epoch", "start")
    RUN_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    run: str
    epoch: str
    start: int
    def __init__(self, run: _Optional[str] = ..., epoch: _Optional[str] = ..., start: _Optional[int] = ...) -> None: ...

class ListProbabilitiesResponse(_message.Message):
    __slots__ = ("probabilities", "more", "generation")
    PROBABILITIES_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    probabilities: bytes
    more: bool
    generation: int
    def __init__(self, probabilities: _Optional[bytes] = ..., more: bool = ..., generation: _Optional[int] = ...) -> None: ...

class AssignLevelsRequest(_message.Message):
    __slots__ = ("run", "epoch", "worker", "session", "round", "lanes", "first_ordinals", "counts", "ahead", "omit_names")
    RUN_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    LANES_FIELD_NUMBER: _ClassVar[int]
    FIRST_ORDINALS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    AHEAD_FIELD_NUMBER: _ClassVar[int]
    OMIT_NAMES_FIELD_NUMBER: _ClassVar[int]
    run: str
    epoch: str
    worker: int
    session: str
    round: int
    lanes: _containers.RepeatedScalarFieldContainer[int]
    first_ordinals: _containers.RepeatedScalarFieldContainer[int]
    counts: _containers.RepeatedScalarFieldContainer[int]
    ahead: bool
    omit_names: bool
    def __init__(self, run: _Optional[str] = ..., epoch: _Optional[str] = ..., worker: _Optional[int] = ..., session: _Optional[str] = ..., round: _Optional[int] = ..., lanes: _Optional[_Iterable[int]] = ..., first_ordinals: _Optional[_Iterable[int]] = ..., counts: _Optional[_Iterable[int]] = ..., ahead: bool = ..., omit_names: bool = ...) -> None: ...

class AssignLevelsResponse(_message.Message):
    __slots__ = ("round", "tickets", "levels", "replays", "names", "generation", "reserved")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    TICKETS_FIELD_NUMBER: _ClassVar[int]
    LEVELS_FIELD_NUMBER: _ClassVar[int]
    REPLAYS_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    RESERVED_FIELD_NUMBER: _ClassVar[int]
    round: int
    tickets: _containers.RepeatedScalarFieldContainer[int]
    levels: _containers.RepeatedScalarFieldContainer[int]
    replays: _containers.RepeatedScalarFieldContainer[bool]
    names: LevelNames
    generation: int
    reserved: bool
    def __init__(self, round: _Optional[int] = ..., tickets: _Optional[_Iterable[int]] = ..., levels: _Optional[_Iterable[int]] = ..., replays: _Optional[_Iterable[bool]] = ..., names: _Optional[_Union[LevelNames, _Mapping]] = ..., generation: _Optional[int] = ..., reserved: bool = ...) -> None: ...

class LevelNames(_message.Message):
    __slots__ = ("games", "game_indices", "start_levels", "tasks_json")
    GAMES_FIELD_NUMBER: _ClassVar[int]
    GAME_INDICES_FIELD_NUMBER: _ClassVar[int]
    START_LEVELS_FIELD_NUMBER: _ClassVar[int]
    TASKS_JSON_FIELD_NUMBER: _ClassVar[int]
    games: _containers.RepeatedCompositeFieldContainer[Game]
    game_indices: _containers.RepeatedScalarFieldContainer[int]
    start_levels: _containers.RepeatedScalarFieldContainer[int]
    tasks_json: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, games: _Optional[_Iterable[_Union[Game, _Mapping]]] = ..., game_indices: _Optional[_Iterable[int]] = ..., start_levels: _Optional[_Iterable[int]] = ..., tasks_json: _Optional[_Iterable[str]] = ...) -> None: ...

class Game(_message.Message):
    __slots__ = ("env_name", "distribution_mode")
    ENV_NAME_FIELD_NUMBER: _ClassVar[int]
    DISTRIBUTION_MODE_FIELD_NUMBER: _ClassVar[int]
    env_name: str
    distribution_mode: str
    def __init__(self, env_name: _Optional[str] = ..., distribution_mode: _Optional[str] = ...) -> None: ...

class Outcomes(_message.Message):
    __slots__ = ("tickets", "levels", "returns", "lengths", "scores", "has_scores", "successes", "metrics")
    TICKETS_FIELD_NUMBER: _ClassVar[int]
    LEVELS_FIELD_NUMBER: _ClassVar[int]
    RETURNS_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    HAS_SCORES_FIELD_NUMBER: _ClassVar[int]
    SUCCESSES_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    tickets: _containers.RepeatedScalarFieldContainer[int]
    levels: _containers.RepeatedScalarFieldContainer[int]
    returns: _containers.RepeatedScalarFieldContainer[float]
    lengths: _containers.RepeatedScalarFieldContainer[int]
    scores: _containers.RepeatedScalarFieldContainer[float]
    has_scores: _containers.RepeatedScalarFieldContainer[bool]
    successes: _containers.RepeatedScalarFieldContainer[int]
    metrics: _containers.RepeatedCompositeFieldContainer[MetricColumn]
    def __init__(self, tickets: _Optional[_Iterable[int]] = ..., levels: _Optional[_Iterable[int]] = ..., returns: _Optional[_Iterable[float]] = ..., lengths: _Optional[_Iterable[int]] = ..., scores: _Optional[_Iterable[float]] = ..., has_scores: _Optional[_Iterable[bool]] = ..., successes: _Optional[_Iterable[int]] = ..., metrics: _Optional[_Iterable[_Union[MetricColumn, _Mapping]]] = ...) -> None: ...

class MetricColumn(_message.Message):
    __slots__ = ("name", "values")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    name: str
    values: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, name: _Optional[str] = ..., values: _Optional[_Iterable[float]] = ...) -> None: ...

class Fragments(_message.Message):
    __slots__ = ("tickets", "first_steps", "steps", "totals")
    TICKETS_FIELD_NUMBER: _ClassVar[int]
    FIRST_STEPS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    TOTALS_FIELD_NUMBER: _ClassVar[int]
    tickets: _containers.RepeatedScalarFieldContainer[int]
    first_steps: _containers.RepeatedScalarFieldContainer[int]
    steps: _containers.RepeatedScalarFieldContainer[int]
    totals: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, tickets: _Optional[_Iterable[int]] = ..., first_steps: _Optional[_Iterable[int]] = ..., steps: _Optional[_Iterable[int]] = ..., totals: _Optional[_Iterable[float]] = ...) -> None: ...

class ReportResultsRequest(_message.Message):
    __slots__ = ("run", "epoch", "worker", "session", "outcomes", "fragments", "begun_levels", "idle_lanes")
    RUN_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    OUTCOMES_FIELD_NUMBER: _ClassVar[int]
    FRAGMENTS_FIELD_NUMBER: _ClassVar[int]
    BEGUN_LEVELS_FIELD_NUMBER: _ClassVar[int]
    IDLE_LANES_FIELD_NUMBER: _ClassVar[int]
    run: str
    epoch: str
    worker: int
    session: str
    outcomes: Outcomes
    fragments: Fragments
    begun_levels: _containers.RepeatedScalarFieldContainer[int]
    idle_lanes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, run: _Optional[str] = ..., epoch: _Optional[str] = ..., worker: _Optional[int] = ..., session: _Optional[str] = ..., outcomes: _Optional[_Union[Outcomes, _Mapping]] = ..., fragments: _Optional[_Union[Fragments, _Mapping]] = ..., begun_levels: _Optional[_Iterable[int]] = ..., idle_lanes: _Optional[_Iterable[int]] = ...) -> None: ...

class ReportResultsResponse(_message.Message):
    __slots__ = ("round", "warnings")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    round: int
    warnings: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, round: _Optional[int] = ..., warnings: _Optional[_Iterable[str]] = ...) -> None: ...

class AdvanceRoundRequest(_message.Message):
    __slots__ = ("run", "epoch", "request_id", "include_episodes", "round", "env_steps", "counted_lanes")
    RUN_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    INCLUDE_EPISODES_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    ENV_STEPS_FIELD_NUMBER: _ClassVar[int]
    COUNTED_LANES_FIELD_NUMBER: _ClassVar[int]
    run: str
    epoch: str
    request_id: str
    include_episodes: bool
    round: int
    env_steps: int
    counted_lanes: int
    def __init__(self, run: _Optional[str] = ..., epoch: _Optional[str] = ..., request_id: _Optional[str] = ..., include_episodes: bool = ..., round: _Optional[int] = ..., env_steps: _Optional[int] = ..., counted_lanes: _Optional[int] = ...) -> None: ...

class AdvanceRoundResponse(_message.Message):
    __slots__ = ("round", "warnings", "episodes", "generation", "iteration", "steps_before", "steps", "exact", "history", "starved", "steered")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    ITERATION_FIELD_NUMBER: _ClassVar[int]
    STEPS_BEFORE_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    EXACT_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    STARVED_FIELD_NUMBER: _ClassVar[int]
    STEERED_FIELD_NUMBER: _ClassVar[int]
    round: int
    warnings: _containers.RepeatedScalarFieldContainer[str]
    episodes: Outcomes
    generation: int
    iteration: int
    steps_before: int
    steps: int
    exact: bool
    history: str
    starved: bool
    steered: bool
    def __init__(self, round: _Optional[int] = ..., warnings: _Optional[_Iterable[str]] = ..., episodes: _Optional[_Union[Outcomes, _Mapping]] = ..., generation: _Optional[int] = ..., iteration: _Optional[int] = ..., steps_before: _Optional[int] = ..., steps: _Optional[int] = ..., exact: bool = ..., history: _Optional[str] = ..., starved: bool = ..., steered: bool = ...) -> None: ...

class FinishRoundRequest(_message.Message):
    __slots__ = ("run", "epoch", "worker", "session", "round", "workers", "wait_seconds", "include_episodes", "new_steps", "found_trained")
    RUN_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    INCLUDE_EPISODES_FIELD_NUMBER: _ClassVar[int]
    NEW_STEPS_FIELD_NUMBER: _ClassVar[int]
    FOUND_TRAINED_FIELD_NUMBER: _ClassVar[int]
    run: str
    epoch: str
    worker: int
    session: str
    round: int
    workers: int
    wait_seconds: float
    include_episodes: bool
    new_steps: int
    found_trained: bool
    def __init__(self, run: _Optional[str] = ..., epoch: _Optional[str] = ..., worker: _Optional[int] = ..., session: _Optional[str] = ..., round: _Optional[int] = ..., workers: _Optional[int] = ..., wait_seconds: _Optional[float] = ..., include_episodes: bool = ..., new_steps: _Optional[int] = ..., found_trained: bool = ...) -> None: ...

class FinishRoundResponse(_message.Message):
    __slots__ = ("ended", "missing_workers", "unopened_workers")
    ENDED_FIELD_NUMBER: _ClassVar[int]
    MISSING_WORKERS_FIELD_NUMBER: _ClassVar[int]
    UNOPENED_WORKERS_FIELD_NUMBER: _ClassVar[int]
    ended: AdvanceRoundResponse
    missing_workers: _containers.RepeatedScalarFieldContainer[int]
    unopened_workers: int
    def __init__(self, ended: _Optional[_Union[AdvanceRoundResponse, _Mapping]] = ..., missing_workers: _Optional[_Iterable[int]] = ..., unopened_workers: _Optional[int] = ...) -> None: ...

class PinLevelsRequest(_message.Message):
    __slots__ = ("run", "epoch", "request_id", "worker", "lane", "levels")
    RUN_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    LANE_FIELD_NUMBER: _ClassVar[int]
    LEVELS_FIELD_NUMBER: _ClassVar[int]
    run: str
    epoch: str
    request_id: str
    worker: int
    lane: int
    levels: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, run: _Optional[str] = ..., epoch: _Optional[str] = ..., request_id: _Optional[str] = ..., worker: _Optional[int] = ..., lane: _Optional[int] = ..., levels: _Optional[_Iterable[int]] = ...) -> None: ...

class PinLevelsResponse(_message.Message):
    __slots__ = ("warnings",)
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    warnings: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, warnings: _Optional[_Iterable[str]] = ...) -> None: ...

class SetWeightsRequest(_message.Message):
    __slots__ = ("run", "epoch", "request_id", "levels", "weights")
    RUN_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    LEVELS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    run: str
    epoch: str
    request_id: str
    levels: _containers.RepeatedScalarFieldContainer[int]
    weights: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, run: _Optional[str] = ..., epoch: _Optional[str] = ..., request_id: _Optional[str] = ..., levels: _Optional[_Iterable[int]] = ..., weights: _Optional[_Iterable[float]] = ...) -> None: ...

class SetWeightsResponse(_message.Message):
    __slots__ = ("warnings",)
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    warnings: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, warnings: _Optional[_Iterable[str]] = ...) -> None: ...

class ReconfigureRunRequest(_message.Message):
    __slots__ = ("run", "epoch", "request_id", "config_json")
    RUN_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    CONFIG_JSON_FIELD_NUMBER: _ClassVar[int]
    run: str
    epoch: str
    request_id: str
    config_json: str
    def __init__(self, run: _Optional[str] = ..., epoch: _Optional[str] = ..., request_id: _Optional[str] = ..., config_json: _Optional[str] = ...) -> None: ...

class ReconfigureRunResponse(_message.Message):
    __slots__ = ("warnings",)
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    warnings: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, warnings: _Optional[_Iterable[str]] = ...) -> None: ...

class ReportProbesRequest(_message.Message):
    __slots__ = ("run", "epoch", "request_id", "outcomes")
    RUN_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    OUTCOMES_FIELD_NUMBER: _ClassVar[int]
    run: str
    epoch: str
    request_id: str
    outcomes: Outcomes
    def __init__(self, run: _Optional[str] = ..., epoch: _Optional[str] = ..., request_id: _Optional[str] = ..., outcomes: _Optional[_Union[Outcomes, _Mapping]] = ...) -> None: ...

class ReportProbesResponse(_message.Message):
    __slots__ = ("warnings",)
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    warnings: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, warnings: _Optional[_Iterable[str]] = ...) -> None: ...

class DescribeEnvironmentRequest(_message.Message):
    __slots__ = ("run", "epoch", "request_id", "environment_json")
    RUN_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    ENVIRONMENT_JSON_FIELD_NUMBER: _ClassVar[int]
    run: str
    epoch: str
    request_id: str
    environment_json: str
    def __init__(self, run: _Optional[str] = ..., epoch: _Optional[str] = ..., request_id: _Optional[str] = ..., environment_json: _Optional[str] = ...) -> None: ...

class DescribeEnvironmentResponse(_message.Message):
    __slots__ = ("warnings",)
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    warnings: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, warnings: _Optional[_Iterable[str]] = ...) -> None: ...

class ListLevelsRequest(_message.Message):
    __slots__ = ("run", "epoch", "page_size", "page_token", "include_retired")
    RUN_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    INCLUDE_RETIRED_FIELD_NUMBER: _ClassVar[int]
    run: str
    epoch: str
    page_size: int
    page_token: str
    include_retired: bool
    def __init__(self, run: _Optional[str] = ..., epoch: _Optional[str] = ..., page_size: _Optional[int] = ..., page_token: _Optional[str] = ..., include_retired: bool = ...) -> None: ...

class ListLevelsResponse(_message.Message):
    __slots__ = ("rows", "next_page_token", "generation")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    rows: LevelRows
    next_page_token: str
    generation: int
    def __init__(self, rows: _Optional[_Union[LevelRows, _Mapping]] = ..., next_page_token: _Optional[str] = ..., generation: _Optional[int] = ...) -> None: ...

class LevelRows(_message.Message):
    __slots__ = ("levels", "names", "episodes", "scores", "probabilities", "mean_returns", "mean_lengths", "success_rates", "probes", "metrics")
    LEVELS_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    PROBABILITIES_FIELD_NUMBER: _ClassVar[int]
    MEAN_RETURNS_FIELD_NUMBER: _ClassVar[int]
    MEAN_LENGTHS_FIELD_NUMBER: _ClassVar[int]
    SUCCESS_RATES_FIELD_NUMBER: _ClassVar[int]
    PROBES_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    levels: _containers.RepeatedScalarFieldContainer[int]
    names: LevelNames
    episodes: _containers.RepeatedScalarFieldContainer[int]
    scores: _containers.RepeatedScalarFieldContainer[float]
    probabilities: _containers.RepeatedScalarFieldContainer[float]
    mean_returns: _containers.RepeatedScalarFieldContainer[float]
    mean_lengths: _containers.RepeatedScalarFieldContainer[float]
    success_rates: _containers.RepeatedScalarFieldContainer[float]
    probes: _containers.RepeatedScalarFieldContainer[int]
    metrics: _containers.RepeatedCompositeFieldContainer[MetricColumn]
    def __init__(self, levels: _Optional[_Iterable[int]] = ..., names: _Optional[_Union[LevelNames, _Mapping]] = ..., episodes: _Optional[_Iterable[int]] = ..., scores: _Optional[_Iterable[float]] = ..., probabilities: _Optional[_Iterable[float]] = ..., mean_returns: _Optional[_Iterable[float]] = ..., mean_lengths: _Optional[_Iterable[float]] = ..., success_rates: _Optional[_Iterable[float]] = ..., probes: _Optional[_Iterable[int]] = ..., metrics: _Optional[_Iterable[_Union[MetricColumn, _Mapping]]] = ...) -> None: ...

class ExportRunRequest(_message.Message):
    __slots__ = ("run", "epoch")
    RUN_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    run: str
    epoch: str
    def __init__(self, run: _Optional[str] = ..., epoch: _Optional[str] = ...) -> None: ...

class ExportRunResponse(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class ImportRunRequest(_message.Message):
    __slots__ = ("run", "new_epoch", "replace", "data", "epoch")
    RUN_FIELD_NUMBER: _ClassVar[int]
    NEW_EPOCH_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    run: str
    new_epoch: str
    replace: bool
    data: bytes
    epoch: str
    def __init__(self, run: _Optional[str] = ..., new_epoch: _Optional[str] = ..., replace: bool = ..., data: _Optional[bytes] = ..., epoch: _Optional[str] = ...) -> None: ...

class ImportRunResponse(_message.Message):
    __slots__ = ("run",)
    RUN_FIELD_NUMBER: _ClassVar[int]
    run: Run
    def __init__(self, run: _Optional[_Union[Run, _Mapping]] = ...) -> None: ...

class IdentifyRequest(_message.Message):
    __slots__ = ("challenge",)
    CHALLENGE_FIELD_NUMBER: _ClassVar[int]
    challenge: str
    def __init__(self, challenge: _Optional[str] = ...) -> None: ...

class IdentifyResponse(_message.Message):
    __slots__ = ("identity", "proof", "has_token")
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    HAS_TOKEN_FIELD_NUMBER: _ClassVar[int]
    identity: str
    proof: str
    has_token: bool
    def __init__(self, identity: _Optional[str] = ..., proof: _Optional[str] = ..., has_token: bool = ...) -> None: ...
