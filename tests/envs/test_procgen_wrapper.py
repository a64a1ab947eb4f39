"""Our environments against new instances of Procgen, through Procgen's own Python wrapper.

The wrapper installs on Python 3.10 alone: run `make test-3.10`.
"""

import json

import numpy as np
import pytest
from support import FIXTURES, config, reported

import seedsched
from seedsched.core.games import GAMES
from seedsched.envs import ProcgenEnv, ProcgenVectorEnv
from seedsched.envs.engines.libenv import ACTIONS

procgen = pytest.importorskip("procgen")
STAND_STILL = 4  # an action
RECORDED_SEED = 912  # the level of each game in procgen_episodes.json


class Reference:
    """Follows one episode on a new instance."""

    def __init__(self, level, **options):
        self.env = procgen.ProcgenGym3Env(
            1,
            level.env_name,
            distribution_mode=level.distribution_mode,
            start_level=level.start_level,
            num_levels=1,
            num_threads=0,
            **options,
        )
        self.frame = self.env.observe()[1]["rgb"][0]
        self.total = 0.0
        self.length = 0

    def step(self, action):
        self.env.act(np.array([action]))
        rewards, observations, first = self.env.observe()
        if not first[0]:
            self.frame = observations["rgb"][0]
        self.total += float(rewards[0])
        self.length += 1
        return rewards[0], first[0]


def level_in(info, lane):
    keys = ("env_name", "distribution_mode", "start_level")
    name, mode, seed = (info[key][lane] for key in keys)
    return seedsched.Level(name, mode, int(seed))


def follow(run, steps, lanes=3, **options):
    """Play, checking every frame and reward, and return the episodes that should be reported."""
    rng = np.random.default_rng(0)
    expected = {}
    envs = ProcgenVectorEnv(run.worker(0, lanes), **options)
    options.pop("num_threads", None)
    references = []
    info = {}
    for _ in range(2):  # the second reset is sure to restore states over used ones
        for lane, cut in enumerate(references):
            if cut.length:
                outcome = (level_in(info, lane), cut.total, cut.length, False)
                expected.setdefault(info["ticket"][lane], outcome)
        frames, info = envs.reset()
        references = [Reference(level_in(info, lane), **options) for lane in range(lanes)]
        ended = [False] * lanes
        for _ in range(steps):
            for lane in range(lanes):
                assert np.array_equal(frames[lane], references[lane].frame)
            actions = rng.integers(ACTIONS, size=lanes)
            frames, rewards, terminated, truncated, info = envs.step(actions)
            for lane, reference in enumerate(references):
                if ended[lane]:
                    references[lane] = Reference(level_in(info, lane), **options)
                    reward = 0
                    ended[lane] = False
                else:
                    reward, ended[lane] = reference.step(actions[lane])
                assert (rewards[lane], terminated[lane] | truncated[lane]) == (reward, ended[lane])
                if ended[lane]:
                    solved = bool(reference.env.get_info()[0]["prev_level_complete"])
                    outcome = (level_in(info, lane), reference.total, reference.length, solved)
                    expected[info["ticket"][lane]] = outcome
    envs.close()
    return expected


def recording(game):
    """What test_procgen.py expects on the Pythons that have no wrapper."""
    reference = Reference(seedsched.Level(game, "hard", RECORDED_SEED))
    seen = [reference.frame]
    for action in np.random.RandomState(0).randint(ACTIONS, size=300):
        reward, ended = reference.step(action)
        seen += [reference.frame, float(reward)]
        if ended:
            break
    return seedsched.fingerprint(seen)


def test_the_recorded_episodes_are_the_wrappers():
    recorded = json.loads((FIXTURES / "procgen_episodes.json").read_text())
    assert {game: recording(game) for game in GAMES} == recorded


@pytest.mark.parametrize("game", GAMES)
def test_every_game_and_mode_plays_frame_for_frame_like_a_new_instance(game):
    modes = ("easy", "hard", *GAMES[game].extra_modes)
    pools = [{"env_name": game, "distribution_mode": mode, "seeds": [3, 912]} for mode in modes]
    run = seedsched.Scheduler({"levels": pools, "strategy": "uniform"})
    assert follow(run, 200, lanes=6, num_threads=2) == reported(run)


def test_one_run_mixes_games(backend):
    pools = [{"env_name": game, "num_levels": 2} for game in ("starpilot", "fruitbot", "bossfight")]
    run = backend.open({"levels": pools, "strategy": "uniform"})
    expected = follow(run, 300)
    assert len({level.env_name for level, *_ in expected.values()}) == 3
    assert expected == reported(run)


@pytest.mark.parametrize(
    "options",
    [
        {"use_backgrounds": False, "restrict_themes": True},
        {"use_monochrome_assets": True, "center_agent": False, "paint_vel_info": True},
        {"use_generated_assets": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_rendering_options_reach_procgen(options):
    run = seedsched.Scheduler(config(2, "uniform", "ninja", "hard"))
    assert follow(run, 100, **options) == reported(run)


def test_without_a_worker_it_plays_the_chosen_level():
    env = ProcgenEnv(env_name="coinrun", distribution_mode="easy")
    frame, info = env.reset(options={"start_level": 17})
    assert np.array_equal(frame, Reference(seedsched.Level("coinrun", "easy", 17)).frame)
    assert info["start_level"] == env.step(0)[4]["start_level"] == 17

    envs = ProcgenVectorEnv(num_envs=2, env_name="coinrun", distribution_mode="easy")
    frames, _ = envs.reset(options={"start_level": [5, 17]})
    assert np.array_equal(frames[1], frame)


def test_same_step_autoreset_starts_the_next_level_at_once():
    run = seedsched.Scheduler(config(5, "uniform", "starpilot"))
    envs = ProcgenVectorEnv(run.worker(0, 2), autoreset_mode="same_step")
    before, first = envs.reset()
    while True:
        frames, _, terminated, _, info = envs.step([STAND_STILL] * 2)
        if terminated[0]:
            break
        before = frames
    assert np.array_equal(info["final_obs"][0], before[0])
    assert info["final_info"]["ticket"][0] == first["ticket"][0] != info["ticket"][0]
    assert np.array_equal(frames[0], Reference(level_in(info, 0)).frame)


def test_the_old_gym_api_matches_gym_make():
    import gym

    from seedsched.envs.legacy import GymProcgenEnv

    run = seedsched.Scheduler(config(1, "uniform", "starpilot"))
    ours = gym.Wrapper(GymProcgenEnv(run.worker(0)))
    theirs = procgen.gym_registration.make_env(
        env_name="starpilot", distribution_mode="easy", num_levels=1
    )
    first = ours.reset()
    assert np.array_equal(first, theirs.reset())
    assert ours.observation_space == theirs.observation_space
    done = False
    while not done:
        frame, reward, done, info = ours.step(STAND_STILL)
        expected = theirs.step(STAND_STILL)
        # Procgen's own reset is not quite a new instance of the level; ours is.
        assert np.array_equal(frame, first if done else expected[0])
        assert (reward, done) == expected[1:3]
        assert {key: info[key] for key in expected[3]} == expected[3]
    assert np.array_equal(ours.reset(), frame)
    assert len(reported(run)) == 1
