"""A `train` job on one rank, from its settings to its result."""

import json
import os
from pathlib import Path
from typing import Any

from deepspeed_trainer.checkpoint import initial_weights
from deepspeed_trainer.checkpoint.fence import Fence
from deepspeed_trainer.checkpoint.manager import Checkpoints
from deepspeed_trainer.checkpoint.run_directory import RunFolder
from deepspeed_trainer.checkpoint.shards import ShardReader
from deepspeed_trainer.communicator import Communicator
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.contracts import Context, Engine, Share
from deepspeed_trainer.data.sampling import SampleOrder
from deepspeed_trainer.data.splits import split
from deepspeed_trainer.memory import keep_freed_memory, peak_memory
from deepspeed_trainer.metrics.logger import Journal
from deepspeed_trainer.registry import make_engine, make_workload
from deepspeed_trainer.tools.export import export_checkpoint
from deepspeed_trainer.training.budget import Budget
from deepspeed_trainer.training.loop import Loop
from deepspeed_trainer.training.oom_backoff import shrunk
from deepspeed_trainer.training.outcome import write_outcome
from deepspeed_trainer.training.run import Run
from deepspeed_trainer.training.state import RunState, Scaler
from deepspeed_trainer.weights import WeightFiles, weight_files
from dsjob_runtime.failures import JobError
from dsjob_runtime.measuring.device import device_name
from dsjob_runtime.rank import heartbeat, records


def train(
    config: Train, passed_on: dict[str, Any], world: Communicator, storage: Path, output: Path
) -> bool:
    """False if the run was asked to stop before its end. It has then saved a checkpoint."""
    heartbeat.beat(heartbeat.PREPARING)
    run = open_run(config, world, storage, RunFolder(output))
    first = starting_weights(run)
    heartbeat.beat(heartbeat.STARTING, run.state.position.step)
    engine = make_engine(run.config, run.workload, first, passed_on)
    if run.checkpoints.newest:
        run.checkpoints.load(engine, run.state)
    is_frugal = config.engine == "chunked" or config.offload.uses_disk
    if engine.device.type == "cpu" and not is_frugal:
        keep_freed_memory()  # only now, as building and loading need more than a step
    journal = _begin(run, engine) if world.rank == 0 else None
    failed = True
    try:
        loop = Loop(run, engine, journal)
        if reason := loop.train():
            heartbeat.beat(heartbeat.EXPORTING)
            best = loop.milestones.best_folder(run.state.scores.best_step)
            summary = journal.history.summary() if journal else {}
            summary["peakMemoryBytes"] = max(world.gather(peak_memory(engine.device)))
            world.once(lambda: write_outcome(run, engine, summary, reason, best))
        failed = False
    finally:
        if journal:
            journal.close(failed)
    engine.close()
    return reason is not None


def open_run(config: Train, world: Communicator, storage: Path, folder: RunFolder) -> Run:
    """Bad data and a conflicting folder are refused before the costly start of an engine."""
    earlier = world.once(lambda: folder.check_settings(config))
    fence = Fence(folder.path)
    pins = dict(earlier.pins) if earlier else {}
    context = config.seed, storage, folder.cache / "data", pins, config.init_from
    sequence, stages = config.parallel.sequence, config.parallel.pipeline
    shares = (
        Share(world.rank % sequence, sequence),
        Share(world.rank * stages // world.size, stages),
    )
    workload = make_workload(config, Context(*context, config.activation_checkpointing, *shares))
    world.once_a_folder(workload.prepare)
    pins.update(world.once(lambda: pins))
    world.each(workload.open)
    training, validation = split(config, workload)
    fingerprints = world.once(lambda: workload.model_fingerprints() | workload.data_fingerprints())
    identity = world.once(lambda: folder.claim(config, fingerprints, pins))
    world.once(fence.take)

    order = SampleOrder(
        len(training),
        config.global_batch_size,
        config.seed if config.loader.shuffle else None,
        training.lengths() if config.loader.group_by_length else None,
        training.stretches(),
    )
    budget = Budget(config.stop, order.steps_per_epoch)
    checkpoints = Checkpoints(folder, identity, world, fence, config.checkpoint.keep)
    state = checkpoints.find() or RunState(Scaler(config.loss_scale.initial))
    if budget.last_step and (step := state.position.step) > budget.last_step:
        raise folder.conflict(f"is at step {step}, past train.stop ({budget.last_step} steps)")
    follows_stop = config.schedule.name in ("linear", "cosine", "oneCycle")
    moved = earlier and checkpoints.newest and earlier.train["stop"] != identity.train["stop"]
    if moved and follows_stop and not config.schedule.horizon and world.rank == 0:
        _warn("ScheduleStretched", "train.stop has changed, and the learning rate follows it.")
    parts = training, validation, order, budget, checkpoints, state
    return Run(
        shrunk(config, folder.cache, world), world, folder, fence, identity, workload, *parts
    )


def starting_weights(run: Run) -> initial_weights.Start:
    folder, workload = run.folder, run.workload
    if run.checkpoints.newest:
        saved = run.world.once(lambda: set(ShardReader(run.checkpoints.newest)))  # type: ignore[arg-type]
        return initial_weights.Start(workload, WeightFiles(folder.frozen), saved)
    if not run.config.init_from:
        return initial_weights.Start(workload, {})
    given = workload.context.storage / run.config.init_from
    source = given if weight_files(given) else folder.cache / "init"

    def prepare() -> None:
        if source != given:
            try:
                export_checkpoint(given, source, workload.context.storage, "fp32")
            except JobError as error:
                raise initial_weights.refusal(str(error)) from error
        initial_weights.take_over(source, workload, folder.frozen)

    run.world.once_a_folder(prepare)
    return initial_weights.Start(workload, WeightFiles(source))


def _begin(run: Run, engine: Engine) -> Journal:
    run.fence.check()  # building the engine took a while
    some = f" of {engine.parameter_count:,}" * (engine.trained_count < engine.parameter_count)
    print(
        f"Training {engine.trained_count:,}{some} parameters in {engine.precision} "
        f"on {run.world.size} rank(s) ({device_name(engine.device)}), "
        f"on {len(run.training):,} samples, in {run.order.steps_per_epoch:,} step(s) an epoch"
    )
    if engine.settings:
        settings = json.dumps(engine.settings, indent=2)
        (run.folder.path / f"{run.config.engine}.json").write_text(settings + "\n")
    if engine.device.type == "cpu" and int(os.environ["DSJOB_GPUS"]):
        _warn("GpusUnused", "The job holds GPUs, but PyTorch sees none, so it trains on the CPU.")
    if not run.world.shares_output:
        message = "The workers share no output folder, so the job saves no checkpoint or model."
        _warn("NoCheckpoints", message)
    records.send(records.Saved())
    return Journal(run.config, run.identity, run.folder, run.budget, run.state.position)


def _warn(reason: str, message: str) -> None:
    records.send(records.Notice(reason, message, warning=True))
