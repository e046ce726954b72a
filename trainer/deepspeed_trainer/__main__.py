"""One rank of a `train:` job: `python -m deepspeed_trainer train.json`, started by an agent."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

from pydantic import ValidationError

from deepspeed_trainer.communicator import Communicator, known_failure
from deepspeed_trainer.config.base import explain
from deepspeed_trainer.config.deepspeed.adopting import Adopted, adopt
from deepspeed_trainer.config.deepspeed.merge import ConfigError
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.job import train
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError
from dsjob_runtime.rank import heartbeat, records
from dsjob_runtime.wire import exits


def read_settings(file: Path, ranks: int) -> Adopted:
    try:
        config = Train.model_validate_json(file.read_bytes())
        if theirs := os.environ.get("DSJOB_DEEPSPEED_CONFIG"):
            return adopt(config, json.loads(Path(theirs).read_bytes()), ranks)
        return Adopted(config, {}, [])
    except ValidationError as error:  # the image is older than the operator
        problems = "; ".join(explain(error, Train, "spec.train"))
    except ConfigError as error:
        problems = f"spec.deepspeed: {error}"
    raise JobError(failures.INVALID_SPEC, f"This image's trainer refuses {problems}")


def run(file: Path) -> int:
    heartbeat.beat(heartbeat.STARTING)
    world = Communicator()
    # A config may give the batch for each rank, and a resized job keeps its first one.
    settings = read_settings(file, int(os.environ["DSJOB_FIRST_WORLD_SIZE"]))
    if settings.unused and world.rank == 0:
        message = (
            f"With train, these have no effect in spec.deepspeed: {', '.join(settings.unused)}"
        )
        records.send(records.Notice("UnusedSettings", message, warning=True))
    for reason, message in settings.notices.items() if world.rank == 0 else ():
        records.send(records.Notice(reason, message))
    storage, output = (Path(os.environ[f"DSJOB_{name}_DIR"]) for name in ("STORAGE", "OUTPUT"))
    finished = train(settings.train, settings.passed_on, world, storage, output)
    world.close()
    return exits.SUCCEEDED if finished else exits.INTERRUPTED


def main(program: Callable[[Path], int] = run) -> None:
    try:
        code = program(Path(sys.argv[1]))
    except (JobError, OSError) as error:
        if not (failure := known_failure(error)):
            raise
        records.send(failure)
        sys.exit(failure.message)
    sys.stdout.flush()
    os._exit(code)  # all is written, and unloading torch would hold the GPUs a second longer


if __name__ == "__main__":
    main()
