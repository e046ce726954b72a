"""Reports steps until the file `done` is in its output folder, and fails as other files there say.

A file named after its node, or `rank-N`, holds the text of an error to raise, or `slow`.
On SIGTERM it writes `saved-N`.
"""

import itertools
import os
import signal
import sys
import time
from pathlib import Path

from dsjob_runtime.rank import records

RANK, OUTPUT = os.environ["RANK"], Path(os.environ["DSJOB_OUTPUT_DIR"])
FAULTS = [OUTPUT / os.environ["DSJOB_NODE_NAME"], OUTPUT / f"rank-{RANK}"]


def save(*_):
    (OUTPUT / f"saved-{RANK}").write_text(os.environ["DSJOB_ATTEMPT"])
    sys.exit(143)


signal.signal(signal.SIGTERM, save)
for step in itertools.count(1):
    fault = "".join(file.read_text() for file in FAULTS if file.exists())
    if fault not in ("", "slow"):
        raise RuntimeError(fault)
    if (OUTPUT / "done").exists():
        break
    records.send(records.Step(step, 1.0, samples=1, own_seconds=0.9 if fault else 0.3))
    time.sleep(0.1)
