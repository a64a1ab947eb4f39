"""Whatever a release stored opens, whole, in this one. fixtures/make.py wrote the files."""

import contextlib
import csv
import json
import pickle
import random
import shutil
import sqlite3
import stat
import warnings
from pathlib import Path

import pytest
from support import FIXTURES, cartpole, cli, refused

import seedsched
from seedsched.core import snapshot, tickets
from seedsched.daemon import database
from seedsched.strategies import frontier


@pytest.fixture(params=sorted(FIXTURES.glob("v*")), ids=lambda path: path.name)
def release(request):
    return request.param


def table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def check_contents(run):
    """Check what fixtures/make.py put in the run, down to the score of an unfinished episode."""
    status = run.status()
    assert (status.round, status.episodes, status.pending) == (2, 4, 2)
    assert all(row.score == row.level.start_level / 1000 for row in run.levels() if row.episodes)
    worker = run.worker(0, 2)
    second_draw = tickets.pack(round=2, worker=0, lane=0, ordinal=1)
    unfinished = worker.next_level(0)._replace(ticket=second_draw)
    worker.report(unfinished, 0.0, 4, success=True)
    scores = {episode.ticket: episode.score for episode in run.advance(episodes=True).episodes}
    assert scores[second_draw] == 0.5


SNAPSHOT_VERSION_OFFSET = 10  # in bytes
SQLITE_USER_VERSION_OFFSET = 60


def stored_versions(folder, manifest):
    """Return the versions of a fixture's snapshot, daemon state, run folder and checkpoint."""

    def integer_at(name, offset, byte_order):
        return int.from_bytes((folder / name).read_bytes()[offset : offset + 4], byte_order)

    checkpoint = folder / "run/checkpoints/checkpoint_000002"
    return (
        integer_at("scheduler.snapshot", SNAPSHOT_VERSION_OFFSET, "little"),
        integer_at("daemon/seedsched.db", SQLITE_USER_VERSION_OFFSET, "big"),
        json.loads((folder / "run/run.json").read_text())["version"],
        json.loads((checkpoint / manifest).read_text())["version"],
    )


def test_todays_formats_have_a_fixture():
    pytest.importorskip("tensorboardX")
    from seedsched.logs import checkpoints, run_folder

    stored = [
        stored_versions(folder, checkpoints.MANIFEST) for folder in sorted(FIXTURES.glob("v*"))
    ]
    assert stored[-1] == tuple(x.VERSION for x in (snapshot, database, run_folder, checkpoints))
    # A new snapshot version needs a new daemon version. Otherwise a daemon would write new
    # snapshots into a folder without keeping its original.
    pairs = {versions[:2] for versions in stored}
    assert len({daemon for _, daemon in pairs}) == len(pairs)


def test_a_snapshot(release):
    check_contents(seedsched.Scheduler.restore((release / "scheduler.snapshot").read_bytes()))


def test_a_version_2_snapshot_with_its_journal(backend):
    """It is the run of v1/daemon, as a daemon exports one that it cannot load."""
    check_contents(backend.restore((FIXTURES / "set_aside_v2.snapshot").read_bytes()))


def test_a_state_folder(release, tmp_path):
    state = shutil.copytree(release / "daemon", tmp_path / "state")
    with seedsched.serve(state_dir=state) as daemon:
        check_contents(seedsched.Client(daemon.address).open_run("fixture"))


def test_the_upgrade_of_a_state_folder_keeps_the_original(tmp_path):
    def dump(path):
        with contextlib.closing(sqlite3.connect(path)) as database:
            return [*database.execute("PRAGMA user_version"), *database.iterdump()]

    state = shutil.copytree(FIXTURES / "steered_v3/daemon", tmp_path / "state")
    before = dump(shutil.copy(state / "seedsched.db", tmp_path))
    with seedsched.serve(state_dir=state) as daemon:
        seedsched.Client(daemon.address).open_run("fixture").advance()
    assert dump(state / "seedsched.db.v2") == before != dump(state / "seedsched.db")
    assert stat.filemode((state / "seedsched.db.v2").stat().st_mode).endswith("------"), "private"


@pytest.mark.parametrize("commit", ["20a4c54", "4ef8b64", "7b6de83"])
def test_pickled_handles_of_a_daemons_run(commit, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / f"handles_{commit}", tmp_path / "saved"))
    saved = pickle.loads(Path("handles.pkl").read_bytes())  # with no daemon running
    saved = pickle.loads(pickle.dumps(saved))
    assert saved["status"].pins == []
    assert saved["summary"].episodes[0].metrics == saved["status"].top_levels[0].metrics == {}
    with seedsched.serve("unix:daemon.sock", state_dir="daemon"), saved["client"] as client:
        worker = saved["worker"]
        run = saved["run"]
        worker.report(saved["running"], 2.0, 5, 0.5)
        worker.report(worker.next_level(), 3.0, 5, 0.5)
        assert [episode.episode_return for episode in run.advance(episodes=True).episodes] == [2, 3]
        assert [info.episodes for info in saved["runs"]] == [1]
        assert [info.episodes for info in client.list_runs()] == [3]


def version_1_config(**pool_keys):
    """Return the config of the version 1 fixture, with these keys added to its pool."""
    run = seedsched.Scheduler.restore((FIXTURES / "v1/scheduler.snapshot").read_bytes())
    config = run.config.to_dict()
    return config | {"levels": [config["levels"][0] | pool_keys]}


def test_a_run_that_could_keep_no_columns_fits_a_config_with_some():
    blob = (FIXTURES / "v1/scheduler.snapshot").read_bytes()
    state = {"kind": "run", "version": 1, "snapshot": blob}
    for _ in range(2):  # the second time from its own state
        run = seedsched.Scheduler(version_1_config(columns={"prior": [1, 2, 3]}))
        run.load_state_dict(state)
        state = run.state_dict()
    check_contents(run)


def test_a_new_run_without_columns_does_not_fit_a_config_with_some():
    state = seedsched.Scheduler(version_1_config()).state_dict()
    run = seedsched.Scheduler(version_1_config(columns={"prior": [1, 2, 3]}))
    with pytest.raises(seedsched.SnapshotError, match="columns"):
        run.load_state_dict(state)


def test_state_dicts(release):
    pytest.importorskip("gymnasium")
    from seedsched.envs import ProcgenEnv

    states = pickle.loads((release / "state_dicts.pkl").read_bytes())
    run = seedsched.Scheduler.restore(states["run"]["snapshot"])
    env = ProcgenEnv(run.worker(0, 2), lane=1)
    run.load_state_dict(states["run"])
    assert run.view.training.cut_at == (700 if release.name >= "v7" else None)
    env.load_state_dict(states["env"])
    scorer = seedsched.RolloutScorer(run, gamma=0.9, gae_lambda=0.9)
    scorer.load_state_dict(states["scorer"])
    seedsched.set_generator_state(states["generators"])
    assert seedsched.fingerprint(env.step(7)[0]) == states["next_frame"]
    assert random.getstate() == states["generators"]["python"]

    running = states["env"]["slots"][0]
    terminated = truncated = False
    while not (terminated or truncated):
        _, _, terminated, truncated, _ = env.step(4)
    episodes = run.advance(episodes=True).episodes
    [ended] = [episode for episode in episodes if episode.ticket == running["ticket"]]
    assert (ended.level.start_level, ended.lane) == (running["start_level"], 1)


@pytest.mark.ray
def test_a_run_folder_with_its_checkpoint(release, tmp_path):
    pytest.importorskip("ray")
    out = shutil.copytree(release / "run", tmp_path / "run")
    [logged] = table(out / "evaluations.csv")
    assert seedsched.evaluate(out, 2).mean == float(logged["mean"])

    resume = ("train", release / "run.yaml", "--out", out, "--resume", "--iterations", 3)
    if release.name in ("v1", "v2"):  # when a file that named no strategy got plr
        assert "`strategy: plr`" in refused(*resume)
        resume += ("--set", "strategy=plr")
    cli(*resume)

    assert (out / "episodes.csv").read_text().startswith((release / "run/episodes.csv").read_text())
    assert "equal over 2 iterations" in cli("diff", release / "run", out, check=False).stdout
    lengths = [int(row["length"]) for row in table(out / "episodes.csv")]
    steps = 384  # of three iterations
    assert steps - max(lengths) * 2 < sum(lengths) <= steps  # the running episode went on
    before, after = (
        seedsched.load_policy(out / f"checkpoints/checkpoint_00000{n}") for n in (2, 3)
    )
    moved = [
        abs(after.module.get_state()[name] - weights).max()
        for name, weights in before.module.get_state().items()
    ]
    assert 0 < max(moved) < 1e-3  # a step of Adam from the stored weights


@pytest.mark.ray
def test_a_run_that_had_an_obsolete_key_resumes_with_its_successor(tmp_path):
    pytest.importorskip("ray")
    out = shutil.copytree(FIXTURES / "v6/run", tmp_path / "run")
    record = json.loads((out / "run.json").read_text())
    settings = record["config"]["train"]["config"]
    settings["num_workers"] = settings.pop("num_env_runners")
    (out / "run.json").write_text(json.dumps(record))
    resume = ("train", FIXTURES / "v6/run.yaml", "--resume", "--iterations", 3, "--out", out)
    cli(*resume)
    assert (out / "checkpoints/checkpoint_000003").exists()


@pytest.mark.parametrize("version", [4, 5])
def test_a_format_that_no_release_wrote_is_refused(version):
    blob = bytearray((FIXTURES / "v6/scheduler.snapshot").read_bytes())
    blob[SNAPSHOT_VERSION_OFFSET] = version
    with pytest.raises(seedsched.SnapshotError, match="no release wrote"):
        seedsched.Scheduler.restore(bytes(blob))


def test_a_drop_ins_state_with_its_unscored_steps():
    pytest.importorskip("gymnasium")
    from seedsched.compat import ProcgenEnv

    saved = pickle.loads((FIXTURES / "trainers_v1/drop_in.pkl").read_bytes())
    venv = ProcgenEnv(1, "starpilot", num_levels=3, rand_seed=1, strategy="plr")
    venv.load_state_dict(saved["state"])
    venv.report_values([[1.0]] * 151, gamma=0.999, gae_lambda=0.95, rewards="raw")
    scores = [episode.score for episode in venv.run.advance(episodes=True).episodes]
    assert scores == pytest.approx(saved["scores"])
    assert scores


@pytest.mark.filterwarnings("ignore::seedsched.SeedschedWarning")  # of other versions
def test_a_stable_baselines_checkpoint_with_its_run_folder(tmp_path):
    baselines = pytest.importorskip("stable_baselines3")
    from stable_baselines3.common.vec_env import VecMonitor, VecNormalize

    from seedsched import sb3

    saved = FIXTURES / "trainers_v1"
    out = shutil.copytree(saved / "run", tmp_path / "run")
    run = seedsched.Scheduler(
        {"levels": [{"env_name": "CartPole-v1", "num_levels": 5}], "strategy": "plr"}
    )
    envs = VecNormalize(VecMonitor(sb3.LevelVecEnv(run.worker(0, 2))))
    model = baselines.A2C("MlpPolicy", envs, n_steps=32, policy_kwargs={"net_arch": [2]})

    sb3.load(model, saved / "model.zip")

    result = seedsched.evaluate(model.predict, 2, config=run.config, recurrent=True)
    assert json.loads(cli("report", out, "--json").stdout)["plr"]["returns"] == [result.mean]
    weights = {name: x.clone() for name, x in model.policy.state_dict().items()}
    with seedsched.RunLog(out, run) as log:
        model.learn(64, sb3.CurriculumCallback(run, log=log), reset_num_timesteps=False)
    assert (model.num_timesteps, run.round, model._n_updates) == (192, 3, 3)
    moved = [float(abs(x - weights[name]).max()) for name, x in model.policy.state_dict().items()]
    assert 0 < max(moved) < 0.01  # a step of RMSProp from the stored weights
    assert envs.obs_rms.count == pytest.approx(192 + 2, abs=0.01)
    assert "equal over 2 iterations" in cli("diff", saved / "run", out, check=False).stdout


@pytest.mark.parametrize("levels", [0, 3])
@pytest.mark.parametrize("form, load", [("dict", "load_state_dict"), ("bytes", "set_state")])
@pytest.mark.parametrize("folder", ["trainers_7b6de83", "trainers_v3"])
def test_a_drop_ins_state_in_either_form(folder, levels, form, load):
    pytest.importorskip("gymnasium")
    from seedsched.compat import ProcgenGym3Env

    saved = pickle.loads((FIXTURES / folder / "drop_in.pkl").read_bytes())[levels]
    env = ProcgenGym3Env(2, "starpilot", num_levels=levels)
    env.callmethod(load, saved[form])
    env.act([0, 0])
    assert env.observe()[1]["rgb"].tobytes() == saved["next"]


@pytest.mark.filterwarnings("ignore::seedsched.SeedschedWarning")  # of other versions
@pytest.mark.parametrize("folder", ["trainers_7b6de83", "trainers_v3"])
def test_a_stable_baselines_checkpoint_of_single_environments(folder):
    baselines = pytest.importorskip("stable_baselines3")
    from seedsched import envs, sb3

    run = seedsched.Scheduler({"levels": [{"env_name": "CartPole-v1", "num_levels": 5}]})
    worker = run.worker(0, 2)
    vector = baselines.common.vec_env.DummyVecEnv([lambda: envs.LevelEnv(worker)] * 2)
    model = baselines.A2C("MlpPolicy", vector, n_steps=32, policy_kwargs={"net_arch": [2]})
    sb3.load(model, FIXTURES / folder / "model.zip")
    assert (model.num_timesteps, run.round) == (128, 2)
    expected = pickle.loads((FIXTURES / folder / "next.pkl").read_bytes())
    assert vector.step([0, 1])[0].tolist() == expected


def test_frontier_in_stages_keeps_what_it_knew():
    """Level 3 and level 290,000 won in a third of twelve rounds, and sooner than they lost."""
    run = seedsched.Scheduler.restore((FIXTURES / "frontier_4ef8b64.snapshot").read_bytes())
    assert run.probabilities().argmax() == 3
    parts = snapshot.decode(run.snapshot())["strategy"]["parts"]
    for row in (parts[0]["returns"][3], parts[1]["returns"][-1]):
        known = frontier.Returns(*row)
        assert (known.episodes, known.y, known.yy) == (12, 4, 4)
        assert known.recent_variance == pytest.approx(known.recent_mean * (1 - known.recent_mean))
        with_length = known.xy - known.x * known.y / 12
        assert with_length**2 / (known.xx - known.x**2 / 12) == pytest.approx(4 - 4**2 / 12)
    worker = run.worker(0)
    for _ in range(8):
        run.advance()
    worker.report(worker.next_level(), 0.0, 100)
    run.advance()
    assert {row.level.start_level for row in run.status(top=2).top_levels} == {3, 290_000}


def test_a_steered_run(tmp_path):
    saved = FIXTURES / "steered_v3"
    with seedsched.serve(state_dir=shutil.copytree(saved / "daemon", tmp_path / "state")) as daemon:
        for run in (
            seedsched.Scheduler.restore((saved / "scheduler.snapshot").read_bytes()),
            seedsched.Client(daemon.address).open_run("fixture"),
        ):
            run.advance()
            assert [
                (row.level.params["g"], row.episodes, row.probes, row.metrics["tilt"], row.columns)
                for row in run.levels(retired=True)
            ] == [
                (2, 0, 1, None, {"prior": 0.2}),
                (3, 1, 0, 0.25, {"prior": 0.3}),
                (1, 1, 0, 0.5, {}),
            ]
            worker = run.worker(0, 2)
            assert [worker.next_level(lane).level.name for lane in range(2)] == ["c", "b"]


@pytest.mark.parametrize("source", ["scheduler.snapshot", "daemon"])
def test_a_run_that_knows_its_log_and_its_episodes_in_flight(source, tmp_path):
    pytest.importorskip("tensorboardX")
    saved = shutil.copytree(FIXTURES / "logged_7b6de83", tmp_path / "saved")
    with seedsched.serve(state_dir=saved / "daemon") as daemon:
        run = seedsched.Client(daemon.address).open_run("fixture")
        if source != "daemon":
            run = seedsched.Scheduler.restore((saved / source).read_bytes())
        with pytest.raises(seedsched.ConfigError, match="over the budget of 4"):
            run.reconfigure({"levels": [{"env_name": "CartPole-v1", "seeds": [8, 9]}]})
        with seedsched.RunLog(saved / "run", run) as log, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "rounds ended without the log")
            log.advance(new_steps=20)
    rows = table(saved / "run/progress.csv")
    # Only the daemon has the round that the log missed.
    expected = ["100", "105", "125"] if source == "daemon" else ["100", "120"]
    assert [row["env_steps"] for row in rows] == expected


@pytest.mark.filterwarnings("ignore::seedsched.SeedschedWarning")  # of other versions
def test_a_recurrent_models_checkpoint():
    contrib = pytest.importorskip("sb3_contrib")
    from seedsched import sb3

    run = seedsched.Scheduler(cartpole(4, "round_robin"))
    small = {
        "n_steps": 8,
        "batch_size": 8,
        "policy_kwargs": {"lstm_hidden_size": 2, "net_arch": []},
    }
    model = contrib.RecurrentPPO("MlpLstmPolicy", sb3.LevelVecEnv(run.worker(0)), **small)
    sb3.load(model, FIXTURES / "logged_7b6de83/recurrent.zip")
    memory = seedsched.fingerprint(tuple(model._last_lstm_states))
    assert (memory, run.round) == ((FIXTURES / "logged_7b6de83/memory.txt").read_text(), 1)


def test_a_worker_with_running_episodes_on_high_lanes():
    saved = json.loads((FIXTURES / "arrays_7b6de83/worker.json").read_text())
    run = seedsched.Scheduler.restore((FIXTURES / "arrays_7b6de83/scheduler.snapshot").read_bytes())
    assert run.config.level_set().features().tolist() == [[0.5, 1], [2, 4]]
    worker = run.worker(3, 65_536)
    lanes = [0, 4096, 65_535]
    worker.load_state_dict(saved["state"])
    worker.report_lanes(lanes, saved["seeds"], [1, 2, 3])
    episodes = run.advance(episodes=True).episodes
    assert sorted((e.worker, e.lane) for e in episodes) == sorted([(3, n) for n in lanes] * 3)
    assert all(episode.episode_return == episode.level.start_level for episode in episodes)
