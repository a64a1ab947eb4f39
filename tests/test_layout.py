"""The rules of docs/architecture.md that import-linter cannot check."""

import ast
import dataclasses
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
import typing

import pytest
from support import ROOT

from seedsched.migrations.pickles import old_modules

SOURCE = ROOT / "seedsched"
IMPORT_ALL = """
import importlib, pkgutil, sys
for name in ("evaluation", "logs", "experiments", "migrations"):
    package = importlib.import_module(f"seedsched.{name}")
    for module in pkgutil.walk_packages(package.__path__, f"seedsched.{name}."):
        importlib.import_module(module.name)
print(sorted({"ray", "torch"} & sys.modules.keys()))
"""


def test_logs_and_evaluation_import_neither_ray_nor_torch():
    assert subprocess.check_output([sys.executable, "-c", IMPORT_ALL], text=True) == "[]\n"


def test_only_runs_and_the_client_reach_a_link():
    users = [path for path in SOURCE.rglob("*.py") if re.search(r"\._link\b", path.read_text())]
    assert {path.parent.name for path in users} == {"run"}


def test_every_old_name_that_a_pickle_may_hold_resolves():
    for module, names in old_modules().items():
        found = importlib.import_module(module)
        assert not hasattr(found, "__file__")
        assert all(callable(getattr(found, name)) for name in names)


def test_importing_the_package_adds_only_modules_that_have_files():
    script = "import sys, seedsched; seedsched.Scheduler; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "seedsched.core.run_state" in loaded
    assert not old_modules().keys() & loaded


def test_a_status_has_the_same_fields_in_python_and_on_the_wire():
    from seedsched.run.rows import RunStatus
    from seedsched.v1 import scheduler_pb2

    fields = {field.name for field in dataclasses.fields(RunStatus)}
    assert fields == set(scheduler_pb2.RunStatus.DESCRIPTOR.fields_by_name)


def test_the_names_that_the_last_manual_showed_are_there():
    shown = """
        core.strategies:Batch core.strategies:Context envs.legacy:GymProcgenEnv
        experiments.report:compare_folders experiments.report:write_report
        repro.determinism:make_deterministic repro.generators:seed_generators
        rllib.local_ray:prepare rllib.local_ray:ray_session
        run.rows:Episode run.rows:LevelRow run.rows:RoundSummary run.rows:RunStatus
    """
    assert all(callable(pkgutil.resolve_name(f"seedsched.{name}")) for name in shown.split())


def words_of(path):
    """The attributes, definitions, imports and one-word strings of a module."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.ClassDef):
            yield from (item.name for item in node.body if isinstance(item, ast.FunctionDef))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.ray
def test_rays_private_names_are_in_one_module():
    from ray.rllib.algorithms.ppo import PPO, PPOConfig
    from ray.rllib.algorithms.ppo.ppo_catalog import PPOCatalog
    from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
    from ray.rllib.connectors.env_to_module import MeanStdFilter
    from ray.rllib.core.models.torch.base import TorchModel
    from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

    used = (PPO, PPOConfig, PPOCatalog, PPOTorchLearner, MeanStdFilter, TorchModel)
    classes = {c for cls in (*used, SingleAgentEnvRunner) for c in cls.__mro__}
    text = "".join(inspect.getsource(c) for c in classes if c.__module__.startswith("ray."))
    private = set(re.findall(r"(?:self\.|def )(_[a-z]\w*)", text))

    def found_in(path):
        return {w for w in words_of(path) if w in private or re.fullmatch(r"ray(\.\w+)*\._\S+", w)}

    leaks = {path.name: found for path in SOURCE.glob("rllib/**/*.py") if (found := found_in(path))}
    assert leaks.pop("ray_internals.py")
    assert leaks == {"driver.py": {"_storage"}}  # read with a default, so any Ray will do


@pytest.mark.ray
def test_every_public_call_has_help():
    import seedsched.compat
    import seedsched.envs
    import seedsched.rllib
    import seedsched.sb3

    missing = []
    for module in (seedsched, seedsched.envs, seedsched.rllib, seedsched.compat, seedsched.sb3):
        for name in module.__all__:
            value = getattr(module, name)
            members = vars(value).items() if inspect.isclass(value) else ()
            calls = {name: value} | {
                f"{name}.{member}": getattr(value, member)
                for member, found in members
                if member[0] != "_" and (inspect.isroutine(found) or isinstance(found, property))
            }
            missing += [path for path, call in calls.items() if not inspect.getdoc(call)]
    assert missing == []


def test_classes_that_pickle_by_a_public_name_keep_their_type_hints():
    import seedsched

    assert typing.get_type_hints(seedsched.Task)["name"] is str
    assert "Options" in typing.get_type_hints(seedsched.Strategy)


def test_the_command_line_loads_no_large_library_before_a_command_runs():
    script = "import sys, seedsched.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numpy", "pydantic", "grpc"} & set(loaded)
