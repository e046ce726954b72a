"""The environment variables that the agent gives a rank, parsed once."""

import os
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from dsjob_runtime.rank import records
from dsjob_runtime.wire import urls

Clock = Callable[[], float]  # monotonic seconds


@dataclass(frozen=True, kw_only=True)
class RankEnv:
    """A rank's place in its job, and its clock.

    Only `from_environ` reads the job's variables. The defaults describe a job of one rank.
    """

    storage_dir: Path  # the base of the spec's relative paths
    output_dir: Path  # if the output is a URL, this is `scratch_dir`
    output_url: str | None = None
    scratch_dir: Path | None = None  # this worker's own, which outlives its ranks
    snapshots_dir: Path | None = None  # has links to files in memory that the agent holds
    shares_output: bool = True  # whether all workers see the same output directory
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    first_world_size: int = 1  # before any resize
    job_id: str = ""
    generation: int = 1  # of the launcher
    attempt: int = 1
    gpus: int = 0  # allocated to this worker
    grace_seconds: int = 30
    deepspeed_config: Path | None = None  # the file that holds spec.deepspeed
    clock: Clock = time.monotonic  # drives time budgets, schedules and intervals

    @property
    def output(self) -> str | Path:
        """Where the run is stored."""
        return self.output_url or self.output_dir

    @classmethod
    def from_environ(cls, environ: Mapping[str, str] = os.environ) -> Self:
        deepspeed_config = environ.get("DSJOB_DEEPSPEED_CONFIG")
        snapshots = environ.get("DSJOB_SNAPSHOTS_FOLDER")
        output = environ["DSJOB_OUTPUT_DIR"]
        is_url = urls.is_url(output)
        scratch = _scratch_dir(environ)
        return cls(
            storage_dir=Path(environ["DSJOB_STORAGE_DIR"]),
            output_dir=scratch if is_url else Path(output),
            output_url=output if is_url else None,
            scratch_dir=scratch,
            snapshots_dir=Path(snapshots) if snapshots else None,
            shares_output=is_url or environ["DSJOB_OUTPUT_SHARED"] == "1",
            rank=int(environ["RANK"]),
            world_size=int(environ["WORLD_SIZE"]),
            local_rank=int(environ["LOCAL_RANK"]),
            local_world_size=int(environ["LOCAL_WORLD_SIZE"]),
            first_world_size=int(environ["DSJOB_FIRST_WORLD_SIZE"]),
            job_id=environ["DSJOB_JOB_ID"],
            generation=int(environ["DSJOB_GENERATION"]),
            attempt=int(environ["DSJOB_ATTEMPT"]),
            gpus=int(environ["DSJOB_GPUS"]),
            grace_seconds=int(environ["DSJOB_GRACE_SECONDS"]),
            deepspeed_config=Path(deepspeed_config) if deepspeed_config else None,
        )


def _scratch_dir(environ: Mapping[str, str]) -> Path:
    """Return the agent's folder, or a temporary one for a rank that has no agent."""
    if socket := environ.get(records.SOCKET_VARIABLE):
        return Path(socket).parent
    worker = int(environ["RANK"]) // int(environ["LOCAL_WORLD_SIZE"])
    return Path(tempfile.gettempdir(), f"dsjob-{environ['DSJOB_JOB_ID']}-{worker}")
