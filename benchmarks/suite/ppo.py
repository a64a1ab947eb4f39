"""A small PPO that reads the settings of a config file, and is many times faster than RLlib's."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

import seedsched
from seedsched.config.config import ConfigFile


class Network(Protocol):
    def __call__(self, observations: np.ndarray, learning: bool = False) -> np.ndarray:
        """For each observation, the logits and then the value."""

    def descend(self, slopes: np.ndarray) -> None:
        """Take a step, given the loss's gradient for the outputs of the last `learning` call."""


class Step(NamedTuple):
    rewards: np.ndarray
    dones: np.ndarray
    cut: np.ndarray  # where a time limit ended the episode
    finals: np.ndarray | None  # the last observations of those episodes


class Playable(Protocol):
    def network(self, lr: float, grad_clip: float, seed: int) -> Network: ...

    def start(self, worker: seedsched.Worker, rng: np.random.Generator) -> None: ...

    def observe(self) -> np.ndarray: ...

    def drawn(self) -> np.ndarray:
        """A row for each lane: its ticket, its level's index, and whether that is a replay."""

    def step(self, actions: np.ndarray) -> Step: ...

    def evaluate(self, network: Network, final: bool) -> float:
        """The mean held-out return. Only the final one is compared, so others may be rough."""

    def close(self) -> None: ...


def sample(output: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    logits = output[:, :-1]
    return (logits + rng.gumbel(size=logits.shape)).argmax(1)


def log_probabilities(output: np.ndarray) -> np.ndarray:
    """A row for each action, because NumPy sums along short rows slowly."""
    logits = output.T[:-1].copy()
    logits -= logits.max(0)
    return logits - np.log(np.exp(logits).sum(0))


class ReturnScale:
    """Divides rewards by the standard deviation of the discounted returns so far."""

    def __init__(self, gamma: float) -> None:
        self.gamma, self.running, self.moments = gamma, 0.0, np.array([1e-4, 0, 1e-4])

    def __call__(self, rewards: np.ndarray, dones: np.ndarray) -> np.ndarray:
        running = self.gamma * self.running + rewards
        self.moments += len(running), running.sum(), np.square(running).sum()
        self.running, (_, mean, square) = running * ~dones, self.moments / self.moments[0]
        return (rewards / np.sqrt(square - mean**2 + 1e-8)).clip(-10, 10)


class Lessons(NamedTuple):
    """One entry for each step that is trained on."""

    actions: np.ndarray
    log_p: np.ndarray  # of the action, when it was taken
    advantages: np.ndarray
    targets: np.ndarray

    def at(self, chosen: np.ndarray) -> "Lessons":
        return Lessons(*(column[chosen] for column in self))


def loss_slopes(output: np.ndarray, lessons: Lessons, ppo: dict) -> np.ndarray:
    """The gradient of PPO's loss (clipped gain, entropy, squared error) for the outputs."""
    log_p = log_probabilities(output)
    p, taken = np.exp(log_p), (lessons.actions, np.arange(len(output)))
    ratio = np.exp(log_p[taken] - lessons.log_p)
    unclipped = np.sign(lessons.advantages) * (ratio - 1) < ppo["clip_param"]
    gain = unclipped * ratio * lessons.advantages
    logits = p * (gain + ppo["entropy_coeff"] * (log_p - (p * log_p).sum(0)))
    logits[taken] -= gain
    value = 2 * ppo["vf_loss_coeff"] * (output[:, -1] - lessons.targets)
    return np.vstack([logits, value], dtype=np.float32).T / len(output)


def advantages_of(rewards, dones, values, ahead, gamma: float, lambda_: float) -> np.ndarray:
    advantages, running = np.zeros_like(values), 0
    for t in reversed(range(len(values))):
        running = rewards[t] - values[t] + gamma * ~dones[t] * (ahead + lambda_ * running)
        advantages[t], ahead = running, values[t]
    return advantages


def train(file: ConfigFile, task: Playable) -> Iterator[float]:
    """Yields the held-out return after each quarter of training."""
    ppo, iterations, strategy = file.train.config, file.train.iterations, file.curriculum.strategy
    lanes, gamma, lambda_ = ppo["num_envs_per_env_runner"], ppo["gamma"], ppo["lambda_"]
    run, rng = seedsched.Scheduler(file.curriculum), np.random.default_rng(file.curriculum.seed)
    worker = run.worker(0, lanes)
    network = task.network(ppo["lr"], ppo["grad_clip"], file.curriculum.seed)
    scorer = seedsched.RolloutScorer(
        run, gamma=gamma, gae_lambda=lambda_, autoreset_mode="same_step"
    )
    scale = ReturnScale(gamma) if file.train.normalize_returns else None
    task.start(worker, rng)

    def step():
        seen, drawn = task.observe(), task.drawn()
        output = network(seen)
        actions = sample(output, rng)
        rewards, dones, cut, finals = task.step(actions)
        rewards = scale(rewards, dones) if scale else rewards
        if cut.any():  # as RLlib does, bootstrap where the time limit cut an episode
            rewards[cut] += gamma * network(finals)[:, -1]
        return seen, output, actions, rewards, dones, drawn

    for iteration in range(1, iterations + 1):
        with worker.rollout():
            rows = [step() for _ in range(ppo["train_batch_size_per_learner"] // lanes)]
        seen, outputs, actions, rewards, dones, drawn = map(np.stack, zip(*rows, strict=True))
        tickets, levels, replays = np.moveaxis(drawn, -1, 0)
        values, ahead = outputs[..., -1], network(task.observe())[:, -1]
        if strategy.learner_score():
            scorer.report(
                tickets=tickets,
                levels=levels,
                dones=dones,
                rewards=rewards,
                values=values,
                last_values=ahead,
            )
        run.advance()

        advantages = advantages_of(rewards, dones, values, ahead, gamma, lambda_).ravel()
        seen, outputs, actions = (x.reshape(-1, *x.shape[2:]) for x in (seen, outputs, actions))
        lessons = Lessons(
            actions,
            log_probabilities(outputs)[actions, np.arange(len(actions))],
            (advantages - advantages.mean()) / max(1e-4, advantages.std()),
            advantages + values.ravel(),
        )
        usable = np.flatnonzero(replays | (not strategy.parsed().replays_only()))
        size = ppo["minibatch_size"]
        for _ in range(ppo["num_epochs"]):
            order = rng.permutation(usable)
            for chosen in (order[start : start + size] for start in range(0, len(order), size)):
                output = network(seen[chosen], learning=True)
                network.descend(loss_slopes(output, lessons.at(chosen), ppo))
        if iteration in {iterations * quarter // 4 for quarter in (1, 2, 3, 4)}:
            yield float(task.evaluate(network, final=iteration == iterations))
    task.close()
