"""Held-out return is of levels never trained on, each counted once, in training's environment."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
from support import cartpole, config, play, refused, write_yaml

import seedsched
from seedsched import compat
from seedsched.core.environment import EnvironmentSpec
from seedsched.core.levels import HELD_OUT_START
from seedsched.envs import LevelVectorEnv, ProcgenEnv
from seedsched.envs.engines.libenv import ProcgenOptions


class Pays(gym.Env):
    """One step, which pays `pay` or else the level's seed."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, pay=None):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        self.seed = seed
        return np.zeros(1, np.float32), {}

    def step(self, action):
        reward = self.seed if self.pay is None else np.sum(self.pay)
        return np.zeros(1, np.float32), float(reward), True, False, {}


gym.register("Pays-v0", Pays)
gym.register("Easy-v0", Pays, kwargs={"pay": 10})
gym.register("Hard-v0", Pays, kwargs={"pay": 0})
PAYS = config(4, "uniform", "Pays-v0", None)
DO_NOTHING, RIGHT, JUMP_RIGHT = 4, 7, 8  # actions of Procgen


def still(observations):
    return np.zeros(len(observations), int)


def evaluate(config, episodes=4, **options):
    return seedsched.evaluate(still, episodes, config=config, **options)


def evaluate_stock(config, episodes=4, **options):
    return evaluate(config, episodes, env_config={}, **options)


def doubled(env):
    return gym.wrappers.TransformReward(env, lambda reward: 2 * reward)


@pytest.mark.parametrize(
    ("built_with", "mean"),
    [
        ({"pay": 3}, 3),
        ({"pay": (1, 2)}, 3),
        ({"make_env": lambda level: Pays(7)}, 7),
        ({"pay": 3, "wrap": doubled}, 6),
    ],
)
def test_a_function_plays_the_environment_of_training(backend, built_with, mean):
    run = backend.open(PAYS)
    taken_early = run.config
    LevelVectorEnv(run.worker(0), **built_with)
    assert evaluate(run.config).mean == evaluate(taken_early).train_mean == mean


def test_the_drop_in_logs_an_evaluation_that_was_played_with_its_options(tmp_path):
    venv = compat.ProcgenEnv(1, "starpilot", num_levels=2, use_backgrounds=False, out=tmp_path)
    black_shares = []

    def policy(frames):
        black_shares.append((frames.sum(-1) == 0).mean())
        return np.full(len(frames), DO_NOTHING)

    venv.log.evaluation(seedsched.evaluate(policy, 1, config=venv.run.config, gap=False))
    assert black_shares[0] > 0.9
    venv.close()


def test_options_that_are_given_change_only_themselves():
    run = seedsched.Scheduler(PAYS)
    LevelVectorEnv(run.worker(0), pay=3, wrap=doubled)
    assert evaluate(run.config, env_config={"pay": 5}).mean == 10


@pytest.fixture(params=["snapshot", "pickle"])
def config_elsewhere(request, backend):
    """Builds a run's environment, and returns the run's config as another process would get it."""

    def reopened(**built_with):
        run = backend.open(PAYS)
        LevelVectorEnv(run.worker(0), **built_with)
        if request.param == "pickle":
            return pickle.loads(pickle.dumps(run.config))
        return backend.restore(run.snapshot()).config

    return reopened


def test_another_process_knows_the_plain_options(config_elsewhere):
    assert evaluate(config_elsewhere(pay=3)).mean == 3


def test_another_process_asks_for_an_option_that_could_not_be_stored(config_elsewhere):
    with pytest.raises(seedsched.InvalidArgumentError, match="pass the option 'pay'"):
        evaluate(config_elsewhere(pay=(1, 2)))


def test_another_process_asks_for_the_users_code(config_elsewhere):
    user_code = {"make_env": lambda level: Pays(7), "wrap": doubled}
    reopened = config_elsewhere(**user_code)
    with pytest.raises(seedsched.InvalidArgumentError, match="pass make_env= and wrap="):
        evaluate(reopened)
    assert evaluate(reopened, make_env=lambda level: Pays(7), wrap=doubled).mean == 14


def test_a_daemon_remembers_the_environment_after_a_kill(tmp_path):
    with seedsched.serve(state_dir=tmp_path) as daemon:
        LevelVectorEnv(seedsched.Client(daemon.address).open_run("r", PAYS).worker(0), pay=3)
        daemon.process.kill()
    with seedsched.serve(state_dir=tmp_path) as daemon:
        assert evaluate(seedsched.Client(daemon.address).open_run("r").config).mean == 3


def test_environments_that_differ_leave_the_choice_to_the_user():
    run = seedsched.Scheduler(PAYS)
    LevelVectorEnv(run.worker(0), pay=0)
    LevelVectorEnv(run.worker(1), pay=1)
    with pytest.raises(seedsched.InvalidArgumentError, match="pay=0; pay=1"):
        evaluate(run.config)
    assert evaluate(run.config, env_config={"pay": 1}).mean == 1


def test_procgens_defaults_and_its_speed_make_no_other_environment():
    defaults = ProcgenOptions(num_threads=3, cache_bytes=0).model_dump()
    assert EnvironmentSpec.of(config().level_set(), defaults) == EnvironmentSpec()


def test_the_log_refuses_an_evaluation_in_another_environment(tmp_path):
    run = seedsched.Scheduler(PAYS)
    LevelVectorEnv(run.worker(0), pay=3)
    with (
        seedsched.RunLog(tmp_path, run) as log,
        pytest.raises(seedsched.InvalidArgumentError, match="the run's has pay=3"),
    ):
        log.evaluation(evaluate_stock(PAYS))


def test_the_log_refuses_an_evaluation_with_a_single_training_level(tmp_path):
    run = seedsched.Scheduler(PAYS)
    LevelVectorEnv(run.worker(0), pay=3)
    with (
        seedsched.RunLog(tmp_path, run) as log,
        pytest.raises(seedsched.InvalidArgumentError, match="1 training levels"),
    ):
        log.evaluation(evaluate(run.config, None, levels=range(3, 20)))


def test_a_wrapper_with_running_statistics_is_refused():
    def make_env(level):
        return gym.wrappers.NormalizeReward(gym.make("CartPole-v1"))

    with pytest.raises(seedsched.ConfigError, match="NormalizeReward keeps statistics"):
        LevelVectorEnv(seedsched.Scheduler(cartpole()).worker(0), make_env)


def test_a_level_that_has_left_the_pools_is_not_held_out(backend):
    high = {"env_name": "Pays-v0", "start_level": HELD_OUT_START, "num_levels": 2}
    run = backend.open({"levels": [high], "strategy": "uniform", "budget": 6})
    play(run, [run.worker(0)])
    run.reconfigure({"levels": PAYS.levels})
    result = evaluate_stock(run.config, 2)
    assert result.returns == [HELD_OUT_START + 2, HELD_OUT_START + 3]
    assert result.levels == run.config.held_out(2)


@pytest.mark.ray
def test_a_config_file_cannot_call_training_levels_held_out(tmp_path):
    pool = {"env_name": "CartPole-v1", "num_levels": 20}
    train = {"iterations": 1, "evaluation": {"levels": [pool | {"start_level": 19}]}}
    file = write_yaml(tmp_path / "run.yaml", curriculum={"levels": [pool]}, train=train)
    for command in (["check"], ["train", "--out", "out"], ["compare", "--out", "out"]):
        assert "such as CartPole-v1 19, are or were" in refused(*command, file, cwd=tmp_path)


@pytest.mark.parametrize(
    ("levels", "episodes"),
    [([10, 20, 60, 10], None), ([10, 20, 60], 3), ([10, 20, 60], 4), ([10, 20, 60], 100)],
)
def test_each_listed_level_counts_once(levels, episodes):
    result = evaluate_stock(PAYS, episodes, levels=levels)
    assert result.mean == result.pools["Pays-v0"].mean == pytest.approx(30)


@pytest.mark.parametrize(("easy", "hard", "episodes"), [(10, 190, 100), (32, 32, 100), (3, 1, 7)])
def test_a_policy_that_cannot_overfit_has_no_gap(easy, hard, episodes):
    pools = [
        {"env_name": "Easy-v0", "num_levels": easy},
        {"env_name": "Hard-v0", "num_levels": hard},
    ]
    result = evaluate_stock({"levels": pools}, episodes)
    assert (result.mean, result.gap) == pytest.approx((5, 0))


def test_several_games_are_averaged_on_their_own_scales():
    pools = [
        {"env_name": "Easy-v0", "num_levels": 5, "return_range": (0, 20)},
        {"env_name": "Hard-v0", "num_levels": 5, "return_range": (-1, 0)},
    ]
    result = evaluate_stock({"levels": pools})
    assert result.normalized
    assert result.mean == result.normalized_return == result.train_mean == 0.75
    assert (result.worst_tenth, result.pools["Easy-v0"].mean) == (0.5, 10)


def test_procgens_games_are_normalised_by_the_papers_ranges():
    pools = [{"env_name": name, "num_levels": 1} for name in ("starpilot", "leaper")]
    result = evaluate_stock({"levels": pools}, 2, gap=False)
    starpilot, leaper = result.returns
    # On hard, the published range is 1.5 to 35 for starpilot, and 1.5 to 10 for leaper.
    assert result.mean == pytest.approx(((starpilot - 1.5) / 33.5 + (leaper - 1.5) / 8.5) / 2)


def test_a_config_that_does_not_say_how_the_environment_was_built_is_refused(tmp_path):
    written = {"levels": [{"env_name": "Pays-v0", "num_levels": 4}], "strategy": "uniform"}
    file = write_yaml(tmp_path / "run.yaml", curriculum=written)
    for given in (written, file, PAYS):
        LevelVectorEnv(seedsched.Scheduler(given).worker(0), pay=3)
    own_environments = seedsched.Scheduler(written)
    with seedsched.RunLog(tmp_path / "own", own_environments) as log:
        worker = own_environments.worker(0)
        worker.report(worker.next_level(), 3.0, 1)
        log.advance()
    for given in (written, file, PAYS, own_environments.config, tmp_path / "own"):
        with pytest.raises(seedsched.InvalidArgumentError, match="does not say how"):
            evaluate(given)
        assert evaluate(given, env_config={"pay": 3}).mean == 3


def test_nothing_is_normalised_unless_every_environment_has_a_range():
    pools = [
        {"env_name": "Easy-v0", "num_levels": 2, "return_range": (0, 20)},
        {"env_name": "Hard-v0", "num_levels": 2},
    ]
    run = seedsched.Scheduler({"levels": pools, "strategy": "round_robin"})
    envs = LevelVectorEnv(run.worker(0, 4))
    envs.reset()
    envs.step([0] * 4)
    run.advance()
    result = evaluate(run.config)
    status = run.status()
    assert (result.mean, result.normalized, result.normalized_return) == (5, False, None)
    assert (status.train_return, status.normalized) == (5, False)


@pytest.mark.parametrize("own_function", [False, True])
def test_procgens_return_is_measured_beneath_wrappers(own_function):
    def returns(**options):
        run = seedsched.Scheduler(config(5, "uniform"))
        envs = LevelVectorEnv(run.worker(0, 2), **options)
        rng = np.random.default_rng(0)
        envs.reset()
        rewards = [envs.step(rng.choice([RIGHT, JUMP_RIGHT], 2))[1] for _ in range(150)]
        trained = [episode.episode_return for episode in run.advance(episodes=True).episodes]
        result = seedsched.evaluate(
            lambda _: np.full(16, JUMP_RIGHT), 2, config=run.config, gap=False
        )
        return trained, result.returns, np.max(rewards)

    def make_env(level):
        return doubled(ProcgenEnv())

    in_training, in_evaluation, _ = returns()
    assert 10 in in_training and 10 in in_evaluation
    options = {"make_env": make_env} if own_function else {"wrap": doubled}
    assert returns(**options) == (in_training, in_evaluation, 20)


def trained_for(rewards):
    """A run on which each level has had episodes with these returns."""
    run = seedsched.Scheduler(config(4, "round_robin", "Pays-v0", None))
    worker = run.worker(0)
    for reward in rewards:
        worker.report(worker.next_level(), reward, 1)
    run.advance()
    return run


@pytest.mark.parametrize("pay", [0, 6, 50])
def test_a_return_that_contradicts_the_runs_own_is_warned_of(pay, tmp_path):
    run = trained_for([10] * 40)
    with seedsched.RunLog(tmp_path, run) as log:
        log.advance()
    for given in (run.config, tmp_path):
        with pytest.warns(seedsched.SeedschedWarning, match=f"is {pay}, but .* is 10"):
            evaluate(given, 16, env_config={"pay": pay})


@pytest.mark.parametrize(
    ("rewards", "pay"),
    [([10] * 40, 9), ([10] * 40, 25), ([10] * 12, 60), ([10] * 3, 0), ([0] * 39 + [10], 0)],
    ids=["close", "has learned", "early", "few episodes", "rare reward"],
)
def test_a_return_that_chance_or_learning_explains_gets_no_warning(rewards, pay):
    run = trained_for(rewards)
    assert evaluate(run.config, 16, env_config={"pay": pay}).train_mean == pay


def test_a_renamed_training_task_is_not_held_out():
    tasks = {"tasks": [{"name": "a", "pay": 1}], "held_out_tasks": [{"name": "b", "pay": 1}]}
    with pytest.raises(seedsched.ConfigError, match="very parameters of the training task 'a'"):
        evaluate_stock(seedsched.Config(levels=[{"env_name": "Pays-v0", **tasks}]))
