"""DPO's speed and memory over two epochs, against TRL's DPOTrainer and supervised tuning.

Each side is one process with all the cores, and trains LoRA adapters on the same batches. A time
covers the reference pass and all steps. Both run with the whole batch and with one pair a pass.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.fine_tuning import LEARNING_RATE, SMOL
from benchmarks.jobs import result_of
from benchmarks.summary import spread
from tests.helpers import CORPUS, ROOT, job

EPOCHS, BATCH = 2, 4
MICRO_BATCHES = {"whole batch": BATCH, "one pair a pass": 1}


class Measurement(NamedTuple):
    reference: float  # seconds
    steps: float  # seconds
    mib: float  # peak resident memory
    loss: float
    tokens: int = 0

    @property
    def seconds(self):
        return self.reference + self.steps


def write_data(folder, count):
    """A pair is three paragraphs of Python's language reference. The second is chosen."""
    paragraphs = [" " + " ".join(text.split()) for text in CORPUS.split("\n\n")]
    texts = iter(text for text in paragraphs if 100 < len(text) < 400)
    pairs = [{key: next(texts) for key in ("prompt", "chosen", "rejected")} for _ in range(count)]
    answers = [
        {"prompt": pair["prompt"], "completion": pair[side]}
        for pair in pairs
        for side in ("chosen", "rejected")
    ]
    for name, records in (("dpo", pairs), ("sft", answers)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    torch.save(pairs, folder / "samples.pt")


def run_dsjob(folder, model, objective, micro):
    rows = 2 if objective == "sft" else 1  # for each pair
    train = {
        "gpt": {
            "model": {"pretrained": model},
            "lora": {},
            "objective": {"name": objective},
            "data": {"path": f"{objective}.jsonl"},
        },
        "globalBatchSize": BATCH * rows,
        "microBatchSize": micro * rows,
        "loader": {"shuffle": False},
        "optimizer": {"lr": LEARNING_RATE, "weightDecay": 0, "betas": [0.9, 0.999], "eps": 1e-8},
        "export": {"adapterOnly": True},
        "stop": {"epochs": EPOCHS},
    }
    run = folder / "job"
    shutil.rmtree(run, ignore_errors=True)
    result = result_of(job(train=train, env=[]), folder)
    lines = list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))
    # The manifest is written just before the reference pass, and the scores just after it.
    written = [file.stat().st_mtime for file in run.glob("reference/*")] or [0]
    return Measurement(
        reference=max(written) - min(written),
        steps=lines[-1]["clock"],
        mib=result["peakMemoryBytes"] / 2**20,
        loss=statistics.mean(line["loss"] for line in lines),
        tokens=lines[-1]["tokens"],
    )


def run_trl(folder, model, micro):
    settings = {"model": model, "batch": BATCH, "micro": micro, "epochs": EPOCHS}
    (folder / "case.json").write_text(json.dumps(settings | {"lr": LEARNING_RATE, "timed": []}))
    command = [sys.executable, "-m", "benchmarks.peers.dpo_trainer", folder]
    variables = os.environ | {"RANK": "0", "WORLD_SIZE": "1"}
    subprocess.run(command, cwd=ROOT, env=variables, stdout=sys.stderr, check=True)
    result = json.loads((folder / "result.json").read_text())
    before, after, start, *_, end = result["clocks"]
    return Measurement(
        after - before, end - start, result["peakMemoryBytes"] / 2**20, result["loss"]
    )


def report(ours, theirs, supervised):
    """Print the figures. `ours` and `theirs` have the rounds of each way of batching."""
    for library, results in (("dsjob", ours), ("TRL", theirs)):
        for batching, runs in results.items():
            print(
                f"{library}, {batching}: {spread([run.seconds for run in runs])} s, of which "
                f"{spread([run.reference for run in runs])} s for the reference, "
                f"{spread([run.mib for run in runs])} MiB, mean loss {runs[0].loss:.4f}"
            )
    fastest = min(theirs, key=lambda name: statistics.median(run.seconds for run in theirs[name]))
    for batching, runs in ours.items():
        pairs = list(zip(runs, theirs[fastest], strict=True))
        speed = spread([other.seconds / own.seconds for own, other in pairs])
        memory = spread([own.mib / other.mib for own, other in pairs])
        print(f"{batching}: {speed} times as fast as TRL ({fastest}), in {memory} of its memory")
    pairs = list(zip(ours["whole batch"], supervised, strict=True))
    assert all(own.tokens == sft.tokens for own, sft in pairs)
    print(
        f"Tokens a second, relative to supervised tuning: "
        f"{spread([sft.steps / own.steps for own, sft in pairs])} in the steps, and "
        f"{spread([sft.steps / own.seconds for own, sft in pairs])} with the reference pass"
    )


def main(model, pairs, rounds):
    ours, theirs = ({batching: [] for batching in MICRO_BATCHES} for _ in range(2))
    supervised = []
    with tempfile.TemporaryDirectory() as path:
        folder = Path(path)
        write_data(folder, pairs)
        for _ in range(rounds):
            for batching, micro in MICRO_BATCHES.items():
                ours[batching].append(run_dsjob(folder, model, "dpo", micro))
                theirs[batching].append(run_trl(folder, model, micro))
            supervised.append(run_dsjob(folder, model, "sft", BATCH))
    report(ours, theirs, supervised)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL, help="a Hub ID, or a folder's absolute path")
    parser.add_argument("--pairs", type=int, default=2 * BATCH, help=f"a multiple of {BATCH}")
    parser.add_argument("--rounds", type=int, default=1)
    main(**vars(parser.parse_args()))
