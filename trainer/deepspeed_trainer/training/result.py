"""The final export of a run, and its result.json."""

from typing import Any

from deepspeed_trainer.checkpoint import formats
from deepspeed_trainer.checkpoint.export import export
from deepspeed_trainer.checkpoint.run_directory import RESULT
from deepspeed_trainer.engines.base import Engine
from deepspeed_trainer.training.run import Run
from dsjob_runtime.perf.device import device_name
from dsjob_runtime.rank import records


def write_result(run: Run, engine: Engine, summary: dict[str, Any], reason: str) -> None:
    """Export the model, write result.json and remove the cache. Only rank 0 calls this."""
    directory, step, scores = run.directory, run.state.position.step, run.state.scores
    run.fence.check()
    directory.root.remove(RESULT)  # it marks model/ as complete, and that is about to change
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
    if checkpoint := run.checkpoints.latest:
        export(
            run.workload,
            shards=checkpoint,
            frozen=directory.frozen,
            target=directory.model,
            step=step,
            precision=run.config.export.precision,
            adapter_only=run.config.export.adapter_only,
            before_write=run.fence.check,
        )
        print(f"Wrote the model of step {step} to {directory.model}")
        if scores.best_step is not None:
            print(formats.describe_best(result["best"], directory.root.local_path()))
        try:
            result |= run.workload.conclude(directory.model.local_path())
        except Exception as error:  # the model is written, and a retry would fail the same way
            message = f"result.json lacks the workload's entries: {error!r}"
            records.send(records.Notice("ResultIncomplete", message, warning=True))
    run.fence.check()
    formats.save(directory.root, RESULT, result)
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
