"""A script's own run folder, and the commands that read it."""

import contextlib
import csv
import json
import os
import pickle

import numpy as np
import pytest
from support import FIXTURES, cartpole, cli, play, refused
from tensorboardX.proto.event_pb2 import Event

import seedsched
from seedsched.envs import LevelVectorEnv

# In a record of TensorBoard's files.
LENGTH_BYTES = 8
CHECKSUM_BYTES = 4


def lean(observations):
    """A policy for CartPole: push the way that the pole leans."""
    return (observations[:, 2] > 0).astype(int)


class Script:
    """A user's script. A round has 100 steps, and every second round has an evaluation."""

    def __init__(self, folder, run=None, start_again=False, **settings):
        self.run = run or seedsched.Scheduler(cartpole(5, **{"strategy": "frontier", **settings}))
        self.envs = LevelVectorEnv(self.run.worker(0, 2))
        self.log = seedsched.RunLog(folder, self.run, settings={"lr": 0.1}, start_again=start_again)
        self.envs.reset()

    def train(self, until):
        for round in range(self.run.round, until):
            for actions in np.random.default_rng(round).integers(2, size=(50, 2)):
                self.envs.step(actions)
            self.log.advance(env_steps=100 * (round + 1), scalars={"loss": round})
            if round % 2:
                self.log.evaluation(self.evaluate(4))
        return self

    def step(self, count):
        """Step both lanes `count` times."""
        for _ in range(count):
            self.envs.step(np.ones(2, int))
        return self

    def evaluate(self, episodes):
        return seedsched.evaluate(lean, episodes, config=self.run.config, gap=False)

    def save(self):
        return self.envs.state_dict(), self.run.state_dict()

    def load(self, saved):
        envs_state, run_state = saved
        self.run.load_state_dict(run_state)
        self.envs.load_state_dict(envs_state)
        return self


def column(path, name):
    return [row[name] for row in csv.DictReader(path.read_text().splitlines())]


def on_the_board(folder, tag):
    """What TensorBoard shows: a restart at a step drops the points from that step on."""
    points = []
    for path in sorted((folder / "tensorboard").iterdir()):
        data = path.read_bytes()
        while data:  # a length, its checksum, the event, its checksum
            length = int.from_bytes(data[:LENGTH_BYTES], "little")
            start = LENGTH_BYTES + CHECKSUM_BYTES
            event = Event.FromString(data[start : start + length])
            data = data[start + length + CHECKSUM_BYTES :]
            if event.HasField("session_log"):
                points = [(step, value) for step, value in points if step < event.step]
            points += [(event.step, v.simple_value) for v in event.summary.value if v.tag == tag]
    return points


@pytest.mark.parametrize("new_process", [True, False], ids=["resumed", "rolled_back"])
def test_a_resumed_log_has_no_doubled_rows(backend, tmp_path, new_process):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    Script(whole).train(6).log.close()
    script = Script(parts, backend.open(cartpole(5, "frontier"))).train(2)
    saved = script.save()
    script.train(5)
    if new_process:
        script = Script(parts, backend.open(cartpole(5, "frontier")))
    script.load(saved).train(6).log.close()

    for name in ("episodes.csv", "progress.csv", "evaluations.csv", "pools.csv"):
        assert (parts / name).read_text() == (whole / name).read_text()
    assert column(parts / "evaluations.csv", "env_steps") == ["200", "400", "600"]
    assert on_the_board(parts, "loss") == [(100 * (round + 1), round) for round in range(6)]
    assert "equal over 6 iterations" in cli("diff", whole, parts).stdout


def test_the_steps_may_be_a_total_or_a_rounds_own(tmp_path):
    log = seedsched.RunLog(tmp_path, seedsched.Scheduler(cartpole(strategy="uniform")))
    for steps in ({"env_steps": 64}, {"env_steps": 128}, {"new_steps": 100}, {"env_steps": 500}):
        log.advance(**steps)
    for not_a_total in (500, 400, 64):
        with pytest.raises(seedsched.InvalidArgumentError, match="new_steps"):
            log.advance(env_steps=not_a_total)
    assert column(tmp_path / "progress.csv", "env_steps") == ["64", "128", "228", "500"]


def test_an_earlier_run_is_never_overwritten(tmp_path):
    Script(tmp_path).train(3).log.close()
    rows = (tmp_path / "episodes.csv").read_text()
    with pytest.raises(seedsched.RunExistsError, match="another curriculum"):
        Script(tmp_path, strategy="uniform")
    Script(tmp_path, start_again=True).train(1)
    assert (tmp_path / "earlier_1/episodes.csv").read_text() == rows
    assert column(tmp_path / "progress.csv", "iteration") == ["1"]


@pytest.fixture(scope="module")
def four_runs(tmp_path_factory):
    """A folder with two seeds of two strategies, and the last of those runs: frontier1."""
    folder = tmp_path_factory.mktemp("runs")
    for strategy in ("uniform", "frontier"):
        for seed in range(2):
            script = Script(folder / f"{strategy}{seed}", strategy=strategy, seed=seed)
            script.train(2).log.close()
    return folder, script.run


def test_report_compares_scripts_folders(four_runs, tmp_path):
    folder, _ = four_runs
    done = cli("report", folder, "--json", "-o", tmp_path / "report.html")
    figures = json.loads(done.stdout)
    assert figures.keys() == {"uniform", "frontier"}
    last_mean = column(folder / "frontier1/evaluations.csv", "mean")[-1]
    assert figures["frontier"]["returns"][1] == float(last_mean)
    assert "CartPole-v1" in (tmp_path / "report.html").read_text()


def test_levels_reads_a_scripts_folder(four_runs):
    folder, run = four_runs
    listed = list(csv.DictReader(cli("levels", folder / "frontier1").stdout.splitlines()))
    assert [int(row["episodes"]) for row in listed] == [row.episodes for row in run.levels()]


def test_diff_names_the_seed_in_which_scripts_folders_differ(four_runs):
    folder, _ = four_runs
    assert "seed" in cli("diff", folder / "frontier0", folder / "frontier1", check=False).stdout


def test_evaluate_refuses_a_scripts_folder(four_runs):
    folder, _ = four_runs
    assert "seedsched.evaluate" in refused("evaluate", folder / "frontier1")


def test_a_comparison_needs_an_evaluation(tmp_path):
    Script(tmp_path).train(1).log.close()
    assert "log.evaluation" in refused("report", tmp_path, "--json")


def test_train_return_reaches_the_table_and_tensorboard(tmp_path):
    script = Script(tmp_path).train(2)
    logged = column(tmp_path / "progress.csv", "train_return")
    assert float(logged[-1]) == script.run.status().train_return
    [events] = tmp_path.glob("tensorboard/*")
    assert events.read_bytes().count(b"curriculum/train_return") == 2


def test_return_on_training_levels_is_not_logged_as_held_out(tmp_path):
    script = Script(tmp_path).train(1)
    result = seedsched.evaluate(lean, 2, config=script.run.config, levels="train")
    with pytest.raises(seedsched.InvalidArgumentError, match="training levels"):
        script.log.evaluation(result)
    script.log.scalars({"train_return": result.mean})
    script.log.close()
    assert on_the_board(tmp_path, "train_return") == [(100, result.mean)]


def test_a_steered_run_resumes_in_its_folder_and_the_report_says_what_was_in_force(tmp_path):
    script = Script(tmp_path).train(1)
    script.run.reconfigure({"strategy": "uniform", "metrics": []})
    script.run.pin(0, [3])
    saved = script.train(2).save()
    script = Script(tmp_path).load(saved).train(3)
    script.run.pin(0, None)
    script.train(4).log.close()

    done = cli("report", tmp_path, "--json", "-o", tmp_path / "report.html")

    assert column(tmp_path / "steering.csv", "iteration") == ["2", "4"]
    assert list(json.loads(done.stdout)) == ["frontier, then steered"]
    report = (tmp_path / "report.html").read_text()
    assert "pinned to CartPole-v1 3; reconfigured to uniform" in report


def test_evaluating_the_best_checkpoint_keeps_the_later_rounds(tmp_path):
    script = Script(tmp_path).train(1)
    best = script.save()
    script.train(4).load(best)
    script.log.evaluation(script.evaluate(4))
    script.log.close()
    assert column(tmp_path / "progress.csv", "iteration") == ["1", "2", "3", "4"]
    assert column(tmp_path / "evaluations.csv", "env_steps") == ["100", "200", "400"]
    assert not [*tmp_path.glob("earlier_*")]


def test_training_on_from_an_older_state_sets_the_later_rows_aside(tmp_path):
    script = Script(tmp_path).train(1)
    saved = script.save()
    script.train(4)
    rows = (tmp_path / "episodes.csv").read_text()
    script.load(saved).train(2)
    assert column(tmp_path / "progress.csv", "iteration") == ["1", "2"]
    assert (tmp_path / "earlier_1/episodes.csv").read_text() == rows


def test_a_resume_after_a_false_start_gets_its_history_back(tmp_path):
    Script(tmp_path / "whole").train(4).log.close()
    saved = Script(tmp_path / "parts").train(3).save()
    Script(tmp_path / "parts", seed=5, start_again=True).train(1)
    Script(tmp_path / "parts").load(saved).train(4).log.close()
    for name in ("episodes.csv", "progress.csv", "evaluations.csv"):
        assert (tmp_path / "parts" / name).read_text() == (tmp_path / "whole" / name).read_text()
    [false_start] = tmp_path.glob("parts/earlier_*")
    assert column(false_start / "progress.csv", "iteration") == ["1"]


@pytest.mark.parametrize("name", ["run.json", "progress.csv", "episodes.csv", "steering.csv"])
def test_a_users_file_with_one_of_our_names_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text('{"mine": 1}\n')
    with pytest.raises(seedsched.RunExistsError, match=name):
        Script(tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: '{"mine": 1}\n'}


def test_a_users_other_files_stay_where_they_are(tmp_path):
    Script(tmp_path).train(1).log.close()
    users_files = [
        tmp_path / name for name in ("notes.csv", "tensorboard/events.out.tfevents.1.mine")
    ]
    for path in users_files:
        path.write_text("mine")
    Script(tmp_path, start_again=True).train(1)
    assert [path.read_text() for path in users_files] == ["mine", "mine"]


def test_rounds_that_other_processes_ended_are_logged_too(client, tmp_path):
    run = client.open_run("ranks", cartpole(5, "frontier"))
    with seedsched.RunLog(tmp_path, run):
        other = client.open_run("ranks")
        played = play(other, [other.worker(1, 2)], rounds=3)
    assert column(tmp_path / "progress.csv", "iteration") == ["1", "2", "3"]
    assert len(column(tmp_path / "episodes.csv", "round")) == len(played)
    client.delete_run("ranks")


def test_a_resume_into_a_new_folder_goes_on_counting_steps(tmp_path):
    saved = Script(tmp_path / "first").train(2).save()
    Script(tmp_path / "second").load(saved).log.advance(new_steps=7)
    assert column(tmp_path / "second/progress.csv", "env_steps") == ["207"]


def test_steering_each_round_appends_to_its_table(tmp_path):
    run = seedsched.Scheduler(cartpole(strategy="uniform"))
    inodes = set()
    with seedsched.RunLog(tmp_path, run) as log, contextlib.ExitStack() as stack:
        for level in range(5):
            run.pin(0, [level])
            log.advance(new_steps=1)
            held = stack.enter_context(open(tmp_path / "steering.csv"))  # so no inode is reused
            inodes.add(os.fstat(held.fileno()).st_ino)
    assert (len(inodes), len(column(tmp_path / "steering.csv", "iteration"))) == (1, 5)


def test_diff_compares_a_resume_in_a_new_folder_with_the_unbroken_run(tmp_path):
    whole = Script(tmp_path / "whole").train(2)
    saved = whole.save()
    whole.train(4)
    resumed = Script(tmp_path / "resumed").load(saved)
    resumed.log.evaluation(resumed.evaluate(2))
    resumed.train(4)
    shown = cli("diff", tmp_path / "whole", tmp_path / "resumed", check=False).stdout
    assert "equal over 2 iterations, but only" in shown


class TestARunThatAnEarlierJobTrained:
    CONFIG = cartpole(5, "frontier")

    @pytest.fixture(autouse=True)
    def earlier_job(self, client, tmp_path):
        """Trains two rounds with worker 0, and logs them in the folder `first`."""
        self.address = client.address
        self.saved = Script(tmp_path / "first", self.open(self.CONFIG)).train(2).save()
        yield
        client.delete_run("taken")

    def open(self, config=None):
        """Open the run as a new process would, with a client of its own."""
        return seedsched.Client(self.address).open_run("taken", config)

    def test_it_is_refused_to_a_new_jobs_log(self, tmp_path):
        for folder in ("first", "second"):
            with pytest.raises(seedsched.RunExistsError, match="choose another name"):
                Script(tmp_path / folder, self.open(self.CONFIG)).log.advance(env_steps=100)
        resumed = Script(tmp_path / "second", self.open(self.CONFIG)).load(self.saved)
        assert resumed.train(3).run.round == 3

    def test_it_may_be_opened_with_no_config(self, tmp_path):
        assert Script(tmp_path / "second", self.open()).train(3).run.round == 3

    def test_it_is_refused_to_a_new_jobs_advance(self):
        for workers in ([], [0], [0, 1]):
            run = self.open(self.CONFIG)
            for number in workers:
                run.worker(number)
            with pytest.raises(seedsched.RunExistsError, match="trained before this job opened it"):
                run.advance()

    def test_a_late_rank_with_its_own_worker_number_may_join(self):
        late_rank = self.open(self.CONFIG)
        late_rank.worker(2)
        assert late_rank.advance(round=2).round == 3


@pytest.mark.parametrize("with_folder", [False, True])
def test_the_users_logger_gets_rounds_and_evaluations(tmp_path, with_folder):
    script = Script(tmp_path / "unused")
    logged = []
    folder = tmp_path / "run" if with_folder else None
    script.log = seedsched.RunLog(folder, script.run, on_scalars=logged.append)
    script.train(2)
    first, second, evaluation = logged
    assert [figures["env_steps"] for figures in logged] == [100, 200, 200]
    assert (first["loss"], second["loss"]) == (0, 1)
    assert second["curriculum/train_return"] == script.run.status().train_return
    assert evaluation["evaluation/mean_return"] == script.evaluate(4).mean


def test_a_logger_that_raises_costs_no_rows(tmp_path):
    script = Script(tmp_path)
    script.log = seedsched.RunLog(tmp_path, script.run, on_scalars=lambda figures: 1 / 0)
    for until in (1, 2):
        with pytest.raises(ZeroDivisionError):
            script.train(until)
    assert column(tmp_path / "progress.csv", "iteration") == ["1", "2"]


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("first_write", ["advance", "evaluation", "scalars"])
def test_a_script_that_loads_no_state_is_refused_a_used_folder(tmp_path, seed, first_write):
    Script(tmp_path).train(2).log.close()
    before = files_in(tmp_path)
    script = Script(tmp_path, seed=seed)
    result = script.evaluate(2)
    given = {"advance": (), "evaluation": (result,), "scalars": ({"loss": 1},)}[first_write]
    with pytest.raises(seedsched.RunExistsError, match="start_again=True"), script.log as log:
        getattr(log, first_write)(*given)
    assert (files_in(tmp_path), script.run.round) == (before, 0)


def record(folder):
    return json.loads((folder / "run.json").read_text())


def test_a_folder_keeps_its_id_until_a_run_starts_again(tmp_path):
    saved = Script(tmp_path).train(2).save()
    first = record(tmp_path)["id"]
    Script(tmp_path, start_again=True).load(saved).train(3)
    assert (record(tmp_path)["id"], [*tmp_path.glob("earlier_*")]) == (first, [])
    Script(tmp_path, start_again=True).train(1)
    assert record(tmp_path)["id"] != record(tmp_path / "earlier_1")["id"] == first


def test_a_state_from_before_its_round_was_logged_finds_its_folder(tmp_path):
    script = Script(tmp_path).train(2)
    script.run.advance()
    with pytest.warns(seedsched.SeedschedWarning, match="lacks their episodes"):
        Script(tmp_path).load(script.save()).train(4)
    assert column(tmp_path / "progress.csv", "iteration") == ["1", "2", "4"]


def test_the_steps_are_those_that_the_environments_counted(backend, tmp_path):
    script = Script(tmp_path, backend.open(cartpole(5, "frontier"))).step(15)
    script.log.advance()
    saved = script.step(4).save()
    script = Script(tmp_path, backend.open(cartpole(5, "frontier"))).load(saved).step(3)
    script.log.evaluation(script.evaluate(2))
    script.step(8).run.advance()
    with pytest.warns(seedsched.SeedschedWarning, match="in place of run.advance"):
        script.step(5).log.advance()
    assert column(tmp_path / "progress.csv", "env_steps") == ["30", "60", "70"]
    assert column(tmp_path / "evaluations.csv", "env_steps") == ["44"]
    assert "steps_from_episodes" not in record(tmp_path)


def test_one_environments_count_is_not_taken_for_that_of_all_workers(tmp_path):
    script = Script(tmp_path)
    other = script.run.worker(1)
    other.report(other.next_level(), 1.0, 500)
    script.step(1)
    script.log.advance()
    assert column(tmp_path / "progress.csv", "env_steps") == ["500"]
    assert record(tmp_path)["steps_from_episodes"]


def test_settings_that_change_on_a_resume_are_a_history(tmp_path):
    run = seedsched.Scheduler(cartpole(strategy="uniform"))
    for settings in ({"lr": 0.1, "net": "small"}, None, {"lr": 0.01}):
        with seedsched.RunLog(tmp_path, run, settings=settings) as log:
            log.advance(new_steps=50)
    assert record(tmp_path)["settings"] == [
        {"iteration": 0, "env_steps": 0, "values": {"lr": 0.1, "net": "small"}},
        {"iteration": 2, "env_steps": 100, "values": {"lr": 0.01, "net": "small"}},
    ]
    [run] = seedsched.load_study(tmp_path).all_runs
    assert run.settings == {"lr": "0.1, then 0.01 from step 100", "net": "small"}


def test_no_credential_reaches_the_folder(tmp_path):
    secrets = {
        **dict.fromkeys(
            ("wandb_key", "awsSecretAccessKey", "HF_TOKEN", "db.password", "db_pass"), "MADE-UP"
        ),
        "api_keys": ["MADE-UP"],
        "credentials": {"user": "MADE-UP"},
        "mongo": "mongodb://me:MADE-UP@/MADE-UP@db.example/sacred",
        "hook": "https://example.org/a?x=1&access_token=MADE-UP&sig=MADE-UP",
        "argv": ["train.py", "--wandb-key", "MADE-UP", "--neptune_key=MADE-UP"],
    }
    plain = {"data": "https://example.org/a?x=1", "max_tokens": 5, "keyboard": "us"}
    run = seedsched.Scheduler(cartpole(strategy="uniform"))
    with seedsched.RunLog(tmp_path, run, settings=secrets | plain) as log:
        log.advance(new_steps=1)
    assert b"MADE-UP" not in b"".join(files_in(tmp_path).values())
    [entry] = record(tmp_path)["settings"]
    assert entry["values"].items() >= plain.items()
    assert entry["values"]["mongo"] == "mongodb://(hidden)@db.example/sacred"


def test_no_evaluation_replaces_another(tmp_path):
    script = Script(tmp_path).train(1)
    final, other, best = (script.evaluate(episodes) for episodes in (2, 3, 4))
    for _ in range(2):  # as a resumed job would
        script.log.evaluation(final)
        script.log.evaluation(best, name="=best")
    with pytest.warns(seedsched.SeedschedWarning, match="under the name 'number 3'"):
        script.log.evaluation(other)
    script.log.close()

    assert column(tmp_path / "evaluation_episodes.csv", "number") == [*"001111222"]
    study = seedsched.load_study(tmp_path)
    named = seedsched.load_study(tmp_path, evaluation="=best")
    assert study.evaluations["name"].tolist() == ["", "=best", "number 3"]
    assert (study.runs["mean"][0], len(study.levels)) == (final.mean, 2)
    assert (named.runs["mean"][0], len(named.levels)) == (best.mean, 4)
    assert "--evaluation NAME" in study.notes()[0]
    assert on_the_board(tmp_path, "evaluation/mean_return")[0] == (100, final.mean)
    assert "did you mean '=best'" in refused("report", tmp_path, "--evaluation", "best")


@pytest.fixture(scope="module")
def large_run(tmp_path_factory):
    """The folder, run and last summary of 7 rounds of 8 episodes on 200,000 levels."""
    folder = tmp_path_factory.mktemp("large")
    run = seedsched.Scheduler(cartpole(200_000, "uniform"))
    worker = run.worker(0, 8)
    with seedsched.RunLog(folder, run) as log:
        for _ in range(7):
            worker.next_levels()
            worker.report_lanes(None, np.ones(8), np.full(8, 5))
            summary = log.advance()
    return folder, run, summary


def test_a_large_run_takes_a_status_only_every_few_rounds(large_run):
    folder, _, _ = large_run
    known = [bool(cell) for cell in column(folder / "progress.csv", "train_return")]
    assert known == [True, False, False, False, True, False, False]


def test_a_large_runs_folder_ends_with_its_final_state(large_run):
    folder, run, _ = large_run
    assert (folder / "scheduler.snapshot").read_bytes() == run.snapshot()
    assert json.loads((folder / "run_status.json").read_text())["status"]["episodes"] == 7 * 8


def test_a_logs_summary_keeps_its_episodes_when_pickled(large_run):
    _, _, summary = large_run
    episodes = pickle.loads(pickle.dumps(summary)).episodes
    assert [episode.round for episode in episodes] == [6] * 8


def test_a_handle_that_was_pickled_beside_a_log_opens():
    saved = pickle.loads((FIXTURES / "logged_handle_7b6de83.pkl").read_bytes())
    assert saved.name == "logged"


def test_a_run_must_say_how_it_plays_once_it_has_played(tmp_path):
    run = seedsched.Scheduler(cartpole(strategy="uniform"))
    with seedsched.RunLog(tmp_path, run) as log:
        log.evaluation(seedsched.evaluate(lean, 2, config=run.config))
        worker = run.worker(0)
        worker.report(worker.next_level(), 1.0, 5)
        with pytest.raises(seedsched.InvalidArgumentError, match="does not say how"):
            seedsched.evaluate(lean, 2, config=run.config)


def test_a_new_job_whose_first_round_equals_the_old_ones_is_no_resume(tmp_path):
    Script(tmp_path).train(2).log.close()
    script = Script(tmp_path)
    for actions in np.random.default_rng(0).integers(2, size=(50, 2)):
        script.envs.step(actions)
    script.run.advance()  # as another rank may
    with pytest.raises(seedsched.RunExistsError, match="start_again"):
        script.log.advance(round=0)


def test_a_log_that_restarts_finds_the_rounds_that_a_daemon_has_kept(client, tmp_path):
    for rounds in (3, 20):
        run = client.open_run("restarts", cartpole(5, "frontier"))
        play(run, [run.worker(0), run.worker(1)], rounds=rounds)
        with seedsched.RunLog(tmp_path, client.open_run("restarts")) as log:
            log.advance()
    assert column(tmp_path / "progress.csv", "iteration") == [str(n) for n in range(1, 26)]
    client.delete_run("restarts")


def test_environments_may_be_saved_before_the_round_ends_and_the_run_after(tmp_path):
    script = Script(tmp_path).step(5)
    envs_state = script.envs.state_dict()
    script.log.advance()
    script = Script(tmp_path).load((envs_state, script.run.state_dict())).step(1)
    script.log.advance()
    assert column(tmp_path / "progress.csv", "env_steps") == ["10", "12"]


def test_an_evaluation_of_weights_that_were_lost_leaves_the_curve(tmp_path):
    saved = Script(tmp_path).train(1).save()
    for episodes in (2, 3):
        script = Script(tmp_path).load(saved).step(1)
        script.log.evaluation(seedsched.evaluate(lean, episodes, config=script.run.config))
    assert seedsched.load_study(tmp_path).evaluations["episodes"].tolist() == [3]
    assert column(tmp_path / "evaluations.csv", "episodes") == ["2", "3"]


def test_each_cell_of_an_episode_reads_back_as_it_was_reported(tmp_path):
    names = ['=1+1, "or" so', "plain"]
    pools = [
        {"env_name": "Tasks-v0", "tasks": [{"name": name} for name in names]},
        {"env_name": "maze", "distribution_mode": "easy", "start_level": 7, "num_levels": 1},
    ]
    run = seedsched.Scheduler({"levels": pools, "metrics": ["tilt"]})
    worker = run.worker(3, 2)
    drawn = []
    # Return, length, score and success.
    outcomes = [(0.1 + 0.2, 5, None, None), (-1e-30, 0, 2.5, False), (1e22, 2**31 - 1, None, True)]
    for outcome, row in zip(outcomes, run.levels(), strict=True):
        run.pin(3, row.level)
        drawn.append(worker.next_level(1).level)
        *_, success = outcome
        metrics = {"tilt": -0.5} if success else None
        worker.report(worker.running(1), *outcome, metrics=metrics)
    with seedsched.RunLog(tmp_path, run) as log:
        log.advance(env_steps=9)

    def cells(name):
        return column(tmp_path / "episodes.csv", name)

    assert cells("episode_return") == ["0.30000000000000004", "-1e-30", "1e+22"]
    assert cells("length") == ["5", "0", "2147483647"]
    assert (cells("score"), cells("success")) == (["", "2.5", ""], ["", "0", "1"])
    assert (cells("tilt"), cells("worker"), cells("lane")) == (["", "", "-0.5"], [*"333"], [*"111"])
    assert cells("start_level") == [str(level.start_level) for level in drawn]
    assert cells("distribution_mode") == [level.distribution_mode or "" for level in drawn]
    assert cells("task") == ["'" + names[0], "plain", ""]
