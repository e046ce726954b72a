"""The one training loop."""

import math
import os
import signal
import threading
import time
from typing import Any

from deepspeed_trainer.config.span import Span
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.contracts import Batch, Engine, Work, Workload
from deepspeed_trainer.training.batches import micro_batches, total_work
from deepspeed_trainer.training.checkpoints import Checkpoints, Position
from deepspeed_trainer.training.history import History
from deepspeed_trainer.training.measuring import device_name, memory_bytes, peak_flops
from deepspeed_trainer.training.outcome import write_outcome
from deepspeed_trainer.training.run_folder import RunFolder
from deepspeed_trainer.training.sampling import SampleOrder
from deepspeed_trainer.training.world import World
from dsjob_runtime import failures, records
from dsjob_runtime.failures import JobError

_LOG_SECONDS = 5


def train(
    config: Train, workload: Workload, engine: Engine, world: World, folder: RunFolder
) -> bool:
    """False if the run was asked to stop before its end. It has then saved a checkpoint."""
    order = SampleOrder(workload.sample_count(), config.global_batch_size, config.seed)
    last_step = config.stop.step_count(order.steps_per_epoch)
    checkpoints = Checkpoints(folder, engine, world, config.checkpoint.keep)
    position = saved = checkpoints.resume()
    if last_step and position.step > last_step:
        raise folder.conflict(f"is at step {position.step}, past train.stop ({last_step} steps)")
    history = History(folder.metrics, position.step) if world.rank == 0 else None
    if history:
        _announce(engine, world, position)

    def batches_of(step: int) -> list[Batch]:
        share = order.share(step, engine.data_rank, engine.data_ranks)
        return micro_batches(workload, share, *config.micro_batches(engine.data_ranks))

    def has_passed(span: Span, since: Position) -> bool:
        steps = span.step_count(order.steps_per_epoch)
        by_steps = steps is not None and position.step // steps > since.step // steps
        return by_steps or position.seconds - since.seconds >= (span.seconds or math.inf)

    stop_request = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop_request.set())
    peak = peak_flops(device_name(engine.device), engine.precision)
    batches = batches_of(position.step + 1)
    work = Work(*world.start_sum(total_work(batches))())
    clock_zero, logged = time.monotonic() - position.seconds, -math.inf

    while not has_passed(config.stop, Position()):
        step, began = position.step + 1, time.monotonic()
        # All that the ranks must agree on after this step travels while it runs. Only rank 0
        # reads its clock, or they might stop at different steps.
        coming = batches_of(step + 1)
        clock = began - clock_zero if world.rank == 0 else 0
        agreement = world.start_sum([clock, stop_request.is_set(), *total_work(coming)])
        loss = engine.train_step(batches, work.weight, config.optimizer.lr)
        seconds, stopping, *coming_work = agreement()
        if not math.isfinite(loss):
            advice = "Try a lower train.optimizer.lr, or a wider train.precision."
            problem = f"The loss or its gradient is not finite at step {step}."
            raise JobError(failures.DIVERGED, f"{problem} {advice}")

        own = total_work(batches)
        record = records.Step(
            step=step,
            seconds=time.monotonic() - began,
            total_steps=last_step,
            loss=loss,
            learning_rate=config.optimizer.lr,
            samples=own.samples,
            tokens=own.tokens,
            flops=own.flops,
            peak_flops=peak,
            memory=memory_bytes(engine.device),
        )
        records.send(record)
        if history:
            line = history.add(record, work)
            if began - logged > _LOG_SECONDS or step == last_step:
                logged = began
                print(_in_words(line))

        position, batches, work = Position(step, seconds), coming, Work(*coming_work)
        due = has_passed(config.checkpoint.every, saved) or has_passed(config.stop, Position())
        if due or stopping:
            if history:
                history.make_durable()
            checkpoints.save(saved := position)
        if stopping:
            return False

    write_outcome(workload, engine, world, folder, history, position)
    return True


def _announce(engine: Engine, world: World, position: Position) -> None:
    print(
        f"Training {engine.parameter_count:,} parameters in {engine.precision} "
        f"on {world.size} rank(s) ({device_name(engine.device)})"
    )
    if position.step:
        records.send(records.Notice("Resumed", f"Resumed from step {position.step}."))
    if engine.device.type == "cpu" and int(os.environ["DSJOB_GPUS"]):
        message = "The job holds GPUs, but PyTorch sees none, so it trains on the CPU."
        records.send(records.Notice("GpusUnused", message, warning=True))
    if not world.shares_output:
        message = "The workers share no output folder, so the job saves no checkpoints."
        records.send(records.Notice("NoCheckpoints", message, warning=True))


def _in_words(line: dict[str, Any]) -> str:
    return (
        f"step {line['step']}  loss {line['loss']:.4f}  {line['tflops']:.3g} TFLOPS  "
        f"{line['samplesPerSecond']:.1f} samples/s"
    )
