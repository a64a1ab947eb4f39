"""RLlib PPO in a user's own script, with a curriculum and without.

Each contender is a process of its own. Add words, such as `procgen`, to run only some layouts.
"""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

from measure import in_turns, ratios, report

ITERATIONS = 12
# The environment, the remote runners, each runner's environments, and the ways in.
LAYOUTS = [
    ("procgen", 0, 32, ["with_curriculum"]),
    ("procgen", 2, 16, ["with_curriculum"]),
    ("cartpole", 0, 1, ["callback", "with_curriculum"]),
    ("cartpole", 0, 32, ["callback", "with_curriculum"]),
    ("cartpole", 2, 16, ["callback"]),
]


@contextlib.contextmanager
def trainer(*arguments):
    """Yields a function that trains one iteration, and returns its steps."""
    with subprocess.Popen(
        [sys.executable, Path(__file__).with_name("trainer.py"), *map(str, arguments)],
        env=os.environ | {"PYTHONWARNINGS": "ignore"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def iteration():
            print(file=process.stdin, flush=True)
            return float(process.stdout.readline())

        iteration()
        yield iteration


for environment, runners, each, ways in LAYOUTS:
    layout = f"{environment}, runners={runners}, envs={each}"
    if not all(word in layout for word in sys.argv[1:]):
        continue
    with contextlib.ExitStack() as stack:
        contenders = {
            way: stack.enter_context(trainer(f"{environment}, {way}", runners, each))
            for way in ["stock", *ways]
        }
        rates = in_turns(contenders, ITERATIONS)
    report(f"{layout}: stock RLlib", rates["stock"], "steps a second")
    for way in ways:
        report(f"{layout}: {way}, against stock", ratios(rates[way], rates["stock"]))
