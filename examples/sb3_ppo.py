"""Stable-Baselines3's PPO with a curriculum, in its own vector environments.

python examples/sb3_ppo.py --steps 100000
"""

import argparse
import functools

from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import SubprocVecEnv, VecMonitor

import seedsched
from seedsched.envs import ProcgenEnv
from seedsched.sb3 import CurriculumCallback

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--lanes", type=int, default=8)
    args = parser.parse_args()

    pool = {"env_name": "starpilot", "distribution_mode": "easy", "num_levels": 200}
    with seedsched.serve() as daemon, seedsched.Client(daemon.address) as client:
        run = client.open_run("sb3", seedsched.Config(levels=[pool], strategy="frontier"))
        worker = run.worker(0, lanes=args.lanes)
        # Each process gets a copy of the worker, and plays one lane of it.
        envs = SubprocVecEnv(
            [functools.partial(ProcgenEnv, worker, lane) for lane in range(args.lanes)]
        )
        model = PPO("CnnPolicy", VecMonitor(envs), n_steps=128, n_epochs=2, seed=0, verbose=1)
        model.learn(args.steps, CurriculumCallback(run))
        envs.close()
        for row in run.status(top=3).top_levels:
            print(f"{row.level}: {row.episodes} episodes, mean return {row.mean_return}")
