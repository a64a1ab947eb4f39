"""RLlib with a curriculum: `curriculum_callback(curriculum)`, or `with_curriculum` for more.

Checkpoints pickle their classes under this package's name, so __init__.pyi must keep every name.
"""

import importlib.util

import lazy_loader

from seedsched.errors import missing_extra
from seedsched.rllib.versions import check_version

for _package in ("ray", "torch", "gymnasium", "tree", "pyarrow"):
    if importlib.util.find_spec(_package) is None:
        raise missing_extra(f"RLlib or one of its dependencies ({_package})", "rllib")

# Names load on first use, because `local_ray.prepare()` must run before Ray is imported.
_load, __dir__, _ = lazy_loader.attach_stub(__name__, __file__)
__all__ = [
    "CurriculumCallback",
    "ImpalaCNN",
    "ObservationNormalizer",
    "PaperPPOLearner",
    "SmallCNN",
    "curriculum_callback",
    "with_curriculum",
]


def __getattr__(name: str) -> object:
    try:
        return _load(name)
    except ImportError:
        check_version()  # an untested Ray release may lack a private name that we import
        raise
