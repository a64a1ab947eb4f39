"""Limits, and fuzzing of the request handlers and the snapshot reader."""

import contextlib
import hashlib
import json
import math
import operator
import os
import resource
import struct
import zlib

import grpc
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Served, config, play, probabilities

import seedsched
from seedsched.core import limits, snapshot
from seedsched.core.reports import OUTCOME, Reports
from seedsched.v1 import scheduler_pb2 as pb

TOKEN = "correct-horse-battery"
SERVICE = pb.DESCRIPTOR.services_by_name["SchedulerService"]
NOT_FUZZED = ("ExportRun", "ImportRun", "DeleteRun")  # two stream, and one would remove the run
FUZZED_METHODS = [method for method in SERVICE.methods if method.name not in NOT_FUZZED]
SNAPSHOT_HEADER = b"seedsched\n" + struct.pack("<I", 1)  # the magic bytes, and a format version
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3)
    ),
    max_leaves=5,
)


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """A bare channel to a daemon that takes `TOKEN`, a run on that daemon, and its log."""
    path = tmp_path_factory.mktemp("guarded") / "log"
    with (
        open(path, "w") as log,
        Served("--in-memory", env=os.environ | {"SEEDSCHED_TOKEN": TOKEN}, stderr=log) as daemon,
        seedsched.Client(daemon.address, token=TOKEN) as client,
        grpc.insecure_channel(daemon.address) as channel,
    ):
        yield channel, client.open_run("job", config()), path


def test_past_a_limit_the_daemon_refuses_and_lives_under_a_memory_cap():
    """One daemon reaches every limit, so that the cap covers all of them together."""
    with Served("--in-memory") as daemon:
        client = seedsched.Client(daemon.address)
        run = client.open_run("job", config())
        call = client._connection.call
        worker = run.worker(0)
        cap = psutil.Process(daemon.process.pid).memory_info().data + (600 << 20)
        resource.prlimit(daemon.process.pid, resource.RLIMIT_DATA, (cap, cap))

        huge = json.dumps({"levels": [{"env_name": "maze", "num_levels": limits.MAX_LEVELS + 1}]})
        session = {"run": "job", "session": worker._session.session_id}
        for method, request, message in [
            ("CreateRun", pb.CreateRunRequest(run="big", config_json=huge), "limit is 16,777,216"),
            (
                "CreateRun",
                pb.CreateRunRequest(run="big", config_json=" " * (limits.MAX_MESSAGE_BYTES + 1)),
                "limit",
            ),
            ("CreateRun", pb.CreateRunRequest(run="big", config_json="[" * 100_000), "JSON"),
            ("GetRun", pb.GetRunRequest(run="n" * (limits.MAX_NAME_LENGTH + 1)), "128"),
            (
                "OpenWorker",
                pb.OpenWorkerRequest(run="job", lanes=2**31, session="s"),
                "65536 lanes",
            ),
            (
                "AssignLevels",
                pb.AssignLevelsRequest(
                    **session, lanes=[0], first_ordinals=[0], counts=[2**32 - 1]
                ),
                "131,072",
            ),
        ]:
            with pytest.raises(seedsched.SeedschedError, match=message):
                call(operator.attrgetter(method), request)

        outcomes = np.zeros(250_000, OUTCOME)
        with pytest.raises(seedsched.LimitError, match=r"advance\(\)"):
            for batch in range(limits.MAX_PENDING // len(outcomes) + 1):
                outcomes["ticket"] = np.arange(len(outcomes)) + batch * len(outcomes)
                run._link.report(run._link.epoch, worker._session, Reports(outcomes))
        assert run.status().pending == limits.MAX_PENDING

        with pytest.raises(seedsched.LimitError, match="1024 runs"):
            for number in range(limits.MAX_RUNS):
                call(
                    lambda stub: stub.CreateRun,
                    pb.CreateRunRequest(
                        run=str(number),
                        config_json='{"levels": [{"env_name": "maze", "num_levels": 1}]}',
                    ),
                )
        assert len(client.list_runs()) == limits.MAX_RUNS


@pytest.mark.parametrize("pool", [{"file": "levels.txt"}, {"num_levels": 1}])
def test_the_daemon_reads_no_file_and_imports_no_code_that_a_client_names(client, pool):
    text = json.dumps({"levels": [{"env_name": "maze", **pool}], "strategy": "support:config"})
    with pytest.raises(seedsched.ConfigError, match=r"unknown (key 'file'|strategy)"):
        client._connection.call(
            lambda stub: stub.CreateRun, pb.CreateRunRequest(run="plugin", config_json=text)
        )


def messages(descriptor, size):
    """Requests that mostly pass the first checks, so that the deeper ones are reached."""
    edges = st.sampled_from([0, 0, 0, 1, 1, 2, 19, 20, 2**22, 2**31 - 1])
    by_name = {
        "run": st.sampled_from(["fuzzed"] * 8 + ["", "\0"]),
        "epoch": st.just(""),
        "session": st.sampled_from(["s"] * 8 + [""]),
        "worker": st.sampled_from([0] * 8 + [2**32 - 1]),
        "config_json": JSON.map(json.dumps),
        "wait_seconds": st.sampled_from([0, -1, 1e-3, math.nan]),
        "tickets": edges | st.integers(-(2**63), 2**63 - 1),
    }
    fields = {}
    for field in descriptor.fields:
        by_type = {
            field.TYPE_STRING: st.text(max_size=9),
            field.TYPE_BOOL: st.booleans(),
            field.TYPE_DOUBLE: st.floats(0, 9) | st.floats(),
            field.TYPE_SINT32: edges | st.integers(-3, 1),
        }
        value = by_name.get(field.name, by_type.get(field.type, edges | st.just(2**32 - 1)))
        if field.message_type:
            value = messages(field.message_type, size)
            if not field.is_repeated:
                value = st.none() | value
        if field.is_repeated:
            same_size = st.lists(value, min_size=size, max_size=size)
            maybe_longer = st.lists(value, min_size=size, max_size=size + 1)
            value = same_size | maybe_longer
        fields[field.name] = value
    return st.fixed_dictionaries(fields)


@settings(max_examples=600)
@given(method=st.sampled_from(FUZZED_METHODS), size=st.integers(0, 2), data=st.data())
def test_no_request_breaks_a_handler(client, method, size, data):
    run = client.open_run("fuzzed", config())
    call = client._connection.call
    call(lambda stub: stub.OpenWorker, pb.OpenWorkerRequest(run="fuzzed", lanes=2, session="s"))
    request = getattr(pb, method.input_type.name)(**data.draw(messages(method.input_type, size)))
    try:
        call(operator.attrgetter(method.name), request)
    except seedsched.SeedschedError as error:
        assert not isinstance(error, seedsched.DaemonError)
    assert probabilities(run).sum() == pytest.approx(1)


@pytest.mark.parametrize("method", SERVICE.methods, ids=lambda method: method.name)
def test_bytes_that_are_no_request_are_refused_and_change_no_run(guarded, method):
    channel, run, log = guarded
    before = run.snapshot()
    rng = np.random.default_rng(0)
    call = channel.unary_stream(f"/{SERVICE.full_name}/{method.name}")
    codes = set()
    for body in (b"\xff", b"\x0a\x02\xff\xfe", *(rng.bytes(size) for size in range(30))):
        answer = call(body, timeout=30, metadata=[("authorization", f"Bearer {TOKEN}")])
        with contextlib.suppress(grpc.RpcError):
            list(answer)
        codes.add(answer.code())
    unparsed = grpc.StatusCode.UNKNOWN  # gRPC's own answer
    assert unparsed in codes
    assert codes <= {unparsed, grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.OK}
    assert "call_failed" not in [json.loads(line)["event"] for line in log.read_text().splitlines()]
    assert run.snapshot() == before


def snapshots():
    for strategy in ("plr", "learnability", "teacher_student"):
        run = seedsched.Scheduler(config(5, strategy))
        worker = run.worker(0, 2)
        play(run, [worker], rounds=2)
        run.report_score(worker.next_level(), 1.0, 3)
        worker.report(worker.next_level(), 1.0, 3)
        yield run.snapshot()


SNAPSHOTS = st.sampled_from(list(snapshots()))


def is_accepted(blob):
    """Return whether a snapshot is accepted. If it is, the run must work."""
    try:
        run = seedsched.Scheduler.restore(blob)
    except seedsched.SnapshotError:
        return False
    played = play(run, [run.worker(1, 2)], rounds=2)
    assert {a.level for a in played} <= {row.level for row in run.levels()}
    assert run.status().levels == len(seedsched.Scheduler.restore(run.snapshot()).levels())
    return True


@settings(max_examples=200)
@given(SNAPSHOTS, st.data())
def test_any_changed_byte_of_a_snapshot_is_noticed(blob, data):
    position = data.draw(st.integers(0, len(blob) - 1))
    changed = bytearray(blob)
    changed[position] ^= data.draw(st.integers(1, 255))
    with pytest.raises(seedsched.SnapshotError):
        seedsched.Scheduler.restore(bytes(changed))


@pytest.mark.filterwarnings("ignore")
def test_a_forged_snapshot_with_a_true_checksum_is_refused_or_usable():
    accepted = []

    @settings(max_examples=400)
    @given(SNAPSHOTS, st.data())
    def forge(blob, data):
        tree = snapshot.decode(blob)
        node = tree
        while True:  # walk down to a random leaf
            key = data.draw(st.sampled_from(sorted(node)))
            if not (isinstance(node[key], dict) and node[key]):
                break
            node = node[key]
        old = node[key]
        options = [JSON]
        if isinstance(old, np.ndarray):
            wrong = [old[1:], old.astype(np.float32), old[None], np.full_like(old, 255)]
            options += [st.sampled_from(wrong)] * 3
        node[key] = data.draw(st.one_of(options))
        accepted.append(is_accepted(snapshot.encode(tree)))

    forge()
    assert 20 < sum(accepted) < len(accepted) / 2


@given(st.binary(max_size=60), st.integers(0, 2**64 - 1) | st.integers(0, 80))
def test_a_forged_payload_is_refused(payload, size):
    body = struct.pack("<Q", size) + zlib.compress(payload)
    with pytest.raises(seedsched.SnapshotError):
        seedsched.Scheduler.restore(SNAPSHOT_HEADER + hashlib.sha256(body).digest() + body)
