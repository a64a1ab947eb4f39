"""A run folder keeps its evaluations whole, and `evaluate` repeats them."""

import numpy as np
import pytest

import seedsched
from seedsched.core.levels import HELD_OUT_START
from seedsched.envs import LevelVectorEnv

SEEDS = {"env_name": "CartPole-v1", "num_levels": 5}
TASKS = {"env_name": "Pendulum-v1", "tasks": [{"name": "=a", "g": 5}]}
TASKS["held_out_tasks"] = [{"name": "=b", "g": 9}, {"name": "c", "g": 12}]


def at_random(observations):
    is_cartpole = observations.shape[1] == 4
    shape = (len(observations),) if is_cartpole else (len(observations), 1)
    return np.random.randint(2, size=shape)


def trained(folder, pool, **options):
    run = seedsched.Scheduler({"levels": [pool], "budget": 20})
    LevelVectorEnv(run.worker(0, 2), max_episode_steps=15, **options)
    log = seedsched.RunLog(folder, run)
    log.advance(10)
    return run, log


@pytest.mark.parametrize(
    ("pool", "arguments"),
    [
        (SEEDS, {"episodes": 7, "seed": 3, "num_envs": 2}),
        (SEEDS, {"levels": [40, 30, 35], "episodes": 5}),
        (TASKS, {"episodes": 3}),
        (TASKS, {"levels": ["c", "=b"], "episodes": 5}),
    ],
)
def test_the_folder_alone_repeats_the_evaluation(tmp_path, pool, arguments):
    run, log = trained(tmp_path, pool)
    result = seedsched.evaluate(at_random, config=run.config, **arguments)
    log.evaluation(result)
    assert seedsched.evaluate(at_random, config=tmp_path) == result
    assert len(seedsched.evaluate(at_random, 2, config=str(tmp_path)).returns) == 2

    study = seedsched.load_study(tmp_path)
    gap = np.nan if result.gap is None else result.gap
    assert study.runs["gap"].tolist() == pytest.approx([gap], nan_ok=True)
    held_out = study.levels[study.levels["split"] == "held_out"]
    assert held_out["mean_return"].mean() == pytest.approx(result.mean)


def test_a_level_that_has_left_the_pools_is_still_not_held_out(tmp_path):
    run, log = trained(tmp_path, SEEDS | {"start_level": HELD_OUT_START})
    run.reconfigure({"levels": [SEEDS]})
    log.advance(20)
    result = seedsched.evaluate(at_random, 2, config=tmp_path)
    assert [level.start_level for level in result.levels] == [
        HELD_OUT_START + 5,
        HELD_OUT_START + 6,
    ]
    assert max(result.lengths) <= 15


def test_a_folder_runs_no_code_so_a_wrapper_is_asked_for(tmp_path):
    trained(tmp_path, SEEDS, wrap=lambda env: env)
    with pytest.raises(seedsched.InvalidArgumentError, match="wrap="):
        seedsched.evaluate(at_random, config=tmp_path)
