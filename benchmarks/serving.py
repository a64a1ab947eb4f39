"""One durable daemon: against bare gRPC and Syllabus, and under many workers."""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import grpc
import numpy as np
from measure import LANES, config, in_turns, play_rollout, play_rounds, ratios, report, warmed
from peers import Syllabus, bare_server

import seedsched
from seedsched.client.connection import Connection

SPAWN = multiprocessing.get_context("spawn")
PROCESSES, SECONDS = 2, 4


def against_peers(client, syllabus):
    ports = SPAWN.Queue()
    server = SPAWN.Process(target=bare_server, args=(ports,), daemon=True)
    server.start()
    echo = grpc.insecure_channel(
        f"127.0.0.1:{ports.get()}", [("grpc.enable_http_proxy", 0)]
    ).unary_unary("/bare/Echo")
    run = client.open_run("one", config(200))
    worker = warmed(run)
    rates = in_turns(
        {
            "ours": lambda: play_rounds(run, worker, 200),
            "two bare unary calls an episode": lambda: len([echo(b"") for _ in range(2000)]) / 2,
            "Syllabus between processes": lambda: syllabus.episodes_from_another_process(2000),
        },
        7,
    )
    server.kill()
    ours = rates.pop("ours")
    report("one worker of 64 lanes", ours, "episodes a second")
    for name, theirs in rates.items():
        report(f"speed against {name}", ratios(ours, theirs))


_workers = {}


def rollouts(address, name, numbers):
    """One round of some workers, each in a thread with a connection of its own."""
    latencies, call = [], Connection.call

    def timed(*arguments):
        started = time.perf_counter()
        answer = call(*arguments)
        latencies.append(time.perf_counter() - started)
        return answer

    for number in numbers:
        if (name, number) not in _workers:
            _workers[name, number] = seedsched.Client(address).open_run(name).worker(number, LANES)
    Connection.call = timed
    with ThreadPoolExecutor(len(numbers)) as threads:
        episodes = sum(threads.map(play_rollout, [_workers[name, number] for number in numbers]))
    Connection.call = call
    return episodes, latencies


def under_load(client, daemon):
    import psutil

    pools = [ProcessPoolExecutor(1, SPAWN) for _ in range(PROCESSES)]
    latencies, costs, process = {}, {}, psutil.Process(daemon.pid)

    def contender(count):
        run, shares = (
            client.open_run(f"{count} workers", config(200)),
            np.array_split(range(count), PROCESSES),
        )

        def round():
            jobs = [
                pool.submit(rollouts, client.address, run.name, share.tolist())
                for pool, share in zip(pools, shares, strict=True)
            ]
            results = [job.result() for job in jobs]
            run.advance()
            latencies.setdefault(count, []).extend(t for _, times in results for t in times)
            return sum(episodes for episodes, _ in results)

        def work():
            episodes, deadline, before = 0, time.monotonic() + SECONDS, sum(process.cpu_times()[:2])
            while time.monotonic() < deadline:
                episodes += round()
            costs.setdefault(count, []).append((sum(process.cpu_times()[:2]) - before) / episodes)
            return episodes

        round()
        latencies.clear()
        return work

    rates = in_turns({count: contender(count) for count in (2, 16, 64, 256)}, 3)
    for count, values in rates.items():
        report(f"{count} workers of 64 lanes", values, "episodes a second")
        report(
            f"{count} workers: p99 latency of a call",
            [1e3 * np.quantile(latencies[count], 0.99)],
            "ms",
        )
    report(
        "256 workers against the best count",
        ratios(rates[256], np.max(list(rates.values()), axis=0)),
    )
    report(
        "256 workers: the daemon's CPU time for an episode",
        [1e6 * cost for cost in costs[256]],
        "µs",
    )
    for pool in pools:
        pool.shutdown()


if __name__ == "__main__":
    syllabus = Syllabus(200)
    syllabus.episodes_from_another_process(100)  # it forks, so before gRPC starts threads
    with tempfile.TemporaryDirectory() as folder, seedsched.serve(state_dir=folder) as daemon:
        client = seedsched.Client(daemon.address)
        against_peers(client, syllabus)
        syllabus.close()
        under_load(client, daemon)
