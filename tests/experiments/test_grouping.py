"""A verdict compares runs that differ only in their strategy and seed."""

import dataclasses
import json
import shutil

import pytest

import seedsched
from seedsched.evaluation.results import Evaluation, Played
from seedsched.experiments.grouping import experiments
from seedsched.experiments.report import compare_folders

POOL = {"env_name": "CartPole-v1", "num_levels": 20}


def evaluation_of(run, mean):
    """An evaluation of one held-out episode, with this return."""
    played = [Played(0, run.config.held_out(1)[0], mean, length=5, success=None)]
    return Evaluation.of(played, run.config.level_set())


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
        gain = 0.0 if strategy == "uniform" else 100.0
        result = evaluation_of(run, seed + gain)
        writer.evaluation(dataclasses.replace(result, listed=listed))
    return folder


def study(top, uniform=lambda seed: {}, frontier=lambda seed: {}):
    """Group three seeds of two strategies. Each function gives a seed's options of `write_run`."""
    arms = {"uniform": uniform, "frontier": frontier}
    return experiments(
        [
            write_run(top / f"{name}_{seed}", name, **{"seed": seed} | options(seed))
            for name, options in arms.items()
            for seed in range(3)
        ]
    )


def answers(groups):
    return [verdict.answer for experiment in groups.values() for verdict in experiment.verdicts()]


@pytest.mark.parametrize(
    ("difference", "named"),
    [
        ({"settings": {"lr": 0.1}}, "lr=0.1"),
        ({"settings": {"aug_strategy": "crop"}}, "aug_strategy=crop"),
        ({"settings": {"obs_key": "depth"}}, "obs_key=(hidden "),
        ({"settings": {"drop_out": 0.1}}, "drop_out=0.1"),
        ({"settings": {"checkpoint": "pretrained.pt"}}, "checkpoint=pretrained.pt"),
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
    groups = study(tmp_path, frontier=lambda seed: difference)
    assert answers(groups) == ["Unknown.", "Unknown."]
    assert named in list(groups)[1]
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
            **more,
        }
    }


@pytest.mark.parametrize(
    ("uniform", "frontier"),
    [
        (arguments("uniform"), arguments("frontier")),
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
def test_a_difference_that_changes_no_result_keeps_runs_in_one_experiment(
    tmp_path, uniform, frontier
):
    assert answers(study(tmp_path, uniform, frontier)) == ["Yes, frontier helps."]


@pytest.mark.parametrize(("seed", "collides"), [({}, False), ({"seed": 0}, True)])
def test_runs_that_were_given_no_seed_all_count(tmp_path, seed, collides):
    for index in range(3):
        run = seedsched.Scheduler({"levels": [POOL], **seed})
        with seedsched.RunLog(tmp_path / str(index), run) as log:
            log.advance(new_steps=1)
            log.evaluation(evaluation_of(run, mean=index))
    [experiment] = seedsched.load_study(tmp_path).experiments.values()
    assert len(experiment.arms["frontier"]) == 3
    assert bool(experiment.collision) == collides


def test_the_best_evaluations_all_count_whenever_they_were_logged(tmp_path):
    for seed, best_round in enumerate((2, 5, 9)):
        run = seedsched.Scheduler({"levels": [POOL], "seed": seed})
        with seedsched.RunLog(tmp_path / str(seed), run) as log:
            for round in range(10):
                log.advance(new_steps=100 if round < 9 else 30)
                if round == best_round:
                    log.evaluation(evaluation_of(run, mean=best_round), name="best")
    loaded = seedsched.load_study(tmp_path, evaluation="best")
    assert loaded.games()["runs"].tolist() == [3]
    expected = ("for 930 environment steps", 'as "best", after 300 to 930', "every 100 steps")
    assert all(words in loaded.methods() for words in expected)


def test_a_trainers_seed_tells_runs_apart(tmp_path):
    groups = study(tmp_path, frontier=lambda seed: {"seed": 7, "settings": {"seed": seed}})
    assert answers(groups) == ["Yes, frontier helps."]


def test_two_runs_of_one_seed_are_refused_unless_both_are_to_count(tmp_path):
    [experiment] = study(tmp_path, frontier=lambda seed: {"seed": max(seed, 1)}).values()
    assert experiment.verdicts()[0].answer == "Unknown."
    with pytest.raises(seedsched.InvalidArgumentError, match=r"frontier_0 and .*--ignore seed"):
        seedsched.load_study(tmp_path).games()
    assert seedsched.load_study(tmp_path, ignore=["seed"]).games()["runs"].tolist() == [3, 3]


def test_a_copy_counts_once(tmp_path):
    original = write_run(tmp_path / "original", "frontier", 0)
    shutil.copytree(original, tmp_path / "copy")
    assert seedsched.load_study(tmp_path).games()["runs"].tolist() == [1]


def test_a_copy_that_went_another_way_is_refused(tmp_path):
    run = seedsched.Scheduler({"levels": [POOL]})
    with seedsched.RunLog(tmp_path / "original", run) as log:
        log.advance(new_steps=100)
    shutil.copytree(tmp_path / "original", tmp_path / "copy")
    for name, mean in (("original", 1.0), ("copy", 2.0)):
        with seedsched.RunLog(tmp_path / name, run) as log:
            log.evaluation(evaluation_of(run, mean))
    with pytest.raises(seedsched.InvalidArgumentError, match="different runs"):
        seedsched.load_study(tmp_path).games()


def test_a_setting_that_differs_in_every_run_is_refused_with_what_to_pass(tmp_path):
    def options(seed):
        return {"settings": {"arch": f"net {seed}", "wandb": {"id": seed}}}

    study(tmp_path, options, options)
    with pytest.raises(seedsched.InvalidArgumentError, match=r"--ignore arch,wandb\.id"):
        seedsched.load_study(tmp_path).games()
    loaded = seedsched.load_study(tmp_path, ignore=["arch", "wandb"])
    assert loaded.games()["runs"].tolist() == [3, 3]


@pytest.mark.filterwarnings("ignore::seedsched.SeedschedWarning")
@pytest.mark.parametrize(
    ("strategy", "rounds", "reason"), [("frontier", 0, "no round"), ("plr", 4, "the scores")]
)
def test_a_strategy_that_never_acted_is_left_out_of_the_table(tmp_path, strategy, rounds, reason):
    write_run(tmp_path / "idle", strategy, 0, rounds=rounds)
    with pytest.raises(seedsched.InvalidArgumentError, match=reason):
        seedsched.load_study(tmp_path).games()
    write_run(tmp_path / "uniform", "uniform", 0, rounds=rounds)
    loaded = seedsched.load_study(tmp_path)
    assert loaded.strategies == ["uniform"]
    assert reason in loaded.notes()[0]


def test_runs_are_as_long_as_their_training_whichever_checkpoint_was_evaluated(tmp_path):
    for seed, best_round in enumerate((2, 5, 9)):
        run = seedsched.Scheduler({"levels": [POOL], "seed": seed})
        states = []
        with seedsched.RunLog(tmp_path / str(seed), run) as log:
            for _ in range(10):
                log.advance(new_steps=100)
                states.append(run.state_dict())
            run.load_state_dict(states[best_round])
            log.evaluation(evaluation_of(run, mean=best_round))
    loaded = seedsched.load_study(tmp_path)
    assert loaded.games()["runs"].tolist() == [3]
    assert any("2 run(s) count with a checkpoint before" in note for note in loaded.notes())
    assert "checkpoint after 300 to 1,000 steps" in loaded.methods()


def test_runs_are_found_beneath_another_tools_folders(tmp_path):
    write_run(tmp_path / "1/curriculum", "uniform", 0)
    (tmp_path / "1/run.json").write_text('{"status": "COMPLETED"}')
    assert seedsched.load_study(tmp_path).runs["run"].tolist() == ["curriculum"]


def test_runs_of_an_adaptive_strategy_from_two_releases_are_not_pooled(tmp_path, monkeypatch):
    today = seedsched.__version__
    folders = []
    for seed, release in enumerate(["0.1.0", today, today]):
        monkeypatch.setattr(seedsched, "__version__", release)
        for name in ("uniform", "frontier"):
            folders.append(write_run(tmp_path / f"{name}_{seed}", name, seed))
    (experiment,) = experiments(folders).values()
    counts = {label: len(runs) for label, runs in experiment.arms.items()}
    assert counts == {"uniform": 3, "frontier in 0.1.0": 1, f"frontier in {today}": 2}


def test_a_folder_records_each_release_that_trained_it(tmp_path, monkeypatch):
    run = seedsched.Scheduler({"levels": [POOL]})
    for release in ("0.2.0", "0.2.0", "0.3.0"):
        monkeypatch.setattr(seedsched, "__version__", release)
        with seedsched.RunLog(tmp_path, run) as log:
            log.advance(new_steps=1)
    assert json.loads((tmp_path / "run.json").read_text())["releases"] == ["0.2.0", "0.3.0"]
