"""Kill a durable daemon again and again under load, then compare it with one that never failed.

python scripts/soak.py --kills 100
"""

import argparse
import itertools
import random
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import seedsched

CONFIG = {
    "levels": [{"env_name": "maze", "num_levels": 500}],
    "strategy": {"name": "plr", "preset": "paper", "temperature": 1},
}
WORKERS, LANES = 4, 8


def start(folder, address):
    command = [
        sys.executable,
        "-m",
        "seedsched",
        "serve",
        "--state-dir",
        folder,
        "--listen",
        address,
    ]
    process = subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    )
    with process.stdout:
        return process, process.stdout.readline().split()[-1]


def play(run, worker):
    """Batched and single calls, with scores in outcomes and in fragments."""
    for _ in range(3):
        with worker.rollout():
            for lane in range(LANES):
                assignment = worker.next_level(lane)
                worker.report(assignment, 1.0, 10, random.Random(assignment.ticket).random())
        assignment = worker.next_level(0)
        run.report_score(assignment, assignment.level.start_level % 7, 6, 0)
        worker.report(assignment, 0.0, 10)
        run.report_score(assignment, 1.0, 4, 6)


def train(run, more):
    with ThreadPoolExecutor(WORKERS) as pool:
        for round in itertools.count():
            if not more(round):
                return round
            if round % 5 == 0:
                workers = [run.worker(number, LANES) for number in range(WORKERS)]
            list(pool.map(play, [run] * WORKERS, workers))
            run.advance()


def soak(kills, seed):
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as trainer:
        process, address = start(folder, "127.0.0.1:0")
        done, rng = threading.Event(), random.Random(seed)
        try:
            run = seedsched.Client(address).open_run("soak", CONFIG)
            training = trainer.submit(train, run, lambda _: not done.is_set())
            for _ in range(kills):
                # Clients may take a quarter of a second to reconnect.
                time.sleep(rng.uniform(0.3, 0.7))
                process.kill()
                process.wait()
                process, _ = start(folder, address)
            done.set()
            rounds, survivor = training.result(), run.snapshot()
        finally:
            done.set()
            process.kill()
            process.wait()
    reference = seedsched.Scheduler(CONFIG)
    train(reference, lambda round: round < rounds)
    equal = survivor == reference.snapshot()
    episodes = reference.status().episodes
    print(
        f"{kills} kills, {rounds} rounds, {episodes} episodes: {'equal' if equal else 'DIFFERENT'}"
    )
    return equal


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    sys.exit(not soak(arguments.kills, arguments.seed))
