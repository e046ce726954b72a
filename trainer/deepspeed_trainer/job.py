"""A `train` job on one rank, from its config to its result."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any

from deepspeed_trainer.budget import Budget
from deepspeed_trainer.checkpoint.fence import Fence, new_nonce
from deepspeed_trainer.checkpoint.manager import CheckpointManager
from deepspeed_trainer.checkpoint.run_directory import (
    METRICS,
    TRACKER_FOLDERS,
    RunDirectory,
    RunIdentity,
)
from deepspeed_trainer.checkpoint.snapshots import Snapshots
from deepspeed_trainer.communicator import Communicator
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.contracts import RUN_VERSION, CacheGroup, Context, Share, T, Workload
from deepspeed_trainer.data.preview import log_sample
from deepspeed_trainer.data.splits import split, training_order
from deepspeed_trainer.engines.base import Engine, EngineArgs
from deepspeed_trainer.engines.rebuildable import RebuildableEngine
from deepspeed_trainer.engines.registry import ENGINES
from deepspeed_trainer.env import RankEnv
from deepspeed_trainer.memory import keep_freed_memory, peak_memory
from deepspeed_trainer.metrics.logger import MetricsLogger
from deepspeed_trainer.registry import make_engine, make_workload
from deepspeed_trainer.sizing.startup import fit_to_device
from deepspeed_trainer.storage.mirror import Mirror
from deepspeed_trainer.storage.mount import is_posix_folder
from deepspeed_trainer.training import oom_backoff, output, restore
from deepspeed_trainer.training.init_from import initial_weights
from deepspeed_trainer.training.loop import Loop
from deepspeed_trainer.training.reference import with_reference
from deepspeed_trainer.training.result import check_push, export_model, write_result
from deepspeed_trainer.training.run import Run
from deepspeed_trainer.training.tokens import resume_token_count
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError
from dsjob_runtime.host.cpus import usable_cpus
from dsjob_runtime.perf.device import device_name
from dsjob_runtime.rank import heartbeat, records

TOKEN_CACHE = ".dsjob-tokens"  # in the storage


def train(
    config: Train, env: RankEnv, comm: Communicator, engine_overrides: dict[str, Any]
) -> bool:
    """Train the run in `env.output`, and return whether it finished.

    A run that is asked to stop saves a checkpoint and returns False.
    """
    heartbeat.beat(heartbeat.PREPARING)
    with output.riding_out_outages(env, comm):
        return _train(open_run(config, env, comm), engine_overrides)


def _train(run: Run, engine_overrides: dict[str, Any]) -> bool:
    config, comm = run.config, run.comm
    comm.run_on_rank_zero(lambda: check_push(run))
    engine = RebuildableEngine(lambda: start_engine(run, engine_overrides))
    run = with_reference(run, engine)
    restore.load_newest(run, engine)
    spec = ENGINES[config.engine]
    if engine.device.type == "cpu" and not (spec.manages_memory or spec.uses_disk(config)):
        keep_freed_memory()  # only now, because building and loading need more memory than a step
    logger = _start_logging(run, engine) if comm.rank == 0 else None
    failed = True
    try:
        reason = Loop(run, engine, logger).train()
        if reason:
            heartbeat.beat(heartbeat.EXPORTING)
            summary = logger.history.summary() if logger else {}
            summary["peakMemoryBytes"] = max(comm.all_gather(peak_memory(engine.device)))
            export_model(run)
            comm.run_on_rank_zero(lambda: write_result(run, engine, summary, reason))
        failed = False
    finally:
        if logger:
            logger.close(failed)
    engine.close()
    return reason is not None


def open_run(config: Train, env: RankEnv, comm: Communicator) -> Run:
    """Prepare the data, claim the run directory, and find the checkpoint to resume from.

    Bad data and a conflicting directory fail here, before the slow start of an engine.
    """
    directory = output.open_directory(env, comm)
    previous = comm.run_on_rank_zero(lambda: directory.check_settings(config))
    fence = Fence(directory.root, env, comm.run_on_rank_zero(new_nonce))
    context = _workload_context(config, env, comm, directory, previous)
    workload = _open_workload(config, context, comm)
    training, validation = split(config, workload)
    fingerprints = _fingerprints(workload, directory, env, comm)
    identity = comm.run_on_rank_zero(lambda: directory.claim(config, fingerprints, context.pins))
    comm.run_on_rank_zero(fence.acquire)
    comm.run_on_rank_zero(lambda: directory.abort_uploads(fence.check))

    order = training_order(config, training)
    budget = Budget(config.stop, order.steps_per_epoch)
    checkpoints = CheckpointManager(
        directory, identity, comm, fence, config.checkpoint.keep, env.local_world_size
    )
    snapshots = Snapshots(config=config, env=env, comm=comm, directory=directory, identity=identity)
    state = restore.find_newest(config, checkpoints, snapshots)
    if budget.last_step and state.position.step > budget.last_step:
        raise directory.conflict(
            f"is at step {state.position.step}, past train.stop ({budget.last_step} steps)"
        )
    if previous and checkpoints.latest and comm.rank == 0:
        decays = config.schedule.name in ("linear", "cosine", "oneCycle", "wsd")
        stop_changed = previous.train["stop"] != identity.train["stop"]
        if stop_changed and decays and not config.schedule.horizon:
            message = "train.stop has changed, and the learning rate schedule is rescaled to match."
            _warn("ScheduleStretched", message)

    fitted, was_traced = fit_to_device(config, workload, training, env, comm)
    recomputes = fitted.checkpointing == "full"
    # A workload's FLOPs depend on its context, and a user's may have kept tensors of the trace.
    if recomputes != context.recomputes or (was_traced and config.custom):
        del workload, training, validation  # so that the data is not in memory twice
        context = dataclasses.replace(context, recomputes=recomputes)
        workload = _open_workload(config, context, comm)
        training, validation = split(config, workload)
    run = Run(
        config=oom_backoff.apply_limits(fitted, directory.cache, env, comm),
        env=env,
        comm=comm,
        directory=directory,
        fence=fence,
        identity=identity,
        workload=workload,
        training=training,
        validation=validation,
        order=order,
        budget=budget,
        checkpoints=checkpoints,
        snapshots=snapshots,
        state=state,
    )
    resume_token_count(run)
    return run


def start_engine(run: Run, overrides: dict[str, Any]) -> Engine:
    """Build the run's engine with its initial weights. This does not load a checkpoint."""
    weights = initial_weights(run)
    heartbeat.beat(heartbeat.STARTING, run.state.position.step)
    args = EngineArgs(
        config=run.config,
        env=run.env,
        workload=run.workload,
        initial_weights=weights,
        in_checkpoint=weights.in_checkpoint,
        overrides=overrides,
    )
    return make_engine(args)


class _RankGroup(CacheGroup):
    """All ranks, or those of this worker if each has its own cache."""

    def __init__(self, env: RankEnv, comm: Communicator, shares_cache: bool) -> None:
        self._comm = comm
        everyone, worker = (env.rank, env.world_size), (env.local_rank, env.local_world_size)
        self.share = Share(*(everyone if shares_cache else worker))
        self.cores = max(1, usable_cpus() // env.local_world_size)

    def run_on_all(self, action: Callable[[], T]) -> list[T]:
        first = self._comm.rank - self.share.rank
        return self._comm.run_on_all(action)[first : first + self.share.ranks]


def _open_workload(config: Train, context: Context, comm: Communicator) -> Workload:
    workload = make_workload(config, context)
    context.group.run_on_first(workload.prepare)
    context.pins.update(comm.run_on_rank_zero(lambda: context.pins))
    comm.run_on_all(workload.open)
    return workload


def _workload_context(
    config: Train,
    env: RankEnv,
    comm: Communicator,
    directory: RunDirectory,
    previous: RunIdentity | None,
) -> Context:
    sequence, stages = config.parallel.sequence, config.parallel.pipeline
    if directory.root.is_posix:
        # Only the output is known to be shared, and so the storage is if the output lies in it.
        caches_in_storage, downloads = env.output_dir.is_relative_to(env.storage_dir), None
    else:
        caches_in_storage = is_posix_folder(env.storage_dir)
        downloads = None if caches_in_storage else directory.local_cache.local_path()
    return Context(
        seed=config.seed,
        storage=env.storage_dir,
        cache=directory.local_cache.local_path("data"),
        pins=dict(previous.pins) if previous else {},
        init_from=config.init_from,
        recomputes=config.checkpointing == "full",
        sequence=Share(env.rank % sequence, sequence),
        stage=Share(env.rank * stages // env.world_size, stages),
        local_ranks=env.local_world_size,
        run_version=previous.version if previous else RUN_VERSION,
        frozen=directory.local_frozen.local_path(),
        fingerprints=previous.data if previous else {},
        shared_cache=env.storage_dir / TOKEN_CACHE if caches_in_storage else None,
        group=_RankGroup(env, comm, shares_cache=env.shares_output and directory.root.is_posix),
        downloads=downloads,
        compiles=bool(config.compile),
    )


def _fingerprints(
    workload: Workload, directory: RunDirectory, env: RankEnv, comm: Communicator
) -> dict[str, str]:
    """Return digests of the model and the data. Workers that fetch their own must agree."""
    has_own = comm.rank == 0 if directory.root.is_posix else env.local_rank == 0
    first, *others = comm.run_on_all(
        lambda: workload.model_fingerprints() | workload.data_fingerprints() if has_own else {}
    )
    for setting, digest in first.items():
        if any(other.get(setting, digest) != digest for other in others):
            problem = "the workers read different contents. Give them all the same files"
            raise JobError(failures.INVALID_DATA, f"spec.train.{setting}: {problem}")
    return first


def _start_logging(run: Run, engine: Engine) -> MetricsLogger:
    """Describe the run, warn about its setup, and open its metrics. Only rank 0 calls this."""
    run.fence.check()  # building the engine took a while
    parameters = f"{engine.trained_count:,}"
    if engine.trained_count < engine.parameter_count:
        parameters += f" of {engine.parameter_count:,}"
    print(
        f"Training {parameters} parameters in {engine.precision} "
        f"on {run.comm.size} rank(s) ({device_name(engine.device)}), "
        f"on {len(run.training):,} samples, in {run.order.steps_per_epoch:,} step(s) an epoch"
    )
    log_sample(run.workload, run.training, run.order.share(1)[0])
    if engine.settings:
        settings = json.dumps(engine.settings, indent=2) + "\n"
        run.directory.root.write(f"{run.config.engine}.json", settings.encode())
    if engine.device.type == "cpu" and run.env.gpus:
        _warn("GpusUnused", "The job holds GPUs, but PyTorch sees none, so it trains on the CPU.")
    if not run.env.shares_output:
        message = "The workers share no output folder, so the job saves no checkpoint or model."
        _warn("NoCheckpoints", message)
    records.send(records.Saved())
    root, local = run.directory.root, run.directory.local
    mirror = None
    if not root.is_posix:
        mirror = Mirror(
            local.local_path(),
            root,
            run.fence.check,
            METRICS,
            TRACKER_FOLDERS,
            keep_local=run.snapshots.exists,
        )
    return MetricsLogger(
        config=run.config.logging,
        identity=run.identity,
        storage=local,
        budget=run.budget,
        start=run.state.position,
        clock=run.env.clock,
        mirror=mirror,
    )


def _warn(reason: str, message: str) -> None:
    records.send(records.Notice(reason, message, warning=True))
