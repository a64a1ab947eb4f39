"""Steering from a callback, and the example that pins each runner."""

import re

import forked
import pytest
from ray.rllib.callbacks.callbacks import RLlibCallback
from rllib_support import ppo, trace
from support import ROOT, built, cartpole

from seedsched.rllib import with_curriculum


class Steering(RLlibCallback):
    def on_train_result(self, *, algorithm, **kwargs):
        run = algorithm.curriculum
        if algorithm.iteration == 1:
            run.set_weights({3: 1, 4: 2})
            run.pin(0, [1], lane=0)
            run.report_probe(2, 10.0, 10)
        if algorithm.iteration == 2:
            run.set_weights(None)
            pool = {"env_name": "CartPole-v1", "seeds": [40, 4, 1, 41]}
            run.reconfigure({"levels": [pool], "strategy": {"name": "plr", "score": "max_mc"}})


def test_a_run_that_a_callback_steers_resumes_exactly(tmp_path):
    def config():
        return with_curriculum(ppo().callbacks(Steering), cartpole(5, "frontier", budget=7))

    with built(config()) as whole:
        expected = []
        for iteration in range(1, 5):
            expected += trace(whole, 1)
            whole.save_to_path(tmp_path / str(iteration))
        episodes = whole.last_episodes
        assert {e.level.start_level for e in episodes if e.lane == 0} == {1}  # the pinned lane
        assert {e.level.start_level for e in episodes} & {40, 41}
        assert whole.learner_group._learner.seedsched._scoring.scorer.score == "max_mc"
        training_levels = whole.policy().evaluation_setup.training
        assert [level.start_level for level in training_levels] == [40, 4, 1, 41]

    with built(config()) as resumed:
        for iteration in (3, 1, 2):  # the second goes back to before the reconfigure
            resumed.restore_from_path(tmp_path / str(iteration))
            assert trace(resumed, 4 - iteration) == expected[iteration:]


@pytest.mark.slow
def test_the_example_gives_each_runner_its_own_seed():
    done = forked.run(
        ["--iterations", "2", "--batch", "512"], script=ROOT / "examples/pin_runners.py"
    )
    assert done.returncode == 0, done.stderr
    assert "played: [(1, 0), (2, 1)]" in done.stdout
    assert re.search("worker 1 is pinned to starpilot easy 2; worker 2 .* easy 3", done.stdout)
