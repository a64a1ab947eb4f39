"""A small PPO that reads the settings of a config file, and is many times faster than RLlib's.

A task has `network()`, `start(worker)`, `observe()`, `drawn()`, `step(actions)` and `evaluate()`.
Its network returns the logits, then the value.
"""

import numpy as np
import torch
from torch import nn

import seedsched


def sample(output):
    return torch.multinomial(output[:, :-1].softmax(1), 1)[:, 0].numpy()


class ReturnScale:
    """Divides rewards by the standard deviation of the discounted returns so far."""

    def __init__(self, gamma):
        self.gamma, self.running, self.moments = gamma, 0.0, np.array([1e-4, 0, 1e-4])

    def __call__(self, rewards, dones):
        running = self.gamma * self.running + rewards
        self.moments += len(running), running.sum(), np.square(running).sum()
        self.running, (_, mean, square) = running * ~dones, self.moments / self.moments[0]
        return (rewards / np.sqrt(square - mean**2 + 1e-8)).clip(-10, 10)


def learn(network, optimizer, ppo, *columns):
    clip = ppo["clip_param"]
    for _ in range(ppo["num_epochs"]):
        for chosen in torch.randperm(len(columns[0])).split(ppo["minibatch_size"]):
            seen, action, old, advantage, target = (column[chosen] for column in columns)
            output = network(seen)
            log_p = output[:, :-1].log_softmax(1)
            ratio = (log_p.gather(1, action) - old).exp()[:, 0]
            gain = torch.min(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)
            entropy = -(log_p.exp() * log_p).sum(1)
            value_loss = ppo["vf_loss_coeff"] * (output[:, -1] - target) ** 2
            optimizer.zero_grad()
            (value_loss - gain - ppo["entropy_coeff"] * entropy).mean().backward()
            nn.utils.clip_grad_norm_(network.parameters(), ppo["grad_clip"])
            optimizer.step()


def train(file, task):
    """Yields the held-out return after each quarter of training."""
    ppo, iterations = file.train.config, file.train.iterations
    lanes, gamma, lambda_ = ppo["num_envs_per_env_runner"], ppo["gamma"], ppo["lambda_"]
    steps = ppo["train_batch_size_per_learner"] // lanes
    run = seedsched.Scheduler(file.curriculum)
    worker = run.worker(0, lanes)
    torch.manual_seed(file.curriculum.seed)
    network = task.network()
    optimizer = torch.optim.Adam(network.parameters(), ppo["lr"], fused=True)
    scorer = seedsched.RolloutScorer(run, gamma=gamma, gae_lambda=lambda_, autoreset="same_step")
    scale = ReturnScale(gamma) if file.train.normalize_returns else None
    task.start(worker)
    for iteration in range(1, iterations + 1):
        rows = []
        with worker.rollout(), torch.no_grad():
            for _ in range(steps):
                seen, drawn = task.observe(), task.drawn()
                output = network(seen)
                actions = sample(output)
                rewards, dones, cut, finals = task.step(actions)
                rewards = scale(rewards, dones) if scale else rewards
                if cut.any():  # as RLlib does, bootstrap where the time limit cut an episode
                    rewards[cut] += gamma * network(finals)[:, -1].numpy()
                rows.append((seen, output, actions, rewards, dones, drawn))
            ahead = network(task.observe())[:, -1].numpy()
        seen, outputs, actions, rewards, dones, drawn = map(np.stack, zip(*rows, strict=True))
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
        for t in reversed(range(steps)):
            running = rewards[t] - values[t] + gamma * ~dones[t] * (ahead + lambda_ * running)
            advantages[t], ahead = running, values[t]
        scaled = (advantages - advantages.mean()) / max(1e-4, advantages.std())
        seen, logits, actions, *goals = (
            torch.from_numpy(column).flatten(0, 1)
            for column in (seen, outputs[..., :-1], actions[..., None], scaled, advantages + values)
        )
        old = logits.contiguous().log_softmax(1).gather(1, actions)
        learn(network, optimizer, ppo, seen, actions, old, *goals)
        if iteration % (iterations // 4) == 0:
            with torch.no_grad():
                held_out = task.evaluate(network)
            yield held_out
