"""The rules of docs/architecture.md that import-linter cannot check."""

import ast
import inspect
import re
import subprocess
import sys

from support import ROOT

SOURCE = ROOT / "seedsched"
IMPORT_ALL = """
import importlib, pkgutil, sys
import seedsched.evaluation, seedsched.experiments as package
for module in pkgutil.walk_packages(package.__path__, "seedsched.experiments."):
    importlib.import_module(module.name)
print(sorted({"ray", "torch"} & sys.modules.keys()))
"""


def test_experiments_import_neither_ray_nor_torch():
    assert subprocess.check_output([sys.executable, "-c", IMPORT_ALL], text=True) == "[]\n"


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
    assert len(leaks.pop("internals.py")) > 20
    assert leaks == {}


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
