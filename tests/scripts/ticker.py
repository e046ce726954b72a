"""Runs until a file named `finish` is in its output directory. Logs its start and SIGTERM."""

import os
import signal
import sys
import time
from pathlib import Path

output = Path(os.environ["DSJOB_OUTPUT_DIR"])


def note(what):
    with (output / "notes").open("a") as notes:
        notes.write(f"{what} rank {os.environ['RANK']} attempt {os.environ['DSJOB_ATTEMPT']}\n")


def save_and_end(*_):
    time.sleep(0.5)  # a slow save, which an immediate SIGKILL would cut short
    note("saved")
    sys.exit(0)


signal.signal(signal.SIGTERM, save_and_end)
note("started")
while not (output / "finish").exists():
    time.sleep(0.1)
