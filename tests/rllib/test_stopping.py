"""A signal that stops the trainer may stop a cluster's runners too."""

import pytest
import ray
from support import cartpole

import seedsched
from seedsched.config.config import ConfigFile
from seedsched.rllib.train import TrainingJob


@pytest.mark.slow
def test_an_iteration_that_the_signal_spoiled_is_not_saved(tmp_path):
    config = {"num_env_runners": 1, "train_batch_size_per_learner": 128, "num_epochs": 1}
    train = {"iterations": 2, "checkpoint_every": 1, "config": config}
    file = ConfigFile.from_dict({"curriculum": cartpole().to_dict(), "train": train})
    training = TrainingJob(file, tmp_path / "run")
    signals = []
    with training.running():
        iterations = training.iterate(lambda: bool(signals))
        next(iterations)
        signals.append("SIGTERM")
        [runner] = training.algorithm.env_runner_group.foreach_env_runner(
            lambda _: ray.get_runtime_context().current_actor, local_env_runner=False
        )
        ray.kill(runner)
        with pytest.warns(seedsched.SeedschedWarning, match="env runner 1 failed"):
            assert list(iterations) == []
        assert not training.saved
    assert training.checkpoint.name == "checkpoint_000001"
