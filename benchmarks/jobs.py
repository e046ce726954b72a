"""Runs complete jobs with `dsjob run`."""

import json
import subprocess
import sys
from pathlib import Path

DSJOB = Path(sys.executable).with_name("dsjob")


def start(manifest, storage):
    (file := Path(storage, "job.yaml")).write_text(json.dumps(manifest))
    return subprocess.Popen([DSJOB, "run", file, "--storage", storage], stdout=sys.stderr)


def result_of(manifest, storage):
    """Run a job to completion and return its result.json."""
    if code := start(manifest, storage).wait():
        sys.exit(code)
    return json.loads(Path(storage, manifest["metadata"]["name"], "result.json").read_text())
