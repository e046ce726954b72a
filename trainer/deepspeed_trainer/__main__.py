"""One rank of a `train:` job: `python -m deepspeed_trainer train.json`, started by an agent."""

import os
import sys
from pathlib import Path

from pydantic import ValidationError

from deepspeed_trainer.config.base import explain
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.training.loop import train
from deepspeed_trainer.training.run_folder import RunFolder
from deepspeed_trainer.training.world import World
from deepspeed_trainer.workloads.gpt.workload import GptWorkload
from dsjob_runtime import exits, failures, records
from dsjob_runtime.failures import JobError


def run(settings: Path) -> int:
    try:
        config = Train.model_validate_json(settings.read_bytes())
    except ValidationError as error:  # the image is older than the operator
        problems = "; ".join(explain(error, Train, "spec.train"))
        raise JobError(failures.INVALID_SPEC, f"This image's trainer refuses {problems}") from error

    world = World()
    folder = RunFolder(Path(os.environ["DSJOB_OUTPUT_DIR"]))
    workload = GptWorkload(config.gpt, config.seed, Path(os.environ["DSJOB_STORAGE_DIR"]))
    # Bad data and a conflicting folder are refused before the costly start of an engine.
    world.once(lambda: folder.check_settings(config))
    world.once_a_folder(lambda: workload.prepare(folder.cache))
    workload.open(folder.cache)
    world.once(lambda: folder.claim(config, workload.fingerprints()))

    from deepspeed_trainer.engines.deepspeed import DeepSpeedEngine

    finished = train(config, workload, DeepSpeedEngine(config, workload), world, folder)
    world.close()
    return exits.SUCCEEDED if finished else exits.INTERRUPTED


def main() -> None:
    try:
        code = run(Path(sys.argv[1]))
    except JobError as error:
        records.send(error.failure)
        sys.exit(str(error))
    sys.stdout.flush()
    os._exit(code)  # all is written, and unloading torch would hold the GPUs a second longer


if __name__ == "__main__":
    main()
