"""One durable daemon: against bare gRPC and Syllabus, and under many workers."""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import grpc
import numpy as np
import psutil
from measure import LANES, config, in_turns, play_rollout, play_rounds, ratios, report, warmed
from peers import Syllabus, bare_server

import seedsched
from seedsched.daemon.connection import Connection

SPAWN = multiprocessing.get_context("spawn")
PROCESSES, SECONDS = 2, 2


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


class Load:
    """Many workers on one run, spread over the pools' processes."""

    def __init__(self, client, daemon, pools, name, count):
        self.address, self.run = client.address, client.open_run(name, config(200))
        self.shares = list(zip(pools, np.array_split(range(count), len(pools)), strict=True))
        self.process, self.latencies, self.costs = psutil.Process(daemon.pid), [], []
        self.round()
        self.latencies.clear()

    def round(self):
        jobs = [
            pool.submit(rollouts, self.address, self.run.name, share.tolist())
            for pool, share in self.shares
        ]
        results = [job.result() for job in jobs]
        self.run.advance()
        self.latencies += [seconds for _, times in results for seconds in times]
        return sum(episodes for episodes, _ in results)

    def __call__(self):
        episodes, deadline = 0, time.monotonic() + SECONDS
        before = sum(self.process.cpu_times()[:2])
        while time.monotonic() < deadline:
            episodes += self.round()
        self.costs.append((sum(self.process.cpu_times()[:2]) - before) / episodes)
        return episodes


def against_peers(client, syllabus, load):
    ports = SPAWN.Queue()
    server = SPAWN.Process(target=bare_server, args=(ports,), daemon=True)
    server.start()
    channel = grpc.insecure_channel(f"127.0.0.1:{ports.get()}", [("grpc.enable_http_proxy", 0)])
    echo, run = channel.unary_unary("/bare/Echo"), client.open_run("one", config(200))
    worker = warmed(run)
    ours = {"one worker": lambda: play_rounds(run, worker, 100), "16 workers": load}
    peers = {
        "two bare unary calls an episode": lambda: len([echo(b"") for _ in range(1000)]) / 2,
        "Syllabus between processes": lambda: syllabus.episodes_from_another_process(2000),
    }
    rates = in_turns(ours | peers, 7)
    server.kill()
    for name in ours:
        report(f"{name} of 64 lanes", rates[name], "episodes a second")
        for peer in peers:
            report(f"{name}: speed against {peer}", ratios(rates[name], rates[peer]))


def under_load(loads):
    rates = in_turns(loads, 3)
    for count, load in loads.items():
        report(f"{count} workers of 64 lanes", rates[count], "episodes a second")
        p99 = 1e3 * np.quantile(load.latencies, 0.99)
        report(f"{count} workers: p99 latency of a call", [p99], "ms")
        report(f"{count} workers: daemon's CPU an episode", [1e6 * c for c in load.costs], "µs")
    best = np.max(list(rates.values()), axis=0)
    report("256 workers against the best count", ratios(rates[256], best))


if __name__ == "__main__":
    syllabus = Syllabus(200)
    syllabus.episodes_from_another_process(100)  # it forks, so before gRPC starts threads
    pools = [ProcessPoolExecutor(1, SPAWN) for _ in range(PROCESSES)]
    with tempfile.TemporaryDirectory() as folder, seedsched.serve(state_dir=folder) as daemon:
        client = seedsched.Client(daemon.address)
        against_peers(client, syllabus, Load(client, daemon, pools, "peers", 16))
        syllabus.close()
        under_load({n: Load(client, daemon, pools, f"load {n}", n) for n in (2, 16, 64, 256)})
    for pool in pools:
        pool.shutdown()
