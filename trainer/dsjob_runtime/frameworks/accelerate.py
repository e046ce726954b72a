"""Give Accelerate the job's ranks, in `accelerate launch` and in a script on CPUs."""

import functools
import os
import sys
from types import ModuleType
from typing import Any, NoReturn

from dsjob_runtime.rank import records


def adapt_state(state: ModuleType) -> None:
    """Make ranks without a GPU form a group. Accelerate does that only if it is given `cpu`."""
    choose = state.PartialState._prepare_backend

    @functools.wraps(choose)
    def choose_for_job(self: Any, cpu: bool = False, *args: Any, **kwargs: Any) -> Any:
        backend, kind = choose(self, cpu, *args, **kwargs)
        if backend is None and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            return choose(self, True, *args, **kwargs)
        return backend, kind

    state.PartialState._prepare_backend = choose_for_job


def adapt_launch(launch: Any) -> None:
    """Make `accelerate launch` take the job's size and addresses, whatever its config says."""
    validate = launch._validate_launch_command

    @functools.wraps(validate)
    def validate_for_job(args: Any) -> Any:
        asked = args.num_processes
        # A worker's command may keep some GPUs for a server, or run a step before training.
        if "RANK" not in os.environ and (args.gpu_ids or asked not in (None, _ranks())):
            return validate(args)
        # These only keep its checks and warnings quiet.
        args.num_processes, args.num_machines = max(_ranks(), 2 * args.multi_gpu), 1
        args, config, *others = validate(args)
        if (asked := asked or getattr(config, "num_processes", None)) not in (None, _ranks()):
            message = (
                f"accelerate launch runs the job's {_ranks()} rank(s), from spec.workers and "
                f"spec.gpusPerWorker, and not the {asked} of its num_processes"
            )
            records.send(records.Notice("UnusedOptions", message))
        _apply_job(args)
        return args, config, *others

    launch._validate_launch_command = validate_for_job


def _ranks() -> int:
    return int(os.environ["DSJOB_WORLD_SIZE"])


def _apply_job(args: Any) -> None:
    """Send every kind of launch through torchrun, which sets the config's variables for it."""
    if args.cpu or args.use_cpu:
        os.environ["ACCELERATE_USE_CPU"] = "true"
    args.cpu, args.multi_gpu = False, True
    args.deepspeed_multinode_launcher = "standard"
    args.gpu_ids = "all"
    args.num_processes = _ranks()
    if "RANK" in os.environ:
        args.num_machines, args.main_process_port = 1, 0  # a rank may have opened the job's port
        from torch.distributed import run

        run.run = _become_rank
        return
    args.num_machines, args.machine_rank = int(os.environ["NNODES"]), int(os.environ["NODE_RANK"])
    args.main_process_ip = os.environ["MASTER_ADDR"]
    args.main_process_port = int(os.environ["MASTER_PORT"])
    args.rdzv_backend, args.same_network = "static", True


def _become_rank(args: Any) -> NoReturn:
    """Run the script in place of this process, which is a rank already."""
    python = [] if args.no_python else [sys.executable, *(["-m"] if args.module else [])]
    command = [*python, args.training_script, *args.training_script_args]
    sys.stdout.flush()
    os.execvp(command[0], command)
