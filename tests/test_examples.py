import re
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, cartpole, cli

import seedsched
from seedsched.envs import LevelEnv


def example(name, *arguments):
    command = [sys.executable, ROOT / "examples" / name, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("ppo_procgen.py", ["--lanes", 4, "--steps", 50, "--strategy", "plr"]),
        pytest.param("sac_pendulum.py", ["--steps", 130], marks=pytest.mark.slow),
    ],
    ids=["ppo", "sac"],
)
def test_a_hand_written_loop_resumes_exactly(tmp_path, name, sizes):
    whole = example(name, "--out", tmp_path / "whole", "--iterations", 4, *sizes)
    parts = [example(name, "--out", tmp_path / "parts", "--iterations", n, *sizes) for n in (2, 4)]
    assert "".join(parts) == whole
    assert "equal over 4 iterations" in cli("diff", tmp_path / "whole", tmp_path / "parts").stdout


def test_minigrid_favours_the_levels_that_are_sometimes_solved():
    rates = re.findall(r"solved (\d+)%", example("minigrid_env.py"))
    assert [0 < int(rate) < 100 for rate in rates] == [True] * 3


def test_stable_baselines_trains_in_subprocesses():
    output = example("sb3_ppo.py", "--steps", 512, "--lanes", 2)
    assert "effective_levels" in output
    assert "starpilot easy" in output


def test_stable_baselines_scores_are_its_own_advantages():
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv

    from seedsched.sb3 import CurriculumCallback

    class Noting(CurriculumCallback):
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

    advantages, episodes, run = {}, [], Recording(cartpole())
    worker = run.worker(0, 2)
    envs = DummyVecEnv(
        [lambda lane=lane: LevelEnv(worker, lane=lane, max_episode_steps=20) for lane in range(2)]
    )
    PPO("MlpPolicy", envs, n_steps=32, n_epochs=1, seed=0, device="cpu").learn(256, Noting(run))
    assert len(episodes) > 8
    assert [e.score for e in episodes] == pytest.approx(
        [np.mean(advantages[e.ticket]) for e in episodes], rel=1e-4
    )
