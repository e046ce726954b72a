"""What the operator, or `dsjob run`, tells a launcher and an agent when it starts them."""

from dataclasses import dataclass, field

from dsjob_runtime.retry import RetryPolicy
from dsjob_runtime.wire.report import Progress

PLAN_VARIABLE = "DSJOB_PLAN"  # holds a plan as JSON
ADDRESSES_VARIABLE = "DSJOB_POD_IPS"


IDENTITY_FILE = "identity.pem"  # among the job's files, which are its Secret on a cluster


@dataclass(frozen=True, kw_only=True)
class Plan:
    generation: int
    job_files: str
    scratch: str  # a writable folder of this process's own
    listen_host: str | None = None  # None: every address
    channel_port: int
    grace_seconds: int
    ranks_per_worker: int
    per_worker: bool = False  # the command runs once on each, and starts the ranks itself


@dataclass(frozen=True, kw_only=True)
class LauncherPlan(Plan):
    workers: list[int]  # those of this generation, in the order of their ranks
    first_workers: int  # how many the job asked for when it began
    hang_seconds: int
    report_port: int
    last_report_path: str
    retry: RetryPolicy
    needs_shared_output: bool
    # What earlier generations left.
    attempts: int = 0
    restarts: int = 0
    restart_reasons: dict[str, int] = field(default_factory=dict)
    progress: Progress | None = None
    retries_spent: int = 0


@dataclass(frozen=True, kw_only=True)
class AgentPlan(Plan):
    """It holds no world size, so that a worker can outlive a generation."""

    job: str
    job_id: str
    warm_spare: bool
    worker: int
    launcher_host: str
    metrics_port: int
    output_dir: str
    gpus: int
    hook: bool = False
    peak_tflops: float | None = None
    linger_seconds: int = 0
    workers_on_machine: int | None = None  # that share this process's CPUs; unknown in a pod
    secret_variables: list[str] = field(default_factory=list)
    secret_folders: list[str] = field(default_factory=list)
