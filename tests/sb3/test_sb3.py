import functools
import pickle
import zipfile

import cloudpickle
import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common import logger, vec_env
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from support import cartpole, config, unrepeatable

import seedsched
from seedsched import sb3
from seedsched.envs import LevelEnv, ProcgenEnv
from seedsched.scoring.scores import SCORES

SMALL = {"n_steps": 32, "device": "cpu", "policy_kwargs": {"net_arch": [8]}}
ROLLOUT = 64  # environment steps: 32 on each of two lanes


def in_a_dict(env):
    space = gym.spaces.Dict({"state": env.observation_space})
    return gym.wrappers.TransformObservation(env, lambda state: {"state": state}, space)


def build(run, algorithm=PPO, wrap=None, seed=0):
    envs = sb3.LevelVecEnv(run.worker(0, 2), wrap=wrap, max_episode_steps=25)
    envs = vec_env.VecNormalize(vec_env.VecFrameStack(vec_env.VecMonitor(envs), 2))
    return algorithm("MultiInputPolicy" if wrap else "MlpPolicy", envs, seed=seed, **SMALL)


def final_state(model, run):
    """Return what must be equal after an exact resume."""
    scale = model.get_vec_normalize_env().ret_rms.var
    return seedsched.fingerprint(model.policy), run.snapshot(), scale, model.num_timesteps


def test_the_vec_env_plays_what_stable_baselines_own_would():
    def new_worker():
        return seedsched.Scheduler(config(5, game="starpilot")).worker(0, 2)

    batched = sb3.ProcgenVecEnv(new_worker())
    worker = new_worker()
    dummy = vec_env.DummyVecEnv([functools.partial(ProcgenEnv, worker, lane) for lane in range(2)])
    np.testing.assert_equal(batched.reset(), dummy.reset())
    ends = 0
    for actions in np.random.default_rng(0).integers(15, size=(200, 2)):
        result = batched.step(actions)
        np.testing.assert_equal(result, dummy.step(actions))
        _, _, dones, _ = result
        ends += dones.sum()
    assert ends > 1


@pytest.mark.parametrize(("algorithm", "wrap"), [(PPO, None), (A2C, in_a_dict)], ids=["ppo", "a2c"])
def test_training_resumes_exactly(backend, tmp_path, algorithm, wrap):
    total = 7 * ROLLOUT
    saved_at = 3 * ROLLOUT
    crash_at = 300  # within the fifth rollout

    class Crashing(sb3.CurriculumCallback):
        def _on_step(self):
            return super()._on_step() and self.num_timesteps < crash_at

    run = seedsched.Scheduler(cartpole(5))
    whole = build(run, algorithm, wrap)
    expected = final_state(whole.learn(total, sb3.CurriculumCallback(run)), run)
    path = tmp_path / "model.zip"
    run = backend.open(cartpole(5))
    first = build(run, algorithm, wrap)
    first.learn(total, Crashing(run, checkpoint=path, checkpoint_every=3))
    with pytest.raises(seedsched.InexactError, match="middle of a rollout"):
        sb3.save(first, path)

    assert algorithm.load(path).num_timesteps == saved_at
    run = backend.open(cartpole(5))
    resumed = build(run, algorithm, wrap, seed=7)
    sb3.load(resumed, path)
    resumed.learn(total - saved_at, sb3.CurriculumCallback(run), reset_num_timesteps=False)

    assert final_state(resumed, run) == expected


def test_half_an_update_is_not_saved(tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    run = seedsched.Scheduler(cartpole())
    model = build(run)
    model.policy.optimizer.register_step_post_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.learn(ROLLOUT, sb3.CurriculumCallback(run))
    with pytest.raises(seedsched.InexactError, match="half way through an update"):
        sb3.save(model, tmp_path / "model.zip")
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize(
    ("wrap", "gamma", "cause"), [(unrepeatable, 0.99, "led elsewhere"), (None, 0.9, "gamma")]
)
@pytest.mark.filterwarnings("ignore:.*two different ways")
def test_an_inexact_load_changes_nothing_unless_it_is_allowed(tmp_path, wrap, gamma, cause):
    def start(gamma):
        run = seedsched.Scheduler(cartpole(5, "frontier"))
        envs = vec_env.VecNormalize(sb3.LevelVecEnv(run.worker(0, 2), wrap=wrap))
        return PPO("MlpPolicy", envs, gamma=gamma, **SMALL), run

    model, run = start(0.99)
    sb3.save(model.learn(ROLLOUT, sb3.CurriculumCallback(run)), tmp_path / "model.zip")
    weights = seedsched.fingerprint(model.policy)
    model, run = start(gamma)
    before = final_state(model, run)
    with pytest.raises(seedsched.SeedschedError, match=f'{cause}.*inexact="allow"'):
        sb3.load(model, tmp_path / "model.zip")
    assert final_state(model, run) == before

    with pytest.warns(seedsched.SeedschedWarning, match=cause):
        sb3.load(model, tmp_path / "model.zip", inexact="allow")
    assert seedsched.fingerprint(model.policy) == weights
    model.learn(ROLLOUT, sb3.CurriculumCallback(run), reset_num_timesteps=False)
    assert (run.round, model.num_timesteps) == (2, 2 * ROLLOUT)


def test_a_file_from_stable_baselines_own_save_is_refused(tmp_path):
    model = build(seedsched.Scheduler(cartpole()))
    model.save(tmp_path / "plain.zip")
    with pytest.raises(seedsched.SnapshotError, match=r"not from seedsched\.sb3\.save"):
        sb3.load(model, tmp_path / "plain.zip")


def test_a_file_saved_with_other_wrappers_is_refused(tmp_path):
    run = seedsched.Scheduler(cartpole())
    sb3.save(build(run).learn(ROLLOUT, sb3.CurriculumCallback(run)), tmp_path / "ours.zip")
    bare = PPO("MlpPolicy", sb3.LevelVecEnv(seedsched.Scheduler(cartpole()).worker(0, 2)), **SMALL)
    with pytest.raises(seedsched.SnapshotError, match="VecNormalize"):
        sb3.load(bare, tmp_path / "ours.zip")


@pytest.mark.parametrize("score", SCORES)
def test_dict_observations_work_with_every_score(score):
    run = seedsched.Scheduler(cartpole(3, {"name": "plr", "score": score}))
    build(run, A2C, in_a_dict).learn(2 * ROLLOUT, sb3.CurriculumCallback(run))
    assert all(row.scored for row in run.levels())


def test_no_saved_file_holds_the_token_and_training_goes_on(tmp_path):
    token = "a-token-that-must-stay-secret"
    with seedsched.serve(token=token) as daemon:
        run = seedsched.Client(daemon.address, token=token).open_run("secret", cartpole())
        model = build(run)
        callback = sb3.CurriculumCallback(run)
        pickled_callback = pickle.dumps(callback)
        model.learn(ROLLOUT, callback)
        normalizer = model.get_vec_normalize_env()
        normalizer.save(tmp_path / "normalizer.pkl")
        sb3.save(model, tmp_path / "model.zip")
        with zipfile.ZipFile(tmp_path / "model.zip") as files:
            saved = [files.read(name) for name in files.namelist()]
        scorer = seedsched.RolloutScorer(run, gamma=0.9, gae_lambda=0.9)
        saved += [pickled_callback, *map(cloudpickle.dumps, (scorer, normalizer.unwrapped))]
        assert not any(token.encode() in blob for blob in saved)
        assert b"seedsched" not in (tmp_path / "normalizer.pkl").read_bytes()

        earlier = run.status().episodes
        model.set_env(vec_env.VecNormalize.load(tmp_path / "normalizer.pkl", normalizer.venv))
        model.learn(ROLLOUT, callback)
        assert run.round == 2
        assert all(row.scored for row in run.levels() if row.episodes)
        assert run.status().episodes > earlier


def test_a_subproc_vec_env_plays_a_daemons_run(client):
    run = client.open_run("subprocesses", cartpole())
    worker = run.worker(0, 2)
    envs = vec_env.SubprocVecEnv([functools.partial(LevelEnv, worker, lane=n) for n in range(2)])
    PPO("MlpPolicy", envs, **SMALL).learn(2 * ROLLOUT, sb3.CurriculumCallback(run))
    envs.close()
    assert run.round == 2
    assert any(row.scored for row in run.levels())
    client.delete_run("subprocesses")


def test_an_off_policy_model_ends_rounds_by_steps():
    run = seedsched.Scheduler(cartpole(5, "frontier"))
    model = DQN("MlpPolicy", sb3.LevelVecEnv(run.worker(0, 2)), buffer_size=500, device="cpu")
    model.learn(256, sb3.CurriculumCallback(run, advance_every=64))
    assert run.round == 4


@pytest.mark.parametrize(("count", "lanes"), [(6, 2), (10, 4), (3, 4)])
def test_evaluate_policy_plays_each_held_out_level_once_each_time(count, lanes):
    model = PPO("MlpPolicy", "CartPole-v1", seed=0, **SMALL)
    held_out = cartpole().held_out(count)
    seen = []
    envs = vec_env.VecMonitor(sb3.LevelVecEnv(levels=held_out, num_envs=lanes))

    def note(variables, _):
        if variables["done"]:
            seen.append(variables["info"]["start_level"])

    for _ in range(2):
        evaluate_policy(model, envs, n_eval_episodes=count, callback=note)
    expected = [level.start_level for level in held_out]
    assert sorted(seen[:count]) == sorted(seen[count:]) == expected


def test_the_callback_logs_the_training_return(tmp_path):
    run = seedsched.Scheduler(cartpole(5, "frontier"))
    model = build(run)
    model.set_logger(logger.configure(str(tmp_path), ["csv"]))
    model.learn(2 * ROLLOUT, sb3.CurriculumCallback(run)).logger.close()
    logged = pd.read_csv(tmp_path / "progress.csv")["curriculum/train_return"]
    assert logged.iloc[-1] == pytest.approx(run.status().train_return)


@pytest.mark.parametrize("single", [False, True])
def test_a_resume_beside_a_sampling_eval_callback_is_exact(tmp_path, single):
    def start():
        run = seedsched.Scheduler(cartpole())
        envs = vec_env.VecMonitor(sb3.LevelVecEnv(run.worker(0, 2)))
        levels = run.config.held_out(5)
        test = Monitor(LevelEnv(levels=levels)) if single else sb3.LevelVecEnv(levels=levels)
        options = {"deterministic": False, "log_path": tmp_path, "verbose": 0, "warn": False}
        scoring = EvalCallback(test, eval_freq=40, n_eval_episodes=4, **options)
        return PPO("MlpPolicy", envs, seed=0, **SMALL), [sb3.CurriculumCallback(run), scoring]

    whole, (callback, expected) = start()
    whole.learn(6 * ROLLOUT, [callback, expected])
    first, callbacks = start()
    sb3.save(first.learn(3 * ROLLOUT, callbacks), tmp_path / "model.zip")
    resumed, (callback, scoring) = start()
    sb3.load(resumed, tmp_path / "model.zip")
    resumed.learn(3 * ROLLOUT, [callback, scoring], reset_num_timesteps=False)

    assert seedsched.fingerprint(resumed.policy) == seedsched.fingerprint(whole.policy)
    assert scoring.evaluations_timesteps == expected.evaluations_timesteps == [80, 160, 240, 320]
    if not single:  # no checkpoint holds a single environment's position in its list of levels
        assert scoring.evaluations_results == expected.evaluations_results
        assert scoring.best_mean_reward == expected.best_mean_reward


def test_the_scores_are_the_models_own_advantages():
    class Noting(sb3.CurriculumCallback):
        def _on_rollout_end(self):
            for (tickets, _, _), row in zip(
                self._steps, self.model.rollout_buffer.advantages, strict=True
            ):
                for ticket, advantage in zip(tickets, row, strict=True):
                    advantages.setdefault(ticket, []).append(abs(advantage))
            super()._on_rollout_end()

    class Recording(seedsched.Scheduler):
        def advance(self):
            episodes.extend(super().advance(episodes=True).episodes)

    advantages = {}  # by ticket
    episodes = []
    run = Recording(cartpole())
    worker = run.worker(0, 2)
    envs = vec_env.DummyVecEnv(
        [lambda lane=lane: LevelEnv(worker, lane=lane, max_episode_steps=20) for lane in range(2)]
    )
    PPO("MlpPolicy", envs, n_steps=32, n_epochs=1, seed=0, device="cpu").learn(256, Noting(run))
    assert len(episodes) > 8
    assert [episode.score for episode in episodes] == pytest.approx(
        [np.mean(advantages[episode.ticket]) for episode in episodes], rel=1e-4
    )


@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_the_folder_gets_the_models_hyperparameters_and_seed(tmp_path, algorithm):
    run = seedsched.Scheduler(cartpole(strategy="frontier"))
    more = {"n_steps": 64} if algorithm is PPO else {}
    model = algorithm("MlpPolicy", sb3.LevelVecEnv(run.worker(0)), 0.01, seed=7, **more)
    with seedsched.RunLog(tmp_path, run) as log:
        model.learn(64, sb3.CurriculumCallback(run, 32, log=log))
    [logged] = seedsched.load_study(tmp_path).all_runs
    assert (logged.settings["learning_rate"], logged.seeds[1], logged.steps) == (0.01, 7, 64)
    assert logged.settings["algorithm"] == algorithm.__name__
