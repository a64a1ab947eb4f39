"""Environments as other libraries use them: in their checkers, and in their evaluators."""

import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st
from support import cartpole, config

import seedsched
from seedsched.core.levels import HELD_OUT_START
from seedsched.envs import LevelEnv, LevelVectorEnv, ProcgenEnv, ProcgenVectorEnv

ENVIRONMENTS = {
    "worker": lambda **options: ProcgenEnv(seedsched.Scheduler(config()).worker(0), **options),
    "gymnasium_id": lambda **options: LevelEnv(seedsched.Scheduler(cartpole()).worker(0)),
    "one_level": lambda **options: ProcgenEnv(env_name="maze", start_level=3, **options),
    "in_turn": lambda **options: ProcgenEnv(levels=config().held_out(5), **options),
    "seeds_in_turn": lambda **options: LevelEnv(env_name="Acrobot-v1", levels=range(5)),
    "no_level": lambda **options: ProcgenEnv(**options),
}


@pytest.mark.filterwarnings("ignore:this environment has no worker")
@pytest.mark.parametrize("kind", ENVIRONMENTS)
@pytest.mark.parametrize("render_mode", [None, "rgb_array"])
def test_the_checkers_pass_with_every_check_on(kind, render_mode):
    check_env(ENVIRONMENTS[kind](render_mode=render_mode), skip_render_check=False)
    sb3 = pytest.importorskip("stable_baselines3.common.env_checker")
    sb3.check_env(ENVIRONMENTS[kind](render_mode=render_mode), skip_render_check=False)


def test_where_nobody_chose_a_level_it_plays_held_out_ones():
    env = ProcgenEnv(env_name="heist")
    played = {env.reset()[1]["start_level"] for _ in range(20)}
    assert len(played) == 20
    assert min(played) == HELD_OUT_START == 1_000_000_000


def test_a_loaded_environment_goes_on_to_the_same_next_level():
    env, resumed = ProcgenEnv(env_name="heist"), ProcgenEnv(env_name="heist")
    env.reset()
    for options in (None, {"start_level": 17}):
        env.reset(options=options)
        resumed.load_state_dict(env.state_dict())
        resumed.reset()  # the first after a load restarts nothing
        assert resumed.reset()[1] == env.reset()[1]
    assert env.reset()[1]["start_level"] == 17


def test_a_chosen_level_is_played_again_and_again():
    chosen = ProcgenEnv(env_name="heist", start_level=0)
    assert [chosen.reset()[1]["start_level"] for _ in range(4)] == [0] * 4


def test_listed_levels_are_played_in_turn():
    env = ProcgenEnv(env_name="maze", levels=[5, 9, 2])
    assert [env.reset()[1]["start_level"] for _ in range(5)] == [5, 9, 2, 5, 9]


def test_a_seed_says_where_the_listed_levels_start():
    env = ProcgenEnv(env_name="maze", levels=[5, 9, 2])
    env.reset()
    played = [env.reset(seed=seed)[1]["start_level"] for seed in (0, None, 1, 2)]
    assert played == [5, 9, 9, 2]


def test_the_lanes_of_a_vector_share_the_listed_levels():
    envs = ProcgenVectorEnv(env_name="maze", levels=range(10, 16), num_envs=2)
    played = [envs.reset()[1]["start_level"].tolist() for _ in range(4)]
    assert played == [[10, 11], [12, 13], [14, 15], [10, 11]]


@given(st.integers(0, 2**32), st.integers(1, 2**20))
def test_a_seed_chooses_only_among_held_out_levels(seed, apart):
    envs = LevelVectorEnv(env_name="CartPole-v1", num_envs=4)

    def played(seed):
        firsts = envs.reset(seed=seed)[1]["start_level"]
        return {*firsts, *envs.reset()[1]["start_level"]}

    first, second = played(seed), played(seed + apart)
    assert first == played(seed)
    assert len(first | second) == 16, "two seeds, two resets and four lanes"
    assert min(first | second) >= HELD_OUT_START


@pytest.mark.parametrize(("copies", "episodes"), [(2, 3), (4, 5), (8, 4), (20, 1)])
def test_copies_with_neighbouring_seeds_share_a_list_out(copies, episodes):
    levels = cartpole().held_out(copies * episodes)
    played = []
    for seed in range(copies):
        env = LevelEnv(levels=levels)
        played.append(env.reset(seed=seed)[1]["start_level"])
        played += [env.reset()[1]["start_level"] for _ in range(episodes - 1)]
    assert sorted(played) == [level.start_level for level in levels]


def test_stable_baselines_evaluates_each_held_out_level():
    sb3 = pytest.importorskip("stable_baselines3")
    from stable_baselines3.common.evaluation import evaluate_policy

    levels = cartpole().held_out(6)
    played = set()
    env = LevelEnv(levels=levels)
    evaluate_policy(
        sb3.PPO("MlpPolicy", env, device="cpu"),
        env,
        n_eval_episodes=6,
        callback=lambda scope, _: played.add(scope["info"]["start_level"]),
        warn=False,
    )
    assert played == {level.start_level for level in levels}
