"""The environment variables of ranks, per-worker commands and MPI's daemon."""

import os
from collections.abc import Mapping
from pathlib import Path

from dsjob_runtime.host.cpus import thread_defaults
from dsjob_runtime.rank import records
from dsjob_runtime.rank.heartbeat import STACKS_VARIABLE
from dsjob_runtime.wire.plan import AgentPlan
from dsjob_runtime.wire.protocol import Start
from dsjob_runtime.wire.sync import SYNCED_FOLDER

_SITE = Path(__file__).parents[1] / "site"
# These apply only to the shim. Hydra sets the first two to the placeholder host name.
_SHIM_ONLY = ("MPIR_CVAR_CH3_INTERFACE_HOSTNAME", "MPICH_INTERFACE_HOSTNAME", "PWD")


def records_socket(plan: AgentPlan) -> str:
    return os.path.join(plan.scratch, "records.sock")


def stacks_folder(plan: AgentPlan) -> Path:
    return Path(plan.scratch, "stacks")


def snapshots_folder(plan: AgentPlan) -> Path:
    return Path(plan.scratch, "snapshots")


def output_directory(plan: AgentPlan) -> str:
    """Return where the ranks write: the run directory, or a folder that is synced to its URL."""
    return os.path.join(plan.scratch, SYNCED_FOLDER) if plan.sync_seconds else plan.output_dir


def worker_environment(plan: AgentPlan) -> dict[str, str]:
    """Return the variables shared by all ranks and attempts, which the warm spare also gets."""
    defaults = {
        **thread_defaults(plan.ranks_per_worker, plan.workers_on_machine),
        "PYTHONFAULTHANDLER": "1",  # otherwise a native crash would leave no traceback
        "PYTHONUNBUFFERED": "1",
        # A container may not read another process's memory, and MPICH aborts when it tries.
        "MPIR_CVAR_CH4_CMA_ENABLE": "0",
        "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
        "OMPI_MCA_smsc": "^cma",
    }
    variables = {
        **({} if plan.per_worker else {"LOCAL_WORLD_SIZE": plan.ranks_per_worker}),
        "DSJOB_AGENT_PID": os.getpid(),
        "DSJOB_AUTO_RESUME": int(plan.auto_resume),
        "DSJOB_GPUS": plan.gpus,
        "DSJOB_GRACE_SECONDS": plan.grace_seconds,
        "DSJOB_HOOK": int(plan.hook),
        "DSJOB_JOB_ID": plan.job_id,
        "DSJOB_LAUNCH": "perWorker" if plan.per_worker else "perRank",
        "DSJOB_OUTPUT_DIR": output_directory(plan),
        "DSJOB_SNAPSHOTS_FOLDER": snapshots_folder(plan),
        records.SOCKET_VARIABLE: records_socket(plan),
        STACKS_VARIABLE: stacks_folder(plan),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_SITE), os.environ.get("PYTHONPATH")])),
    }
    return {**defaults, **os.environ, **{name: str(value) for name, value in variables.items()}}


def rank_environment(
    plan: AgentPlan, start: Start, rank: int, from_mpi: Mapping[str, str], tool: str | None
) -> dict[str, str]:
    """Return the environment of one rank.

    `tool` is the launcher that the command names. Its variables are set too, since a script may
    read them.
    """
    local_size = plan.ranks_per_worker
    world_size = start.workers * local_size
    variables: dict[str, object] = {
        "RANK": rank,
        "LOCAL_RANK": rank % local_size,
        "WORLD_SIZE": world_size,
    }
    if tool == "deepspeed":
        variables |= {
            "CROSS_RANK": start.position,
            "CROSS_SIZE": start.workers,
            "LOCAL_SIZE": local_size,
        }
    if plan.is_script:  # frameworks start ranks of their own unless they see torchrun's variables
        variables |= {
            "GROUP_RANK": start.position,
            "GROUP_WORLD_SIZE": start.workers,
            "ROLE_NAME": "default",
            "ROLE_RANK": rank,
            "ROLE_WORLD_SIZE": world_size,
            "TORCHELASTIC_MAX_RESTARTS": start.max_restarts,
            "TORCHELASTIC_RESTART_COUNT": start.attempt - 1,
            "TORCHELASTIC_RUN_ID": plan.job_id,
            "TORCHELASTIC_USE_AGENT_STORE": False,  # rank 0 hosts the store
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
        }
    return {
        **{name: value for name, value in from_mpi.items() if name not in _SHIM_ONLY},
        **_attempt_environment(plan, start),
        **{name: str(value) for name, value in variables.items()},
    }


def node_variables(plan: AgentPlan, start: Start) -> dict[str, str]:
    """Return the rendezvous variables for a command that launches the ranks itself."""
    variables = {
        "NNODES": start.workers,
        "NODE_RANK": start.position,
        "NPROC_PER_NODE": plan.ranks_per_worker,
        "MASTER_ADDR": start.master_address,
        "MASTER_PORT": start.master_port,
    }
    variables |= {f"PET_{name}": value for name, value in variables.items()}  # torchrun's defaults
    variables["DSJOB_WORLD_SIZE"] = start.workers * plan.ranks_per_worker
    return {name: str(value) for name, value in variables.items()}


def node_environment(plan: AgentPlan, start: Start) -> dict[str, str]:
    """Return the environment of a command that launches the ranks itself."""
    # Otherwise torchrun would kill ranks that are still saving after 30 seconds.
    shutdown_timeout = {"PET_SHUTDOWN_TIMEOUT": str(plan.grace_seconds)}
    return shutdown_timeout | _attempt_environment(plan, start) | node_variables(plan, start)


def _attempt_environment(plan: AgentPlan, start: Start) -> dict[str, str]:
    is_shared = start.workers == 1 if plan.sync_seconds else start.shared_output
    variables = {
        "MASTER_ADDR": start.master_address,
        "MASTER_PORT": start.master_port,
        "DSJOB_ATTEMPT": start.attempt,
        "DSJOB_FIRST_WORLD_SIZE": start.first_workers * plan.ranks_per_worker,
        "DSJOB_GENERATION": start.generation,
        "DSJOB_OUTPUT_SHARED": int(is_shared),
        "DSJOB_PREVIOUS_STEP": start.previous_step,
        "DSJOB_WORLD_SIZE": start.workers * plan.ranks_per_worker,
    }
    return worker_environment(plan) | {name: str(value) for name, value in variables.items()}


def daemon_environment() -> dict[str, str]:
    """Return the environment of MPI's daemon and the shim.

    It has the variables that locate and configure MPI, and nothing large or secret.
    """
    prefixes = (
        "PATH",
        "LD_",
        "HOME",
        "TMPDIR",
        "USER",
        "OMPI_",
        "OPAL_",
        "PMIX_",
        "PRTE_",
        "HYDRA_",
    )
    return {name: value for name, value in os.environ.items() if name.startswith(prefixes)}
