"""The learner's connectors: they normalise rewards, score episodes, and drop non-replays."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import tree
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.rl_module import RLModule
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from torch import distributed

from seedsched.core.strategies.plr import POLICY_SCORES
from seedsched.rllib.integration import values as critic
from seedsched.rllib.integration.normalizers import CLIP, ReturnNormalizer
from seedsched.rllib.internals import FEATURES
from seedsched.scoring import unfinished
from seedsched.scoring.chunks import Chunk, ChunkScorer, Fragment, check_finite

Batch = dict[str, dict[str, torch.Tensor]]  # by module, then by column
_KEY = "seedsched_chunks"
_SLICE = 512  # steps, where the learner has no minibatches


class NothingToTrainOn(Exception):
    """Under robust PLR, the batch held no replay."""


class _Facts(NamedTuple):
    ticket: int
    level: int
    replay: bool
    first_step: int
    steps: int
    terminated: bool
    ends: bool


class NoteEpisodes(ConnectorV2):
    """Runs first: later connectors add a step to every chunk, and mark it as truncated."""

    def __call__(
        self,
        *,
        batch: Batch,
        episodes: list[SingleAgentEpisode],
        shared_data: dict[str, Any],
        **kwargs: Any,
    ) -> Batch:
        shared_data[_KEY] = [
            _Facts(
                int(info["ticket"]),
                int(info.get("level_number", info["level_index"])),
                bool(info["replay"]),
                episode.t_started,
                len(episode),
                episode.is_terminated,
                episode.is_done,
            )
            for episode in episodes
            for info in [episode.get_infos(-1)]
        ]
        return batch


class ScoreEpisodes(ConnectorV2):
    """Runs last, in place of PPO's GAE connector, which it then calls.

    RLlib keeps only standardised advantages, so the raw ones are computed here, from the same
    rewards and values.
    """

    def __init__(
        self,
        gae: ConnectorV2 | None,
        scorer: ChunkScorer | None,
        normalizer: ReturnNormalizer | None,
        replays_only: bool,
        in_step: bool = False,
        minibatch: int | None = None,
        trust_features: bool = False,
        scores_unfinished: bool = False,
    ) -> None:
        """`in_step` says that other learners get the rest of each batch at the same time."""
        super().__init__()
        self.gae, self.scorer, self.normalizer = gae, scorer, normalizer
        self.replays_only, self.in_step = replays_only, in_step
        self.minibatch, self.trust_features = minibatch, trust_features
        self.scores_unfinished = scores_unfinished
        self.fragments: list[Fragment] = []
        self.unfinished: list[unfinished.Unfinished] = []

    def __call__(
        self,
        *,
        rl_module: RLModule,
        batch: Batch,
        episodes: list[SingleAgentEpisode],
        shared_data: dict[str, Any],
        **kwargs: Any,
    ) -> Batch:
        facts: list[_Facts] = shared_data[_KEY]
        columns, module = batch[DEFAULT_MODULE_ID], rl_module[DEFAULT_MODULE_ID].unwrapped()
        # A recurrent batch is (sequences, time), and each chunk starts a new sequence.
        width = columns[Columns.REWARDS].shape[1] if columns[Columns.REWARDS].ndim == 2 else 1
        rows = np.array([-(-len(episode) // width) for episode in episodes])
        starts = ((np.cumsum(rows) - rows) * width).tolist()
        spans = [slice(start, start + f.steps) for start, f in zip(starts, facts, strict=True)]

        raw, features = None, columns.pop(FEATURES, None)
        if self.normalizer is not None:
            raw = _flat(columns[Columns.REWARDS])
            factor = self.normalizer.update(self._stretches(raw, facts, spans))
            columns[Columns.REWARDS] = (columns[Columns.REWARDS] * factor).clamp(-CLIP, CLIP)
        if self.scorer is None and self.gae is None:
            return batch
        with torch.no_grad():
            at_once = max(1, (self.minibatch or _SLICE) // width)
            if features is not None and self.trust_features:
                values = critic.from_features(module, columns, features, at_once)
            else:
                values = critic.in_slices(module, columns, at_once)
        if self.scorer is not None:
            chunks = list(self._chunks(columns, values, raw, facts, spans))
            fragments = self.scorer.fragments(chunks)
            check_finite(self.scorer.score, fragments)
            if self.scores_unfinished:
                fragments, parts = unfinished.split(chunks, fragments)
                self.unfinished += parts
            self.fragments += fragments

        if self.replays_only:
            episodes = [episode for episode, f in zip(episodes, facts, strict=True) if f.replay]
            if not episodes:
                raise NothingToTrainOn
            kept = np.flatnonzero(np.repeat([f.replay for f in facts], rows))
            batch[DEFAULT_MODULE_ID] = tree.map_structure(lambda column: column[kept], columns)
            values = values[kept]
        if self.gae is None:
            return batch
        batch[DEFAULT_MODULE_ID][Columns.VF_PREDS] = values  # for a loss that clips around them
        with critic.known(module, values):
            return self.gae(
                rl_module=rl_module,
                batch=batch,
                episodes=episodes,
                shared_data=shared_data,
                **kwargs,
            )

    def _stretches(
        self, rewards: np.ndarray, facts: list[_Facts], spans: list[slice]
    ) -> list[tuple[int, np.ndarray]]:
        """The tickets and rewards of the whole batch, so that all learners keep one normaliser."""
        found = [(f.ticket, f.first_step, rewards[s]) for f, s in zip(facts, spans, strict=True)]
        if self.in_step:
            shares = [found] * distributed.get_world_size()
            distributed.all_gather_object(shares, found)
            # RLlib deals the episodes out by length, and cuts some in two.
            found = sorted(itertools.chain(*shares), key=lambda stretch: stretch[:2])
        return [(ticket, stretch) for ticket, _, stretch in found]

    def _chunks(
        self,
        columns: dict[str, torch.Tensor],
        values: torch.Tensor,
        raw: np.ndarray | None,
        facts: list[_Facts],
        spans: list[slice],
    ) -> Iterator[Chunk]:
        rewards, estimates, logits = _flat(columns[Columns.REWARDS]), _flat(values), None
        if self.scorer is not None and self.scorer.score in POLICY_SCORES:
            logits = _flat(columns[Columns.ACTION_DIST_INPUTS]).reshape(len(rewards), -1)
        for f, span in zip(facts, spans, strict=True):
            if f.steps:
                # The row that RLlib added after the chunk holds the next state's value.
                ahead = np.append(estimates[span], 0.0 if f.terminated else estimates[span.stop])
                policy = None if logits is None else logits[span]
                unscaled = None if raw is None else raw[span]
                yield Chunk(
                    f.ticket, f.level, f.first_step, rewards[span], ahead, policy, f.ends, unscaled
                )


def _flat(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy().reshape(-1)
