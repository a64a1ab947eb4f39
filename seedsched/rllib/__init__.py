"""RLlib with a curriculum: `with_curriculum(config, curriculum)`."""

from seedsched.errors import missing_extra

try:
    import ray.rllib  # noqa: F401
    import torch  # noqa: F401
except ImportError as error:
    raise missing_extra(f"RLlib or one of its dependencies ({error.name})", "rllib") from None

from seedsched.rllib.algorithm import CurriculumCallback
from seedsched.rllib.configure import with_curriculum
from seedsched.rllib.models import ImpalaCNN, SmallCNN
from seedsched.rllib.normalizers import ObservationNormalizer

__all__ = [
    "CurriculumCallback",
    "ImpalaCNN",
    "ObservationNormalizer",
    "SmallCNN",
    "with_curriculum",
]
