"""Training speed, and the time to the first step, beside the scripts that people would write.

Each side is a whole job, as a user would start it. Both begin from the same weights and take the
same batches, so their mean losses show that they did the same work.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import cases
from benchmarks.figures import spread
from benchmarks.jobs import DSJOB
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.contracts import Context
from deepspeed_trainer.data.sampling import SampleOrder
from deepspeed_trainer.registry import make_workload
from tests.helpers import ROOT


class Race(NamedTuple):
    train: Callable[[Path], dict]
    zero: int | None  # on both sides. None: dsjob's default, and no DeepSpeed for the peer.
    peers: tuple[str, ...]


RACES = {
    "gpt-zero-2": Race(lambda _: cases.gpt(), 2, ("trainer", "bare_deepspeed")),
    "gpt-zero-3": Race(lambda _: cases.gpt(), 3, ("trainer",)),
    "gpt-defaults": Race(lambda _: cases.gpt(), None, ("ddp",)),
    "bert": Race(lambda _: cases.bert(), None, ("trainer",)),
    "conversations": Race(cases.conversations, None, ("trainer",)),
}


class Lap(NamedTuple):
    start: float  # seconds until the first step had ended
    step: float  # the mean of those after the warm-up, with all that comes between them
    loss: float


def lay_out(train, folder):
    """For the peers: dsjob's first weights, and its samples in its order."""
    config = Train.model_validate(train)
    workload = make_workload(config, Context(config.seed, folder, folder / "cache"))
    workload.prepare()
    workload.open()
    model = workload.build_model()
    for name, weight in model.named_parameters():
        weight.data.copy_(workload.initial_weight(name, weight.shape))
    model.save_pretrained(folder / "model")
    data = workload.training_samples()
    order = SampleOrder(len(data), config.global_batch_size, config.seed)
    indices = [index for step in range(cases.STEPS) for index in order.share(step + 1)]
    torch.save([labelled(data.batch([i], 0).tensors) for i in indices], folder / "samples.pt")


def labelled(tensors):
    """One sample, as transformers takes it."""
    inputs = tensors.get("inputs", tensors.get("input_ids"))[0]
    labels = torch.full_like(inputs, -100)
    labels[tensors.get("chosen", slice(None))] = tensors["targets"].flatten()
    sample = {"input_ids": inputs, "labels": labels}
    return sample | {"shift_labels": labels} if "inputs" in tensors else sample


def seconds_until_written(file, command):
    """It waits for the command's end too."""
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryFile("w+") as log:
        began = time.monotonic()
        process = subprocess.Popen(command, cwd=ROOT, env=variables, stdout=log, stderr=log)
        while process.poll() is None and not (file.exists() and file.stat().st_size):
            time.sleep(0.02)
        seconds = time.monotonic() - began
        if process.wait():
            log.seek(0)
            sys.exit(log.read())
    return seconds


def mean_step(clocks):
    return (clocks[-1] - clocks[cases.WARM_STEPS - 1]) / (len(clocks) - cases.WARM_STEPS)


def ours(train, folder):
    shutil.rmtree(folder / "job", ignore_errors=True)
    (folder / "job.yaml").write_text(json.dumps(cases.manifest(train)))
    metrics, command = folder / "job/metrics.jsonl", [DSJOB, "run", folder / "job.yaml"]
    start = seconds_until_written(metrics, [*command, "--storage", folder])
    lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    loss = statistics.mean(line["loss"] for line in lines)
    return Lap(start, mean_step([line["clock"] for line in lines]), loss)


def theirs(peer, train, zero, folder):
    settings = {
        "batch": train["globalBatchSize"],
        "lr": cases.LEARNING_RATE,
        "timed": [1, cases.WARM_STEPS, cases.STEPS],
        "zero": zero,
        "deepspeed": json.loads((folder / "job/deepspeed.json").read_text()),
    }
    (folder / "case.json").write_text(json.dumps(settings))
    (folder / "stepped").unlink(missing_ok=True)
    torchrun = [DSJOB.with_name("torchrun"), f"--nproc-per-node={cases.RANKS}"]
    command = [*torchrun, "--master-addr=127.0.0.1", "-m", f"benchmarks.peers.{peer}", folder]
    start = seconds_until_written(folder / "stepped", command)
    result = json.loads((folder / "result.json").read_text())
    return Lap(start, mean_step(result["clocks"]), result["loss"])


def run(name, rounds):
    race, laps = RACES[name], []
    with tempfile.TemporaryDirectory() as path:
        folder = Path(path)
        train = race.train(folder) | {"parallel": {"zero": race.zero}}
        lay_out(train, folder)
        for _ in range(rounds):
            own = ours(train, folder)
            laps.append((own, {p: theirs(p, train, race.zero, folder) for p in race.peers}))
    for peer in race.peers:
        pairs = [(own, others[peer]) for own, others in laps]
        print(f"{name}, dsjob beside {peer}:")
        for part, words in (("step", "a step"), ("start", "to the first step")):
            own, other = ([getattr(pair[side], part) for pair in pairs] for side in (0, 1))
            ratios = spread([b / a for a, b in zip(own, other, strict=True)])
            print(f"  {words}: {spread(own)} s and {spread(other)} s; {ratios} times as fast")
        print(f"  mean loss: {pairs[0][0].loss:.5f} and {pairs[0][1].loss:.5f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("races", nargs="*", metavar="|".join(RACES), default=list(RACES))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for name in arguments.races:
        run(name, arguments.rounds)
