from __future__ import annotations

from seedsched.cli import common


def doctor(json: common.Json = False) -> None:
    """Print what a bug report needs, and the cure for anything missing. It fetches nothing."""
    from seedsched.diagnosis import diagnose

    found = diagnose()
    if json:
        common.print_json({**found.facts, "problems": found.problems})
        return
    width = max(map(len, found.facts))
    for name, value in found.facts.items():
        print(f"{name.replace('_', ' '):<{width}}  {'none' if value is None else value}")
    print()
    print("\n".join(f"- {problem}" for problem in found.problems) or "Nothing is missing.")
