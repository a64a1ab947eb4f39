"""The learner's connectors: they normalise rewards, score episodes, and drop non-replays."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.connectors import learner
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.rl_module import RLModule
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from torch import distributed

from seedsched.core.registry import LearnerNeeds
from seedsched.core.reports import Reports
from seedsched.core.strategies import POLICY_SCORES
from seedsched.rllib.preprocessing import CLIP, ReturnNormalizer
from seedsched.rllib.ray_internals import FEATURES
from seedsched.scoring.scores import EpisodePart, PartScorer, Signals, check_finite

Batch = dict[str, dict[str, torch.Tensor]]  # by module, then by column
_KEY = "seedsched_parts"
_SLICE = 512  # steps, where the learner has no minibatches

_LARGE_BATCH = 1 << 22  # numbers in all its observations
_STOCK_CONNECTORS = {
    learner.AddOneTsToEpisodesAndTruncate,
    learner.AddObservationsFromEpisodesToBatch,
    learner.AddColumnsFromEpisodesToTrainBatch,
    learner.AddTimeDimToBatchAndZeroPad,
    learner.AddStatesFromEpisodesToBatch,
    learner.BatchIndividualItems,
    learner.NumpyToTensor,
}


class NothingToTrainOn(Exception):
    """Under robust PLR, the batch held no replay."""


class NoteEpisodes(ConnectorV2):
    """Runs first: later connectors add a step to every episode, and mark it as truncated."""

    def __call__(
        self,
        *,
        batch: Batch,
        episodes: list[SingleAgentEpisode],
        shared_data: dict[str, Any],
        **kwargs: Any,
    ) -> Batch:
        infos = [episode.get_infos(-1) for episode in episodes]
        parts = [
            EpisodePart(
                ticket=int(info["ticket"]),
                level=int(info["level_id"]),
                first_step=episode.t_started,
                start=0,  # known once the batch is laid out
                steps=len(episode),
                ends=episode.is_done,
                terminal=episode.is_terminated,
            )
            for episode, info in zip(episodes, infos, strict=True)
        ]
        shared_data[_KEY] = parts, [bool(info["replay"]) for info in infos]
        return batch


class ScoreEpisodes(ConnectorV2):
    """Runs last, in place of PPO's GAE connector, which it then calls.

    RLlib keeps only standardised advantages, so the raw ones are computed here, from the same
    rewards and values.
    """

    def __init__(
        self,
        gae: ConnectorV2 | None,
        scorer: PartScorer | None,
        normalizer: ReturnNormalizer | None,
        needs: LearnerNeeds,
        in_step: bool = False,
        minibatch: int | None = None,
        trust_features: bool = False,
    ) -> None:
        """Keep the settings. `in_step` says that other learners get the rest of each batch."""
        super().__init__()
        self.gae, self.scorer, self.normalizer = gae, scorer, normalizer
        self.needs, self.in_step = needs, in_step
        self.minibatch, self.trust_features = minibatch, trust_features
        self.waiting: list[Reports] = []  # scores that the driver has yet to collect

    def __call__(
        self,
        *,
        rl_module: RLModule,
        batch: Batch,
        episodes: list[SingleAgentEpisode],
        shared_data: dict[str, Any],
        **kwargs: Any,
    ) -> Batch:
        parts, replays = shared_data[_KEY]
        columns, module = batch[DEFAULT_MODULE_ID], rl_module[DEFAULT_MODULE_ID].unwrapped()
        # A recurrent batch is (sequences, time), and each part starts a new sequence.
        width = columns[Columns.REWARDS].shape[1] if columns[Columns.REWARDS].ndim == 2 else 1
        rows = np.array([-(-len(episode) // width) for episode in episodes])
        starts = ((np.cumsum(rows) - rows) * width).tolist()
        parts = [part._replace(start=start) for part, start in zip(parts, starts, strict=True)]

        raw, features = None, columns.pop(FEATURES, None)
        if self.normalizer is not None:
            raw = _flat(columns[Columns.REWARDS])
            factor = self.normalizer.update(self._rewards_in_order(raw, parts))
            columns[Columns.REWARDS] = (columns[Columns.REWARDS] * factor).clamp(-CLIP, CLIP)
        if self.scorer is None and self.gae is None:
            return batch
        with torch.no_grad():
            at_once = max(1, (self.minibatch or _SLICE) // width)
            if features is not None and self.trust_features:
                values = _values_from_features(module, columns, features, at_once)
            else:
                values = _values_in_slices(module, columns, at_once)
        if self.scorer is not None:
            self._score(self.scorer, parts, columns, values, raw)
        if self.needs.replays_only:
            episodes = list(itertools.compress(episodes, replays))
            if not episodes:
                raise NothingToTrainOn
            kept = np.flatnonzero(np.repeat(replays, rows))
            batch[DEFAULT_MODULE_ID] = tree.map_structure(lambda column: column[kept], columns)
            values = values[kept]
        if self.gae is None:
            return batch
        batch[DEFAULT_MODULE_ID][Columns.VF_PREDS] = values  # for a loss that clips around them
        with _with_known_values(module, values):
            return self.gae(
                rl_module=rl_module,
                batch=batch,
                episodes=episodes,
                shared_data=shared_data,
                **kwargs,
            )

    def _rewards_in_order(
        self, rewards: np.ndarray, parts: list[EpisodePart]
    ) -> list[tuple[int, np.ndarray]]:
        """Return the whole batch's tickets and rewards, so that learners share a normaliser."""
        found = [(part.ticket, part.first_step, rewards[part.rows]) for part in parts]
        if self.in_step:
            shares = [found] * distributed.get_world_size()
            distributed.all_gather_object(shares, found)
            # RLlib deals the episodes out by length, and cuts some in two.
            found = sorted(itertools.chain(*shares), key=lambda entry: entry[:2])
        return [(ticket, own) for ticket, _, own in found]

    def _score(
        self,
        scorer: PartScorer,
        parts: list[EpisodePart],
        columns: dict[str, torch.Tensor],
        values: torch.Tensor,
        raw_rewards: np.ndarray | None,
    ) -> None:
        rewards, logits = _flat(columns[Columns.REWARDS]), None
        if scorer.score in POLICY_SCORES:
            logits = _flat(columns[Columns.ACTION_DIST_INPUTS]).reshape(len(rewards), -1)
        # The row that RLlib added after each part holds the next observation's value.
        signals = Signals(rewards, _flat(values), logits, raw_rewards)
        played = [part for part in parts if part.steps]
        scores = scorer.scores(played, signals, self.needs.scores_unfinished)
        check_finite(scorer.score, scores.fragments)
        self.waiting.append(scores)


def _flat(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy().reshape(-1)


def sees_what_runners_saw(connectors: list[ConnectorV2]) -> bool:
    """Return whether the runners' features hold. Any other connector may change observations."""
    return set(map(type, connectors)) <= _STOCK_CONNECTORS


def _values_from_features(
    module: RLModule, columns: dict[str, Any], features: torch.Tensor, rows: int
) -> torch.Tensor:
    """Return the values. Only the row that RLlib adds after each part goes through the CNN."""
    values = module.compute_values(columns, embeddings=features)
    for added in (~columns[Columns.LOSS_MASK]).nonzero().flatten().split(rows):
        values[added] = module.compute_values({Columns.OBS: columns[Columns.OBS][added]})
    return values


def _values_in_slices(module: RLModule, columns: dict[str, Any], rows: int) -> torch.Tensor:
    """Return the values. Pictures go in slices, so that this needs no more memory than training."""
    if sum(part.numel() for part in tree.flatten(columns[Columns.OBS])) < _LARGE_BATCH:
        return module.compute_values(columns)
    total = len(columns[Columns.REWARDS])

    def cut(start: int, column: Any) -> Any:
        if isinstance(column, dict | tuple):
            return tree.map_structure(functools.partial(cut, start), column)
        by_row = isinstance(column, torch.Tensor | np.ndarray | list) and len(column) == total
        return column[start : start + rows] if by_row else column

    slices = ({k: cut(start, x) for k, x in columns.items()} for start in range(0, total, rows))
    return torch.cat([module.compute_values(part) for part in slices])


@contextlib.contextmanager
def _with_known_values(module: RLModule, values: torch.Tensor) -> Iterator[None]:
    """Spare RLlib's GAE its own pass over the batch."""
    module.compute_values = lambda batch, **kwargs: values
    try:
        yield
    finally:
        del module.compute_values


class SetFramesAside(ConnectorV2):
    """Runs last, and puts row numbers in the pictures' place. RLlib would copy them each epoch."""

    def __init__(self) -> None:
        super().__init__()
        self.frames: torch.Tensor | None = None

    def __call__(self, *, batch: Batch, **kwargs: Any) -> Batch:
        columns = batch[DEFAULT_MODULE_ID]
        seen = columns[Columns.OBS]
        if torch.is_tensor(seen) and seen.ndim >= 4 and Columns.SEQ_LENS not in columns:
            self.frames, columns[Columns.OBS] = seen, torch.arange(len(seen), device=seen.device)
        return batch

    def put_back(self, minibatch: Batch) -> None:
        if self.frames is not None:
            columns = minibatch[DEFAULT_MODULE_ID]
            columns[Columns.OBS] = self.frames.index_select(0, columns[Columns.OBS])
