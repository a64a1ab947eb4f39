"""`seedsched.compat.ProcgenEnv`, and the curriculum behind every drop-in."""

import pickle
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from support import cli, config, interrupted_at

import seedsched
from seedsched.compat import ProcgenEnv
from seedsched.envs import step_memory
from seedsched.envs.engines.libenv import ACTIONS
from seedsched.logs.run_folder import RunFolder

GAME = {"env_name": "starpilot", "distribution_mode": "easy"}
FIRE = 9  # an action


def drop_in(**changes):
    return ProcgenEnv(**{"num_envs": 4, "num_levels": 6, "rand_seed": 1, **GAME, **changes})


def rollout(venv, steps, seed=0):
    rng = np.random.default_rng(seed)
    return [venv.step(rng.integers(ACTIONS, size=venv.num_envs)) for _ in range(steps)]


def levels_in(results):
    return {int(info["level_seed"]) for *_, infos in results for info in infos}


@pytest.fixture(scope="module")
def three_and_a_half_rounds():
    venv = drop_in(start_level=40, steps_per_round=100, strategy="frontier")
    return venv, rollout(venv, 350)


def test_it_keeps_to_its_levels(three_and_a_half_rounds):
    _, results = three_and_a_half_rounds
    assert levels_in(results) == set(range(40, 46))


def test_it_ends_rounds_by_itself(three_and_a_half_rounds):
    venv, results = three_and_a_half_rounds
    assert (venv.run.round, venv.run.config.strategy.name) == (3, "frontier")
    ended = sum(dones.sum() for _, _, dones, _ in results[:300])
    assert venv.run.status().episodes == ended > 6


def test_only_a_strategy_or_a_folder_turns_the_curriculum_on(tmp_path):
    assert drop_in().run.config.strategy.name == "uniform"
    assert drop_in(out=tmp_path).run.config.strategy.name == "frontier"


@pytest.mark.parametrize(("options", "lines"), [("", 1), ("strategy='uniform'", 0)])
def test_it_says_once_how_to_turn_it_on(options, lines):
    make = f"ProcgenEnv(1, 'maze', num_levels=5, {options})"
    script = f"from seedsched.compat import ProcgenEnv; {make}; {make}"
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert done.stderr.count('strategy="frontier"') == lines


def first_frames(rand_seed):
    return seedsched.fingerprint(drop_in(num_levels=1000, rand_seed=rand_seed).reset())


def test_the_seed_decides_the_levels():
    assert first_frames(1) == first_frames(1) != first_frames(2)


def test_the_seed_is_random_by_default():
    assert first_frames(None) != first_frames(None)


def test_zero_levels_are_unlimited_with_no_curriculum():
    venv = drop_in(num_levels=0)
    results = rollout(venv, 300)
    assert venv.run is None
    ended = sum(dones.sum() for _, _, dones, _ in results)
    assert len(levels_in(results)) == venv.num_envs + ended > 10


@pytest.mark.parametrize("changes", [{}, {"num_levels": 0}, {"rand_seed": None}], ids=str)
def test_it_resumes_exactly_in_the_middle_of_a_round(changes):
    whole, resumed = (drop_in(steps_per_round=100, **changes) for _ in range(2))
    frames = rollout(whole, 130)[-1][0]
    resumed.load_state_dict(pickle.loads(pickle.dumps(whole.state_dict())))
    np.testing.assert_equal(resumed.reset(), frames)
    np.testing.assert_equal(rollout(resumed, 250), rollout(whole, 250))
    if whole.run is not None:
        assert resumed.run.snapshot() == whole.run.snapshot()


def test_a_round_of_plr_waits_for_its_values():
    venv = drop_in(strategy="plr", steps_per_round=40)
    for round in range(2):
        rollout(venv, 150)
        assert venv.run.round == round
        venv.report_values(
            np.ones((150, 4)), np.ones(4), gamma=0.999, gae_lambda=0.95, rewards="raw"
        )
    assert venv.run.round == 2
    assert all(row.scored for row in venv.run.levels() if row.episodes)


def test_it_writes_a_run_folder_without_doubled_rows(tmp_path):
    whole, first = (drop_in(steps_per_round=100, out=tmp_path / name) for name in "ab")
    for venv in (whole, first):
        rollout(venv, 100)
    saved = first.state_dict()
    rollout(first, 200, seed=9)  # lost in a crash
    resumed = drop_in(steps_per_round=100, out=tmp_path / "b")
    resumed.load_state_dict(saved)
    for venv in (whole, resumed):
        rollout(venv, 230)
        venv.close()
    for name in ("episodes.csv", "progress.csv"):
        assert (tmp_path / "a" / name).read_text() == (tmp_path / "b" / name).read_text()
    env_steps = whole.num_envs * (100 + 230)
    assert (tmp_path / "a/progress.csv").read_text().splitlines()[-1].startswith(f"4,{env_steps},")
    assert "starpilot" in cli("levels", tmp_path / "a").stdout


def test_processes_that_join_a_daemons_run_end_each_round_once(client):
    run = client.open_run("joined", config(6, "frontier", "starpilot"))
    joined = [
        ProcgenEnv(2, **GAME, run=client.open_run("joined"), worker=number, steps_per_round=100)
        for number in range(2)
    ]
    for _ in range(3):
        for venv in joined:
            assert levels_in(rollout(venv, 100)) <= set(range(6))
    assert run.round == 3
    client.delete_run("joined")


def test_arguments_that_contradict_a_joined_run_are_refused(backend):
    run = backend.open(config(6, "frontier", "starpilot"))
    with pytest.raises(seedsched.ConfigError, match="num_levels is 200, and the run's is 6"):
        drop_in(run=run, num_levels=200)


def test_stable_baselines_wrappers_take_it():
    from stable_baselines3.common.vec_env import VecExtractDictObs, VecMonitor

    with pytest.warns(UserWarning, match="render_mode"):  # as for Procgen's own
        venv = VecMonitor(VecExtractDictObs(drop_in(), "rgb"))
    assert isinstance(venv.action_space, gymnasium.spaces.Discrete)
    assert venv.reset()[0] in venv.observation_space
    assert any("episode" in info for *_, infos in rollout(venv, 200) for info in infos)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env_name": "starpilt"}, "starpilot"),
        ({"use_sequential_levels": True}, "does not support"),
        ({"use_background": False}, "use_backgrounds"),
        ({"num_levels": 0, "strategy": "plr"}, "no curriculum"),
        ({"num_levels": -1}, "num_levels"),
        ({"distribution_mode": "exploration"}, "exploration"),
        ({"steps_per_round": 0}, "steps_per_round"),
    ],
    ids=str,
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(seedsched.SeedschedError, match=message):
        drop_in(**changes)


def test_the_log_counts_the_steps_of_rounds_that_the_script_ends(tmp_path):
    venv = drop_in(steps_per_round=None, out=tmp_path / "own")
    for _ in range(2):
        rollout(venv, 30)
        venv.log.advance(scalars={"loss": 1.0})
    assert RunFolder(tmp_path / "own").steps_logged() == [120, 240]


def test_the_log_warns_of_a_round_that_ended_without_it(tmp_path):
    venv = drop_in(steps_per_round=None, out=tmp_path)
    rollout(venv, 30)
    venv.log.advance()
    venv.run.advance()
    with pytest.warns(seedsched.SeedschedWarning, match="in place of run.advance"):
        venv.log.advance()


def test_the_log_refuses_to_end_a_round_of_fixed_length(tmp_path):
    with pytest.raises(seedsched.InvalidArgumentError, match=r"venv\.log\.scalars"):
        drop_in(out=tmp_path / "automatic").log.advance(scalars={"loss": 1.0})


@pytest.mark.parametrize("presses", [1, 2])
def test_a_state_saved_after_ctrl_c_is_whole_or_refused(presses):
    venv = drop_in(strategy="frontier", steps_per_round=100)
    rollout(venv, 99)  # the next step also ends a round
    before = venv.state_dict()
    rollout(venv, 1)
    whole = [seedsched.fingerprint(before), seedsched.fingerprint(venv.state_dict())]
    refusals = 0
    for line in range(0, 200, 7):
        venv.load_state_dict(before)
        with interrupted_at(line, presses):
            rollout(venv, 1)
        try:
            assert seedsched.fingerprint(venv.state_dict()) in whole
        except seedsched.InexactError:
            refusals += 1
    assert bool(refusals) == (presses == 2)


@pytest.fixture(scope="module")
def state_with_shorter_rounds():
    venv = drop_in(strategy="frontier", steps_per_round=50)
    rollout(venv, 120)
    return venv.state_dict()


def test_a_refused_load_changes_nothing(state_with_shorter_rounds):
    fewer = drop_in(strategy="frontier", num_envs=2)
    venv, twin = (drop_in(strategy="frontier") for _ in range(2))
    refused = [(state_with_shorter_rounds, "steps_per_round"), (fewer.state_dict(), "2 lanes")]
    for state, cause in refused:
        with pytest.raises(seedsched.SnapshotError, match=cause):
            venv.load_state_dict(state)
    np.testing.assert_equal(rollout(venv, 100), rollout(twin, 100))
    assert venv.run.snapshot() == twin.run.snapshot()


def test_a_state_with_other_settings_loads_if_that_is_allowed(state_with_shorter_rounds):
    venv = drop_in(strategy="frontier")
    rollout(venv, 10)
    with pytest.warns(seedsched.SeedschedWarning, match="steps_per_round"):
        venv.load_state_dict(state_with_shorter_rounds, inexact="allow")
    assert venv.run.round == 2


def test_a_closed_environment_neither_saves_nor_loads():
    venv = drop_in()
    saved = venv.state_dict()
    venv.close()
    for call in (venv.state_dict, lambda: venv.load_state_dict(saved)):
        with pytest.raises(seedsched.InvalidArgumentError, match="closed"):
            call()


def test_checkpoints_stay_small_under_a_strategy_that_needs_no_scores():
    venv = drop_in(strategy="frontier", num_envs=1)
    rollout(venv, 300)
    size = len(pickle.dumps(venv.state_dict()))
    rollout(venv, 4200)
    assert len(pickle.dumps(venv.state_dict())) < 1.5 * size


def test_it_can_switch_to_plr_after_it_has_forgotten_steps(monkeypatch):
    monkeypatch.setattr(step_memory, "_MAX_UNNEEDED_KEPT", 100)
    venv = drop_in(strategy="frontier")
    rollout(venv, 150)
    venv.run.reconfigure({"strategy": "plr"})
    for seed in range(2):
        rollout(venv, 256, seed)
        venv.report_values(np.ones((257, 4)), gamma=0.999, gae_lambda=0.95, rewards="raw")
    assert any(row.scored for row in venv.run.levels())


def test_step_wait_takes_no_step():
    venv = drop_in()
    _, rewards, dones, infos = venv.step_wait()
    assert dones.all()
    assert not rewards.any()
    levels = [info["level_seed"] for info in infos]
    *_, infos = venv.step([FIRE] * 4)
    assert [info["prev_level_seed"] for info in infos] == levels


@pytest.mark.parametrize("field", [1, 2], ids=["with a reward", "with a done"])
def test_step_wait_repeats_the_last_step_even_after_a_load(field):
    venv, resumed = drop_in(), drop_in()
    last = venv.step([FIRE] * 4)
    while not last[field].any():
        last = venv.step([FIRE] * 4)
    resumed.load_state_dict(venv.state_dict())
    np.testing.assert_equal(venv.step_wait(), last)
    np.testing.assert_equal(resumed.step_wait(), last)


def test_a_seed_is_never_ignored_in_silence():
    assert drop_in().seed(3) == [None] * 4
    with pytest.warns(seedsched.SeedschedWarning, match="rand_seed"):
        drop_in(rand_seed=None).seed(3)


def test_the_seed_call_of_level_replays_fork_is_refused():
    with pytest.raises(seedsched.InvalidArgumentError, match='strategy="plr"'):
        drop_in().seed(17, 1)


@pytest.mark.parametrize("folder", [False, True])
def test_the_users_logger_gets_every_round_once_across_a_resume(tmp_path, folder):
    def logging(name):
        logged = []
        out = tmp_path / name if folder else None
        options = {"out": out, "on_scalars": logged.append, "settings": {"lr": 0.1}}
        return drop_in(strategy="frontier", steps_per_round=100, **options), logged

    whole, expected = logging("a")
    first, before = logging("b")
    for venv in (whole, first):
        rollout(venv, 230)
    saved = first.state_dict()
    resumed, after = logging("b")
    resumed.load_state_dict(saved)
    for venv in (whole, resumed):
        rollout(venv, 170)
    assert before + after == expected
    assert [figures["env_steps"] for figures in expected] == [400, 800, 1200, 1600]
    assert expected[-1]["curriculum/train_return"] == whole.run.status().train_return
    if folder:
        assert RunFolder(tmp_path / "a").settings() == {"lr": 0.1}
    else:
        assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("steps", [40, 130])
def test_an_evaluation_within_a_round_has_the_steps_that_were_played(tmp_path, steps):
    venv = ProcgenEnv(2, "starpilot", num_levels=3, steps_per_round=100, out=tmp_path)
    for _ in range(steps):
        venv.step([0, 0])
    result = seedsched.evaluate(lambda _: np.zeros(16, int), 1, config=venv.run.config)
    venv.log.evaluation(result)
    venv.close()
    [run] = seedsched.load_study(tmp_path).runs.to_dict("records")
    assert (run["env_steps"], run["mean"]) == (2 * steps, result.mean)
