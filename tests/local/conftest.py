"""`dsjob run`, as a user's shell would start it."""

import json
import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, SCRIPTS, job
from tests.training import TEXT, RunFiles

DSJOB = str(Path(sys.executable).with_name("dsjob"))


class Runner:
    def __init__(self, storage):
        self.storage = storage
        self.started = []
        (storage / "corpus.txt").write_text(TEXT)
        shutil.copy(ROOT / "examples" / "spirals.py", storage)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.started:
            process.kill()
            process.wait()

    def files(self, name="job"):
        return RunFiles(self.storage / name)

    def many(self, cases, under=(), **size):
        """See tests/scripts/runs.py."""
        (file := self.storage / "cases.json").write_text(json.dumps(cases))
        command = [sys.executable, str(SCRIPTS / "runs.py"), str(file)]
        settings = {"runPolicy": {"backoffLimit": 0}, "metrics": {"hook": False}}
        print(self(job(command=command, **settings, **size), under=under))

    def verb(self, *arguments, code=0):
        done = subprocess.run([DSJOB, *arguments], capture_output=True, text=True)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout + done.stderr

    def command(self, job):
        file = self.storage / "job.yaml"
        file.write_text(json.dumps(job))
        return [DSJOB, "run", str(file), "--storage", str(self.storage)]

    def start(self, job, under=(), **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        self.started.append(subprocess.Popen([*under, *self.command(job)], **(pipes | options)))
        return self.started[-1]

    def finish(self, process, code=0):
        try:
            output = process.communicate(timeout=900)[0]
        except subprocess.TimeoutExpired:
            process.kill()
            output = process.communicate()[0]
        assert process.returncode == code, output
        return output

    def in_a_terminal(self, job):
        reader, terminal = pty.openpty()
        process = self.start(job, stdout=terminal, env=os.environ | {"TERM": "xterm"})
        os.close(terminal)
        shown = b""
        with pytest.raises(OSError, match="Input/output"):  # noqa: PT012 (how a terminal ends)
            while True:
                shown += os.read(reader, 4096)
        os.close(reader)
        assert process.wait() == 0, shown
        return shown.decode()

    def __call__(self, job, code=0, **options):
        return self.finish(self.start(job, **options), code)


@pytest.fixture
def run(tmp_path):
    storage = tmp_path / "my $HOME's runs"
    storage.mkdir()
    with Runner(storage) as runner:
        yield runner
