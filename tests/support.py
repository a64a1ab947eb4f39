"""Helpers that several test modules share."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import forked
import numpy as np
import yaml

import seedsched

ROOT = Path(__file__).parent.parent
FIXTURES = Path(__file__).parent / "fixtures"
# `make setup` keeps the official wheel here, on the machines that they have one for.
PROCGEN_WHEEL = next(ROOT.glob(".tools/wheels/procgen-*.whl"), None)
SEEDSCHED = [sys.executable, "-m", "seedsched"]
NO_WAY_OUT = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]


def can_isolate():
    return bool(shutil.which("unshare")) and not subprocess.call([*NO_WAY_OUT, "true"])


def newcomer(home):
    """Variables without the suite's guard against Ray's probe: safe only under NO_WAY_OUT."""
    return {k: v for k, v in os.environ.items() if not k.startswith("RAY_")} | {"HOME": str(home)}


def config(levels=20, strategy="plr", game="coinrun", mode="easy", **settings):
    pool = {"env_name": game, "distribution_mode": mode, "num_levels": levels}
    return seedsched.Config(levels=[pool], strategy=strategy, **settings)


def cartpole(levels=20, strategy="plr", **settings):
    return config(levels, strategy, "CartPole-v1", None, **settings)


def logged_run(folder, game, strategy, seed, mean, rounds=2, **log):
    """Each evaluation has `mean` ± 1 on two held-out levels, and 1 more on the training ones."""
    from seedsched.evaluation.results import Evaluation, Played

    curriculum = config(2, strategy, game, None if "-v" in game else "easy", seed=seed)
    run = seedsched.Scheduler(curriculum)

    def result(levels, mean):
        played = [Played(n, level, mean - 1 + 2 * n, 5, bool(n)) for n, level in enumerate(levels)]
        return Evaluation.of(played, curriculum.level_set())

    found = result(curriculum.held_out(2), mean).with_training(
        result(curriculum.level_set(), mean + 1)
    )
    with seedsched.RunLog(folder, run, **log) as writer:
        for _ in range(rounds):
            worker = run.worker(0)
            worker.report(worker.next_level(), mean, 5, score=1.0)
            writer.advance(new_steps=100)
            writer.evaluation(found)


def unrepeatable(env):
    """Like Crafter, it shows something else each time for the same seed and actions."""
    import gymnasium

    def jitter(observation):
        return observation * np.float32(1 - int.from_bytes(os.urandom(2), "big") / 1e7)

    return gymnasium.wrappers.TransformObservation(env, jitter, env.observation_space)


def result_of(assignment):
    """An outcome that depends only on the assignment, so that any order of calls reports it."""
    rng = np.random.default_rng([assignment.level.start_level, assignment.ticket])
    return {
        "episode_return": float(rng.integers(10)),
        "length": int(rng.integers(1, 50)),
        "score": float(rng.random()),
        "success": bool(rng.random() < 0.5),
    }


def play(run, workers, rounds=1, each=2, result=result_of):
    """Play whole rounds, and return the assignments."""
    played = []
    for _ in range(rounds):
        for worker in workers:
            with worker.rollout():
                for _ in range(each):
                    for lane in range(worker.lanes):
                        played.append(worker.next_level(lane))
                        worker.report(played[-1], **result(played[-1]))
        run.advance()
    return played


def play_episodes(env, count, policy, horizon=1000):
    for _ in range(count):
        observation, _ = env.reset()
        for _ in range(horizon):
            observation, _, terminated, truncated, _ = env.step(policy(observation))
            if terminated or truncated:
                break


def reported(run):
    episodes = run.advance(episodes=True).episodes
    return {e.ticket: (e.level, e.episode_return, e.length, e.success) for e in episodes}


def probabilities(run):
    return np.array([row.probability for row in run.levels()])


def cli(*arguments, check=True, **options):
    arguments = list(map(str, arguments))
    if arguments[0] in forked.COMMANDS and set(options) <= {"cwd"}:
        done = forked.run(arguments, **options)
    else:
        command = [*SEEDSCHED, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def refused(*arguments, **options):
    """The one message that a user's mistake gets."""
    done = cli(*arguments, check=False, **options)
    assert done.returncode == 2, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done.stderr


def write_yaml(path, **sections):
    path.write_text(yaml.safe_dump(sections))
    return path


class Served:
    """`seedsched serve` as an operator runs it."""

    def __init__(self, *arguments, listen="127.0.0.1:0", prefix=(), **options):
        self.command = [*prefix, *SEEDSCHED, "serve", *map(str, arguments)]
        self.options = {"stderr": subprocess.DEVNULL} | options
        self.address = listen
        self.start()

    def start(self):
        self.process = subprocess.Popen(
            [*self.command, "--listen", self.address],
            stdout=subprocess.PIPE,
            text=True,
            **self.options,
        )
        with self.process.stdout:
            line = self.process.stdout.readline()
        assert line.startswith("listening on "), line
        self.address = line.split()[-1]

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()


@contextlib.contextmanager
def built(config):
    """An RLlib algorithm, which is stopped afterwards."""
    algorithm = config.build_algo()
    try:
        yield algorithm
    finally:
        algorithm.stop()


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


@contextlib.contextmanager
def interrupted_at(line, presses=1, within="seedsched"):
    """Press Ctrl-C when that many lines of these packages have run, and see that it is not lost."""
    lines, caught = itertools.count(), False

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            for _ in range(presses):
                signal.raise_signal(signal.SIGINT)
        return trace if frame.f_globals.get("__name__", "").startswith(within) else None

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs have none
    sys.settrace(trace)
    try:
        yield
    except KeyboardInterrupt:
        caught = True
    finally:
        sys.settrace(None)
        signal.signal(signal.SIGINT, handler)
    assert caught == (next(lines) > line)


def alive(process):
    import psutil

    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def interrupt(number, when, *arguments):
    """Signal a command's process group, as a terminal does, and see that no process is left."""
    import psutil

    command = [*SEEDSCHED, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=log, start_new_session=True
        ) as job:
            try:
                wait_until(lambda: job.poll() is not None or when(), 300)
                family = psutil.Process(job.pid).children(recursive=True)
            finally:  # or a failed wait would leave the job running
                os.killpg(job.pid, number)
        wait_until(lambda: not any(map(alive, family)))
        log.seek(0)
        return subprocess.CompletedProcess(command, job.returncode, stderr=log.read())
