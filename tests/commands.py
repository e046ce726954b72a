"""Run the `dsjob` command as a shell would, with no cluster unless a test provides one."""

import os
import subprocess
import sys
from pathlib import Path

DSJOB = str(Path(sys.executable).with_name("dsjob"))
NO_CLUSTER = {
    **{name: value for name, value in os.environ.items() if not name.startswith("KUBE")},
    "KUBECONFIG": "/nonexistent",
}


def run_command(command, code=0, **options):
    """Run a command, and assert that it exits with `code` and prints no traceback."""
    options = {"env": NO_CLUSTER, "input": "", "timeout": 300, **options}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == code, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def dsjob(*arguments, **options):
    return run_command([DSJOB, *arguments], **options)
