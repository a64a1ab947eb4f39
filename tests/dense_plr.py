"""Prioritized Level Replay written straight from the formula: the oracle for `plr`."""

import numpy as np


class DensePLR:
    def __init__(self, size, temperature=0.1, staleness=0.1, smoothing=1.0, **options):
        self.beta, self.rho, self.alpha = temperature, staleness, smoothing
        self.transform = options.get("transform", "rank")
        self.k, self.epsilon = options.get("k", 10), options.get("epsilon", 0.05)
        self.scores = np.zeros(size)
        self.last_played = np.zeros(size)
        self.clock = 0

    def update(self, episodes):
        """`episodes` are one round's (level, score), in ticket order."""
        for level, _ in episodes:
            self.clock += 1
            self.last_played[level] = self.clock
        for level in {level for level, _ in episodes}:
            scores = [score for other, score in episodes if other == level]
            mean = sum(scores) / len(scores)
            self.scores[level] = (1 - self.alpha) * self.scores[level] + self.alpha * mean

    def score_weights(self, scores):
        if self.transform == "power":
            weights = (scores / (scores.max() or 1)) ** (1 / self.beta)
            return weights if weights.any() else np.ones(len(scores))
        if self.transform == "softmax":
            return np.exp((scores - scores.max()) / self.beta)
        ranks = np.arange(1, len(scores) + 1)
        by_rank = {
            "rank": ranks ** (-1 / self.beta),
            "greedy": ranks == 1,
            "epsilon_greedy": (ranks == 1) * (1 - self.epsilon) + self.epsilon / len(ranks),
            "top_k": ranks <= self.k,
        }[self.transform]
        # Tied levels share the ranks that they span.
        return np.array([by_rank[(scores > s).sum() : (scores >= s).sum()].mean() for s in scores])

    def replay_probabilities(self):
        """Over the levels that were seen; 0 elsewhere."""
        seen = self.last_played > 0
        weights = self.score_weights(self.scores[seen])
        staleness = self.clock - self.last_played[seen]
        result = np.zeros(len(seen))
        result[seen] = weights / weights.sum()
        if staleness.any():
            result[seen] = (1 - self.rho) * result[seen] + self.rho * staleness / staleness.sum()
        return result
