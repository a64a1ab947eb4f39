"""What makes an iteration cheaper than RLlib's own must not change what it computes."""

import contextlib

import numpy as np
import pytest
import torch
from ray.rllib.connectors.connector_v2 import ConnectorV2
from rllib_support import ppo, trace
from support import built, cartpole, config

from seedsched.rllib import env_runner, learner_connectors, with_curriculum
from seedsched.rllib.learner_connectors import SetFramesAside

MINIBATCH = 40  # steps, as `ppo()` sets it


def starpilot(base):
    return with_curriculum(base, config(4, game="starpilot"), model="tiny")


class Unchanged(ConnectorV2):
    def __call__(self, *, batch, **kwargs):
        return batch


class Dim(ConnectorV2):
    def __call__(self, *, batch, episodes, **kwargs):
        for episode in episodes:
            episode.observations.data = episode.observations.data // 2
        return batch


@pytest.mark.parametrize(
    "job",
    [
        lambda: with_curriculum(ppo(), cartpole()),
        lambda: starpilot(ppo().rl_module(model_config={"vf_share_layers": False})),
        lambda: with_curriculum(ppo(), {"levels": [{"env_name": "Pendulum-v1", "num_levels": 4}]}),
        lambda: with_curriculum(
            ppo().env_runners(module_to_env_connector=lambda *_: Unchanged()), cartpole()
        ),
    ],
    ids=["vectors", "pictures", "continuous actions", "a user's connector for actions"],
)
def test_training_has_the_same_bits_without_the_shortcuts(monkeypatch, job):
    with built(job()) as algorithm:
        shortened = trace(algorithm, 2)
    monkeypatch.setattr(env_runner, "shortcuts", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(SetFramesAside, "__call__", lambda _, batch, **kwargs: batch)
    with built(job()) as algorithm:
        assert trace(algorithm, 2) == shortened


@pytest.mark.parametrize(
    ("change", "way"),
    [
        (lambda base: base, "from_features"),
        (lambda base: base.learners(learner_connector=lambda *spaces: Dim()), "in_slices"),
        (lambda base: base.rl_module(model_config={"vf_share_layers": False}), "in_slices"),
        (
            lambda base: base.rl_module(model_config={"use_lstm": True, "max_seq_len": 8}),
            "in_slices",
        ),
    ],
    ids=["one CNN", "a connector that changes the pictures", "two CNNs", "recurrent"],
)
def test_values_are_those_of_the_whole_batch_and_take_a_minibatch_at_most(monkeypatch, change, way):
    shortcut = getattr(learner_connectors, f"_values_{way}")
    frames_by_iteration = []  # how many frames each call sent through the CNN

    def watched(module, columns, *more):
        compute_values = module.compute_values
        expected = compute_values(columns)
        frames = []

        def counting(batch, embeddings=None):
            frames.append(batch["obs"].shape[:-3].numel() if embeddings is None else 0)
            return compute_values(batch, embeddings)

        module.compute_values = counting
        values = shortcut(module, columns, *more)
        del module.compute_values
        torch.testing.assert_close(values, expected, atol=1e-4, rtol=1e-4)
        frames_by_iteration.append(frames)
        return values

    monkeypatch.setattr(learner_connectors, f"_values_{way}", watched)
    with built(starpilot(change(ppo(batch=360, num_epochs=1)))) as algorithm:
        algorithm.train()
        algorithm.train()  # the runner must have the learner's new weights
    assert len(frames_by_iteration) == 2
    frames = frames_by_iteration[-1]
    assert max(frames) <= MINIBATCH
    assert (sum(frames) < MINIBATCH) == (way == "from_features")


@pytest.mark.parametrize("looks", [False, True])
def test_a_running_episodes_past_frames_are_kept_only_for_a_callback(looks):
    base = ppo().callbacks(on_episode_end=lambda **_: None) if looks else ppo()
    with built(starpilot(base)) as algorithm:
        algorithm.train()
        past = [*algorithm.env_runner._ongoing_episodes_for_metrics.values()]
    chunks = [chunk for episode in past for chunk in episode]
    assert {isinstance(chunk.observations.data, np.ndarray) for chunk in chunks} == {looks}
