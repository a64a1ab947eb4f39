"""A verdict compares runs that differ only in their strategy and seed."""

import dataclasses

import pytest

import seedsched
from seedsched.evaluation.results import Evaluation, Played
from seedsched.experiments.grouping import experiments
from seedsched.experiments.report import compare_folders

POOL = {"env_name": "CartPole-v1", "num_levels": 20}


def write_run(
    folder, strategy, seed, pool=POOL, rounds=4, steps=100, listed=None, grow=False, **log
):
    run = seedsched.Scheduler({"levels": [pool], "strategy": strategy, "seed": seed, "budget": 40})
    worker = run.worker(0)
    with seedsched.RunLog(folder, run, **log) as writer:
        for _ in range(rounds):
            worker.report(worker.next_level(), 1.0, 5 + 10 * seed)
            if grow:
                run.reconfigure({"levels": [pool | {"num_levels": 40}]})
            writer.advance(new_steps=steps)
        mean = seed + 100.0 * (strategy != "uniform")
        played = [Played(0, run.config.held_out(1)[0], mean, 5, None)]
        result = Evaluation.of(played, run.config.level_set())
        writer.evaluation(dataclasses.replace(result, listed=listed))
    return folder


def study(top, uniform=lambda seed: {}, frontier=lambda seed: {}):
    arms = {"uniform": uniform, "frontier": frontier}
    return experiments(
        [
            write_run(top / f"{name}_{seed}", name, **{"seed": seed} | options(seed))
            for name, options in arms.items()
            for seed in range(3)
        ]
    )


def answers(found):
    return [verdict.answer for each in found.values() for verdict in each.verdicts()]


@pytest.mark.parametrize(
    ("difference", "named"),
    [
        ({"settings": {"lr": 0.1}}, "lr=0.1"),
        ({"settings": {"net": {"kind": "impala"}}}, "net.kind=impala"),
        ({"pool": POOL | {"start_level": 500}}, "frontier_0"),
        ({"grow": True}, "40 levels"),
        ({"rounds": 5}, "500 steps"),
        ({"steps": 120}, "480 steps"),
        ({"env_config": {"max_episode_steps": 50}}, "max_episode_steps=50"),
        ({"listed": "others"}, "the list others"),
    ],
    ids=str,
)
def test_runs_that_differ_otherwise_are_separate_experiments(tmp_path, difference, named):
    found = study(tmp_path, frontier=lambda seed: difference)
    assert answers(found) == ["Unknown.", "Unknown."]
    assert named in list(found)[1]
    assert [figures["gain"] for figures in compare_folders([tmp_path]).values()] == [None, None]


def arguments(strategy, **more):
    """What `vars(args)` may hold."""
    return lambda seed: {
        "settings": {
            "lr": 0.1,
            "seed": seed,
            "strategy": strategy,
            "exp_name": f"try_{strategy}",
            "log_dir": strategy,
            "started": f"{strategy} at {seed}",
            **more,
        }
    }


@pytest.mark.parametrize(
    ("uniform", "frontier"),
    [
        (arguments("uniform"), arguments("frontier", window=10)),
        (
            lambda seed: {},
            lambda seed: {"pool": {"env_name": "CartPole-v1", "seeds": "10-19, 0-9"}},
        ),
        (lambda seed: {}, lambda seed: {"rounds": 2, "steps": 200}),
        (lambda seed: {"steps": None}, lambda seed: {"steps": None}),
        (lambda seed: {"steps": 100 + seed}, lambda seed: {"steps": 100 - seed}),
    ],
    ids=["names", "spelling", "same steps", "steps not counted", "asynchronous"],
)
def test_what_changes_no_result_does_not_part_them(tmp_path, uniform, frontier):
    assert answers(study(tmp_path, uniform, frontier)) == ["Yes, frontier helps."]


def test_a_seed_counts_once(tmp_path):
    [found] = study(tmp_path, frontier=lambda seed: {"seed": 0}).values()
    assert found.summary()["frontier"]["seeds"] == [0]
    assert len(found.repeats) == 2
    assert found.verdicts()[0].answer == "Too few seeds to tell."


def test_a_seed_among_the_settings_tells_runs_apart_too(tmp_path):
    found = study(tmp_path, frontier=lambda seed: {"seed": 0, "settings": {"torch_seed": seed}})
    assert answers(found) == ["Yes, frontier helps."]
