"""A small PPO, which on these tasks is many times faster than RLlib's."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from seedsched.core.levels import Level
from seedsched.evaluation.results import Played
from seedsched.run.run import Run
from seedsched.run.worker import Worker
from seedsched.scoring.rollouts import RolloutScorer

_RETURN_DISCOUNT = 0.99  # of the reward scale, whatever PPO's is, as in the Procgen papers


@dataclass(frozen=True)
class PPOSettings:
    iterations: int = 80
    lanes: int = 64
    rollout_steps: int = 64  # of each lane
    minibatch_size: int = 512
    epochs: int = 4
    lr: float = 0.001
    gamma: float = 0.99
    gae_lambda: float = 0.95
    clip: float = 0.2
    entropy_coeff: float = 0.01
    value_coeff: float = 0.5  # of the squared error
    grad_clip: float = 0.5
    adam_eps: float = 1e-8
    normalize_returns: bool = False


class Network(ABC):
    ppo: PPOSettings

    @abstractmethod
    def __call__(self, observations: np.ndarray, learning: bool = False) -> np.ndarray:
        """Return, for each observation, the logits and then the value."""

    @abstractmethod
    def descend(self, gradient: np.ndarray) -> None:
        """Take a step, given the loss's gradient for the outputs of the last `learning` call."""

    def learn(self, seen: np.ndarray, samples: Samples, orders: list[np.ndarray]) -> None:
        """Train for one epoch on each order of the samples."""
        size = self.ppo.minibatch_size
        for order in orders:
            for chosen in (order[start : start + size] for start in range(0, len(order), size)):
                output = self(seen[chosen], learning=True)
                self.descend(loss_gradient(output, samples.at(chosen), self.ppo))


class AgentStep(NamedTuple):
    rewards: np.ndarray
    dones: np.ndarray
    cut: np.ndarray  # where a time limit ended the episode
    finals: np.ndarray | None  # the last observations of those episodes


class Agent(Protocol):
    """A network, and the environments in which it plays a worker's levels."""

    @property
    def network(self) -> Network: ...

    def observe(self) -> np.ndarray: ...

    def drawn(self) -> np.ndarray:
        """Return a row for each lane: its ticket, its level's index, and whether it is a replay."""

    def step(self, actions: np.ndarray) -> AgentStep: ...

    def play(self, levels: list[Level], rng: np.random.Generator) -> list[Played]:
        """Play one episode on each level, apart from training."""

    def close(self) -> None: ...


def sample(output: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    logits = output[:, :-1]
    return (logits + rng.gumbel(size=logits.shape)).argmax(1)


def log_probabilities(output: np.ndarray) -> np.ndarray:
    """Return a row for each action, because NumPy sums along short rows slowly."""
    logits = output.T[:-1].copy()
    logits -= logits.max(0)
    return logits - np.log(np.exp(logits).sum(0))


class RewardScale:
    """Divides rewards by the standard deviation of the discounted returns so far."""

    def __init__(self, lanes: int) -> None:
        self._running, self._moments = np.zeros(lanes), np.array([1e-4, 0, 1e-4])

    def __call__(self, rewards: np.ndarray, dones: np.ndarray) -> np.ndarray:
        running = _RETURN_DISCOUNT * self._running + rewards
        self._moments += len(running), running.sum(), np.square(running).sum()
        self._running, (_, mean, square) = running * ~dones, self._moments / self._moments[0]
        return (rewards / np.sqrt(square - mean**2 + 1e-8)).clip(-10, 10)


class Samples(NamedTuple):
    """One entry for each step that is trained on."""

    actions: np.ndarray
    log_p: np.ndarray  # of the action, when it was taken
    advantages: np.ndarray
    targets: np.ndarray
    values: np.ndarray  # the critic's, when the action was taken

    def at(self, chosen: np.ndarray) -> Samples:
        return Samples(*(column[chosen] for column in self))


def loss_gradient(output: np.ndarray, samples: Samples, ppo: PPOSettings) -> np.ndarray:
    """Return the gradient of PPO's loss (clipped gain, entropy, squared error) for the outputs."""
    log_p = log_probabilities(output)
    p, taken = np.exp(log_p), (samples.actions, np.arange(len(output)))
    ratio = np.exp(log_p[taken] - samples.log_p)
    unclipped = np.sign(samples.advantages) * (ratio - 1) < ppo.clip
    gain = unclipped * ratio * samples.advantages
    logits = p * (gain + ppo.entropy_coeff * (log_p - (p * log_p).sum(0)))
    logits[taken] -= gain
    value = 2 * ppo.value_coeff * (output[:, -1] - samples.targets)
    return np.vstack([logits, value], dtype=np.float32).T / len(output)


class PPO:
    def __init__(self, run: Run, worker: Worker, agent: Agent, ppo: PPOSettings) -> None:
        self._worker, self._agent, self._ppo = worker, agent, ppo
        self._needs, self._rng = run.view.learner_needs(), np.random.default_rng(run.config.seed)
        self._scale = RewardScale(ppo.lanes) if ppo.normalize_returns else None
        self._scorer = RolloutScorer(
            run, gamma=ppo.gamma, gae_lambda=ppo.gae_lambda, autoreset_mode="same_step"
        )

    def iterate(self) -> None:
        """Play a rollout, report it and learn from it. The caller then ends the round."""
        network = self._agent.network
        with self._worker.rollout():
            rows = [self._step() for _ in range(self._ppo.rollout_steps)]
        seen, outputs, actions, rewards, dones, drawn = map(np.stack, zip(*rows, strict=True))
        tickets, levels, replays = np.moveaxis(drawn, -1, 0)
        values, ahead = outputs[..., -1], network(self._agent.observe())[:, -1]
        if self._needs.score:
            signals = {"rewards": rewards, "values": values, "last_values": ahead}
            logits = outputs[..., :-1]
            self._scorer.report(
                tickets=tickets, levels=levels, dones=dones, logits=logits, **signals
            )

        advantages = self._advantages(rewards, dones, values, ahead).ravel()
        seen, outputs, actions = (x.reshape(-1, *x.shape[2:]) for x in (seen, outputs, actions))
        samples = Samples(
            actions,
            log_probabilities(outputs)[actions, np.arange(len(actions))],
            (advantages - advantages.mean()) / max(1e-4, advantages.std()),
            advantages + values.ravel(),
            values.ravel(),
        )
        usable = np.flatnonzero(replays | (not self._needs.replays_only))
        orders = [self._rng.permutation(usable) for _ in range(self._ppo.epochs)]
        network.learn(seen, samples, orders)

    def state_dict(self) -> dict[str, Any]:
        """Return what is carried from one iteration to the next, apart from the agent."""
        return {"rng": self._rng, "scale": self._scale, "scorer": self._scorer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rng, self._scale = state["rng"], state["scale"]
        self._scorer.load_state_dict(state["scorer"])

    def _step(self) -> tuple[np.ndarray, ...]:
        agent = self._agent
        seen, drawn = agent.observe(), agent.drawn()
        output = agent.network(seen)
        actions = sample(output, self._rng)
        rewards, dones, cut, finals = agent.step(actions)
        rewards = self._scale(rewards, dones) if self._scale else rewards
        if finals is not None:  # as RLlib does, bootstrap where the time limit cut an episode
            rewards[cut] += self._ppo.gamma * agent.network(finals)[:, -1]
        return seen, output, actions, rewards, dones, drawn

    def _advantages(
        self, rewards: np.ndarray, dones: np.ndarray, values: np.ndarray, ahead: np.ndarray
    ) -> np.ndarray:
        advantages, running = np.zeros_like(values), np.zeros_like(ahead)
        for t in reversed(range(len(values))):
            future = ahead + self._ppo.gae_lambda * running
            running = rewards[t] - values[t] + self._ppo.gamma * ~dones[t] * future
            advantages[t], ahead = running, values[t]
        return advantages
