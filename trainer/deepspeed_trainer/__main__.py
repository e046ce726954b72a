"""One rank of a `train` job. An agent starts it as `python -m deepspeed_trainer train.json`."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

from pydantic import ValidationError

from deepspeed_trainer.communicator import Communicator, as_failure
from deepspeed_trainer.config.base import format_errors
from deepspeed_trainer.config.deepspeed.merge import ConfigError
from deepspeed_trainer.config.deepspeed.translation import Translation, translate
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.env import RankEnv
from deepspeed_trainer.job import train
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError
from dsjob_runtime.rank import heartbeat, records
from dsjob_runtime.wire import exits


def read_settings(file: Path, deepspeed_config: Path | None, ranks: int) -> Translation:
    """Load spec.train, and merge the job's DeepSpeed config into it if it has one."""
    try:
        config = Train.model_validate_json(file.read_bytes())
        if deepspeed_config:
            return translate(config, json.loads(deepspeed_config.read_bytes()), ranks)
        return Translation(config, {}, [])
    except ValidationError as error:  # the image is older than the operator
        problems = "; ".join(format_errors(error, Train, "spec.train"))
    except ConfigError as error:
        problems = f"spec.deepspeed: {error}"
    raise JobError(failures.INVALID_SPEC, f"The trainer in this image rejects {problems}")


def run(file: Path, env: RankEnv) -> int:
    """Train the job, and return the rank's exit code."""
    heartbeat.beat(heartbeat.STARTING)
    comm = Communicator(env)
    # A DeepSpeed config may set the batch size per rank. A resized job keeps its global batch size.
    settings = read_settings(file, env.deepspeed_config, env.first_world_size)
    if comm.rank == 0:
        report_adjustments(settings)
    finished = train(settings.train, env, comm, engine_overrides=settings.passthrough)
    comm.close()
    return exits.SUCCEEDED if finished else exits.INTERRUPTED


def report_adjustments(settings: Translation) -> None:
    if settings.unused:
        unused = ", ".join(settings.unused)
        message = f"With spec.train, these keys have no effect in spec.deepspeed: {unused}"
        records.send(records.Notice("UnusedSettings", message, warning=True))
    for reason, message in settings.notices.items():
        records.send(records.Notice(reason, message))


def main(program: Callable[[Path, RankEnv], int] = run) -> None:
    """Run a rank's program, report a known failure to the agent, and exit."""
    env = RankEnv.from_environ()
    try:
        code = program(Path(sys.argv[1]), env)
    except (JobError, OSError) as error:
        if not (failure := as_failure(error, env.output)):
            raise
        records.send(failure)
        sys.exit(failure.message)
    sys.stdout.flush()
    os._exit(code)  # everything is written, and unloading torch would hold the GPUs a second longer


if __name__ == "__main__":
    main()
