"""A seed's draws change only on purpose."""

import hashlib
import json

import pytest
from support import FIXTURES, config, play

import seedsched

EXPECTED = json.loads((FIXTURES / "draws.json").read_text())


@pytest.mark.filterwarnings("ignore::seedsched.SeedschedWarning")
@pytest.mark.parametrize(("strategy", "updates", "digest"), EXPECTED)
def test_twelve_rounds_draw_the_recorded_levels(strategy, updates, digest):
    """If the draws should change, say so in CHANGELOG.md, and put the new digests in the file."""
    run = seedsched.Scheduler(config(30, strategy, updates=updates, seed=5))
    played = play(run, [run.worker(0, 3), run.worker(1, 2)], rounds=12)
    draws = [(a.level.start_level, a.ticket, a.replay) for a in played]
    assert hashlib.sha256(json.dumps(draws).encode()).hexdigest()[:16] == digest
