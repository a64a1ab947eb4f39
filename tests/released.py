"""Describes what a release offers to programs. `python tests/released.py FILE` records it.

Run that with the released commit first on PYTHONPATH, and never change an earlier record.
"""

import hashlib
import importlib
import inspect
import json
import sys
import warnings
from pathlib import Path

import typer
from support import config, play

import seedsched
from seedsched.cli.main import app
from seedsched.v1 import scheduler_pb2

# Modules with an `__all__`, and the names in others that the manual and the examples use.
PUBLIC = {
    "seedsched": None,
    "seedsched.config": None,
    "seedsched.core.strategies": None,
    "seedsched.envs": None,
    "seedsched.envs.legacy": ["GymProcgenEnv"],
    "seedsched.evaluation": None,
    "seedsched.report": None,
    "seedsched.rllib": None,
    "seedsched.sb3": ["CurriculumCallback"],
    "seedsched.training.determinism": ["make_deterministic"],
    "seedsched.training.fingerprints": None,
    "seedsched.training.generators": ["seed_generators"],
    "seedsched.training.local_ray": ["prepare", "ray_session"],
}
STRATEGIES = [
    *("uniform", "round_robin", "learnability", "learning_progress", "teacher_student"),
    *("frontier", "plr", "robust_plr"),
    {"name": "plr", "preset": "paper", "temperature": 0.5},
    {"name": "plr", "transform": "softmax", "max_probability": 0.1},
    {"name": "fixed_weights", "weights": list(range(30))},
    {
        "name": "stages",
        "stages": [{"pools": [0], "until": {"round": 3}}, {"pools": [0], "strategy": "plr"}],
    },
]


def parameters(function):
    """Each one's name, kind and whether it is required. None if `function` is not one."""
    if hasattr(function, "model_rebuild"):
        function.model_rebuild()  # until then, its signature is only **data
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    variable = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return [[p.name, p.kind.name, p.default is p.empty and p.kind not in variable] for p in found]


def names():
    found = {}
    for module_name, listed in PUBLIC.items():
        module = importlib.import_module(module_name)
        for name in listed or module.__all__:
            value = getattr(module, name)
            found[f"{module_name}:{name}"] = parameters(value)
            ours = [
                c for c in getattr(value, "__mro__", ()) if c.__module__.startswith("seedsched")
            ]
            for member in {m for cls in ours for m in vars(cls) if not m.startswith("_")}:
                found[f"{module_name}:{name}.{member}"] = parameters(getattr(value, member))
    return found


def flags(command=None, path="seedsched"):
    command = command or typer.main.get_command(app)
    found = [f"{path} {option}" for parameter in command.params for option in parameter.opts]
    for name, inner in getattr(command, "commands", {}).items():
        found += flags(inner, f"{path} {name}")
    return sorted(found)


def wire():
    file = scheduler_pb2.DESCRIPTOR
    fields = [
        f"{field.full_name} = {field.number}, type {field.type}"
        for message in file.message_types_by_name.values()
        for field in message.fields
    ]
    methods = [m.full_name for service in file.services_by_name.values() for m in service.methods]
    return sorted(fields + methods)


def draws(strategy, updates):
    """A digest of the levels that twelve rounds draw."""
    run = seedsched.Scheduler(config(30, strategy, updates=updates, seed=5))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        played = play(run, [run.worker(0, 3), run.worker(1, 2)], rounds=12)
    facts = [(a.level.start_level, a.ticket, a.replay) for a in played]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]


if __name__ == "__main__":
    record = {
        "draws": [[s, u, draws(s, u)] for s in STRATEGIES for u in ("rounds", "live")],
        "flags": flags(),
        "wire": wire(),
        "names": sorted(names().items()),
    }
    sections = (
        f'"{key}": [\n' + ",\n".join(map(json.dumps, entries)) + "\n]"
        for key, entries in record.items()
    )
    Path(sys.argv[1]).write_text("{" + ",\n".join(sections) + "}\n")
