"""Screen many strategies quickly: a small PPO on MiniGrid levels whose moves are tabulated.

python benchmarks/screening.py lava uniform plr:temperature=1 --seeds 8 >> screen.csv

It plays the levels of examples/compare.yaml, with its settings, many times faster than RLlib.
Each row is: task, strategy, seed, then the held-out return after each quarter of training.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
import yaml
from torch import nn

import seedsched

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from minigrid_env import make_env

CROSSINGS = ("S9N1", "S9N2", "S9N3", "S11N5")
TASKS = {
    "lava": [f"LavaCrossing{size}" for size in CROSSINGS],
    "walls": [f"SimpleCrossing{size}" for size in CROSSINGS],
}
LANES, STEPS, LIMIT, GAMMA, LAMBDA = 64, 64, 100, 0.99, 0.95
LOST, WON = -1, -2


def pools(task, start):
    shared = {"start_level": start, "num_levels": 50, "success_return": 0.01}
    return [{"env_name": f"MiniGrid-{name}-v0", **shared} for name in TASKS[task]]


def tabulate(pools):
    """Each level's first state, and each state's observation and successors, from MiniGrid."""
    firsts, observations, moves = [], [], []
    for pool in pools:
        for seed in range(pool["start_level"], pool["start_level"] + pool["num_levels"]):
            env = make_env(seedsched.Level(pool["env_name"], None, seed))
            grid = env.unwrapped
            firsts.append(len(observations))
            observations.append(env.reset(seed=seed)[0])
            places = [(*grid.agent_pos, grid.agent_dir)]
            for x, y, direction in places:
                for action in range(3):
                    grid.agent_pos, grid.agent_dir, grid.step_count = (x, y), direction, 0
                    observation, reward, ended, _, _ = env.step(action)
                    place = (*grid.agent_pos, grid.agent_dir)
                    if not ended and place not in places:
                        places.append(place)
                        observations.append(observation)
                    moves.append(
                        (WON if reward else LOST) if ended else firsts[-1] + places.index(place)
                    )
    return np.array(firsts), torch.tensor(np.array(observations)), np.reshape(moves, (-1, 3))


def act(network, observations, moves, states, ages):
    output = network(observations[states])
    actions = torch.multinomial(output[:, :3].softmax(1), 1)[:, 0].numpy()
    after = moves[states, actions]
    return output, actions, after, (after == WON) * (1 - 0.9 * (ages + 1) / LIMIT)


@torch.no_grad()
def evaluate(network, firsts, observations, moves):
    states, total = np.tile(firsts, 2), 0.0
    for age in range(LIMIT):
        _, _, states, rewards = act(network, observations, moves, states, age)
        states, total = states[states >= 0], total + rewards.sum()
    return total / (2 * len(firsts))


def learn(network, optimizer, *columns):
    for _ in range(4):
        for chosen in torch.randperm(LANES * STEPS).chunk(8):
            seen, action, old, advantage, target = (column[chosen] for column in columns)
            output = network(seen)
            log_p = output[:, :3].log_softmax(1)
            ratio = (log_p.gather(1, action) - old).exp()[:, 0]
            gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            entropy = -(log_p.exp() * log_p).sum(1)
            optimizer.zero_grad()
            (0.5 * (output[:, 3] - target) ** 2 - gain - 0.01 * entropy).mean().backward()
            nn.utils.clip_grad_norm_(network.parameters(), 0.5)
            optimizer.step()


def train(config, iterations, training, held_out):
    firsts, observations, moves = training
    torch.manual_seed(config.seed)
    layers = nn.Linear(75, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 4)
    network, run = nn.Sequential(*layers), seedsched.Scheduler(config)
    optimizer, worker = (
        torch.optim.Adam(network.parameters(), 1e-3, fused=True),
        run.worker(0, LANES),
    )
    scorer = seedsched.RolloutScorer(run, gamma=GAMMA, gae_lambda=LAMBDA, autoreset="same_step")
    playing = [worker.next_level(lane) for lane in range(LANES)]
    states, ages = firsts[[a.level_index for a in playing]], np.zeros(LANES, int)
    for iteration in range(1, iterations + 1):
        rows = []
        with worker.rollout(), torch.no_grad():
            for _ in range(STEPS):
                output, actions, after, rewards = act(network, observations, moves, states, ages)
                ages += 1
                dones, cut = (after < 0) | (ages == LIMIT), (after >= 0) & (ages == LIMIT)
                targets = rewards.copy()
                if cut.any():  # as RLlib does, bootstrap where the time limit cut an episode
                    targets[cut] += GAMMA * network(observations[after[cut]])[:, 3].numpy()
                drawn = [(a.ticket, a.level_index) for a in playing]
                rows.append((states, output, actions, targets, dones, drawn))
                for lane in dones.nonzero()[0].tolist():
                    worker.report(playing[lane], rewards[lane], int(ages[lane]))
                    playing[lane] = worker.next_level(lane)
                    after[lane], ages[lane] = firsts[playing[lane].level_index], 0
                states = after
            ahead = network(observations[states])[:, 3].numpy()
        visited, outputs, actions, rewards, dones, drawn = map(np.stack, zip(*rows, strict=True))
        values = outputs[..., 3]
        scorer.report(
            tickets=drawn[..., 0],
            levels=drawn[..., 1],
            dones=dones,
            rewards=rewards,
            values=values,
            last_values=ahead,
        )
        run.advance()
        advantages, running = np.zeros_like(values), 0
        for t in reversed(range(STEPS)):
            running = rewards[t] - values[t] + GAMMA * ~dones[t] * (ahead + LAMBDA * running)
            advantages[t], ahead = running, values[t]
        scaled = (advantages - advantages.mean()) / max(1e-4, advantages.std())
        actions = torch.tensor(actions.reshape(-1, 1))
        old = torch.tensor(outputs[..., :3].reshape(-1, 3)).log_softmax(1).gather(1, actions)
        goals = (torch.tensor(column.ravel()) for column in (scaled, advantages + values))
        learn(network, optimizer, observations[visited.ravel()], actions, old, *goals)
        if iteration % (iterations // 4) == 0:
            yield evaluate(network, *held_out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("strategies", nargs="+")
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--iterations", type=int, default=80)
    args = parser.parse_args()
    torch.set_num_threads(1)
    tables = tabulate(pools(args.task, 0)), tabulate(pools(args.task, 2 * 10**9))
    for arm in args.strategies:
        name, *options = arm.split(":")
        strategy = {"name": name} | {
            k: yaml.safe_load(v) for k, v in (o.split("=") for o in options)
        }
        for seed in range(100, 100 + args.seeds):
            config = seedsched.Config(levels=pools(args.task, 0), strategy=strategy, seed=seed)
            returns = (f"{value:.3f}" for value in train(config, args.iterations, *tables))
            print(args.task, arm, seed, *returns, sep=",", flush=True)
