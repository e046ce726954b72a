"""How much of the machine's arithmetic the workloads use, with all defaults.

The yardstick is large matrix products on all ranks at once, just before each job. On a GPU whose
peak is known there is also the MFU.
"""

import multiprocessing
import statistics
import tempfile
import time

import torch

from benchmarks import cases
from benchmarks.figures import spread
from benchmarks.jobs import result_of
from dsjob_runtime.agent.cpus import usable_cpus
from dsjob_runtime.measuring.device import peak_flops

ROUNDS, SECONDS = 3, 3


def product_tflops(rank, barrier):
    """The best of a few sizes."""
    torch.set_num_threads(max(1, usable_cpus() // cases.RANKS))
    device, dtype = (f"cuda:{rank}", torch.bfloat16) if cases.GPUS else ("cpu", torch.float32)
    rates = []
    for size in (4096, 8192) if cases.GPUS else (512, 2048):
        left, right, result = torch.randn(3, size, size, device=device, dtype=dtype)
        barrier.wait()
        seconds = []
        while sum(seconds) < SECONDS:
            began = time.perf_counter()
            torch.mm(left, right, out=result)[0, 0].item()
            seconds.append(time.perf_counter() - began)
        rates.append(2 * size**3 / statistics.median(seconds) / 1e12)
    return max(rates)


def machine_tflops():
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(cases.RANKS) as pool:
        barrier = manager.Barrier(cases.RANKS)
        return sum(pool.starmap(product_tflops, [(n, barrier) for n in range(cases.RANKS)], 1))


if __name__ == "__main__":
    rounds = {workload: [] for workload in (cases.gpt, cases.bert, cases.vit)}
    for _ in range(ROUNDS):
        for workload, figures in rounds.items():
            machine = machine_tflops()
            with tempfile.TemporaryDirectory() as storage:
                figures.append((result_of(cases.manifest(workload()), storage), machine))
    for workload, figures in rounds.items():
        results = [result for result, _ in figures]
        print(f"{workload.__name__}:", spread([1000 * r["tflops"] for r in results]), "GFLOPS")
        print("  products:", spread([1000 * machine for _, machine in figures]), "GFLOPS")
        print("  share:", spread([result["tflops"] / machine for result, machine in figures]))
        if peak := peak_flops(results[0]["device"], "bf16"):
            print("  MFU:", spread([r["tflopsPerRank"] * 1e12 / peak for r in results]))
