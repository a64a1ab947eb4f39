"""The JAX recipe. `make test-pythons` runs it, on a bare install with JAX beside it."""

import importlib
import pickle
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT

import seedsched

jax = pytest.importorskip("jax")


def train(folder, iterations):
    command = [sys.executable, "-W", "error::UserWarning", ROOT / "examples/jax_maze.py", folder]
    printed = subprocess.check_output(
        [*command, "--iterations", str(iterations), "--lanes", "2048"]
    )
    saved = pickle.loads((folder / "checkpoint.pkl").read_bytes())
    returns = [float(line.split()[-1]) for line in printed.splitlines()]
    return returns, seedsched.fingerprint(saved)


@pytest.mark.training
def test_it_learns_and_resumes_exactly(tmp_path):
    returns, unbroken = train(tmp_path / "unbroken", 16)
    assert returns[-1] > returns[0] + 0.3
    first, _ = train(tmp_path / "resumed", 9)
    second, resumed = train(tmp_path / "resumed", 16)
    assert (first + second, resumed) == (returns, unbroken)


def test_each_episode_is_reported_on_the_level_that_it_played(backend, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    recipe = importlib.import_module("jax_maze")
    run = backend.open(
        {"levels": [{"env_name": "JaxMaze-v0", "start_level": 50, "num_levels": 99}]}
    )
    worker = run.worker(0, 64)
    mazes = jax.vmap(recipe.reset)(worker.next_levels(jax.numpy.arange(64)).start_levels)
    towards_the_goal = np.zeros((6, 4), np.float32)
    towards_the_goal[:2] = 9 * recipe.MOVES.T
    state = towards_the_goal, mazes, jax.random.PRNGKey(0)
    for _ in range(3):
        state = recipe.iterate(run, worker, state)
        seeds = np.array([worker.running(lane).level.start_level for lane in range(64)])
        assert np.array_equal(state[1].walls, jax.vmap(recipe.reset)(seeds).walls)

    rows = [row for row in run.levels() if row.episodes]
    steps = sum(row.episodes * row.mean_length for row in rows) + state[1].length.sum()
    assert steps == pytest.approx(3 * recipe.STEPS * 64)
    goals = jax.vmap(recipe.reset)(np.array([row.level.start_level for row in rows])).goal
    excess = np.array([row.mean_length for row in rows]) - np.sum(goals - 1, axis=1)
    assert excess.min() == 0  # none was won in fewer steps than its own goal is away
    assert "callback" not in str(jax.make_jaxpr(recipe.train)(*state, worker.upcoming(recipe.MOST)))

    worker.report_lanes(jax.numpy.ones(64, bool), jax.numpy.ones(64, "bfloat16"), state[1].length)
    assert run.status().pending == 64
