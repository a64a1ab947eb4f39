"""RLlib with a curriculum: `with_curriculum(config, curriculum)`.

`integration/` is what runs inside an RLlib job, and `commands/` is what `seedsched train` and
`seedsched compare` do with such jobs.
"""

from __future__ import annotations

import importlib
import importlib.util
from typing import TYPE_CHECKING

from seedsched.errors import missing_extra

if TYPE_CHECKING:
    from seedsched.rllib.integration.configure import with_curriculum
    from seedsched.rllib.integration.models import ImpalaCNN, SmallCNN
    from seedsched.rllib.integration.normalizers import ObservationNormalizer
    from seedsched.rllib.integration.paper_ppo import PaperPPOLearner
    from seedsched.rllib.integration.subclasses import CurriculumCallback

# Names load on first use, because `local_ray.prepare()` must run before Ray is imported.
_HOMES = {
    "CurriculumCallback": "subclasses",
    "ImpalaCNN": "models",
    "ObservationNormalizer": "normalizers",
    "PaperPPOLearner": "paper_ppo",
    "SmallCNN": "models",
    "with_curriculum": "configure",
}

__all__ = [
    "CurriculumCallback",
    "ImpalaCNN",
    "ObservationNormalizer",
    "PaperPPOLearner",
    "SmallCNN",
    "with_curriculum",
]

for _package in ("ray", "torch"):
    if importlib.util.find_spec(_package) is None:
        raise missing_extra(f"RLlib or one of its dependencies ({_package})", "rllib")


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.integration.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
