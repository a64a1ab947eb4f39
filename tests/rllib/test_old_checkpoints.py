"""A checkpoint of any release trains on as that release did, and stays as it was."""

import csv
import pickle
import pickletools
import shutil
import tarfile

import numpy as np
import pytest
from support import FIXTURES, cli

import seedsched
import seedsched.config
import seedsched.rllib
from seedsched.logs.run_folder import RunFolder

WEIGHTS = "learner_group/learner/rl_module/default_policy/module_state.pkl"
pytestmark = pytest.mark.filterwarnings("ignore:versions or hardware")


def archive_id(archive):
    return archive.name.removeprefix("continued_").partition(".")[0]


@pytest.fixture(params=sorted(FIXTURES.glob("continued_*")), ids=archive_id)
def stored(request, tmp_path):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_weights(weights, checkpoint):
    expected = pickle.loads((checkpoint / WEIGHTS).read_bytes())
    assert weights.keys() == expected.keys()
    for name in expected:  # another processor rounds differently
        np.testing.assert_allclose(weights[name], expected[name], atol=1e-4, err_msg=name)


def test_rllibs_own_loader_trains_on_to_the_same_weights(stored):
    from ray.rllib.algorithms.algorithm import Algorithm

    before = contents(stored)
    algorithm = Algorithm.from_checkpoint(str(stored / "run/checkpoints/checkpoint_000002"))
    try:
        for _ in range(2):
            algorithm.train()
        weights = algorithm.learner_group.get_weights()["default_policy"]
        assert_same_weights(weights, stored / "run/checkpoints/checkpoint_000004")
        assert contents(stored) == before

        algorithm.save_to_path(stored / "new")
    finally:
        algorithm.stop()
    names = {name for path in stored.glob("new/**/*.pkl") for name in our_names(path.read_bytes())}
    assert ("seedsched.rllib", "CurriculumAlgorithm") in names
    public = (seedsched, seedsched.config, seedsched.rllib)
    assert names <= {(module.__name__, name) for module in public for name in dir(module)}


def our_names(data):
    """The (module, name) of each class and function of seedsched that a pickle refers to."""
    memo = []
    pushed = []
    for operation, argument, _ in pickletools.genops(data):
        if operation.name == "MEMOIZE":
            memo.append(pushed[-1])
        elif operation.name != "FRAME":
            if operation.name == "STACK_GLOBAL" and pushed[-2].startswith("seedsched"):
                yield tuple(pushed[-2:])
            pushed.append(memo[argument] if operation.name.endswith("BINGET") else argument)


def test_resume_plays_the_same_episodes_to_the_same_weights(stored):
    def episodes(run):
        rows = csv.DictReader((run / "episodes.csv").read_text().splitlines())
        return [(row["round"], row["lane"], row["length"]) for row in rows]

    old = stored / "run"
    new = shutil.copytree(old, stored / "resumed")
    last = "checkpoints/checkpoint_000004"
    shutil.rmtree(new / last)
    cli("train", stored / "run.yaml", "--out", new, "--resume")
    assert episodes(new) == episodes(old)
    assert_same_weights(pickle.loads((new / last / WEIGHTS).read_bytes()), old / last)
    for backup in new.glob("*.csv.v?"):  # such as progress.csv.v1, from before an upgrade
        assert backup.read_bytes() == (old / backup.stem).read_bytes()
    upgraded = RunFolder(old).record()["version"] < RunFolder(new).record()["version"]
    assert any(new.glob("progress.csv.v?")) == upgraded
