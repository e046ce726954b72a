"""The environment of a rank."""

import os
from collections.abc import Mapping
from pathlib import Path

from dsjob_runtime.agent.cpus import thread_defaults
from dsjob_runtime.rank import records
from dsjob_runtime.rank.heartbeat import STACKS_VARIABLE
from dsjob_runtime.wire.plan import AgentPlan
from dsjob_runtime.wire.protocol import Start

_SITE = Path(__file__).parents[1] / "site"
# True of the shim only. Hydra fills the first two with our made-up host name.
_NOT_FOR_RANKS = ("MPIR_CVAR_CH3_INTERFACE_HOSTNAME", "MPICH_INTERFACE_HOSTNAME", "PWD")


def records_socket(plan: AgentPlan) -> str:
    return os.path.join(plan.scratch, "records.sock")


def stacks_folder(plan: AgentPlan) -> Path:
    return Path(plan.scratch, "stacks")


def worker_environment(plan: AgentPlan) -> dict[str, str]:
    """What is the same for all ranks and attempts, and so is known to the spare."""
    defaults = {
        **thread_defaults(plan.ranks_per_worker, plan.workers_on_machine),
        "PYTHONFAULTHANDLER": "1",  # or a crash outside Python would leave no trace
        "PYTHONUNBUFFERED": "1",
        # A container may not read another process's memory, and MPICH aborts when it tries.
        "MPIR_CVAR_CH4_CMA_ENABLE": "0",
        "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
        "OMPI_MCA_smsc": "^cma",
    }
    ours = {
        **({} if plan.per_worker else {"LOCAL_WORLD_SIZE": plan.ranks_per_worker}),
        "DSJOB_AGENT_PID": os.getpid(),
        "DSJOB_GPUS": plan.gpus,
        "DSJOB_GRACE_SECONDS": plan.grace_seconds,
        "DSJOB_HOOK": int(plan.hook),
        "DSJOB_JOB_ID": plan.job_id,
        "DSJOB_LAUNCH": "perWorker" if plan.per_worker else "perRank",
        "DSJOB_OUTPUT_DIR": plan.output_dir,
        records.SOCKET_VARIABLE: records_socket(plan),
        STACKS_VARIABLE: stacks_folder(plan),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_SITE), os.environ.get("PYTHONPATH")])),
    }
    return {**defaults, **os.environ, **{name: str(value) for name, value in ours.items()}}


def rank_environment(
    plan: AgentPlan, start: Start, rank: int, from_mpi: Mapping[str, str], tool: str | None
) -> dict[str, str]:
    """`tool` is the launcher that the command names, whose variables a script may look for."""
    each, ranks = plan.ranks_per_worker, start.workers * plan.ranks_per_worker
    ours: dict[str, object] = {"RANK": rank, "LOCAL_RANK": rank % each, "WORLD_SIZE": ranks}
    if tool == "deepspeed":
        ours |= {"CROSS_RANK": start.position, "CROSS_SIZE": start.workers, "LOCAL_SIZE": each}
    elif tool:
        ours |= {"GROUP_RANK": start.position, "GROUP_WORLD_SIZE": start.workers}
        ours |= {"ROLE_RANK": rank, "ROLE_WORLD_SIZE": ranks, "TORCHELASTIC_RUN_ID": plan.job_id}
        ours["TORCHELASTIC_RESTART_COUNT"] = start.attempt - 1
    return {
        **{name: value for name, value in from_mpi.items() if name not in _NOT_FOR_RANKS},
        **_attempt_environment(plan, start),
        **{name: str(value) for name, value in ours.items()},
    }


def node_variables(plan: AgentPlan, start: Start) -> dict[str, str]:
    """For a command that starts the ranks itself."""
    ours = {
        "NNODES": start.workers,
        "NODE_RANK": start.position,
        "NPROC_PER_NODE": plan.ranks_per_worker,
        "MASTER_ADDR": start.master_address,
        "MASTER_PORT": start.master_port,
    }
    ours |= {f"PET_{name}": value for name, value in ours.items()}  # torchrun's defaults
    ours["DSJOB_WORLD_SIZE"] = start.workers * plan.ranks_per_worker
    return {name: str(value) for name, value in ours.items()}


def node_environment(plan: AgentPlan, start: Start) -> dict[str, str]:
    # Or torchrun would kill ranks that are still saving after 30 seconds.
    patience = {"PET_SHUTDOWN_TIMEOUT": str(plan.grace_seconds)}
    return patience | _attempt_environment(plan, start) | node_variables(plan, start)


def _attempt_environment(plan: AgentPlan, start: Start) -> dict[str, str]:
    ours = {
        "MASTER_ADDR": start.master_address,
        "MASTER_PORT": start.master_port,
        "DSJOB_ATTEMPT": start.attempt,
        "DSJOB_FIRST_WORLD_SIZE": start.first_workers * plan.ranks_per_worker,
        "DSJOB_GENERATION": start.generation,
        "DSJOB_OUTPUT_SHARED": int(start.shared_output),
        "DSJOB_WORLD_SIZE": start.workers * plan.ranks_per_worker,
    }
    return worker_environment(plan) | {name: str(value) for name, value in ours.items()}


def daemon_environment() -> dict[str, str]:
    """For MPI's daemon, and so the shim: what finds and tunes MPI, and nothing large or secret."""
    wanted = ("PATH", "LD_", "HOME", "TMPDIR", "USER", "OMPI_", "OPAL_", "PMIX_", "PRTE_", "HYDRA_")
    return {name: value for name, value in os.environ.items() if name.startswith(wanted)}
