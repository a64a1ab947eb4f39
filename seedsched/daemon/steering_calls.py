"""For each steering command, its gRPC method and its conversions to and from a request."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import grpc

from seedsched.core.commands import DescribeEnvironment, Pin, Probe, Reconfigure, SetWeights, Steer
from seedsched.core.steering import ALL_LANES
from seedsched.daemon import codec
from seedsched.v1 import scheduler_pb2 as pb
from seedsched.v1.scheduler_pb2_grpc import SchedulerServiceStub


class SteeringRequest(Protocol):
    run: str
    epoch: str
    request_id: str


class SteeringResponse(Protocol):
    @property
    def warnings(self) -> Sequence[str]: ...


Command = TypeVar("Command", bound=Steer)
Request = TypeVar("Request", bound=SteeringRequest)
Response = TypeVar("Response", bound=SteeringResponse)


@dataclass(frozen=True)
class SteeringCall(Generic[Command, Request, Response]):
    """How one kind of command is sent. `encode` and `decode` also get the run's metric names."""

    command: type[Command]
    method: Callable[[SchedulerServiceStub], grpc.UnaryUnaryMultiCallable[Request, Response]]
    encode: Callable[[Command, Sequence[str]], Request]
    decode: Callable[[Request, Sequence[str]], Command]


def _decode_probes(request: pb.ReportProbesRequest, metrics: Sequence[str]) -> Probe:
    # A probe has no ticket, but the columns of outcomes must all have the same length.
    request.outcomes.tickets[:] = [0] * len(request.outcomes.levels)
    return Probe(codec.decode_outcomes(request.outcomes, metrics))


PIN = SteeringCall(
    command=Pin,
    method=lambda stub: stub.PinLevels,
    encode=lambda pin, _: pb.PinLevelsRequest(
        worker=pin.worker,
        lane=None if pin.lane == ALL_LANES else pin.lane,
        levels=pin.levels.tolist(),
    ),
    decode=lambda request, _: Pin(
        request.worker,
        request.lane if request.HasField("lane") else ALL_LANES,
        codec.array(request.levels),
    ),
)
SET_WEIGHTS = SteeringCall(
    command=SetWeights,
    method=lambda stub: stub.SetWeights,
    encode=lambda command, _: pb.SetWeightsRequest(
        levels=command.levels.tolist(), weights=command.weights.tolist()
    ),
    decode=lambda request, _: SetWeights(
        codec.array(request.levels), codec.array(request.weights, float)
    ),
)
PROBE = SteeringCall(
    command=Probe,
    method=lambda stub: stub.ReportProbes,
    encode=lambda probe, metrics: pb.ReportProbesRequest(
        outcomes=codec.encode_outcomes(probe.outcomes, metrics)
    ),
    decode=_decode_probes,
)
DESCRIBE_ENVIRONMENT = SteeringCall(
    command=DescribeEnvironment,
    method=lambda stub: stub.DescribeEnvironment,
    encode=lambda command, _: pb.DescribeEnvironmentRequest(environment_json=command.description),
    decode=lambda request, _: DescribeEnvironment(request.environment_json),
)
RECONFIGURE = SteeringCall(
    command=Reconfigure,
    method=lambda stub: stub.ReconfigureRun,
    encode=lambda command, _: pb.ReconfigureRunRequest(config_json=json.dumps(command.changes)),
    decode=lambda request, _: Reconfigure(codec.decode_config(request.config_json)),
)

_CALLS: list[SteeringCall[Any, Any, Any]] = [
    PIN,
    SET_WEIGHTS,
    PROBE,
    DESCRIBE_ENVIRONMENT,
    RECONFIGURE,
]
BY_COMMAND = {call.command: call for call in _CALLS}
