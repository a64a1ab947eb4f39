import pytest

from seedsched.rllib.local_ray import ray_session


@pytest.fixture(scope="session", autouse=True)
def _ray():
    with ray_session(num_cpus=4):
        yield
