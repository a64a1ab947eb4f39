"""Start-up, against importing the two libraries that any client needs."""

import subprocess
import sys

from measure import in_turns, ratios, report


def python(*arguments):
    return lambda: bool(
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    )


rates = in_turns(
    {
        "base": python("-c", "import numpy, grpc"),
        "import seedsched": python("-c", "import seedsched"),
        "from seedsched import Client": python("-c", "from seedsched import Client"),
        "seedsched --help": python("-m", "seedsched", "--help"),
    },
    15,
)
base = rates.pop("base")
for name, values in rates.items():
    report(f"{name}: time against `import numpy, grpc`", ratios(base, values))
