"""The end of a run: the exported model, then result.json. Rank 0 writes them."""

import shutil
from pathlib import Path
from typing import Any

from deepspeed_trainer.checkpoint import formats
from deepspeed_trainer.checkpoint.export import export
from deepspeed_trainer.contracts import Engine
from deepspeed_trainer.training.run import Run
from dsjob_runtime.measuring.device import device_name
from dsjob_runtime.rank import records


def write_outcome(
    run: Run, engine: Engine, summary: dict[str, Any], reason: str, best: Path
) -> None:
    folder, step, scores = run.folder, run.state.position.step, run.state.scores
    run.fence.check()
    folder.result.unlink(missing_ok=True)  # it vouches for model/, which is about to change
    result = {
        "reason": reason,
        "steps": step,
        "seconds": run.state.position.seconds,
        **summary,
        "parameters": engine.parameter_count,
        "trainedParameters": engine.trained_count,
        "ranks": run.world.size,
        "device": device_name(engine.device),
        "precision": engine.precision,
    }
    if scores.latest:
        result["validation"] = scores.latest
        result["best"] = {"step": scores.best_step, "loss": scores.best_loss}
        if best.exists():
            result["best"]["model"] = str(best.relative_to(folder.path))
    if pieces := run.checkpoints.newest:
        precision = run.config.export.precision
        export(run.workload, pieces, folder.frozen, folder.model, step, precision, run.fence.check)
        print(f"Wrote the model of step {step} to {folder.model}")
        try:
            result |= run.workload.conclude(folder.model)
        except Exception as error:  # the model is written, and no retry would do better
            message = f"result.json lacks the workload's additions: {error!r}"
            records.send(records.Notice("ResultIncomplete", message, warning=True))
    run.fence.check()
    formats.write(folder.result, result)
    shutil.rmtree(folder.cache, ignore_errors=True)
    loss, tflops, rate = (summary.get(name) for name in ("loss", "tflops", "samplesPerSecond"))
    records.send(records.Result(step, loss, tflops, rate, scores.latest.get("loss"), reason))
