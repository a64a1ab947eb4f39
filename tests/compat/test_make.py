"""`seedsched.compat.make`, and how its environments share a run."""

import functools
import pickle

import gymnasium
import numpy as np
import pytest
from support import config

import seedsched
from seedsched.compat import make
from seedsched.envs.engines.libenv import ACTIONS

ID = "procgen:procgen-starpilot-v0"


def made(**changes):
    return make(ID, **{"distribution_mode": "easy", "num_levels": 6, **changes})


def play(envs, steps, seed=0):
    actions = np.random.default_rng(seed).integers(ACTIONS, size=(steps, len(envs)))
    return [env.step(action) for row in actions for env, action in zip(envs, row, strict=True)]


def test_it_follows_the_drop_ins_rule_for_a_curriculum(tmp_path):
    assert made(num_levels=0).run is None
    assert made().run.config.strategy.name == "uniform"
    assert made(out=tmp_path).run.config.strategy.name == "frontier"


def test_it_keeps_to_its_levels():
    results = play([made(start_level=9)], 900)
    assert {int(info["level_seed"]) for *_, info in results} <= set(range(9, 15))


def test_the_picture_for_videos_is_large():
    env = made(render_mode="rgb_array")
    assert env.reset().shape == (64, 64, 3)
    assert env.render().shape == env.render("rgb_array").shape == (512, 512, 3)


def test_the_environments_of_a_vector_share_a_run_and_its_log(tmp_path):
    logged = []
    options = {"out": tmp_path, "steps_per_round": 100}
    envs = [made(rand_seed=n, on_scalars=logged.append, **options) for n in range(4)]
    ended = sum(done for _, _, done, _ in play(envs, 250))
    assert [env.worker.number for env in envs] == [0, 1, 2, 3]
    assert (envs[0].run.round, {env.run for env in envs}) == (2, {envs[0].run})
    for env in envs:
        env.close()
    assert [figures["env_steps"] for figures in logged] == [400, 800, 1000]
    assert len((tmp_path / "episodes.csv").read_text().splitlines()) - 1 == ended > 4


def test_a_second_logger_is_refused():
    first = made(strategy="frontier", num_levels=9, on_scalars=[].append)
    with pytest.raises(seedsched.ConfigError, match="the same on_scalars"):
        made(strategy="frontier", num_levels=9, on_scalars=print)
    first.close()


def test_a_spare_environment_does_not_lengthen_the_rounds():
    spare, *envs = (made(strategy="frontier", steps_per_round=10) for _ in range(3))
    play(envs, 30)
    assert spare.run.round == 3


def test_other_environments_keep_to_themselves():
    first, twin = (made(strategy="frontier", rand_seed=1) for _ in range(2))
    others = [twin, made(strategy="frontier", num_levels=7), made(strategy="plr"), made(), made()]
    play([first, twin], 1)
    others.append(made(strategy="frontier"))
    assert len({env.run for env in (first, *others)}) == 7


def test_a_run_is_joined_at_any_time(backend):
    run = backend.open(config(6, "frontier", "starpilot"))
    envs = [make(ID, run=run, steps_per_round=50)]
    play(envs, 50)
    envs.append(make(ID, run=run))
    play(envs, 100)
    assert (run.round, [env.worker.number for env in envs]) == (3, [0, 1])


def test_environments_that_share_a_run_need_the_same_steps_per_round(backend):
    run = backend.open(config(6, "frontier", "starpilot"))
    first = make(ID, run=run, steps_per_round=50)
    with pytest.raises(seedsched.ConfigError, match="share its steps_per_round, 50"):
        make(ID, run=run, steps_per_round=60)
    first.close()


def test_environments_that_share_a_run_resume_exactly():
    def vector():
        return [made(strategy="frontier", steps_per_round=100) for _ in range(3)]

    whole = vector()
    play(whole, 230)
    saved = pickle.dumps([env.state_dict() for env in whole])
    resumed = vector()
    for env, state in reversed([*zip(resumed, pickle.loads(saved), strict=True)]):
        env.load_state_dict(state)
    np.testing.assert_equal(play(resumed, 300), play(whole, 300))
    assert resumed[0].run.snapshot() == whole[0].run.snapshot()


def test_environments_that_share_a_run_save_one_snapshot_until_it_changes():
    envs = [made(strategy="frontier", steps_per_round=100) for _ in range(3)]
    play(envs, 30)
    first, *others = (env.state_dict()["run"]["snapshot"] for env in envs)
    assert all(other is first for other in others), "so that a pickle holds it once"
    play(envs, 100)
    assert envs[0].state_dict()["run"]["snapshot"] != first


class AsGymnasium(gymnasium.Env):
    def __init__(self, **options):
        env = make(ID, apply_api_compatibility=True, **options)
        self.observation_space = env.observation_space
        self.action_space = env.action_space
        self.reset = env.reset
        self.step = env.step
        self.close = env.close


@pytest.mark.filterwarnings("ignore:.*ERROR")
def test_subprocesses_need_a_daemons_run(client):
    run = client.open_run("made", config(6, "frontier", "starpilot"))
    builders = [
        functools.partial(AsGymnasium, run=run, worker=worker, steps_per_round=100)
        for worker in range(2)
    ]
    envs = gymnasium.vector.AsyncVectorEnv(builders, context="spawn")
    envs.reset()
    for _ in range(250):
        envs.step([4, 4])
    envs.close()
    assert (run.round, len(run.status().workers)) == (2, 2)
    client.delete_run("made")


def test_a_curriculum_of_its_own_is_refused_in_a_subprocess(monkeypatch):
    monkeypatch.setattr("multiprocessing.process.BaseProcess.daemon", True)
    with pytest.raises(seedsched.ConfigError, match=r"seedsched\.serve"):
        made(strategy="frontier")
    assert made().run.config.budget == 6


@pytest.mark.parametrize(
    ("id", "options", "message"),
    [
        ("CartPole-v1", {}, "LevelEnv"),
        ("procgen-starpilt-v0", {}, "starpilot"),
        (ID, {"render_mode": "human"}, "no window"),
        (ID, {"strategy": "frontier"}, "num_levels"),
    ],
)
def test_mistakes_are_named(id, options, message):
    with pytest.raises(seedsched.ConfigError, match=message):
        make(id, **options)
