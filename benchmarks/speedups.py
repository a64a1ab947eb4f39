"""What each of our RLlib speed-ups gains alone: the job of training.yaml, with and without it.

Whole iterations vary by more than most of these gain. So it samples and learns one minibatch at a
time, in pairs, and scales the median difference up to an iteration.

Converting pixels in slices is left out. It saves page faults, which depend on what the process has
allocated before, so it can be timed only in separate processes.
"""

import contextlib
import random
import time
from pathlib import Path
from unittest import mock

import numpy as np

from seedsched.rllib import local_ray

PAIRS, STEPS = 150, 512


def ways_to_turn_off():
    from seedsched.rllib import learner_connectors, sampling_shortcuts

    def all_values(module, columns, features, rows):
        return learner_connectors._values_in_slices(module, columns, rows)

    patch = mock.patch.object
    return {
        "nothing, which shows the noise": contextlib.nullcontext(),
        "frames": patch(
            learner_connectors.SetFramesAside, "__call__", lambda _, batch, **__: batch
        ),
        "fewer connectors after the module": patch(sampling_shortcuts, "_DEFAULT_OUTBOUND", []),
        "fewer connectors before it": patch(sampling_shortcuts, "_DEFAULT_INBOUND", []),
        "values from the runners' features": patch(
            learner_connectors, "_values_from_features", all_values
        ),
        "no second value pass": patch(
            learner_connectors, "_with_known_values", lambda *_: contextlib.nullcontext()
        ),
    }


def seconds(work):
    started = time.process_time()
    work()
    return time.process_time() - started


def main():
    from seedsched.config.config import ConfigFile
    from seedsched.repro.determinism import make_deterministic
    from seedsched.rllib.train import build_config

    make_deterministic()
    config = build_config(ConfigFile.load(Path(__file__).with_name("training.yaml")))
    algorithm = config.build_algo()

    def minibatch():
        episodes = algorithm.env_runner.sample(num_timesteps=STEPS)
        algorithm.learner_group.update(
            episodes=episodes, num_epochs=config.num_epochs, shuffle_batch_per_epoch=True
        )

    ways, iterations = ways_to_turn_off(), []
    extra = {name: [] for name in ways}
    for pair in range(PAIRS):
        if pair % 10 == 0:
            iterations.append(seconds(algorithm.train))
        for name, without in ways.items():
            took = {}
            for off in random.sample([False, True], 2):
                with without if off else contextlib.nullcontext():
                    took[off] = seconds(minibatch)
            extra[name].append(took[True] - took[False])
    algorithm.stop()
    scale = config.train_batch_size_per_learner / STEPS / np.median(iterations)
    for name, values in extra.items():
        medians = np.median(np.random.choice(values, (1000, PAIRS)), axis=1) * scale
        print(f"{name:<40} {np.median(values) * scale:.1%} ± {medians.std():.1%}")


local_ray.prepare()
with local_ray.ray_session(num_cpus=4):
    main()
