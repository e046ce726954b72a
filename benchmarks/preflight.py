"""How long the preflight check of two healthy workers takes, against importing PyTorch."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.jobs import DSJOB
from benchmarks.summary import compare
from tests.helpers import job


def check_seconds():
    manifest = job(workers=2, command=["true"], runPolicy={"preflight": {"enabled": True}})
    with tempfile.TemporaryDirectory() as storage:
        (file := Path(storage, "job.yaml")).write_text(json.dumps(manifest))
        command = [DSJOB, "run", file, "--storage", storage]
        output = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    assert "preflight check:" not in output, output
    assert "no built-in check" not in output, output
    return float(re.search(r"The preflight check took ([\d.]+) s", output)[1])


def import_seconds():
    start = time.monotonic()
    subprocess.run([sys.executable, "-c", "import os, torch; os._exit(0)"], check=True)
    return time.monotonic() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = [
        {"check": check_seconds(), "import": import_seconds()}
        for _ in range(parser.parse_args().rounds)
    ]
    print("Preflight:", compare(rounds, "check", "import"))
