"""A curriculum for thousands of mazes in JAX. Each iteration is one jitted call, with no callbacks.

python examples/jax_maze.py runs/jax

Run it again to continue from the checkpoint.
"""

import argparse
import pickle
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp

import seedsched

STEPS, TIME_LIMIT, SIDE, GAMMA = 32, 24, 9, 0.9
SHORTEST = 4  # no episode has fewer steps,
MOST = -(-STEPS // SHORTEST)  # so no lane ends more than this many in a rollout
MOVES = jnp.array([[0, 1], [1, 0], [0, -1], [-1, 0]])


class Maze(NamedTuple):
    walls: jax.Array
    goal: jax.Array
    place: jax.Array
    length: jax.Array


def reset(level):
    """A level depends on nothing but its seed."""
    density, walls, goal = jax.random.split(jax.random.key(level), 3)
    inside = jax.random.uniform(walls, (SIDE - 2, SIDE - 2)) < 0.3 * jax.random.uniform(density)
    place, goal = jnp.array([1, 1]), jax.random.randint(goal, (2,), 1 + SHORTEST // 2, SIDE - 1)
    walls = jnp.pad(inside, 1, constant_values=True).at[1, 1].set(False)
    return Maze(walls.at[goal[0], goal[1]].set(False), goal, place, jnp.int32(0))


def observe(maze):
    around = maze.place + MOVES
    blocked = maze.walls[around[:, 0], around[:, 1]]
    return jnp.concatenate([jnp.sign(maze.goal - maze.place), blocked]).astype(float)


def step(maze, action, next_level):
    """Return the maze, reset if its episode ended, and that episode's end, return and length."""
    target = maze.place + MOVES[action]
    place = jnp.where(maze.walls[target[0], target[1]], maze.place, target)
    maze = maze._replace(place=place, length=maze.length + 1)
    won = (place == maze.goal).all()
    done = won | (maze.length == TIME_LIMIT)
    following = jax.tree.map(lambda new, old: jnp.where(done, new, old), reset(next_level), maze)
    return following, done, won.astype(float), maze.length


@jax.jit
def train(weights, mazes, key, upcoming):
    """Play a rollout on the `upcoming` levels, and take one step of policy gradient."""
    lanes = jnp.arange(len(upcoming))

    def act(carry, key):
        mazes, ended, returns, lengths = carry
        seen = jax.vmap(observe)(mazes)
        actions = jax.random.categorical(key, seen @ weights)
        mazes, done, reward, length = jax.vmap(step)(mazes, actions, upcoming[lanes, ended])
        # Row k holds each lane's k-th episode. It is overwritten until that episode ends.
        returns, lengths = (
            returns.at[ended, lanes].set(reward),
            lengths.at[ended, lanes].set(length),
        )
        return (mazes, ended + done, returns, lengths), (seen, actions, reward, done)

    def discount(later, now):
        reward, done = now
        return (reward + GAMMA * later * ~done,) * 2

    def loss(weights):
        chosen = jnp.take_along_axis(jax.nn.log_softmax(seen @ weights), actions[..., None], -1)
        return -(chosen[..., 0] * (gains - gains.mean()) / (gains.std() + 1e-8)).mean()

    key, keys = jax.random.split(key)
    blank = jnp.zeros((MOST + 1, len(lanes)))
    carry = mazes, jnp.zeros_like(lanes), blank, blank.astype(int)
    (mazes, *episodes), (seen, actions, *ends) = jax.lax.scan(
        act, carry, jax.random.split(keys, STEPS)
    )
    _, gains = jax.lax.scan(discount, blank[0], ends, reverse=True)
    return (weights - jax.grad(loss)(weights), mazes, key), episodes


def iterate(run, worker, state):
    with worker.rollout():
        state, episodes = train(*state, worker.upcoming(MOST))
        ended, returns, lengths = jax.device_get(episodes)
        for k in range(ended.max()):
            worker.report_lanes(ended > k, returns[k], lengths[k])
            worker.next_levels(ended > k)  # these lanes went on to upcoming[:, k]
    run.advance()
    return state


def main(folder, iterations, lanes):
    run = seedsched.Scheduler({"levels": [{"env_name": "JaxMaze-v0", "num_levels": 10_000}]})
    worker, checkpoint = run.worker(0, lanes), folder / "checkpoint.pkl"
    if checkpoint.exists():
        saved = pickle.loads(checkpoint.read_bytes())
        run.load_state_dict(saved["run"])
        worker.load_state_dict(saved["worker"])
        weights, mazes, key = saved["state"]
        state = weights, Maze(*mazes), key
    else:
        mazes = jax.vmap(reset)(worker.next_levels().start_levels)
        state = jnp.zeros((6, len(MOVES))), mazes, jax.random.PRNGKey(0)

    folder.mkdir(parents=True, exist_ok=True)
    while run.round < iterations:
        state = weights, mazes, key = iterate(run, worker, state)
        print(f"iteration {run.round}: training return {run.status().train_return:.3f}")
        saved = {"state": jax.device_get((weights, tuple(mazes), key))}
        saved |= {"worker": worker.state_dict(), "run": run.state_dict()}
        draft = checkpoint.with_suffix(".draft")
        draft.write_bytes(pickle.dumps(saved))
        draft.replace(checkpoint)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--iterations", type=int, default=30)
    parser.add_argument("--lanes", type=int, default=4096)
    main(**vars(parser.parse_args()))
