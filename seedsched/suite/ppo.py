"""A small PPO, which on these tasks is many times faster than RLlib's."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypedDict

import numpy as np

from seedsched.core.levels import Level
from seedsched.evaluation.results import Played
from seedsched.run.run import Run
from seedsched.run.worker import Worker
from seedsched.scoring.rollouts import RolloutScorer

_RETURN_DISCOUNT = 0.99  # for `RewardScale`, whatever PPO's gamma is, as in the Procgen papers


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

    def learn(self, observations: np.ndarray, samples: Samples, orders: list[np.ndarray]) -> None:
        """Train for one epoch on each of `orders`, which are shuffled indices of the samples."""
        size = self.ppo.minibatch_size
        for order in orders:
            for start in range(0, len(order), size):
                minibatch = order[start : start + size]
                output = self(observations[minibatch], learning=True)
                self.descend(loss_gradient(output, samples.at(minibatch), self.ppo))


class AgentStep(NamedTuple):
    rewards: np.ndarray
    dones: np.ndarray
    truncated: np.ndarray  # where a time limit ended the episode
    final_observations: np.ndarray | None  # of the truncated episodes


class Agent(Protocol):
    """A network, and the environments in which it plays a worker's levels."""

    @property
    def network(self) -> Network: ...

    def observe(self) -> np.ndarray: ...

    def assignments(self) -> np.ndarray:
        """Return a row for each lane: its ticket, its level's index, and whether it is a replay."""

    def step(self, actions: np.ndarray) -> AgentStep: ...

    def play(self, levels: list[Level], rng: np.random.Generator) -> list[Played]:
        """Play one episode on each level, without disturbing the training episodes."""

    def close(self) -> None: ...


def sample_actions(output: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sample from the softmax of a network's logits, by the Gumbel-max trick."""
    logits = output[:, :-1]
    return (logits + rng.gumbel(size=logits.shape)).argmax(1)


def log_probabilities(output: np.ndarray) -> np.ndarray:
    """Return the log softmax, with a row for each action: NumPy sums along short rows slowly."""
    logits = output.T[:-1].copy()
    logits -= logits.max(0)
    return logits - np.log(np.exp(logits).sum(0))


class RewardScale:
    """Divides rewards by the standard deviation of the discounted returns so far."""

    def __init__(self, lanes: int) -> None:
        self._running = np.zeros(lanes)  # each lane's discounted return
        self._moments = np.array([1e-4, 0, 1e-4])  # the returns' count, sum and sum of squares

    def __call__(self, rewards: np.ndarray, dones: np.ndarray) -> np.ndarray:
        returns = _RETURN_DISCOUNT * self._running + rewards
        self._moments += len(returns), returns.sum(), np.square(returns).sum()
        self._running = returns * ~dones  # a new episode starts from 0
        _, mean, mean_square = self._moments / self._moments[0]
        deviation = np.sqrt(mean_square - mean**2 + 1e-8)
        return (rewards / deviation).clip(-10, 10)


class Samples(NamedTuple):
    """One entry for each step that is trained on."""

    actions: np.ndarray
    log_p: np.ndarray  # of the action, when it was taken
    advantages: np.ndarray
    targets: np.ndarray
    values: np.ndarray  # the critic's, when the action was taken

    def at(self, indices: np.ndarray) -> Samples:
        return Samples(*(column[indices] for column in self))


def loss_gradient(output: np.ndarray, samples: Samples, ppo: PPOSettings) -> np.ndarray:
    """Return the gradient of PPO's loss (clipped gain, entropy, squared error) for the outputs."""
    log_p = log_probabilities(output)
    p = np.exp(log_p)
    taken = (samples.actions, np.arange(len(output)))  # the entries of the actions that were taken
    ratio = np.exp(log_p[taken] - samples.log_p)
    unclipped = np.sign(samples.advantages) * (ratio - 1) < ppo.clip
    gain = unclipped * ratio * samples.advantages  # a clipped sample has no gradient
    negative_entropy = (p * log_p).sum(0)
    logit_gradients = p * (gain + ppo.entropy_coeff * (log_p - negative_entropy))
    logit_gradients[taken] -= gain
    value_gradients = 2 * ppo.value_coeff * (output[:, -1] - samples.targets)
    return np.vstack([logit_gradients, value_gradients], dtype=np.float32).T / len(output)


class PPOState(TypedDict):
    rng: np.random.Generator
    scale: RewardScale | None
    scorer: dict[str, Any]


class PPO:
    """Trains an agent on the levels that a worker is given, and scores them if the run needs it."""

    def __init__(self, run: Run, worker: Worker, agent: Agent, ppo: PPOSettings) -> None:
        self._worker = worker
        self._agent = agent
        self._ppo = ppo
        self._needs = run.view.learner_needs()
        self._rng = np.random.default_rng(run.config.seed)
        self._scale = RewardScale(ppo.lanes) if ppo.normalize_returns else None
        self._scorer = RolloutScorer(
            run, gamma=ppo.gamma, gae_lambda=ppo.gae_lambda, autoreset_mode="same_step"
        )

    def iterate(self) -> None:
        """Play a rollout, report it and learn from it. The caller then ends the round."""
        network = self._agent.network
        with self._worker.rollout():
            steps = [self._step() for _ in range(self._ppo.rollout_steps)]
        # Each array is indexed by step, and then by lane.
        rollout = [np.stack(column) for column in zip(*steps, strict=True)]
        observations, outputs, actions, rewards, dones, assignments = rollout
        tickets, levels, replays = np.moveaxis(assignments, -1, 0)
        values = outputs[..., -1]
        last_values = network(self._agent.observe())[:, -1]
        if self._needs.score:
            self._scorer.report(
                tickets=tickets,
                levels=levels,
                dones=dones,
                logits=outputs[..., :-1],
                rewards=rewards,
                values=values,
                last_values=last_values,
            )

        advantages = self._advantages(rewards, dones, values, last_values).ravel()
        actions = actions.ravel()
        log_p = log_probabilities(_flattened(outputs))
        samples = Samples(
            actions=actions,
            log_p=log_p[actions, np.arange(len(actions))],
            advantages=(advantages - advantages.mean()) / max(1e-4, advantages.std()),
            targets=advantages + values.ravel(),
            values=values.ravel(),
        )
        trained_on = (
            np.flatnonzero(replays) if self._needs.replays_only else np.arange(len(actions))
        )
        orders = [self._rng.permutation(trained_on) for _ in range(self._ppo.epochs)]
        network.learn(_flattened(observations), samples, orders)

    def state_dict(self) -> PPOState:
        """Return what is carried from one iteration to the next, apart from the agent."""
        return {"rng": self._rng, "scale": self._scale, "scorer": self._scorer.state_dict()}

    def load_state_dict(self, state: PPOState) -> None:
        self._rng = state["rng"]
        self._scale = state["scale"]
        self._scorer.load_state_dict(state["scorer"])

    def _step(self) -> tuple[np.ndarray, ...]:
        agent = self._agent
        observations = agent.observe()
        assignments = agent.assignments()
        output = agent.network(observations)
        actions = sample_actions(output, self._rng)
        rewards, dones, truncated, final_observations = agent.step(actions)
        if self._scale is not None:
            rewards = self._scale(rewards, dones)
        if final_observations is not None:  # bootstrap at a time limit, as RLlib does
            rewards[truncated] += self._ppo.gamma * agent.network(final_observations)[:, -1]
        return observations, output, actions, rewards, dones, assignments

    def _advantages(
        self, rewards: np.ndarray, dones: np.ndarray, values: np.ndarray, last_values: np.ndarray
    ) -> np.ndarray:
        """Return the generalised advantage estimates (GAE)."""
        advantages = np.zeros_like(values)
        advantage = np.zeros_like(last_values)
        next_values = last_values
        for t in reversed(range(len(values))):
            future = next_values + self._ppo.gae_lambda * advantage
            discount = self._ppo.gamma * ~dones[t]  # 0 where the episode ended
            advantage = rewards[t] - values[t] + discount * future
            advantages[t] = advantage
            next_values = values[t]
        return advantages


def _flattened(array: np.ndarray) -> np.ndarray:
    """Merge the axes of steps and lanes into one axis of samples."""
    return array.reshape(-1, *array.shape[2:])
