"""Stepping on several threads changes nothing but the speed."""

import multiprocessing
import threading

import numpy as np
import pytest

import seedsched
from seedsched.envs import ProcgenVectorEnv
from seedsched.envs.engines.procgen import StepPool


def started(games, **options):
    pools = [{"env_name": game, "distribution_mode": "hard", "num_levels": 30} for game in games]
    run = seedsched.Scheduler({"levels": pools, "strategy": "uniform"})
    envs = ProcgenVectorEnv(run.worker(0, 10), **options)
    envs.reset()
    return envs


def played(envs, steps=150):
    results = [envs.step(row) for row in np.random.default_rng(0).integers(15, size=(steps, 10))]
    assert steps < 150 or sum(result[2].sum() for result in results) > 5, "episodes must end"
    return seedsched.fingerprint([(*result[:4], result[4]["ticket"]) for result in results])


@pytest.mark.parametrize("games", [["starpilot"], ["bigfish", "fruitbot", "ninja"]], ids=str)
@pytest.mark.parametrize("mode", ["next_step", "same_step"])
def test_any_number_of_threads_plays_the_same(games, mode):
    found = {played(started(games, num_threads=n, autoreset_mode=mode)) for n in (0, 1, 3, 20)}
    assert len(found) == 1


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_steps_on_without_the_threads():
    envs = ProcgenVectorEnv(env_name="starpilot", num_envs=10, start_level=3, num_threads=1)
    envs.reset()
    played(envs, 5)
    context = multiprocessing.get_context("fork")
    answers = context.Queue()
    child = context.Process(target=lambda: answers.put(played(envs, 20)), daemon=True)
    child.start()
    assert answers.get(timeout=60) == played(envs, 20)
    child.join()


def test_an_error_on_another_thread_reaches_the_caller():
    caller, failed = threading.current_thread(), threading.Event()

    def work(part):
        if threading.current_thread() is caller:
            assert failed.wait(60)
        else:
            failed.set()
            raise KeyError(part)

    with pytest.raises(KeyError):
        StepPool(4, 1).run(work)
