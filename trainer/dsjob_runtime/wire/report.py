"""The launcher's report: served over HTTP while it runs, then its termination message."""

import dataclasses
from dataclasses import dataclass, field
from typing import Literal

from dsjob_runtime.failures import Failure
from dsjob_runtime.rank.records import Notice, Result
from dsjob_runtime.wire import codec

State = Literal["starting", "running", "restarting", "succeeded", "failed", "interrupted"]

# A termination message may have 4,096 bytes, but the kubelet shares 12,288 among a pod's
# containers. This fits with the init container and two sidecars.
LAST_REPORT_BYTES = 3000
NOTICES_KEPT = 20
RUN_LOG_FILE = "dsjob-log.jsonl"  # see launcher/run_log.py
RUN_LOG_VERSION = 1


@dataclass(frozen=True)
class Progress:
    """The job's latest step, with throughput summed over all ranks."""

    step: int
    total_steps: int | None = None
    loss: float | None = None
    tflops: float | None = None
    samples_per_second: float | None = None
    validation_loss: float | None = None
    memory_bytes: int | None = None
    kept_seconds: float | None = None
    first_step: int | None = None
    slow_rank: int | None = None
    slow_ratio: float | None = None
    unmeasured: list[str] | None = None


@dataclass(frozen=True)
class Suspicion:
    """Unexplained failures of one kind that have kept to one node."""

    symptom: str
    worker: int
    node: str
    count: int = 1
    furthest_step: int = 0  # of the job, at the last of them
    replaced_in: int | None = None  # the attempt after which the worker was moved for them
    follows_worker: bool = False  # to another node, so the program is the cause


@dataclass(frozen=True)
class Move:
    """Workers were moved after this attempt, whose failure had this symptom."""

    attempt: int
    symptom: str = ""


@dataclass
class History:
    """What a launcher has learned about the job's failures, which its successor needs."""

    furthest_step: int = 0
    progress_seconds: int = 0  # since the last counted retry
    suspicions: list[Suspicion] = field(default_factory=list)
    moves: list[Move] = field(default_factory=list)  # since the last progress
    withdrawn: list[int] = field(default_factory=list)  # the attempts of moves that were in error


@dataclass(frozen=True)
class Replacement:
    """A request that the operator move workers to other nodes."""

    workers: list[int]
    certain: bool  # otherwise their nodes are only suspected


@dataclass
class Report:
    """The state of one generation. A newer operator may read it, so keep its field names."""

    generation: int
    state: State = "starting"
    message: str = ""
    attempts: int = 0
    restarts: int = 0
    restart_reasons: dict[str, int] = field(default_factory=dict)
    retries_spent: int = 0
    progress: Progress | None = None
    unwatched: bool = False  # the hook was disabled, so earlier progress is stale
    failure: Failure | None = None
    result: Result | None = None
    saved_output: bool | None = None  # whether a job that succeeded has files of its own
    notices: list[Notice] = field(default_factory=list)  # the newest ones
    notice_count: int = 0
    stuck_workers: list[int] = field(default_factory=list)  # their ranks can't be killed
    replacement: Replacement | None = None
    history: History | None = None

    def add(self, notice: Notice) -> None:
        self.notices = [*self.notices, notice][-NOTICES_KEPT:]
        self.notice_count += 1

    def to_truncated_json(self, limit: int = LAST_REPORT_BYTES) -> str:
        """Return JSON of at most `limit` bytes, dropping old notices first, then log lines."""
        report = dataclasses.replace(self, replacement=None, stuck_workers=self.stuck_workers[:20])
        while len(text := codec.dumps(report)) > limit:
            failure = report.failure
            if len(report.notices) > 2 or (report.notices and not failure):
                report.notices = report.notices[1:]
            elif failure and len(failure.log_tail) > 400:
                report.failure = dataclasses.replace(failure, log_tail=failure.log_tail[100:])
            elif report.notices:
                report.notices = report.notices[1:]
            elif report.history and report.history.suspicions:
                report.history = dataclasses.replace(report.history, suspicions=[])
            else:
                report.message = report.message[: len(report.message) // 2]
                report.failure = failure and dataclasses.replace(
                    failure,
                    message=failure.message[: len(failure.message) * 3 // 4],
                    log_tail=failure.log_tail[100:],
                )
        return text
