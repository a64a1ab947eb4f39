"""The manual's recipe for Weights & Biases, with the real library and no network."""

import io
import json
import re
import struct
import subprocess
import sys

import pytest
from support import NO_WAY_OUT, ROOT, can_isolate
from wandb.proto.wandb_internal_pb2 import Record

FILE_HEADER_BYTES = 7
RECORD_HEADER = struct.Struct("<IHB")  # checksum, length and type


def history(folder):
    """Yield the logged rows from W&B's offline file."""
    path = next(folder.glob("wandb/offline-run-*/*.wandb"))
    file = io.BytesIO(path.read_bytes()[FILE_HEADER_BYTES:])
    while header := file.read(RECORD_HEADER.size):
        _, length, _ = RECORD_HEADER.unpack(header)
        items = Record.FromString(file.read(length)).history.item
        if items:
            yield {
                item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items
            }


@pytest.mark.skipif(not can_isolate(), reason="needs a network namespace")
def test_every_round_and_evaluation_arrives_beside_the_scripts_own_rows(tmp_path):
    page = (ROOT / "docs/recipes/wandb.md").read_text()
    [recipe] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    script = f"{recipe}print(venv.run.status().train_return, result.mean)"
    done = subprocess.run(
        [*NO_WAY_OUT, sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    rows = list(history(tmp_path))
    _, last_round, evaluation = rows
    assert [(row["_step"], row.get("loss")) for row in rows] == [(0, 0.5), (1, 0.5), (2, None)]
    assert [row["env_steps"] for row in rows] == [2048, 4096, 4096]
    figures = [last_round["curriculum/train_return"], evaluation["evaluation/mean_return"]]
    assert figures == list(map(float, done.stdout.split()[-2:]))
