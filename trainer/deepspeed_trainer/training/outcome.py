"""The end of a run: the exported model, then result.json."""

import collections
import shutil

from deepspeed_trainer.contracts import Engine, Workload
from deepspeed_trainer.training import stored
from deepspeed_trainer.training.checkpoints import Position
from deepspeed_trainer.training.export import write_weights
from deepspeed_trainer.training.history import History
from deepspeed_trainer.training.measuring import device_name
from deepspeed_trainer.training.run_folder import RunFolder
from deepspeed_trainer.training.world import World
from dsjob_runtime import records


def write_outcome(
    workload: Workload,
    engine: Engine,
    world: World,
    folder: RunFolder,
    history: History | None,
    position: Position,
) -> None:
    """`history` is rank 0's. The others only give their parts of the weights."""
    if not history:
        collections.deque(engine.named_weights(), maxlen=0)
        return
    folder.result.unlink(missing_ok=True)  # it vouches for model/, which is about to change
    write_weights(engine.named_weights(), folder.model)
    summary = history.summary()
    result = {
        "steps": position.step,
        "seconds": position.seconds,
        **summary,
        "parameters": engine.parameter_count,
        "ranks": world.size,
        "device": device_name(engine.device),
        "precision": engine.precision,
        **workload.finish_export(folder.model),
    }
    stored.write(folder.result, result)
    shutil.rmtree(folder.cache, ignore_errors=True)
    print(f"Wrote the model of step {position.step} to {folder.model}")
    figures = [summary.get(name) for name in ("loss", "tflops", "samplesPerSecond")]
    records.send(records.Result(position.step, *figures))
