"""`dsjob estimate`'s memory, beside the measured peak of rank 0 in three steps of small runs.

On a GPU that is PyTorch's own peak. On a CPU it is the growth of the process's peak resident
memory, with malloc told to touch each large block and to give it back at once.
"""

import gc
import os
import re
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.ranks import run_and_engine, run_on_ranks
from deepspeed_trainer.communicator import Communicator
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.contracts import Rates
from deepspeed_trainer.tools.estimate.memory import memory
from deepspeed_trainer.tools.estimate.samples import open_cheaply
from deepspeed_trainer.tools.estimate.tracing import trace
from deepspeed_trainer.weights import DTYPES

MALLOC = {"MALLOC_MMAP_THRESHOLD_": "16384", "MALLOC_PERTURB_": "1", "MKL_DISABLE_FAST_MM": "1"}


def text(layers, hidden, length, **model):
    data = {"synthetic": {"vocabulary": 4096}, "sequenceLength": length}
    return {"model": {"layers": layers, "hidden": hidden, "heads": 4, **model}, "data": data}


WIDE, LONG = {"gpt": text(6, 512, 64)}, {"gpt": text(8, 128, 1024)}
VIT = {"vit": text(6, 256, 0) | {"data": {"synthetic": {"samples": 4}, "size": [384, 384]}}}
CASES = {
    "wide, ZeRO-0": WIDE | {"parallel": {"zero": 0}},
    "wide, ZeRO-1": WIDE | {"parallel": {"zero": 1}},
    "wide, ZeRO-2": WIDE,
    "wide, ZeRO-3": WIDE | {"parallel": {"zero": 3}},
    "wide, ZeRO-2, bf16": WIDE | {"precision": "bf16"},
    "wide, ZeRO-3, bf16": WIDE | {"parallel": {"zero": 3}, "precision": "bf16"},
    "wide, torch engine": WIDE | {"engine": "torch", "parallel": {}},
    "wide, LoRA": {"gpt": WIDE["gpt"] | {"lora": {}}},
    "long, ZeRO-2": LONG,
    "long, recomputed": LONG | {"activationCheckpointing": True},
    # With dropout, a CPU's attention keeps all its scores, which a GPU's does not.
    "bert, ZeRO-2": {"bert": text(6, 256, 256, dropout=0.0)},
    "wide, tensor 2": WIDE | {"parallel": {"tensor": 2}, "globalBatchSize": 4},
    "wide, pipeline 2": WIDE | {"parallel": {"pipeline": 2}, "globalBatchSize": 4},
    "vit, ZeRO-2": VIT,
    "vit, sequence 2": VIT | {"parallel": {"sequence": 2}, "globalBatchSize": 4},
}
KEPT = []
COMMON = {"globalBatchSize": 8, "microBatchSize": 2, "precision": "fp32", "stop": {"steps": 3}}
COMMON["parallel"] = {"zero": 2}  # the default would depend on this machine's memory


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def measured(train, world):
    gc.collect()
    on_gpu = torch.cuda.is_available()
    before = torch.cuda.memory_allocated(world.rank) if on_gpu else resident("VmRSS")
    run, engine = run_and_engine(train, world)
    batches = [run.training.batch([2 * n, 2 * n + 1], 0) for n in range(2)]
    gc.collect()
    torch.cuda.reset_peak_memory_stats() if on_gpu else Path("/proc/self/clear_refs").write_text(
        "5"
    )
    for _ in range(3):
        engine.train_step(batches, 4 * batches[0].work.weight, Rates(1e-4))
    peak = torch.cuda.max_memory_allocated() if on_gpu else resident("VmHWM")
    engine.close()
    KEPT.append(engine)  # or it might be freed in the middle of the next run
    return peak - before


def estimated(train, ranks):
    config = Train.model_validate(train)
    with tempfile.TemporaryDirectory() as folder:
        opened = open_cheaply(config, Path(folder), Path(folder))
        shape = trace(opened.workload, opened.batch, DTYPES[config.precision])
    return memory(shape, config, ranks).total


def on_a_rank():
    world, name = Communicator(), os.environ["CASE"]
    case = CASES[name]
    kind = next(iter(case))
    tiny = case[kind] | {"model": case[kind]["model"] | {"layers": 2, "hidden": 32}}
    measured(COMMON | case | {kind: tiny}, world)  # loads the code that the case needs
    real, guess = measured(COMMON | case, world), estimated(COMMON | case, world.size)
    if world.rank == 0:
        print(f"| {name} | {real >> 20} | {guess / 2**20:.0f} | {guess / real - 1:+.0%} |")
    world.close()


def main(pattern=""):
    """Each case has ranks of its own, as DeepSpeed keeps its groups."""
    for name in filter(re.compile(pattern).search, CASES):
        env = [{"name": key, "value": value} for key, value in (MALLOC | {"CASE": name}).items()]
        try:
            run_on_ranks("benchmarks.estimates", on_a_rank, env=env, metrics={"hook": False})
        except SystemExit as end:
            if end.code:
                raise


if __name__ == "__main__":
    on_a_rank() if "CASE" in os.environ else main(*sys.argv[1:])
