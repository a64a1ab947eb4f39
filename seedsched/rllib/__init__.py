"""RLlib with a curriculum: `with_curriculum(config, curriculum)`.

Checkpoints pickle their classes under this package's name, so __init__.pyi must keep each of them.
"""

import importlib.util

import lazy_loader

from seedsched.errors import missing_extra

for _package in ("ray", "torch", "gymnasium", "tree", "pyarrow"):
    if importlib.util.find_spec(_package) is None:
        raise missing_extra(f"RLlib or one of its dependencies ({_package})", "rllib")

# Names load on first use, because `local_ray.prepare()` must run before Ray is imported.
__getattr__, __dir__, _ = lazy_loader.attach_stub(__name__, __file__)
__all__ = [
    "CurriculumCallback",
    "ImpalaCNN",
    "ObservationNormalizer",
    "PaperPPOLearner",
    "SmallCNN",
    "with_curriculum",
]
