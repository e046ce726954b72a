"""Runs many `train` jobs in one start of the ranks, and writes each one's outcome to NAME.json.

The argument is a file or a FIFO. Each of its lines is a JSON object of cases by name.
A case has `train`, and may have:
  deepspeed         a DeepSpeed config
  copy              the case whose run directory it starts from
  output            its run directory or URL, if that is not NAME. It is copied there afterwards.
  ownStorage        gives each rank a storage root of its own, as without spec.storage
  flips             the files to create in the folder of flipped.py's workloads
  nanAt             steps in which rank 0 computes a NaN, the first time, with any workload
  crashAt           the step in which all ranks fail, with no save
  jobId             the job's ID, if it is to be another job
  freeMemory        the bytes that the snapshots find free
  exportFileBytes   the size of an export's files
  referenceFile     the samples in each file of the reference's scores
  stopAt            the step in which the last rank gets SIGTERM
  stopWhile         the phase in which all ranks get SIGTERM
  fillAt            the step after which the disk is almost full
  secondsPerStep    gives the run a fake clock, by which each training step takes this long
  secondsPerExport  the duration of an export by that clock, 0 by default

This file must stay self-contained, because the cluster tests pass it to `python -c`.
"""

import collections
import contextlib
import dataclasses
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import time

import deepspeed  # noqa: F401 (at the top level, a warm spare imports these once for all ranks)
import fsspec
import torch._dynamo
import transformers.models.llama.modeling_llama  # noqa: F401

from deepspeed_trainer.checkpoint import export, snapshots
from deepspeed_trainer.communicator import Communicator
from deepspeed_trainer.config.deepspeed.translation import translate
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.engines.deepspeed import gloo
from deepspeed_trainer.env import RankEnv
from deepspeed_trainer.job import train
from deepspeed_trainer.memory import free_memory
from deepspeed_trainer.training import reference
from deepspeed_trainer.training.reference import SAMPLES_PER_FILE
from deepspeed_trainer.weights import SHARD_BYTES
from dsjob_runtime.failures import PROGRAM_ERROR, JobError
from dsjob_runtime.rank import heartbeat, records

env = RankEnv.from_environ()
comm = Communicator(env)
storage = env.storage_dir
gathers = collections.Counter()  # elements all-gathered after the first step, by group size


def count_gathers(gather):
    def counted(output_tensor, input_tensor, group=None, **others):
        gathers[torch.distributed.get_world_size(group)] += output_tensor.numel()
        return gather(output_tensor, input_tensor, group=group, **others)

    return counted


torch.distributed.all_gather_into_tensor = count_gathers(torch.distributed.all_gather_into_tensor)
gloo.all_gather = count_gathers(gloo.all_gather)


def fill_disk(filler, log):
    # Reserve space for metrics.jsonl, so that the checkpoint fails and not rank 0's log line.
    subprocess.run(["fallocate", "--keep-size", "--length", "64k", log], check=True)
    with filler.open("wb", buffering=0) as file:
        with contextlib.suppress(OSError):
            while True:
                file.write(bytes(1 << 16))
        file.truncate(file.tell() - (1 << 16))


def request_flips(names):
    shutil.rmtree(storage / "flips", ignore_errors=True)
    (storage / "flips").mkdir()
    for name in names:
        (storage / "flips" / name).touch()


def spoil_next_output():
    def spoil(_module, _inputs, output):
        if isinstance(output, torch.Tensor) and output.requires_grad:
            hook.remove()
            return output * math.nan
        return output

    hook = torch.nn.modules.module.register_module_forward_hook(spoil)


class FakeClock:
    """Advances only when a step or an export starts. Each rank's has a different origin."""

    def __init__(self, step_seconds, export_seconds):
        self._step_seconds = step_seconds
        self._export_seconds = export_seconds
        self._steps = 0
        self._step = None
        self._exports = 0
        self._phase = None

    def __call__(self):
        elapsed = self._steps * self._step_seconds + self._exports * self._export_seconds
        return 1024.0 * env.rank + elapsed

    def observe(self, beat):
        if beat.phase == heartbeat.STARTING:  # also when the run goes back
            self._step = None
        if beat.phase == heartbeat.TRAINING and beat.step != self._step:
            self._steps, self._step = self._steps + 1, beat.step
        # A beat may repeat its phase, and writing a profile is reported as an export in a step.
        is_new = self._phase not in (heartbeat.EXPORTING, heartbeat.TRAINING)
        if beat.phase == heartbeat.EXPORTING and is_new:
            self._exports += 1
        self._phase = beat.phase


def run(name, case):
    began = time.monotonic()
    seen = {"notices": {}, "totalSteps": [], "miscalculated": [], "figures": {}}
    seen["snapshots"] = str(env.snapshots_dir)
    folder = storage / name
    url = case["output"] if "://" in case.get("output", "") else None
    output = folder if url else storage / case.get("output", name)
    clock = None
    if "secondsPerStep" in case:
        clock = FakeClock(case["secondsPerStep"], case.get("secondsPerExport", 0))
    case_env = dataclasses.replace(
        env,
        storage_dir=storage / f"{name}-{env.rank}" if case.get("ownStorage") else storage,
        output_dir=output,
        output_url=url,
        clock=clock or env.clock,
        job_id=case.get("jobId", env.job_id),
    )
    export.SHARD_BYTES = case.get("exportFileBytes", SHARD_BYTES)
    reference.SAMPLES_PER_FILE = case.get("referenceFile", SAMPLES_PER_FILE)
    snapshots.free_memory = lambda: case.get("freeMemory") or free_memory()
    nan_steps = set(case.get("nanAt", []) if comm.rank == 0 else [])

    def on_record(record):
        is_training = isinstance(record, records.Beat) and record.phase == heartbeat.TRAINING
        if is_training and record.step in nan_steps:
            nan_steps.remove(record.step)
            spoil_next_output()
        if isinstance(record, records.Beat) and clock:
            clock.observe(record)
        if isinstance(record, records.Notice):
            seen["notices"][record.reason] = record.message
        if isinstance(record, records.Figures):
            seen["figures"] |= record.values
        if isinstance(record, records.Miscalculated):
            seen["miscalculated"].append([comm.rank, record.step])
        if isinstance(record, records.Beat) and record.phase == case.get("stopWhile"):
            os.kill(os.getpid(), signal.SIGTERM)
        if isinstance(record, records.Step):
            seen["totalSteps"].append(record.total_steps)
        if isinstance(record, records.Step) and record.step == case.get("crashAt"):
            raise JobError(PROGRAM_ERROR, "Crashed")
        if isinstance(record, records.Step) and record.step == 1:
            gathers.clear()
        if isinstance(record, records.Step) and comm.rank == comm.size - 1:
            if record.step + 1 == case.get("stopAt"):
                os.kill(os.getpid(), signal.SIGTERM)
            if record.step == case.get("fillAt"):
                fill_disk(storage / "small" / "filler", output / "metrics.jsonl")

    records.send = on_record
    if "copy" in case:
        comm.run_on_rank_zero(lambda: shutil.copytree(storage / case["copy"], output))
    output.mkdir(exist_ok=True)  # as an agent would
    if "flips" in case:
        comm.run_on_rank_zero(lambda: request_flips(case["flips"]))
    config = Train.model_validate(case["train"])
    overrides = {}
    if "deepspeed" in case:
        translation = translate(config, case["deepspeed"], comm.size)
        config, overrides = translation.train, translation.passthrough
    try:
        seen["finished"] = train(config, case_env, comm, overrides)
    except JobError as error:
        seen["failure"] = dataclasses.asdict(error.failure)
    seen["gathers"] = gathers
    seen["miscalculated"] = [pair for r in comm.all_gather(seen["miscalculated"]) for pair in r]
    if comm.rank == 0:
        (storage / "small" / "filler").unlink(missing_ok=True)
        if url and seen.get("finished") is not None:
            fsspec.url_to_fs(url, skip_instance_cache=True)[0].get(
                f"{url}/", str(folder), recursive=True
            )
        if output != folder:
            shutil.copytree(output, folder)
        (storage / f"{name}.part").write_text(json.dumps(seen))
        (storage / f"{name}.part").rename(storage / f"{name}.json")
        print(f"{name} took {time.monotonic() - began:.1f} s", seen)


with open(sys.argv[1] if comm.rank == 0 else os.devnull) as requests:
    while line := comm.run_on_rank_zero(requests.readline):
        for name, case in json.loads(line).items():
            run(name, case)
