"""Helpers that make a test of a running job depend on events, and not on timing."""

import json
import sys
import urllib.request

import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.helpers import SCRIPTS

# A prelude for a rank's code. Ranks signal each other through files in the output directory.
RANK_PRELUDE = """
import os, signal, sys, time
from pathlib import Path

RANK, OUTPUT = int(os.environ["RANK"]), Path(os.environ["DSJOB_OUTPUT_DIR"])

def publish_pid(name, pid=None):
    (OUTPUT / "pid.tmp").write_text(str(pid or os.getpid()))
    (OUTPUT / "pid.tmp").rename(OUTPUT / name)

def wait_for_file(name):
    while not (OUTPUT / name).exists():
        time.sleep(0.01)

def wait_until_reaped(name):
    wait_for_file(name)
    while Path("/proc", (OUTPUT / name).read_text()).exists():
        time.sleep(0.01)
"""


def with_test_clock(*stalls):
    """Return the `under` option that gives a job's launcher a test clock. See the script."""
    return [sys.executable, str(SCRIPTS / "with_test_clock.py"), json.dumps(stalls)]


def scrape(process):
    """The /metrics of a local job's one agent."""
    for child in psutil.Process(process.pid).children():
        for socket in child.net_connections() if "agent" in child.cmdline() else ():
            if socket.status == psutil.CONN_LISTEN:
                with urllib.request.urlopen(
                    f"http://127.0.0.1:{socket.laddr.port}/metrics"
                ) as page:
                    families = text_string_to_metric_families(page.read().decode())
                samples = (sample for descendants in families for sample in descendants.samples)
                return {(s.name, s.labels.get("rank")): s.value for s in samples}
    return {}


def wait_for_output(process, text):
    """Return the next line of the job's output that has `text`."""
    line = next((line for line in process.stdout if text in line), None)
    assert line, f"the job ended without printing {text!r}"
    return line
