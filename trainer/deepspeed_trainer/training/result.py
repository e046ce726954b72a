"""The final export of a run, and its result.json."""

import functools
from typing import Any

from deepspeed_trainer.checkpoint import formats, push
from deepspeed_trainer.checkpoint.export import Part
from deepspeed_trainer.checkpoint.run_directory import RESULT
from deepspeed_trainer.contracts import Workload
from deepspeed_trainer.engines.base import Engine
from deepspeed_trainer.memory import free_memory
from deepspeed_trainer.storage import transfer
from deepspeed_trainer.training.run import Run
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError
from dsjob_runtime.perf.device import device_name
from dsjob_runtime.rank import records


def check_push(run: Run) -> None:
    """Fail now if the final export could not be pushed. Only rank 0 calls this."""
    if not (hub := run.config.export.hub):
        return
    if not run.env.shares_output:
        problem = "the workers share no output folder, so there would be no model to push"
        raise JobError(failures.INVALID_SPEC, f"spec.train.export.hub: {problem}")
    # An outage of the Hub must not keep a run from resuming.
    push.check_repository(hub, may_be_unreachable=run.state.position.step > 0)


def export_model(run: Run) -> None:
    """Export the last checkpoint. Every rank calls this, and they share the export's files."""
    comm, target, step = run.comm, run.directory.model, run.state.position.step
    exporter = functools.cache(lambda: run.exporter(run.fence.check))

    def begin() -> list[Part]:
        run.fence.check()
        run.directory.root.remove(RESULT)  # it marks model/ as complete, which is about to change
        return exporter().begin(target) if run.checkpoints.latest else []

    def write_own_parts() -> None:
        # A model that is built with its weights would be in memory once for each writer.
        writers = comm.size if run.workload.weights_by_name else 1
        for number, part in enumerate(parts):
            if number * writers // len(parts) == comm.rank:  # spread over the workers
                exporter().write_part(saved, target, part)

    parts = comm.run_on_rank_zero(begin)
    if run.checkpoints.latest:
        saved = run.checkpoints.open_latest()
        comm.run_on_all(write_own_parts)
        comm.run_on_rank_zero(lambda: exporter().finish(saved, target, parts, step))


def write_result(run: Run, engine: Engine, summary: dict[str, Any], reason: str) -> None:
    """Write result.json and remove the cache. Only rank 0 calls this."""
    directory, step, scores = run.directory, run.state.position.step, run.state.scores
    result = {
        "reason": reason,
        "steps": step,
        "seconds": run.state.position.seconds,
        **summary,
        "parameters": engine.parameter_count,
        "trainedParameters": engine.trained_count,
        "ranks": run.comm.size,
        "device": device_name(engine.device),
        "precision": engine.precision,
    }
    if scores.latest:
        result["validation"] = scores.latest
        result["best"] = {"step": scores.best_step, "loss": scores.best_loss}
        best = directory.best_export(scores.best_step)
        if best.exists():
            result["best"]["model"] = f"{directory.exports.name}/{best.name}"
        elif scores.best_step == step and run.checkpoints.latest:
            result["best"]["model"] = directory.model.name
    if run.checkpoints.latest:
        print(f"Wrote the model of step {step} to {directory.model}")
        if scores.best_step is not None:
            print(formats.describe_best(result["best"], str(directory.root)))
        try:
            result |= _conclude(run)
        except Exception as error:  # the model is written, and a retry would fail the same way
            message = f"result.json lacks the workload's entries: {error!r}"
            records.send(records.Notice("ResultIncomplete", message, warning=True))
        if hub := run.config.export.hub:
            with transfer.reading(directory.model, directory.local_cache.local_path()) as folder:
                run.fence.check()
                result["hub"] = push.push(hub, folder, step)
    directory.abort_uploads(run.fence.check)
    formats.save(directory.root, RESULT, result, run.fence.check)
    directory.cache.remove_all()
    records.send(
        records.Result(
            steps=step,
            loss=summary.get("loss"),
            tflops=summary.get("tflops"),
            samples_per_second=summary.get("samplesPerSecond"),
            validation_loss=scores.latest.get("loss"),
            reason=reason,
        )
    )


def _conclude(run: Run) -> dict[str, Any]:
    """Return the workload's entries. An export in a bucket is downloaded only if they need it."""
    workload, model, local = run.workload, run.directory.model, run.directory.local_cache
    if run.env.output_url:
        samples = run.config.gpt and run.config.gpt.sample
        if samples and 2 * sum(info.size for info in model.files().values()) > free_memory():
            raise MemoryError("the model is too large to generate gpt.sample in host memory")
        if not (
            samples or (run.config.custom and type(workload).conclude is not Workload.conclude)
        ):
            return workload.conclude(local.local_path())
    with transfer.reading(model, local.local_path()) as folder:
        return workload.conclude(folder)
