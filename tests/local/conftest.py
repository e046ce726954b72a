"""`dsjob run`, as a user's shell would start it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import CORPUS

DSJOB = str(Path(sys.executable).with_name("dsjob"))


class Runner:
    def __init__(self, storage):
        self.storage = storage
        self.started = []
        (storage / "corpus.txt").write_text(CORPUS[:5000])

    def command(self, job):
        file = self.storage / "job.yaml"
        file.write_text(json.dumps(job))
        return [DSJOB, "run", str(file), "--storage", str(self.storage)]

    def start(self, job, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        self.started.append(subprocess.Popen(self.command(job), **(pipes | options)))
        return self.started[-1]

    def finish(self, process, code=0):
        output = process.communicate(timeout=300)[0]
        assert process.returncode == code, output
        return output

    def __call__(self, job, code=0, **options):
        return self.finish(self.start(job, **options), code)


@pytest.fixture
def run(tmp_path):
    storage = tmp_path / "my $HOME's runs"
    storage.mkdir()
    runner = Runner(storage)
    yield runner
    for process in runner.started:
        process.kill()
        process.wait()
