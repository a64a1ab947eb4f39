"""Small RLlib jobs for the tests. Ray's workers import this module by name."""

import contextlib
import json
import os
import random
import subprocess
import sys
import time

import gymnasium as gym
import numpy as np
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.env_to_module import MeanStdFilter
from support import cartpole

import seedsched
from seedsched.rllib import with_curriculum


def ppo(runners=0, lanes=3, batch=120, **training):
    settings = {"train_batch_size_per_learner": batch, "minibatch_size": 40, "num_epochs": 2}
    return (
        PPOConfig()
        .env_runners(
            num_env_runners=runners, num_envs_per_env_runner=lanes, num_cpus_per_env_runner=0
        )
        .training(**(settings | training))
        .rl_module(model_config={"fcnet_hiddens": [32]})
    )


def mean_std_filter(env=None, spaces=None, device=None):
    return MeanStdFilter()


def stack_frames(env):
    return gym.wrappers.FlattenObservation(gym.wrappers.FrameStackObservation(env, 3))


def off_centre(env):
    """Observations that mean little to a network unless they are normalised."""
    space = gym.spaces.Box(-np.inf, np.inf, (4,), np.float32)
    return gym.wrappers.TransformObservation(env, lambda values: values + np.float32(3), space)


def everything(runners=0):
    """A job with every kind of state that a resume could lose."""
    config = ppo(
        runners,
        lr=[[0, 0.01], [1000, 0.001]],
        entropy_coeff=[[0, 0.05], [1000, 0.0]],
        kl_target=0.0005,
    )
    config.rl_module(
        model_config={
            "fcnet_hiddens": [16],
            "use_lstm": True,
            "lstm_cell_size": 8,
            "max_seq_len": 5,
        }
    )
    config.env_runners(env_to_module_connector=mean_std_filter)
    config.evaluation(evaluation_interval=2, evaluation_duration=3)
    return with_curriculum(
        config, cartpole(), wrap=stack_frames, normalize_observations=True, normalize_returns=True
    )


class Dawdle(RLlibCallback):
    """Delays a runner at random, by a generator that no seed controls."""

    def on_sample_end(self, **kwargs):
        time.sleep(random.SystemRandom().uniform(0, 0.3))


@contextlib.contextmanager
def busy_cores():
    burners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2)]
    try:
        yield
    finally:
        for burner in burners:
            burner.kill()
            burner.wait()


def trace(algorithm, iterations):
    """Train, and return all that each iteration reveals, apart from its timings."""
    rows = []
    for _ in range(iterations):
        result = algorithm.train()
        evaluation = result.get("evaluation", {}).get("env_runners", {})
        interval = algorithm.config.evaluation_interval
        evaluated = bool(interval) and algorithm.iteration % interval == 0
        weights = algorithm.learner_group.get_weights()
        rows.append(
            {
                "iteration": result["training_iteration"],
                "fingerprints": result["fingerprints"],
                "weights": seedsched.fingerprint(weights),
                "episodes": repr(algorithm.last_episodes),
                "scheduler": seedsched.fingerprint(algorithm.curriculum.snapshot()),
                "steps": int(result["num_env_steps_sampled_lifetime"]),
                "mean_return": repr(result["env_runners"].get("episode_return_mean")),
                "evaluation": repr(evaluation.get("episode_return_mean")) if evaluated else None,
            }
        )
    return rows


def resumed_elsewhere(checkpoints, total):
    """The traces of a new process that restores each checkpoint and trains it to `total`."""
    done = subprocess.run(
        [sys.executable, __file__, str(total), *map(str, checkpoints)],
        capture_output=True,
        text=True,
        timeout=900,
        env=os.environ | {"PYTHONHASHSEED": "random", "OMP_NUM_THREADS": "3"},
    )
    assert done.returncode == 0, done.stderr
    return json.loads(next(line for line in done.stdout.splitlines() if line.startswith("[[")))


if __name__ == "__main__":
    from ray.rllib.algorithms.algorithm import Algorithm

    from seedsched.rllib.local_ray import ray_session

    total, *paths = sys.argv[1:]
    traces = []
    with ray_session():
        for path in paths:
            restored = Algorithm.from_checkpoint(path)
            np.random.seed(None)  # the user's own use of the generators must not matter
            traces.append(trace(restored, int(total) - restored.iteration))
            restored.stop()
    print(json.dumps(traces))
