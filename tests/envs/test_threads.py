"""Stepping on several threads changes nothing but the speed."""

import gc
import multiprocessing
import subprocess
import sys
import threading

import numpy as np
import pytest
from support import config, wait_until

import seedsched
from seedsched import compat
from seedsched.envs import ProcgenVectorEnv, lanes
from seedsched.envs.engines.fresh_states import FreshStates
from seedsched.envs.engines.libenv import ACTIONS
from seedsched.envs.engines.step_pool import StepPool

LANES = 10
STEPS_TO_END_EPISODES = 150


def started(games, **options):
    pools = [{"env_name": game, "distribution_mode": "hard", "num_levels": 30} for game in games]
    run = seedsched.Scheduler({"levels": pools, "strategy": "uniform"})
    envs = ProcgenVectorEnv(run.worker(0, LANES), **options)
    envs.reset()
    return envs


def random_actions(steps):
    return np.random.default_rng(0).integers(ACTIONS, size=(steps, LANES))


def played(envs, steps=STEPS_TO_END_EPISODES):
    results = [envs.step(actions) for actions in random_actions(steps)]
    if steps >= STEPS_TO_END_EPISODES:
        assert sum(terminated.sum() for _, _, terminated, _, _ in results) > 5, "episodes must end"
    return seedsched.fingerprint([(*result[:4], result[4]["ticket"]) for result in results])


@pytest.mark.parametrize("games", [["starpilot"], ["bigfish", "fruitbot", "ninja"]], ids=str)
@pytest.mark.parametrize("mode", ["next_step", "same_step"])
def test_any_number_of_threads_plays_the_same(games, mode):
    results = {played(started(games, num_threads=n, autoreset_mode=mode)) for n in (0, 1, 3, 20)}
    assert len(results) == 1


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_steps_on_without_the_threads():
    envs = ProcgenVectorEnv(env_name="starpilot", num_envs=LANES, start_level=3, num_threads=1)
    envs.reset()
    played(envs, 5)
    context = multiprocessing.get_context("fork")
    answers = context.Queue()
    child = context.Process(target=lambda: answers.put(played(envs, 20)), daemon=True)
    child.start()
    assert answers.get(timeout=60) == played(envs, 20)
    child.join()


def test_an_error_on_another_thread_reaches_the_caller():
    caller = threading.current_thread()
    failed = threading.Event()

    def work(part):
        if threading.current_thread() is caller:
            assert failed.wait(60)
        else:
            failed.set()
            raise KeyError(part)

    with pytest.raises(KeyError):
        StepPool(lanes=4, threads=1).run(work)


@pytest.mark.parametrize(
    ("kind", "backend"),
    [
        ("curriculum", "in_process"),
        ("curriculum", "remote"),
        ("held out", "in_process"),  # these two play with no run, so a daemon would add nothing
        ("unlimited", "in_process"),
    ],
    indirect=["backend"],
)
def test_levels_that_were_built_ahead_play_the_same(backend, monkeypatch, kind):
    def frames(threads):
        options = {"num_threads": threads, "cache_bytes": 0}
        run = backend.open(config(10**6, "uniform", "starpilot", "hard"))
        if kind == "unlimited":
            envs = compat.ProcgenEnv(LANES, "starpilot", rand_seed=1, **options)
        elif kind == "held out":
            envs = ProcgenVectorEnv(env_name="starpilot", num_envs=LANES, **options)
        else:
            envs = ProcgenVectorEnv(run.worker(0, LANES), **options)
        envs.reset()
        builders.clear()
        seen = []
        for step, actions in enumerate(random_actions(240)):
            seen.append(envs.step(actions)[:3])
            if threads and step == lanes._LOOK_AHEAD_INTERVAL:
                wait_until(lambda: builders.count("seedsched-step") >= LANES - 1)
            if step == 160:
                run.advance()
        return seedsched.fingerprint(seen, run.snapshot())

    def build(self, level, real=FreshStates.build):
        builders.append(threading.current_thread().name)
        return real(self, level)

    builders = []
    monkeypatch.setattr(FreshStates, "build", build)
    assert frames(threads=0) == frames(threads=1)


def test_closing_or_dropping_an_environment_ends_its_threads():
    before = set(threading.enumerate())
    closed, dropped = (started(["maze"], num_threads=2) for _ in range(2))
    for envs in (closed, dropped):
        played(envs, 20)
    assert len(set(threading.enumerate()) - before) == 4
    closed.close()
    del dropped, envs
    gc.collect()
    wait_until(lambda: set(threading.enumerate()) <= before)


def test_python_exits_cleanly_while_levels_are_being_built():
    script = (
        "from seedsched.compat import ProcgenEnv\n"
        "envs = ProcgenEnv(256, 'jumper', num_threads=1)\n"
        "for _ in range(8): envs.step([0] * 256)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=100)
    assert done.returncode == 0, done.stderr
