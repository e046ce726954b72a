"""Only the newest attempt may write in a run's folder.

An older one can still be running, on a node that was given up for lost. So each attempt signs the
folder before it reads anything, and looks at the signature before each write that counts.
"""

import json
import os
import secrets
from pathlib import Path
from typing import Any

from dsjob_runtime import failures
from dsjob_runtime.failures import JobError


class Fence:
    """Rank 0 does all the writing that counts, so only it needs one."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / ".dsjob-writer"
        self._job = os.environ["DSJOB_JOB_ID"]
        # A new launcher may not know how many attempts the last one made.
        self._attempt = [int(os.environ[f"DSJOB_{name}"]) for name in ("GENERATION", "ATTEMPT")]
        self._signature = [self._job, self._attempt, secrets.token_hex(8)]

    def take(self) -> None:
        job, attempt, _ = self._read()
        if job == self._job and attempt > self._attempt:
            raise self._lost(job)
        # Over the old one: emptying the file first would need room on a disk that may be full.
        with open(os.open(self._file, os.O_WRONLY | os.O_CREAT, 0o666), "w") as file:
            file.write(json.dumps(self._signature).ljust(200))

    def check(self) -> None:
        if (found := self._read()) != self._signature:
            raise self._lost(found[0])

    def _read(self) -> list[Any]:
        try:
            job, attempt, mark = json.loads(self._file.read_bytes())
        except (FileNotFoundError, ValueError, TypeError):
            return ["", [], ""]
        return [job, attempt, mark]

    def _lost(self, job: object) -> JobError:
        folder = self._file.parent
        problem = f"A later attempt has taken over {folder}."
        if job != self._job:
            problem = f"Another job has taken over {folder}, or it was deleted. Set spec.output."
        return JobError(failures.OUTPUT_CONFLICT, problem)
