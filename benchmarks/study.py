"""Time the reading of a large study: 16 games, 3 strategies, 10 seeds, 500,000 episodes a run.

  python benchmarks/study.py [FOLDER]

The runs are simulated, and those of a game share their episodes on disk, which takes 0.6 GB.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import seedsched
from seedsched.config.config import ConfigFile, TrainConfig
from seedsched.core.games import GAMES
from seedsched.evaluation.results import Evaluation, Played
from seedsched.logs.run_folder import RunFolder

GAINS, SEEDS = {"uniform": 1.0, "frontier": 1.2, "plr": 1.1}, 10
ROUNDS, EPISODES, STEPS = 1500, 500_000, 16384
rng = np.random.default_rng(0)


def evaluation(config: seedsched.Config, levels: list[seedsched.Level], mean: float) -> Evaluation:
    returns = 2 * mean * rng.beta(2, 2, len(levels))
    played = [
        Played(n, x, returns.item(n), 100, returns[n] > 1.5 * mean) for n, x in enumerate(levels)
    ]
    return Evaluation.of(played, config.level_set())


def write_episodes(folder: RunFolder, game: str) -> None:
    rounds = np.arange(EPISODES) * ROUNDS // EPISODES
    columns = (rounds, 0, rng.integers(64, size=EPISODES), game, "easy")
    columns += (rng.integers(200, size=EPISODES), rng.integers(11, size=EPISODES), 50)
    columns += (rng.integers(2, size=EPISODES), "", (rounds + 1) * STEPS)
    table = pd.DataFrame(dict(zip(folder.episodes.columns, columns, strict=True)))
    table.to_csv(folder.episodes.path, index=False)


def write_run(path: Path, game: str, strategy: str, seed: int) -> RunFolder:
    pool = {"env_name": game, "distribution_mode": "easy", "num_levels": 200}
    config, folder = seedsched.Config(levels=[pool], strategy=strategy, seed=seed), RunFolder(path)
    (low, high), share = GAMES[game].easy_returns, rng.normal(0.3 * GAINS[strategy], 0.05)
    rounds = np.arange(1, ROUNDS + 1)
    curve = low + (high - low) * share * (1 - np.exp(-rounds / 500))
    with folder.locked():
        folder.begin(ConfigFile(config, TrainConfig()).to_dict(), "run", 0, {})
        noisy = 1.2 * curve + rng.normal(0, 0.1, ROUNDS)
        rows = zip(rounds.tolist(), noisy.tolist(), strict=True)
        folder.progress.append((n, n * STEPS, 333, x, None, 1, 150, 0.01, 0, x) for n, x in rows)
        for n in range(300, ROUNDS + 1, 300):
            count = 1000 if n == ROUNDS else 20
            found = evaluation(config, config.held_out(count), curve[n - 1])
            trained = evaluation(config, [*config.level_set()][:count], 1.2 * curve[n - 1])
            folder.evaluations.write(n, n * STEPS, found.with_training(trained))
    return folder


def write_study(top: Path) -> None:
    for game in GAMES:
        first, *others = (
            write_run(top / game / name / f"seed_{seed}", game, name, seed)
            for name in GAINS
            for seed in range(SEEDS)
        )
        write_episodes(first, game)
        for folder in others:
            folder.episodes.path.unlink()
            os.link(first.episodes.path, folder.episodes.path)


def seconds(*arguments: object) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


with tempfile.TemporaryDirectory() as scratch:
    top = Path(sys.argv[1] if sys.argv[1:] else scratch)
    if not (top / "runs").exists():
        write_study(top / "runs")
    start = time.perf_counter()
    pd.read_csv(top / "runs/maze/plr/seed_0/episodes.csv")
    whole = (time.perf_counter() - start) * len(GAMES) * len(GAINS) * SEEDS
    print(f"reading every episodes.csv with pandas would take {whole:.0f} s")
    for flags in (
        ("--table", "latex"),
        ("--figures", top / "figures"),
        ("-o", top / "report.html"),
    ):
        taken = seconds("-m", "seedsched", "report", top / "runs", *flags)
        print(f"report {flags[0]}: {taken:.1f} s, or {taken / whole:.1%} of that")
