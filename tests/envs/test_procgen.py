"""Our environments against new instances of Procgen, through Procgen's own Python wrapper."""

import pickle

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from support import config

import seedsched
from seedsched.core.games import GAMES
from seedsched.envs import ProcgenEnv, ProcgenVectorEnv, procgen_library

procgen = pytest.importorskip("procgen")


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
        self.frame, self.total, self.length = self.env.observe()[1]["rgb"][0], 0.0, 0

    def step(self, action):
        self.env.act(np.array([action]))
        rewards, observations, first = self.env.observe()
        if not first[0]:
            self.frame = observations["rgb"][0]
        self.total, self.length = self.total + float(rewards[0]), self.length + 1
        return rewards[0], first[0]


def level_in(info, lane):
    keys = ("env_name", "distribution_mode", "start_level")
    name, mode, seed = (info[key][lane] for key in keys)
    return seedsched.Level(name, mode, int(seed))


def follow(run, steps, lanes=3, **options):
    """Play, checking every frame and reward, and return the episodes that should be reported."""
    rng, expected = np.random.default_rng(0), {}
    envs = ProcgenVectorEnv(run.worker(0, lanes), **options)
    options.pop("num_threads", None)
    for _ in range(2):  # the second reset is sure to restore states over used ones
        frames, info = envs.reset()
        references = [Reference(level_in(info, lane), **options) for lane in range(lanes)]
        ended = [False] * lanes
        for _ in range(steps):
            for lane in range(lanes):
                assert np.array_equal(frames[lane], references[lane].frame)
            actions = rng.integers(15, size=lanes)
            frames, rewards, terminated, truncated, info = envs.step(actions)
            for lane, reference in enumerate(references):
                if ended[lane]:
                    references[lane] = Reference(level_in(info, lane), **options)
                    reward, ended[lane] = 0, False
                else:
                    reward, ended[lane] = reference.step(actions[lane])
                assert (rewards[lane], terminated[lane] | truncated[lane]) == (reward, ended[lane])
                if ended[lane]:
                    solved = bool(reference.env.get_info()[0]["prev_level_complete"])
                    outcome = (level_in(info, lane), reference.total, reference.length, solved)
                    expected[info["ticket"][lane]] = outcome
    envs.close()
    return expected


def reported(run):
    episodes = run.advance(episodes=True).episodes
    return {e.ticket: (e.level, e.episode_return, e.length, e.success) for e in episodes}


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


def test_a_level_is_rebuilt_once_and_the_cache_is_bounded():
    def rebuilds(cache_bytes):
        env = ProcgenEnv(env_name="maze", cache_bytes=cache_bytes)
        for seed in [0, 1, 2] * 3:
            env.reset(options={"start_level": seed})
        assert env._lanes.engine.fresh.size <= cache_bytes
        return env._lanes.engine.fresh.rebuilds

    assert (rebuilds(1_000_000), rebuilds(20_000)) == (3, 9)


def test_without_a_worker_it_plays_the_chosen_level():
    env = ProcgenEnv(env_name="coinrun", distribution_mode="easy")
    frame, info = env.reset(options={"start_level": 17})
    assert np.array_equal(frame, Reference(seedsched.Level("coinrun", "easy", 17)).frame)
    assert info["start_level"] == env.step(0)[4]["start_level"] == 17

    envs = ProcgenVectorEnv(num_envs=2, env_name="coinrun", distribution_mode="easy")
    frames, _ = envs.reset(options={"start_level": [5, 17]})
    assert np.array_equal(frames[1], frame)


@pytest.mark.parametrize("terminate", [False, True])
def test_the_step_limit_truncates_and_repeats_the_last_frame(terminate):
    env = ProcgenEnv(env_name="maze", terminate_on_time_limit=terminate)
    env.reset(options={"start_level": 1})
    steps = [env.step(4) for _ in range(500)]
    assert steps[-1][2:4] == (terminate, not terminate)
    assert np.array_equal(steps[-1][0], steps[-2][0])
    with pytest.raises(seedsched.SeedschedError, match="reset"):
        env.step(4)


@pytest.mark.parametrize("with_worker", [False, True])
def test_gymnasiums_checker_passes(with_worker):
    worker = seedsched.Scheduler(config()).worker(0) if with_worker else None
    check_env(ProcgenEnv(worker, render_mode="rgb_array"), skip_render_check=not with_worker)


def test_a_reset_seed_selects_nothing_and_an_early_reset_reports_nothing():
    runs = [seedsched.Scheduler(config()) for _ in range(2)]
    envs = [ProcgenEnv(run.worker(0)) for run in runs]
    played = [
        [env.reset(seed=seed)[1]["start_level"] for _ in range(4)] for seed, env in enumerate(envs)
    ]
    assert played[0] == played[1]
    assert reported(runs[0]) == {}


@pytest.mark.parametrize("game", GAMES)
def test_a_state_taken_mid_episode_continues_the_same_elsewhere(game):
    run = seedsched.Scheduler(config(5, "uniform", game, "hard"))
    envs, actions = (
        ProcgenVectorEnv(run.worker(0, 4)),
        np.random.default_rng(0).integers(15, size=(200, 4)),
    )
    envs.reset()
    for step in actions[:80]:
        envs.step(step)
    state = pickle.loads(pickle.dumps(envs.state_dict()))
    copy = seedsched.Scheduler.restore(run.snapshot())
    twins = ProcgenVectorEnv(copy.worker(0, 4))
    twins.load_state_dict(state)
    for step in actions[80:]:
        assert seedsched.fingerprint(twins.step(step)) == seedsched.fingerprint(envs.step(step))
    assert reported(copy) == reported(run)


def test_a_damaged_or_foreign_state_never_reaches_procgen():
    env, other = ProcgenEnv(env_name="maze"), ProcgenEnv(env_name="miner")
    env.reset()
    other.reset()
    cut, foreign = env.state_dict(), env.state_dict()
    cut["slots"][0]["engine"]["state"] = cut["slots"][0]["engine"]["state"][:100]
    foreign["slots"][0]["engine"] = other.state_dict()["slots"][0]["engine"]
    for state in (cut, foreign, {}, env.state_dict() | {"version": 2}):
        with pytest.raises(seedsched.SnapshotError):
            env.load_state_dict(state)
    assert env.step(0)[4]["env_name"] == "maze"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: ProcgenEnv(env_name="coinrn"), "did you mean 'coinrun'"),
        (lambda w: ProcgenEnv(env_name="coinrun", distribution_mode="memory"), "no 'memory' mode"),
        (lambda w: ProcgenEnv(distribution_mode="exploration"), "leaves the budget"),
        (lambda w: ProcgenEnv().reset(options={"start_level": -1}), "start_level"),
        (lambda w: ProcgenEnv().reset(options={"start_level": 2**31}), "start_level"),
        (lambda w: ProcgenEnv(w, use_sequential_levels=True), "leaves the budget"),
        (lambda w: ProcgenEnv(w, num_levels=0), "budget"),
        (lambda w: ProcgenEnv(w, use_background=False), "did you mean 'use_backgrounds'"),
        (lambda w: ProcgenEnv(w).reset(options={"start_level": 999}), "budget"),
        (lambda w: ProcgenVectorEnv(w, num_threads=-1), "num_threads"),
        (lambda w: [env := ProcgenEnv(w), env.reset(), env.step(-1)], "action"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(seedsched.SeedschedError, match=message):
        call(seedsched.Scheduler(config()).worker(0))


def test_a_library_that_cannot_load_names_the_system_package(tmp_path, monkeypatch):
    monkeypatch.setattr(procgen_library, "package_folder", lambda: tmp_path)
    with pytest.raises(seedsched.MissingDependencyError, match=r"libglib2\.0-0"):
        procgen_library.load.__wrapped__()


def test_same_step_autoreset_starts_the_next_level_at_once():
    run = seedsched.Scheduler(config(5, "uniform", "starpilot"))
    envs = ProcgenVectorEnv(run.worker(0, 2), autoreset_mode="same_step")
    before, first = envs.reset()
    while not (step := envs.step([4, 4]))[2][0]:
        before = step[0]
    frames, *_, info = step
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
        (frame, reward, done, info), expected = ours.step(4), theirs.step(4)
        # Procgen's own reset is not quite a new instance of the level; ours is.
        assert np.array_equal(frame, first if done else expected[0])
        assert (reward, done) == expected[1:3]
        assert {key: info[key] for key in expected[3]} == expected[3]
    assert np.array_equal(ours.reset(), frame)
    assert len(reported(run)) == 1
