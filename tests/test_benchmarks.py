"""The suite of quick tasks: its command, and the PPO on which its figures rest."""

import subprocess
import sys

import numpy as np
import pytest
from support import ROOT

IDEA = """
import numpy as np, seedsched

@seedsched.register_strategy("first_level")
class FirstLevel(seedsched.Strategy):
    def weights(self):
        return np.arange(self.context.size) == 1
"""


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")


def curricula(*arguments):
    command = [sys.executable, ROOT / "benchmarks/curricula.py", "--jobs", "1", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_users_idea_is_compared_with_uniform_whose_runs_are_kept(tmp_path):
    (tmp_path / "idea.py").write_text(IDEA)
    files = ("--load", tmp_path / "idea.py", "--results", tmp_path / "runs.csv")
    arguments = ("first_level", "--tasks", "harvest", "--seeds", "1", *files)
    first, again = curricula(*arguments), curricula(*arguments)
    _, _, uniform, ratio, _ = first.stdout.splitlines()[2].split("|")
    assert float(uniform) > 5
    assert float(ratio) < 0.8, "one level teaches less than 200"
    assert again.stdout == first.stdout
    assert again.stderr.startswith("1/1 harvest first_level")  # it may have been edited
    assert "did you mean 'frontier'" in curricula("frontir").stderr


def test_a_spoiled_level_cannot_be_won_and_a_sound_one_can():
    from suite import grids

    import seedsched
    from seedsched.config.imports import NamedFunction

    make_env = NamedFunction.checked("minigrid_env:make_env", ROOT / "examples")
    levels = [seedsched.Level("MiniGrid-Empty-5x5-v0", None, seed) for seed in (0, 1)]
    world = grids.UnwinnableGrids(make_env, levels)
    world.open(2, np.random.default_rng(0))
    world.begin(np.arange(2), np.arange(2))
    for action in (2, 2, 1, 2, 2):  # forward twice, right, forward twice
        rewards, _ = world.step(np.full(2, action), np.full(2, 5))
    assert rewards.tolist() == pytest.approx([0, 0.955])


def test_the_numpy_ppo_takes_the_steps_that_torch_takes():
    import torch
    from suite.mlp import MLP
    from suite.ppo import Lessons, loss_slopes

    rng, ppo = np.random.default_rng(0), {"clip_param": 0.2, "entropy_coeff": 0.1}
    ppo["vf_loss_coeff"] = 0.5
    seen = rng.normal(size=(64, 6)).astype(np.float32)
    lessons = Lessons(rng.integers(3, size=64), *rng.normal([[-1], [0], [0]], 0.4, (3, 64)))
    ours = MLP([6, 8, 4], lr=0.01, grad_clip=0.05, seed=0)
    first, second = theirs = [torch.tensor(layer, requires_grad=True) for layer in ours.layers]
    optimizer = torch.optim.Adam(theirs, 0.01)
    actions, old, advantages, targets = map(torch.tensor, lessons)
    for _ in range(5):
        ours.descend(loss_slopes(ours(seen), lessons, ppo))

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


def test_the_suites_tiny_network_is_the_one_that_a_config_names():
    import torch
    from suite.pixel_networks import TinyNetwork

    from seedsched.rllib.models import TinyCNN

    ours, theirs = TinyNetwork(), TinyCNN()
    first, second, third = (weight for weight in theirs.parameters() if weight.ndim > 1)
    weights = {ours.first: first, ours.second: second, ours.third: third.view(128, 48, 4, 4)}
    with torch.no_grad():
        for layer, weight in weights.items():
            layer.weight.copy_(weight.movedim(1, -1).flatten(1))  # the suite has channels last
        pixels = np.random.default_rng(0).integers(256, size=(3, 64, 64, 3), dtype=np.uint8)
        expected = ours.heads(theirs(torch.from_numpy(pixels)))
        found = ours(torch.from_numpy(ours.prepared(pixels)))
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("count", [30, 70])  # below and above the number of lanes
def test_a_procgen_task_is_judged_once_on_each_held_out_level_of_both_modes(count):
    from suite.tasks import TASKS

    from seedsched.envs import ProcgenVectorEnv
    from seedsched.experiments.trials import load_arm

    def run_and_jump(observations):
        return np.tile(100.0 * (np.arange(16) == 8), (len(observations), 1))

    mixed = TASKS["coinrun_mixed"]
    changes = [*mixed.changes, f"train.evaluation.episodes={count}"]
    file = load_arm(mixed.file, "uniform", 0, changes)
    task = mixed.build(file)
    task.prepared, task.rng = np.asarray, np.random.default_rng(0)
    assert [level.distribution_mode for level in task.held_out] == ["easy", "hard"] * (count // 2)

    side_by_side = ProcgenVectorEnv(levels=task.held_out, num_envs=count, **task.options)
    side_by_side.reset(seed=0)
    returns, playing = np.zeros(count), np.ones(count, bool)
    while playing.any():
        _, rewards, dones, _, _ = side_by_side.step(np.full(count, 8))
        returns, playing = returns + rewards * playing, playing & ~dones
    assert 0 < returns.mean() < 10
    assert task.evaluate(run_and_jump, final=True) == pytest.approx(returns.mean())


@pytest.mark.slow
def test_the_gpu_command_checks_exactness_and_prints_curves_at_toy_size(tmp_path):
    arguments = ["--toy", "--games", "bigfish", "--out", tmp_path]
    shown = subprocess.check_output(
        [sys.executable, ROOT / "benchmarks/gpu.py", *arguments], text=True
    )
    assert shown.count("equal over 4 iterations") == 2
    heading, returns = shown.partition("bigfish, held-out return\n")[2].splitlines()[:2]
    assert heading.split() == ["steps", "uniform", "plr", "frontier", "published"]
    assert [float(cell) >= 0 for cell in returns.split()[1:]] == [True] * 3
