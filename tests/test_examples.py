import os
import re
import subprocess
import sys

import forked
import pytest
from support import NO_WAY_OUT, ROOT, can_isolate, cli

DDP = ROOT / "examples/ddp_cartpole.py"


def example(name, *arguments):
    done = forked.run(list(map(str, arguments)), script=ROOT / "examples" / name)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("ppo_procgen.py", ["--lanes", 4, "--steps", 50, "--strategy", "plr", "--episodes", 2]),
        pytest.param("sac_pendulum.py", ["--steps", 130], marks=pytest.mark.slow),
    ],
    ids=["ppo", "sac"],
)
@pytest.mark.training
def test_a_hand_written_loop_resumes_exactly(tmp_path, name, sizes):
    whole = example(name, "--out", tmp_path / "whole", "--iterations", 4, *sizes)
    parts = [example(name, "--out", tmp_path / "parts", "--iterations", n, *sizes) for n in (2, 4)]
    assert parts[1].startswith("iteration 3")
    assert whole.endswith(parts[1])
    assert "equal over 4 iterations" in cli("diff", tmp_path / "whole", tmp_path / "parts").stdout


@pytest.mark.training
def test_minigrid_favours_the_levels_that_are_sometimes_solved():
    found = re.findall(r"solved (\d+)% .* gets (\S+) times", example("minigrid_env.py"))
    assert [0 < int(rate) < 100 and float(share) > 1.2 for rate, share in found] == [True] * 3


@pytest.mark.training
def test_stable_baselines_resumes_exactly(tmp_path):
    def train(name, steps):
        sizes = ("--steps", steps, "--lanes", 1, "--episodes", 2)
        return example("sb3_ppo.py", "--out", tmp_path / name, *sizes)

    whole, _, resumed = train("whole", 256), train("parts", 128), train("parts", 256)
    assert "effective_levels" in whole
    assert whole.partition("held-out return")[2] == resumed.partition("held-out return")[2] != ""
    assert "equal over 2 iterations" in cli("diff", tmp_path / "whole", tmp_path / "parts").stdout


@pytest.mark.training
def test_two_ranks_resume_exactly(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def train(name, iterations):
        """The ranks meet through a file, because torch's TCP store asks the DNS about its peers."""
        meeting = f"file://{tmp_path}/{name}{iterations}?world_size=2&rank="
        common = ["--out", f"{tmp_path}/{name}/ddp", "--iterations", str(iterations)]
        commands = [[*common, "--strategy", "plr", "--init-method", meeting + r] for r in "01"]
        first, second = forked.run_together(commands, script=DDP)
        assert first.returncode == second.returncode == 0, first.stderr + second.stderr
        assert "Warning" not in first.stderr + second.stderr
        return first.stdout

    assert train("parts", 2) + train("parts", 5) == train("whole", 5)
    folders = (tmp_path / "whole/ddp", tmp_path / "parts/ddp")
    assert "equal over 5 iterations" in cli("diff", *folders).stdout
    rows = (folders[1] / "episodes.csv").read_text().splitlines()[1:]
    assert {row.split(",")[1] for row in rows} == {"0", "1"}


@pytest.mark.slow
@pytest.mark.skipif(not can_isolate(), reason="needs a network namespace")
def test_torchrun_starts_the_ranks(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command = [*NO_WAY_OUT, *torchrun, DDP, "--out", tmp_path, "--iterations", "2"]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    assert "iteration 2" in subprocess.check_output(command, env=variables, text=True, timeout=600)
