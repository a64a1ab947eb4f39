"""Our environments in TorchRL's `GymWrapper`."""

import numpy as np
import pytest
import torch
from support import config, reported
from torchrl.collectors import Collector
from torchrl.data import Composite, Unbounded
from torchrl.envs import (
    Compose,
    GymWrapper,
    RewardSum,
    StepCounter,
    TransformedEnv,
    default_info_dict_reader,
)

import seedsched
from seedsched.envs import ProcgenEnv, ProcgenVectorEnv

STEPS = 400  # on each lane, in each of two batches
NO_OP = 4  # Procgen's action


class ReadsNumbers(default_info_dict_reader):
    """A single environment's info has Python's numbers, and TorchRL reads only NumPy's."""

    def __call__(self, info, batch):
        return super().__call__({key: np.asarray(info[key]) for key in self.keys}, batch)


def collect(envs, shape, steps, limit=None):
    env = GymWrapper(envs, categorical_action_encoding=True)
    spec = Composite(ticket=Unbounded(shape, dtype=torch.int64), shape=shape)
    env.set_info_dict_reader(ReadsNumbers(["ticket"], spec))
    frames = steps * int(np.prod(shape))
    summed = TransformedEnv(env, Compose(RewardSum(), StepCounter(limit)))
    return Collector(summed, None, frames_per_batch=frames, total_frames=2 * frames)


@pytest.mark.parametrize("limit", [None, 30])
@pytest.mark.parametrize("mode", [None, "disabled"])
def test_the_run_counts_the_episodes_that_torchrl_does(mode, limit):
    run = seedsched.Scheduler(config(5, "frontier", "starpilot"))
    worker = run.worker(0, 3)
    envs = ProcgenVectorEnv(worker, autoreset_mode=mode) if mode else ProcgenEnv(worker)
    shape = [3] if mode else []
    for batch in collect(envs, shape, STEPS, limit):  # the second round's tickets are large
        ends = batch["next"][batch["next", "done"].squeeze(-1)]
        tickets = ends["ticket"].tolist()
        torchrl_returns = dict(zip(tickets, ends["episode_reward"][:, 0].tolist(), strict=True))
        run_returns = {
            ticket: episode_return for ticket, (_, episode_return, *_) in reported(run).items()
        }
        assert torchrl_returns
        assert run_returns == torchrl_returns


@pytest.mark.parametrize(("lanes", "limit"), [(1, None), (3, None), (3, 30)])
def test_plr_gets_its_scores(lanes, limit):
    run = seedsched.Scheduler(config(5, "plr", "starpilot"))
    envs = ProcgenVectorEnv(run.worker(0, lanes), autoreset_mode="disabled")
    for _ in collect(envs, [lanes], STEPS, limit):
        envs.report_values(np.ones((STEPS + 1, lanes)), gamma=0.999, gae_lambda=0.95, rewards="raw")
        episodes = run.advance(episodes=True).episodes
        assert episodes
        assert all(episode.score > 0 for episode in episodes)


def test_without_autoreset_a_lane_that_has_ended_must_be_reset():
    envs = ProcgenVectorEnv(num_envs=2, env_name="starpilot", autoreset_mode="disabled")
    envs.reset()
    actions = [NO_OP, NO_OP]
    ended = np.zeros(2, bool)
    while not ended.any():
        _, _, ended, _, _ = envs.step(actions)
    with pytest.raises(seedsched.SeedschedError, match="reset_mask"):
        envs.step(actions)
    envs.reset(options={"reset_mask": ended})
    _, _, terminated, _, _ = envs.step(actions)
    assert not terminated[ended].any()
