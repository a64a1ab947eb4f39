"""`seedsched trial`, and the tasks and the PPO on which its figures rest."""

import json
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from minigrid.core.constants import OBJECT_TO_IDX, STATE_TO_IDX
from support import ROOT, cli, refused

import seedsched
from seedsched.envs import ProcgenVectorEnv
from seedsched.experiments.ranking import Ratio
from seedsched.logs.run_folder import RunFolder
from seedsched.networks import TinyCNN
from seedsched.suite import grids, pixel_networks, tasks
from seedsched.suite.mlp import MLP
from seedsched.suite.ppo import PPOSettings, Samples, loss_gradient

IDEA = """
import sys, numpy as np, seedsched

class OneLevel(seedsched.Strategy):
    class Options(seedsched.StrategyOptions):
        level: int

    def weights(self):
        assert "ray" not in sys.modules
        return np.arange(self.context.size) == self.options.level
"""


@pytest.mark.training
def test_a_users_idea_is_ranked_against_shipped_strategies_whose_runs_are_kept(tmp_path):
    (tmp_path / "mine.py").write_text(IDEA)
    idea = "mine:OneLevel:level=1"
    trial = ("trial", idea, "--tasks", "harvest", "--seeds", 1, "--out", "runs")
    shown, again = cli(*trial, cwd=tmp_path), cli(*trial, "--json", cwd=tmp_path)
    assert f"3. {idea}" in shown.stdout
    assert (len(shown.stderr.splitlines()), again.stderr[:17]) == (3, "3/3 harvest, mine")
    ranking = {each["strategy"]: each for each in json.loads(again.stdout)["ranking"]}
    assert ranking[idea]["ratio"] < 0.8, "one level teaches less than 200"
    runs = seedsched.load_study(tmp_path / "runs").runs.set_index("strategy")
    assert ranking["uniform"]["tasks"]["harvest"]["returns"] == [runs["mean"]["uniform"]]
    assert runs["mean"]["uniform"] > 5

    (tmp_path / "mine.py").write_text(IDEA.replace("self.options.level", "self.levle"))
    assert "before mine:OneLevel:level=1 was edited" in refused(
        *trial, "--first-seed", 1, cwd=tmp_path
    )
    assert "mine.py, line 10: return np.arange" in refused(*trial, cwd=tmp_path)

    unlogged = json.loads(cli("trial", *trial[2:6], "--json").stdout)["ranking"]
    assert unlogged == [*ranking.values()][:2]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["frontir"], "did you mean 'frontier'"),
        (["nowhere:Idea"], "cannot import"),
        (["plr:staleness"], "module"),
        (["--tasks", "lava,ninja"], "ninja_hard"),
    ],
)
def test_a_mistake_is_found_before_the_wait(arguments, words):
    assert words in refused("trial", *arguments)


def test_ratios_and_their_errors():
    ratio = Ratio.of([2, 4], [1, 1])
    assert ratio == (3, 1)
    assert Ratio.geometric_mean([ratio, Ratio(1 / 3, 0), Ratio.of([1], [0])]) == (1, 1 / 6)


def kinds_seen(image):
    """MiniGrid's view, in the order and the kinds of `grids`."""
    kind, state = image[..., 0].T[::-1], image[..., 2].T[::-1]
    names = {"wall": grids.WALL, "lava": grids.LAVA, "goal": grids.GOAL, "key": grids.KEY}
    doors = {"open": grids.OPEN, "closed": grids.SHUT, "locked": grids.LOCKED}
    seen = sum((kind == OBJECT_TO_IDX[name]) * ours for name, ours in names.items())
    is_door = kind == OBJECT_TO_IDX["door"]
    return seen + sum((is_door & (state == STATE_TO_IDX[x])) * ours for x, ours in doors.items())


@pytest.mark.parametrize("task", ["lava", "more_rooms", "keys"])
def test_the_grids_follow_minigrid_step_by_step(task):
    rules = grids.Rules(grids.KEYS.actions, tuple((kind,) for kind in range(8)))
    rng, ends = np.random.default_rng(0), 0
    for pool, seed in ((pool, seed) for pool in tasks.QUICK[task].pools for seed in range(12)):
        env = gym.make(gym.spec(pool.env_name), max_steps=100, agent_view_size=5).unwrapped
        world, (observation, _) = grids.Grids(rules, 1, rng), env.reset(seed=seed)
        world.begin(0, seedsched.Level(pool.env_name, None, seed))
        for age, move in enumerate(rng.choice(5, 100, p=[0.15, 0.15, 0.4, 0.1, 0.2]), 1):
            seen = world.observe().reshape(5, 5, 8).argmax(-1)
            np.testing.assert_equal(seen, kinds_seen(observation["image"]))
            observation, reward, ended, _, _ = env.step(rules.actions[move])
            assert world.step(np.array([move]), np.array([age])) == (pytest.approx(reward), ended)
            if ended:
                ends += 1
                break
    assert ends


def test_a_spoiled_level_cannot_be_won_and_a_sound_one_can():
    world = grids.UnwinnableGrids(grids.CROSSINGS, 2, np.random.default_rng(0))
    for seed in (0, 1):
        world.begin(seed, seedsched.Level("MiniGrid-Empty-5x5-v0", None, seed))
    for action in (2, 2, 1, 2, 2):  # forward twice, right, forward twice
        rewards, _ = world.step(np.full(2, action), np.full(2, 5))
    assert rewards.tolist() == pytest.approx([0, 0.955])


def test_a_step_costs_the_same_where_the_goal_pays_and_where_it_does_not():
    world = grids.StepCostGrids(grids.CROSSINGS, 2, np.random.default_rng(0))
    for seed in (0, 1):
        world.begin(seed, seedsched.Level("MiniGrid-Empty-5x5-v0", None, seed))
    rewards = [world.step(np.full(2, action), np.full(2, 5))[0] for action in (2, 2, 1, 2, 2)]
    assert np.sum(rewards, axis=0) == pytest.approx([-0.025, 0.975])


@pytest.mark.training
def test_a_trial_can_train_for_longer_at_another_rate(tmp_path):
    arguments = ("trial", "uniform", "--tasks", "harvest", "--seeds", 1, "--out", tmp_path)
    cli(*arguments, "--longer", 2, "--lr", 0.0002)
    run = tmp_path / "harvest" / "uniform" / "seed_0"
    settings = RunFolder(run).settings()
    assert (settings["iterations"], settings["lr"]) == (24, 0.0002)
    assert RunFolder(run).evaluations.last().iteration == 24


def test_the_numpy_ppo_takes_the_steps_that_torch_takes():
    rng, ppo = np.random.default_rng(0), PPOSettings(lr=0.01, grad_clip=0.05, entropy_coeff=0.1)
    seen = rng.normal(size=(64, 6)).astype(np.float32)
    samples = Samples(rng.integers(3, size=64), *rng.normal([[-1], [0], [0], [0]], 0.4, (4, 64)))
    ours = MLP([6, 8, 4], ppo, seed=0)
    first, second = theirs = [torch.tensor(layer, requires_grad=True) for layer in ours.layers]
    optimizer = torch.optim.Adam(theirs, 0.01)
    actions, old, advantages, targets, _ = map(torch.tensor, samples)
    for _ in range(5):
        ours.descend(loss_gradient(ours(seen), samples, ppo))

        output = (torch.tensor(seen) @ first[:-1] + first[-1]).relu() @ second[:-1] + second[-1]
        policy = torch.distributions.Categorical(logits=output[:, :-1])
        ratio = (policy.log_prob(actions) - old).exp()
        gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        optimizer.zero_grad()
        (0.5 * (output[:, -1] - targets) ** 2 - gain - 0.1 * policy.entropy()).mean().backward()
        torch.nn.utils.clip_grad_norm_(theirs, 0.05)
        optimizer.step()
    for layer, expected in zip(ours.layers, theirs, strict=True):
        np.testing.assert_allclose(layer, expected.detach(), atol=1e-5)


def test_the_papers_loss_differs_only_where_a_value_has_moved_too_far_towards_its_target():
    rng, ppo = np.random.default_rng(0), PPOSettings()
    samples = Samples(rng.integers(3, size=64), *rng.normal([[-1], [0], [0], [0]], 0.4, (4, 64)))
    output = torch.tensor(rng.normal(0, 0.4, (64, 4)), requires_grad=True)
    pixel_networks.papers_loss(output, [*map(torch.tensor, samples)], ppo).backward()

    expected, values = (
        loss_gradient(output.detach().numpy(), samples, ppo),
        output.detach()[:, -1].numpy(),
    )
    allowed = values.clip(samples.values - ppo.clip, samples.values + ppo.clip)
    too_far = abs(values - samples.targets) < abs(allowed - samples.targets)
    assert 0 < too_far.sum() < 64
    expected[too_far, -1] = 0
    np.testing.assert_allclose(output.grad, expected, atol=1e-7)


def test_the_suites_tiny_network_is_the_one_that_a_config_names():
    network, theirs = pixel_networks.build_network("tiny", PPOSettings(), 0), TinyCNN()
    ours = network.model
    first, second, third = (weight for weight in theirs.parameters() if weight.ndim > 1)
    weights = {ours.first: first, ours.second: second, ours.third: third.view(128, 48, 4, 4)}
    with torch.no_grad():
        for layer, weight in weights.items():
            layer.weight.copy_(weight.movedim(1, -1).flatten(1))  # the suite has channels last
        pixels = np.random.default_rng(0).integers(256, size=(3, 64, 64, 3), dtype=np.uint8)
        expected = ours.heads(theirs(torch.from_numpy(pixels)))
    np.testing.assert_allclose(network(network.prepared(pixels)), expected, atol=1e-5)


def test_a_rollouts_frames_are_still_on_the_device_when_it_is_learned():
    network = pixel_networks.build_network("impala", PPOSettings(lanes=2, rollout_steps=3), 0)
    frames = np.random.default_rng(0).integers(256, size=(6, 2, 64, 64, 3), dtype=np.uint8)
    steps = [(places := network.prepared(pixels), network(places)) for pixels in frames]
    places, outputs = map(np.concatenate, zip(*steps[2:], strict=True))
    np.testing.assert_allclose(
        network(places, learning=True), outputs, atol=0.02 * abs(outputs).max()
    )


class RunAndJump:
    def __call__(self, observations):
        return np.tile(100.0 * (np.arange(16) == 8), (len(observations), 1))


@pytest.mark.parametrize("count", [5, 20])  # below and above the number of lanes
def test_a_procgen_agent_plays_each_level_once(count):
    task = tasks.find("coinrun_mixed")
    run = seedsched.Scheduler({"levels": task.pools})
    agent, levels = task.agent(run.worker(0, 8), task.ppo, 0), run.config.held_out(count)
    agent.network = RunAndJump()

    side_by_side = ProcgenVectorEnv(levels=levels, num_envs=count)
    side_by_side.reset(seed=0)
    returns, playing = np.zeros(count), np.ones(count, bool)
    while playing.any():
        _, rewards, dones, cut, _ = side_by_side.step(np.full(count, 8))
        returns, playing = returns + rewards * playing, playing & ~dones & ~cut
    assert 0 < returns.mean() < 10
    played = agent.play(levels, np.random.default_rng(0))
    assert [(x.level, x.episode_return, x.success) for x in played] == [
        *zip(levels, returns, returns > 0, strict=True)
    ]


def benchmark(name, *arguments):
    command = [sys.executable, ROOT / "benchmarks" / name, "--toy", *arguments]
    return subprocess.check_output(command, text=True)


@pytest.mark.training
def test_the_gpu_comparison_at_toy_size_gives_the_same_runs_in_pieces(tmp_path):
    whole, pieces = tmp_path / "whole", tmp_path / "pieces"
    assert "published" in benchmark("gpu.py", "--seeds", "1", "--out", whole)
    for _ in range(2):
        assert not (pieces / "finished").exists()
        benchmark("gpu.py", "--seeds", "1", "--minutes", "0", "--out", pieces)
    assert seedsched.load_study(pieces / "finished").runs["env_steps"].tolist() == [64] * 3
    for name in ("uniform", "plr", "frontier"):
        files = (out / f"finished/seed_0/{name}.pt" for out in (whole, pieces))
        weights = {seedsched.fingerprint(torch.load(x, weights_only=False)[3]) for x in files}
        assert len(weights) == 1


@pytest.mark.slow
def test_the_check_of_exactness_at_toy_size(tmp_path):
    assert benchmark("gpu_exactness.py", "--out", tmp_path).count("equal over 4 iterations") == 2
