"""The wheel holds the whole package. `make test-install` runs the main job from one."""

import ast
import os
import subprocess
import sys
import zipfile
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support import ROOT, cli


@pytest.mark.ray  # `check` has RLlib read the config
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


def requirements_of(extra):
    """The names of the packages that an extra asks for itself, on any machine."""
    declared = map(Requirement, metadata.requires("seedsched"))
    wanted = (r for r in declared if "extra" not in str(r.marker) or f'"{extra}"' in str(r.marker))
    return {canonicalize_name(requirement.name) for requirement in wanted}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


@pytest.mark.parametrize(
    ("extras", "packages"),
    [
        ("", "core strategies config run daemon v1"),
        ("gymnasium envpool", "envs scoring evaluation compat"),
        ("rllib", "rllib"),
        ("sb3", "sb3"),
        ("all envpool", "**"),
    ],
)
def test_all_that_is_imported_is_declared(extras, packages):
    declared = {name for extra in extras.split(" ") for name in requirements_of(extra)}
    paths = [p for name in packages.split() for p in ROOT.glob(f"seedsched/{name}/**/*.py")]
    imported = {name for path in paths for name in imports_of(path)}
    # Only mypy imports _typeshed.
    # The old gym and gym3 are used only if the user has them, and only `replay` needs Pillow.
    optional = {
        "seedsched",
        "_typeshed",
        "gym",
        "gym3",
        *(["PIL"] if "evaluation" in packages else []),
    }
    homes = metadata.packages_distributions() | {"envpool": ["envpool"]}
    undeclared = [
        name
        for name in imported - sys.stdlib_module_names - optional
        if not declared & set(map(canonicalize_name, homes[name]))
    ]
    assert imported
    assert undeclared == []


def test_all_includes_every_extra_but_the_second_engine():
    for extra in set(metadata.metadata("seedsched").get_all("Provides-Extra")) - {"envpool"}:
        assert requirements_of(extra) <= requirements_of("all"), extra


def test_a_bare_install_has_nothing_for_environments_or_logs():
    assert not requirements_of("") & {"gymnasium", "loky", "scipy", "tensorboardx", "torch"}
