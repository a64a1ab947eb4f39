"""A program that was written against a release keeps working."""

import functools
import importlib
import json

import pytest
import released
from support import FIXTURES

from seedsched import moved


@pytest.fixture(params=sorted(FIXTURES.glob("released/*.json")), ids=lambda path: path.stem)
def record(request):
    return json.loads(request.param.read_text())


def accepts_the_same_calls(before, now):
    positional = [name for name, kind, _ in before if kind.startswith("POSITIONAL")]
    still = [name for name, kind, _ in now if kind.startswith("POSITIONAL")]
    keywords = {name for name, kind, _ in before if kind == "KEYWORD_ONLY"}
    required = {name for name, _, needed in before if needed}
    variable = {kind for _, kind, _ in before if kind.startswith("VAR")}
    return (
        still[: len(positional)] == positional
        and keywords <= {name for name, _, _ in now}
        and required >= {name for name, _, needed in now if needed}
        and variable <= {kind for _, kind, _ in now}
    )


def test_names_take_the_same_arguments(record):
    broken = []
    for path, before in record["names"]:
        module, _, name = path.partition(":")
        if name == "Draws":  # only a run makes these
            continue
        try:
            value = functools.reduce(getattr, name.split("."), importlib.import_module(module))
        except AttributeError:
            broken.append(f"{path} is gone")
            continue
        now = released.parameters(value)
        if before is not None and not accepts_the_same_calls(before, now or []):
            broken.append(f"{path}: {before} -> {now}")
    assert broken == []


def test_flags_and_the_wire_format_only_grow(record):
    assert set(record["flags"]) <= set(released.flags())
    assert set(record["wire"]) <= set(released.wire())


def test_draws_change_only_on_purpose():
    """If they should, say so in CHANGELOG.md, and write the file anew."""
    expected = json.loads((FIXTURES / "draws.json").read_text())
    assert [[s, u, released.draws(s, u)] for s, u, _ in expected] == expected


def test_a_moved_module_holds_the_very_objects_of_its_new_home():
    for old, homes in moved.MODULES.items():
        module = importlib.import_module(f"seedsched.{old}")
        for home in homes[-1:]:
            contents = vars(importlib.import_module(f"seedsched.{home}"))
            public = {name: value for name, value in contents.items() if name[0] != "_"}
            assert all(getattr(module, name) is value for name, value in public.items()), old
