"""The learner's connectors: they normalise rewards, score episodes, and drop non-replays."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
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
_PARTS_KEY = "seedsched_parts"  # in `shared_data`, from `NoteEpisodes` to `ScoreEpisodes`
_DEFAULT_SLICE_STEPS = 512  # for a learner that has no minibatch size
_LARGE_BATCH = 2**22  # array elements, over all of a batch's observations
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
    """Records each episode's ticket, level and end, for `ScoreEpisodes`.

    It runs first, because later connectors add a step to every episode and mark it as truncated.
    """

    def __call__(
        self,
        *,
        batch: Batch,
        episodes: list[SingleAgentEpisode],
        shared_data: dict[str, Any],
        **kwargs: object,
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
        replays = [bool(info["replay"]) for info in infos]
        shared_data[_PARTS_KEY] = parts, replays
        return batch


class ScoreEpisodes(ConnectorV2):
    """Normalises rewards and scores episodes. It replaces PPO's GAE connector, and calls it last.

    RLlib keeps only standardised advantages, so the raw advantages are computed here, from the same
    rewards and values.

    Attributes:
        in_step: Whether other learners get the rest of each batch, and update at the same time.
        trust_features: Whether the CNN features that the runners sent still fit the observations.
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
        super().__init__()
        self.gae = gae
        self.scorer = scorer
        self.normalizer = normalizer
        self.needs = needs
        self.in_step = in_step
        self.minibatch = minibatch
        self.trust_features = trust_features
        self.waiting: list[Reports] = []  # scores that the driver has yet to collect

    def __call__(
        self,
        *,
        rl_module: RLModule,
        batch: Batch,
        episodes: list[SingleAgentEpisode],
        shared_data: dict[str, Any],
        **kwargs: object,
    ) -> Batch:
        parts, replays = shared_data[_PARTS_KEY]
        columns = batch[DEFAULT_MODULE_ID]
        module = rl_module[DEFAULT_MODULE_ID].unwrapped()
        # A recurrent batch is (sequences, time), and each part starts a new sequence.
        is_recurrent = columns[Columns.REWARDS].ndim == 2
        steps_per_row = columns[Columns.REWARDS].shape[1] if is_recurrent else 1
        rows_per_part = np.array([math.ceil(len(episode) / steps_per_row) for episode in episodes])
        first_rows = np.cumsum(rows_per_part) - rows_per_part
        starts = (first_rows * steps_per_row).tolist()
        parts = [part._replace(start=start) for part, start in zip(parts, starts, strict=True)]

        features = columns.pop(FEATURES, None)
        raw_rewards = None
        if self.normalizer is not None:
            raw_rewards = _flat(columns[Columns.REWARDS])
            factor = self.normalizer.update(self._rewards_in_order(raw_rewards, parts))
            columns[Columns.REWARDS] = (columns[Columns.REWARDS] * factor).clamp(-CLIP, CLIP)
        if self.scorer is None and self.gae is None:
            return batch
        with torch.no_grad():
            slice_rows = max(1, (self.minibatch or _DEFAULT_SLICE_STEPS) // steps_per_row)
            if features is not None and self.trust_features:
                values = _values_from_features(module, columns, features, slice_rows)
            else:
                values = _values_in_slices(module, columns, slice_rows)
        if self.scorer is not None:
            self._score(self.scorer, parts, columns, values, raw_rewards)
        if self.needs.replays_only:
            episodes = list(itertools.compress(episodes, replays))
            if not episodes:
                raise NothingToTrainOn
            kept = np.flatnonzero(np.repeat(replays, rows_per_part))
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
        chunks = [(part.ticket, part.first_step, rewards[part.rows]) for part in parts]
        if self.in_step:
            by_rank = [chunks] * distributed.get_world_size()  # the gather overwrites each entry
            distributed.all_gather_object(by_rank, chunks)
            # RLlib deals the episodes out by length, and cuts some in two. So sort the chunks by
            # ticket and first step.
            chunks = sorted(itertools.chain(*by_rank), key=lambda chunk: chunk[:2])
        return [(ticket, chunk_rewards) for ticket, _, chunk_rewards in chunks]

    def _score(
        self,
        scorer: PartScorer,
        parts: list[EpisodePart],
        columns: dict[str, torch.Tensor],
        values: torch.Tensor,
        raw_rewards: np.ndarray | None,
    ) -> None:
        rewards = _flat(columns[Columns.REWARDS])
        logits = None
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


def keeps_observations(connectors: list[ConnectorV2]) -> bool:
    """Return whether these are all RLlib's default connectors, which change no observation."""
    return set(map(type, connectors)) <= _STOCK_CONNECTORS


def _values_from_features(
    module: RLModule, columns: dict[str, Any], features: torch.Tensor, rows: int
) -> torch.Tensor:
    """Return the values. Only the row that RLlib adds after each part goes through the CNN."""
    values = module.compute_values(columns, embeddings=features)
    added_rows = (~columns[Columns.LOSS_MASK]).nonzero().flatten()
    for added in added_rows.split(rows):
        values[added] = module.compute_values({Columns.OBS: columns[Columns.OBS][added]})
    return values


def _values_in_slices(module: RLModule, columns: dict[str, Any], rows: int) -> torch.Tensor:
    """Return the values. Pictures go in slices, so that this needs no more memory than training."""
    if sum(array.numel() for array in tree.flatten(columns[Columns.OBS])) < _LARGE_BATCH:
        return module.compute_values(columns)
    total = len(columns[Columns.REWARDS])

    def cut(start: int, column: object) -> object:
        if isinstance(column, dict | tuple):
            return tree.map_structure(functools.partial(cut, start), column)
        if isinstance(column, torch.Tensor | np.ndarray | list) and len(column) == total:
            return column[start : start + rows]
        return column

    values = []
    for start in range(0, total, rows):
        batch_slice = {name: cut(start, column) for name, column in columns.items()}
        values.append(module.compute_values(batch_slice))
    return torch.cat(values)


@contextlib.contextmanager
def _with_known_values(module: RLModule, values: torch.Tensor) -> Iterator[None]:
    """Have the module return `values`, so that RLlib's GAE does not compute them again."""
    module.compute_values = lambda batch, **kwargs: values
    try:
        yield
    finally:
        del module.compute_values


class SetFramesAside(ConnectorV2):
    """Runs last, and replaces the frames with row indices. RLlib would copy frames each epoch."""

    def __init__(self) -> None:
        super().__init__()
        self.frames: torch.Tensor | None = None

    def __call__(self, *, batch: Batch, **kwargs: object) -> Batch:
        columns = batch[DEFAULT_MODULE_ID]
        observations = columns[Columns.OBS]
        are_frames = torch.is_tensor(observations) and observations.ndim >= 4
        if are_frames and Columns.SEQ_LENS not in columns:
            self.frames = observations
            columns[Columns.OBS] = torch.arange(len(observations), device=observations.device)
        return batch

    def put_back(self, minibatch: Batch) -> None:
        """Replace the minibatch's row indices with their frames."""
        if self.frames is not None:
            columns = minibatch[DEFAULT_MODULE_ID]
            columns[Columns.OBS] = self.frames.index_select(0, columns[Columns.OBS])
