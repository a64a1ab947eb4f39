"""A distinct seed for each RLlib env runner, chosen by your own logic in a callback.

python examples/pin_runners.py --iterations 10
"""

import argparse

from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.callbacks.callbacks import RLlibCallback

from seedsched.rllib import with_curriculum


class LeastPlayed(RLlibCallback):
    """Pins each runner to one of the least played levels. An episode that is running goes on."""

    def on_algorithm_init(self, *, algorithm, **kwargs):
        self.choose(algorithm)

    def on_train_result(self, *, algorithm, **kwargs):
        self.choose(algorithm)

    def choose(self, algorithm):
        run = algorithm.curriculum
        rows = sorted(run.levels(), key=lambda row: row.episodes)
        for worker, row in zip(run.status().workers, rows, strict=False):
            run.pin(worker=worker.worker, levels=[row.level])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=10)
    parser.add_argument("--batch", type=int, default=2048)
    args = parser.parse_args()

    config = (
        PPOConfig()
        .env_runners(num_env_runners=2, num_cpus_per_env_runner=0)
        .training(train_batch_size_per_learner=args.batch, num_epochs=1)
        .callbacks(LeastPlayed)
    )
    pool = {"env_name": "starpilot", "distribution_mode": "easy", "num_levels": 200}
    algorithm = with_curriculum(config, {"levels": [pool], "strategy": "uniform"}).build_algo()
    for _ in range(args.iterations):
        print("; ".join(algorithm.curriculum.status().steering()))
        algorithm.train()
        print(
            "  played:", sorted({(e.worker, e.level.start_level) for e in algorithm.last_episodes})
        )
    algorithm.stop()
