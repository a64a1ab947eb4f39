"""The wheel holds the whole package. `make test-install` runs the main job from one."""

import os
import subprocess
import sys
import zipfile
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from support import ROOT, cli


def test_the_wheel_works_outside_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    sources = {
        p.relative_to(ROOT)
        for p in (ROOT / "seedsched").rglob("*.*")
        if "__pycache__" not in p.parts
    }
    assert [path for path in sources if not (tmp_path / "site" / path).exists()] == []

    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    where = subprocess.check_output(
        [sys.executable, "-c", "import seedsched; print(seedsched.__file__)"], **outside
    )
    assert where.decode().startswith(str(tmp_path))
    cli("init", **outside)
    assert "200 levels" in cli("check", "run.yaml", **outside).stdout


@pytest.mark.parametrize(
    ("processor", "python", "expected"),
    [
        ("x86_64", "3.10", {"procgen"}),
        ("x86_64", "3.13", set()),
        ("aarch64", "3.10", set()),
        ("arm64", "3.10", set()),
        ("aarch64", "3.11", {"envpool"}),
        ("arm64", "3.13", {"envpool"}),
    ],
)
def test_all_asks_only_for_an_engine_that_has_a_wheel_and_is_needed(processor, python, expected):
    machine = {"platform_machine": processor, "python_version": python, "extra": "all"}
    requirements = map(Requirement, metadata.requires("seedsched"))
    asked = {each.name for each in requirements if each.marker and each.marker.evaluate(machine)}
    assert "ray" in asked
    assert asked & {"procgen", "envpool"} == expected
