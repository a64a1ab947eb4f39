import os
import tempfile
import uuid
from pathlib import Path

import forked
import pytest
from hypothesis import HealthCheck, settings

import seedsched

# Before anything imports Ray: a local start asks cloud metadata addresses which cloud it is on,
# unless the home folder holds this file. Child processes inherit all of it.
_home = tempfile.TemporaryDirectory(prefix="seedsched-home-")
Path(_home.name, "ray_bootstrap_config.yaml").write_text("{}")
os.environ.update(
    HOME=_home.name, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"
)
# In a folder of its own, Ray cannot find and join a cluster that the machine's user started.
_ray = tempfile.TemporaryDirectory(prefix="", dir="/tmp", ignore_cleanup_errors=True)
os.environ["RAY_TMPDIR"] = _ray.name  # short, because socket paths are limited
for variable in [name for name in os.environ if name.startswith(("SEEDSCHED_", "RAY_ADDRESS"))]:
    del os.environ[variable]
os.environ["OMP_NUM_THREADS"] = "1"  # tests run side by side, and spare threads would only spin
os.environ.pop("XDG_CACHE_HOME", None)
os.environ.pop("XDG_STATE_HOME", None)
os.environ["SEEDSCHED_PROCGEN_FETCH"] = "0"  # `make setup` put the library in the environment
# Ray's workers and other children import the tests' helpers by name.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

STRESS = ("test_durability", "test_hostile_input", "test_interruptions", "test_isolation")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "rllib":
            item.add_marker("ray")
        if item.path.parent.name in ("sb3", "recipes"):
            item.add_marker("training")
        if item.path.stem in STRESS:
            item.add_marker("stress")
        if "browser" in item.fixturenames:
            item.add_marker("browser")


def pytest_collection_finish(session):
    forked.preload(rllib=any(item.get_closest_marker("ray") for item in session.items))


@pytest.fixture(scope="session")
def daemon():
    with seedsched.serve() as running:
        yield running


@pytest.fixture(scope="session")
def client(daemon):
    with seedsched.Client(daemon.address) as connected:
        yield connected


class InProcess:
    def open(self, config):
        return seedsched.Scheduler(config)

    def restore(self, blob):
        return seedsched.Scheduler.restore(blob)


class Remote:
    def __init__(self, client):
        self.client = client

    def open(self, config):
        return self.client.open_run(uuid.uuid4().hex, config)

    def restore(self, blob):
        return self.client.restore_run(uuid.uuid4().hex, blob)


@pytest.fixture(params=["in_process", "remote"])
def backend(request):
    """Opens runs. A test that takes it runs once in process and once against a daemon."""
    if request.param == "in_process":
        yield InProcess()
        return
    client = request.getfixturevalue("client")
    yield Remote(client)
    for run in client.list_runs():
        client.delete_run(run.name)
