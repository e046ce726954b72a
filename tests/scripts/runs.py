"""Runs many `train` jobs in one start of the ranks, and writes each one's outcome to NAME.json.

The argument is a file or a FIFO. Each of its lines is a JSON object of cases by name.
A case has `train`, and may have:
  deepspeed  a config
  copy       the case whose folder it begins with
  stopAt     the step in which the last rank gets SIGTERM
  stopWhile  the phase in which all ranks get it
  fillAt     the step after which the disk is all but full
"""

import collections
import contextlib
import dataclasses
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import deepspeed  # noqa: F401 (up here, one spare does these imports for all of its ranks)
import torch._dynamo
import transformers.models.llama.modeling_llama  # noqa: F401

from deepspeed_trainer.communicator import Communicator
from deepspeed_trainer.config.deepspeed.adopting import adopt
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.engines import gloo
from deepspeed_trainer.job import train
from dsjob_runtime.failures import JobError
from dsjob_runtime.rank import records

world, storage = Communicator(), Path(os.environ["DSJOB_STORAGE_DIR"])
gathers = collections.Counter()  # values after the first step, by the ranks that they are from


def count_gathers(gather):
    def counted(output_tensor, input_tensor, group=None, **others):
        gathers[torch.distributed.get_world_size(group)] += output_tensor.numel()
        return gather(output_tensor, input_tensor, group=group, **others)

    return counted


torch.distributed.all_gather_into_tensor = count_gathers(torch.distributed.all_gather_into_tensor)
gloo.all_gather = count_gathers(gloo.all_gather)


def fill_disk(filler, log):
    # It is the checkpoint that must not fit. A step's line would fail on rank 0 alone.
    subprocess.run(["fallocate", "--keep-size", "--length", "64k", log], check=True)
    with filler.open("wb", buffering=0) as file:
        with contextlib.suppress(OSError):
            while True:
                file.write(bytes(1 << 16))
        file.truncate(file.tell() - (1 << 16))


def run(name, case):
    seen, folder, began = {"notices": {}}, storage / name, time.monotonic()

    def watch(record):
        if isinstance(record, records.Notice):
            seen["notices"][record.reason] = record.message
        if isinstance(record, records.Beat) and record.phase == case.get("stopWhile"):
            os.kill(os.getpid(), signal.SIGTERM)
        if isinstance(record, records.Step) and record.step == 1:
            gathers.clear()
        if isinstance(record, records.Step) and world.rank == world.size - 1:
            if record.step + 1 == case.get("stopAt"):
                os.kill(os.getpid(), signal.SIGTERM)
            if record.step == case.get("fillAt"):
                fill_disk(storage / "small" / "filler", output / "metrics.jsonl")

    records.send = watch
    output = storage / case.get("output", name)
    if "copy" in case:
        world.once(lambda: shutil.copytree(storage / case["copy"], output))
    output.mkdir(exist_ok=True)  # as an agent would
    config, passed_on = Train.model_validate(case["train"]), {}
    if "deepspeed" in case:
        adopted = adopt(config, case["deepspeed"], world.size)
        config, passed_on = adopted.train, adopted.passed_on
    try:
        seen["finished"] = train(config, passed_on, world, storage, output)
    except JobError as error:
        seen["failure"] = dataclasses.asdict(error.failure)
    seen["gathers"] = gathers
    world.gather(None)
    if world.rank == 0:
        (storage / "small" / "filler").unlink(missing_ok=True)
        if output != folder:
            shutil.copytree(output, folder)
        (storage / f"{name}.part").write_text(json.dumps(seen))
        (storage / f"{name}.part").rename(storage / f"{name}.json")
        print(f"{name} took {time.monotonic() - began:.1f} s", seen)


with open(sys.argv[1] if world.rank == 0 else os.devnull) as requests:
    while line := world.once(requests.readline):
        for name, case in json.loads(line).items():
            run(name, case)
