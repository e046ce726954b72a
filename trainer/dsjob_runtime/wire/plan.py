"""The configuration that the operator, or `dsjob run`, passes to a launcher or an agent."""

from dataclasses import dataclass, field

from dsjob_runtime.retry import RetryPolicy
from dsjob_runtime.wire.report import History, Progress

PLAN_VARIABLE = "DSJOB_PLAN"  # holds a plan as JSON
ADDRESSES_VARIABLE = "DSJOB_POD_IPS"
NODE_VARIABLE = "DSJOB_NODE_NAME"

IDENTITY_FILE = "identity.pem"  # in the job's files, which on a cluster are its Secret
STACKS_SOCKET = "stacks.sock"  # in an agent's scratch directory


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The settings that the launcher and the agents share."""

    generation: int
    job_files: str
    scratch: str  # a writable directory private to this process
    listen_host: str | None = None  # None: every address
    channel_port: int
    grace_seconds: int
    ranks_per_worker: int
    per_worker: bool = False  # the command runs once per worker, and launches the ranks itself
    auto_resume: bool = False
    sync_seconds: int = 0  # unless 0, the command writes to a folder that is synced to the URL


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The launcher's settings that can be edited while it runs. A time of 0 is no limit."""

    retry: RetryPolicy
    hang_seconds: int
    first_step_seconds: int = 0
    backoff_reset_seconds: int = 0


@dataclass(frozen=True, kw_only=True)
class Preflight:
    """What to check before an attempt."""

    built_in: bool
    command: list[str]
    timeout_seconds: int


@dataclass(frozen=True, kw_only=True)
class LauncherPlan(Plan, Limits):
    """The launcher's settings for one generation."""

    workers: list[int]  # this generation's workers, in rank order
    first_workers: int  # the number of workers that the job started with
    report_port: int
    last_report_path: str
    needs_shared_output: bool
    limits_path: str | None = None  # a file with the current Limits
    preflight: Preflight | None = None
    replace_slow_workers: bool = False
    # Carried over from earlier generations.
    attempts: int = 0
    restarts: int = 0
    restart_reasons: dict[str, int] = field(default_factory=dict)
    progress: Progress | None = None
    retries_spent: int = 0
    history: History = field(default_factory=History)


@dataclass(frozen=True, kw_only=True)
class AgentPlan(Plan):
    """An agent's settings. They omit the world size, so that a worker can outlive a generation."""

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
    keep_failed_seconds: int = 0
    max_log_bytes: int = 0  # 0: the logs are not stored
    is_script: bool = True  # False: the command is dsjob's trainer
    workers_on_machine: int | None = None  # workers sharing these CPUs; unknown in a pod
    secret_variables: list[str] = field(default_factory=list)
    secret_folders: list[str] = field(default_factory=list)
