"""What runs inside an RLlib job that has a curriculum."""

from seedsched.errors import missing_extra

try:
    import ray.rllib  # noqa: F401
    import torch  # noqa: F401
except ImportError as error:
    raise missing_extra(f"RLlib or one of its dependencies ({error.name})", "rllib") from None
