"""RLlib PPO with plr, against the first release, and against stock RLlib on native Procgen.

Each contender is a process of its own. The stock one has the first release's network.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import in_turns, ratios, report

ROOT, RELEASE, ITERATIONS = Path(__file__).parents[1], "20a4c54", 12
LAYOUTS = {
    "one core": [],
    "two runners": ["train.config.num_env_runners=2", "train.config.num_envs_per_env_runner=16"],
}


@contextlib.contextmanager
def trainer(source, *arguments):
    """Yields a function that trains one iteration on the seedsched in `source`."""
    with subprocess.Popen(
        [sys.executable, Path(__file__).with_name("trainer.py"), *arguments],
        env=os.environ | {"PYTHONPATH": str(source), "PYTHONWARNINGS": "ignore"},
        cwd=source,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def iteration():
            print(file=process.stdin, flush=True)
            return float(process.stdout.readline())

        iteration()
        yield iteration


with tempfile.TemporaryDirectory() as released:
    archive = subprocess.check_output(["git", "archive", RELEASE, "seedsched"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", released], input=archive, check=True)
    for layout in sys.argv[1:] or LAYOUTS:
        with (
            trainer(ROOT, "curriculum", *LAYOUTS[layout]) as ours,
            trainer(released, "curriculum", *LAYOUTS[layout]) as first,
            trainer(released, "stock", *LAYOUTS[layout]) as stock,
        ):
            rates = in_turns({"ours": ours, RELEASE: first, "stock RLlib": stock}, ITERATIONS)
        report(f"{layout}: PPO with plr", rates["ours"], "steps a second")
        for name in (RELEASE, "stock RLlib"):
            report(f"{layout}: speed against {name}", ratios(rates["ours"], rates[name]))
