"""Screen many strategies quickly: a small PPO on MiniGrid levels whose moves are remembered.

python benchmarks/screening.py examples/compare.yaml uniform plr:temperature=1 --seeds 8

It plays the file's levels, with the PPO settings of that example, many times faster than RLlib.
Each row is: strategy, seed, then the held-out return after each quarter of training.
"""

import argparse

import numpy as np
import torch
import yaml
from grid_table import WON, GridTable
from torch import nn

import seedsched
from seedsched.config.named_function import NamedFunction
from seedsched.config.run_file import RunFile

LANES, STEPS, LIMIT, GAMMA, LAMBDA, HELD_OUT = 64, 64, 100, 0.99, 0.95, 2 * 10**9


def tables(file):
    """Of the training levels, and of 50 held-out levels for each pool, apart from compare's."""
    make_env, pools = (
        NamedFunction.checked(file.train.make_env, file.folder),
        file.curriculum.levels,
    )
    return [
        GridTable(make_env, [seedsched.Level(p.env_name, None, n) for p in pools for n in seeds(p)])
        for seeds in (lambda p: p.start_levels().tolist(), lambda p: range(HELD_OUT, HELD_OUT + 50))
    ]


def act(network, table, states, ages):
    output = network(table.observations[states])
    actions = torch.multinomial(output[:, :-1].softmax(1), 1)[:, 0].numpy()
    after = table.step(states, actions)
    return output, actions, after, (after == WON) * (1 - 0.9 * (ages + 1) / LIMIT)


@torch.no_grad()
def evaluate(network, table):
    states, total = np.tile(table.firsts, 2), 0.0
    for age in range(LIMIT):
        _, _, states, rewards = act(network, table, states, age)
        states, total = states[states >= 0], total + rewards.sum()
    return total / (2 * len(table.firsts))


def learn(network, optimizer, *columns):
    for _ in range(4):
        for chosen in torch.randperm(LANES * STEPS).chunk(8):
            seen, action, old, advantage, target = (column[chosen] for column in columns)
            output = network(seen)
            log_p = output[:, :-1].log_softmax(1)
            ratio = (log_p.gather(1, action) - old).exp()[:, 0]
            gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            entropy = -(log_p.exp() * log_p).sum(1)
            optimizer.zero_grad()
            (0.5 * (output[:, -1] - target) ** 2 - gain - 0.01 * entropy).mean().backward()
            nn.utils.clip_grad_norm_(network.parameters(), 0.5)
            optimizer.step()


def train(file, arm, seed, table, held_out):
    name, *options = arm.split(":")
    strategy = {key: yaml.safe_load(value) for key, value in (o.split("=") for o in options)}
    config = {
        "levels": file.curriculum.levels,
        "strategy": {"name": name, **strategy},
        "seed": seed,
    }
    run, iterations = seedsched.Scheduler(config), file.train.iterations
    worker, firsts, observations = run.worker(0, LANES), table.firsts, table.observations
    torch.manual_seed(seed)
    network = nn.Sequential(
        *(nn.Linear(observations.shape[1], 128), nn.ReLU()),
        *(nn.Linear(128, 128), nn.ReLU()),
        nn.Linear(128, table.actions + 1),  # the logits, then the value
    )
    optimizer = torch.optim.Adam(network.parameters(), 1e-3, fused=True)
    scorer = seedsched.RolloutScorer(run, gamma=GAMMA, gae_lambda=LAMBDA, autoreset="same_step")
    playing = [worker.next_level(lane) for lane in range(LANES)]
    states, ages = firsts[[a.level_index for a in playing]], np.zeros(LANES, int)
    for iteration in range(1, iterations + 1):
        rows = []
        with worker.rollout(), torch.no_grad():
            for _ in range(STEPS):
                output, actions, after, rewards = act(network, table, states, ages)
                ages += 1
                dones, cut = (after < 0) | (ages == LIMIT), (after >= 0) & (ages == LIMIT)
                targets = rewards.copy()
                if cut.any():  # as RLlib does, bootstrap where the time limit cut an episode
                    targets[cut] += GAMMA * network(observations[after[cut]])[:, -1].numpy()
                drawn = [(a.ticket, a.level_index) for a in playing]
                rows.append((states, output, actions, targets, dones, drawn))
                for lane in dones.nonzero()[0].tolist():
                    worker.report(playing[lane], rewards[lane], int(ages[lane]))
                    playing[lane] = worker.next_level(lane)
                    after[lane], ages[lane] = firsts[playing[lane].level_index], 0
                states = after
            ahead = network(observations[states])[:, -1].numpy()
        visited, outputs, actions, rewards, dones, drawn = map(np.stack, zip(*rows, strict=True))
        values = outputs[..., -1]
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
        old = (
            torch.tensor(outputs[..., :-1].reshape(len(actions), -1))
            .log_softmax(1)
            .gather(1, actions)
        )
        goals = (torch.tensor(column.ravel()) for column in (scaled, advantages + values))
        learn(network, optimizer, observations[visited.ravel()], actions, old, *goals)
        if iteration % (iterations // 4) == 0:
            yield evaluate(network, held_out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("strategies", nargs="+")
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--first-seed", type=int, default=100)
    args = parser.parse_args()
    torch.set_num_threads(1)
    file = RunFile.load(args.file)
    made = tables(file)
    for seed in range(args.first_seed, args.first_seed + args.seeds):
        for arm in args.strategies:
            returns = (f"{value:.3f}" for value in train(file, arm, seed, *made))
            print(arm, seed, *returns, sep=",", flush=True)
