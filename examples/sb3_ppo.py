"""Stable-Baselines3's PPO with a curriculum, exact resume and evaluation.

python examples/sb3_ppo.py --out runs/sb3 --steps 100000

Stop it at any time and run it again: it continues, and ends with the same weights.
"""

import argparse
from pathlib import Path

from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecMonitor, VecNormalize

import seedsched
from seedsched import sb3

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default="runs/sb3")
parser.add_argument("--steps", type=int, default=100_000)
parser.add_argument("--lanes", type=int, default=8)
parser.add_argument("--episodes", type=int, default=100, help="of the last evaluation")
args = parser.parse_args()

pool = {"env_name": "starpilot", "distribution_mode": "easy", "num_levels": 200}
run = seedsched.Scheduler(seedsched.Config(levels=[pool], strategy="frontier"))
envs = VecNormalize(VecMonitor(sb3.ProcgenVecEnv(run.worker(0, args.lanes))), norm_obs=False)
model = PPO("CnnPolicy", envs, n_steps=128, n_epochs=2, seed=0, verbose=1)
log = seedsched.RunLog(args.out, run, start_again=True)  # if it stopped before its first checkpoint
checkpoint = args.out / "model.zip"
if checkpoint.exists():
    sb3.load(model, checkpoint)

callback = sb3.CurriculumCallback(run, log=log, checkpoint=checkpoint)
model.learn(args.steps - model.num_timesteps, callback, reset_num_timesteps=False)

result = seedsched.evaluate(model, args.episodes, config=run.config)
log.evaluation(result)
print(f"held-out return {result.mean:.2f}")
for row in run.status(top=3).top_levels:
    print(f"{row.level}: {row.episodes} episodes, mean return {row.mean_return}")
