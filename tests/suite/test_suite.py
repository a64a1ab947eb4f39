"""`seedsched trial`, and the tasks and the PPO on which its figures rest."""

import itertools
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
    one_small_task = ("--tasks", "harvest", "--seeds", 1)
    trial = ("trial", idea, *one_small_task, "--out", "runs")
    shown = cli(*trial, cwd=tmp_path)
    assert f"3. {idea}" in shown.stdout
    assert len(shown.stderr.splitlines()) == 3, "a line for each strategy that was trained"
    again = cli(*trial, "--json", cwd=tmp_path)
    assert again.stderr.startswith("3/3 harvest, mine"), "only the user's strategy trains again"
    ranking = {entry["strategy"]: entry for entry in json.loads(again.stdout)["ranking"]}
    assert ranking[idea]["ratio"] < 0.8, "one level teaches less than 200"
    runs = seedsched.load_study(tmp_path / "runs").runs.set_index("strategy")
    assert ranking["uniform"]["tasks"]["harvest"]["returns"] == [runs["mean"]["uniform"]]
    assert runs["mean"]["uniform"] > 5

    (tmp_path / "mine.py").write_text(IDEA.replace("self.options.level", "self.levle"))
    assert "before mine:OneLevel:level=1 was edited" in refused(
        *trial, "--first-seed", 1, cwd=tmp_path
    )
    assert "mine.py, line 10: return np.arange" in refused(*trial, cwd=tmp_path)

    unlogged = json.loads(cli("trial", *one_small_task, "--json").stdout)["ranking"]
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


def test_a_ratio_has_an_error():
    assert Ratio.of([2, 4], [1, 1]) == (3, 1)


def test_the_geometric_mean_of_ratios_leaves_out_an_undefined_ratio():
    ratios = [Ratio(3, 1), Ratio(1 / 3, 0), Ratio.of([1], [0])]
    assert Ratio.geometric_mean(ratios) == (1, 1 / 6)


def kinds_seen(image):
    """MiniGrid's view, in the order and the kinds of `grids`."""
    objects = image[..., 0].T[::-1]
    states = image[..., 2].T[::-1]
    kinds = np.full(objects.shape, grids.EMPTY)
    plain = {"wall": grids.WALL, "lava": grids.LAVA, "goal": grids.GOAL, "key": grids.KEY}
    for name, kind in plain.items():
        kinds[objects == OBJECT_TO_IDX[name]] = kind
    is_door = objects == OBJECT_TO_IDX["door"]
    for state, kind in {"open": grids.OPEN, "closed": grids.SHUT, "locked": grids.LOCKED}.items():
        kinds[is_door & (states == STATE_TO_IDX[state])] = kind
    return kinds


@pytest.mark.parametrize("task", ["lava", "more_rooms", "keys"])
def test_the_grids_follow_minigrid_step_by_step(task):
    rules = grids.Rules(grids.KEYS.actions, channels=tuple((kind,) for kind in grids.KINDS))
    rng = np.random.default_rng(0)
    ended_episodes = 0
    for pool, seed in itertools.product(tasks.QUICK[task].pools, range(12)):
        env = gym.make(gym.spec(pool.env_name), max_steps=100, agent_view_size=5).unwrapped
        observation, _ = env.reset(seed=seed)
        world = grids.Grids(rules, 1, rng)
        world.begin(0, seedsched.Level(pool.env_name, None, seed))
        actions = rng.choice(5, 100, p=[0.15, 0.15, 0.4, 0.1, 0.2])
        for length, action in enumerate(actions, 1):
            view = world.observe().reshape(5, 5, len(grids.KINDS)).argmax(-1)
            np.testing.assert_array_equal(view, kinds_seen(observation["image"]))
            observation, reward, terminated, _, _ = env.step(rules.actions[action])
            result = world.step(np.array([action]), np.array([length]))
            assert result == (pytest.approx(reward), terminated)
            if terminated:
                ended_episodes += 1
                break
    assert ended_episodes > 0


def rewards_on_the_way_to_the_goal(world_class):
    """Return each step's rewards in an empty room. Of the two lanes, lane 0 is spoiled."""
    world = world_class(grids.CROSSINGS, 2, np.random.default_rng(0))
    for lane in (0, 1):
        world.begin(lane, seedsched.Level("MiniGrid-Empty-5x5-v0", None, lane))
    path = (grids.FORWARD, grids.FORWARD, grids.RIGHT, grids.FORWARD, grids.FORWARD)
    return [
        world.step(np.full(2, action), np.full(2, length))[0]
        for length, action in enumerate(path, 1)
    ]


def test_only_a_level_that_is_not_spoiled_can_be_won():
    last_rewards = rewards_on_the_way_to_the_goal(grids.UnwinnableGrids)[-1]
    assert last_rewards.tolist() == pytest.approx([0, 1 - 0.9 * 5 / 100])


def test_a_step_costs_the_same_whether_or_not_the_goal_pays():
    returns = np.sum(rewards_on_the_way_to_the_goal(grids.StepCostGrids), axis=0)
    cost = 5 * 0.005
    assert returns == pytest.approx([-cost, 1 - cost])


@pytest.mark.training
def test_a_trial_can_train_for_longer_at_another_rate(tmp_path):
    arguments = ("trial", "uniform", "--tasks", "harvest", "--seeds", 1, "--out", tmp_path)
    cli(*arguments, "--longer", 2, "--lr", 0.0002)
    run = tmp_path / "harvest" / "uniform" / "seed_0"
    settings = RunFolder(run).settings()
    assert (settings["iterations"], settings["lr"]) == (24, 0.0002)
    assert RunFolder(run).evaluations.last().iteration == 24


def random_samples(rng):
    """Return 64 samples of three actions."""
    actions = rng.integers(3, size=64)
    log_p, advantages, targets, values = rng.normal([[-1], [0], [0], [0]], 0.4, (4, 64))
    return Samples(actions, log_p, advantages, targets, values)


def test_the_numpy_ppo_takes_the_steps_that_torch_takes():
    rng = np.random.default_rng(0)
    ppo = PPOSettings(lr=0.01, grad_clip=0.05, entropy_coeff=0.1)
    observations = rng.normal(size=(64, 6)).astype(np.float32)
    samples = random_samples(rng)
    ours = MLP([6, 8, 4], ppo, seed=0)
    theirs = [torch.tensor(layer, requires_grad=True) for layer in ours.layers]
    first, second = theirs
    optimizer = torch.optim.Adam(theirs, ppo.lr)
    actions, old_log_p, advantages, targets, _ = map(torch.tensor, samples)
    for _ in range(5):
        ours.descend(loss_gradient(ours(observations), samples, ppo))

        hidden = (torch.tensor(observations) @ first[:-1] + first[-1]).relu()
        output = hidden @ second[:-1] + second[-1]
        policy = torch.distributions.Categorical(logits=output[:, :-1])
        ratio = (policy.log_prob(actions) - old_log_p).exp()
        gain = torch.min(ratio * advantages, ratio.clamp(1 - ppo.clip, 1 + ppo.clip) * advantages)
        value_error = (output[:, -1] - targets) ** 2
        loss = ppo.value_coeff * value_error - gain - ppo.entropy_coeff * policy.entropy()
        optimizer.zero_grad()
        loss.mean().backward()
        torch.nn.utils.clip_grad_norm_(theirs, ppo.grad_clip)
        optimizer.step()
    for layer, expected in zip(ours.layers, theirs, strict=True):
        np.testing.assert_allclose(layer, expected.detach(), atol=1e-5)


def test_the_papers_loss_differs_only_where_a_value_has_moved_too_far_towards_its_target():
    rng = np.random.default_rng(0)
    ppo = PPOSettings()
    samples = random_samples(rng)
    output = torch.tensor(rng.normal(0, 0.4, (64, 4)), requires_grad=True)
    pixel_networks.papers_loss(output, [*map(torch.tensor, samples)], ppo).backward()

    expected = loss_gradient(output.detach().numpy(), samples, ppo)
    values = output.detach()[:, -1].numpy()
    allowed = values.clip(samples.values - ppo.clip, samples.values + ppo.clip)
    too_far = abs(values - samples.targets) < abs(allowed - samples.targets)
    assert 0 < too_far.sum() < 64
    expected[too_far, -1] = 0
    np.testing.assert_allclose(output.grad, expected, atol=1e-7)


def test_the_suites_tiny_network_is_the_one_that_a_config_names():
    network = pixel_networks.build_network("tiny", PPOSettings(), 0)
    ours = network.model
    theirs = TinyCNN()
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
    observations = []
    outputs = []
    for pixels in frames:
        observations.append(network.prepared(pixels))
        outputs.append(network(observations[-1]))
    kept = network.ppo.rollout_steps + 1
    expected = np.concatenate(outputs[-kept:])
    relearned = network(np.concatenate(observations[-kept:]), learning=True)
    np.testing.assert_allclose(relearned, expected, atol=0.02 * abs(expected).max())


RUN_AND_JUMP = 8  # an action of Procgen


def always_run_and_jump(observations):
    """Stand in for a network, with 15 logits and a value."""
    output = np.zeros((len(observations), 16))
    output[:, RUN_AND_JUMP] = 100.0
    return output


@pytest.mark.parametrize("count", [5, 20])  # below and above the number of lanes
def test_a_procgen_agent_plays_each_level_once(count):
    task = tasks.find("coinrun_mixed")
    run = seedsched.Scheduler({"levels": task.pools})
    agent = task.agent(run.worker(0, lanes=8), task.ppo, 0)
    agent.network = always_run_and_jump
    levels = run.config.held_out(count)

    side_by_side = ProcgenVectorEnv(levels=levels, num_envs=count)
    side_by_side.reset(seed=0)
    returns = np.zeros(count)
    playing = np.ones(count, bool)
    while playing.any():
        _, rewards, terminated, truncated, _ = side_by_side.step(np.full(count, RUN_AND_JUMP))
        returns[playing] += rewards[playing]
        playing &= ~(terminated | truncated)
    assert 0 < returns.mean() < 10, "some levels are won, and some are lost"
    expected = list(zip(levels, returns, returns > 0, strict=True))
    played = agent.play(levels, np.random.default_rng(0))
    assert [(e.level, e.episode_return, e.success) for e in played] == expected


def benchmark(name, *arguments):
    command = [sys.executable, ROOT / "benchmarks" / name, "--toy", *arguments]
    return subprocess.check_output(command, text=True)


@pytest.mark.training
def test_the_gpu_comparison_at_toy_size_gives_the_same_runs_in_pieces(tmp_path):
    whole = tmp_path / "whole"
    pieces = tmp_path / "pieces"
    assert "published" in benchmark("gpu.py", "--seeds", "1", "--out", whole)
    for _ in range(2):
        assert not (pieces / "finished").exists()
        benchmark("gpu.py", "--seeds", "1", "--minutes", "0", "--out", pieces)
    assert seedsched.load_study(pieces / "finished").runs["env_steps"].tolist() == [64] * 3
    for name in ("uniform", "plr", "frontier"):
        fingerprints = set()
        for out in (whole, pieces):
            states = torch.load(out / f"finished/seed_0/{name}.pt", weights_only=False)
            _run, _envs, _ppo, weights, _optimizer = states
            fingerprints.add(seedsched.fingerprint(weights))
        assert len(fingerprints) == 1


@pytest.mark.slow
def test_the_check_of_exactness_at_toy_size(tmp_path):
    assert benchmark("gpu_exactness.py", "--out", tmp_path).count("equal over 4 iterations") == 2
