"""Model quality of the workloads on real data. Pass names to run only some of them."""

import gzip
import json
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.jobs import DSJOB, result_of, start
from deepspeed_operator.controller.children.strategic_merge import merge
from tests.helpers import CORPUS, ROOT, SAMPLES, eventually, example, job
from tests.train_jobs import RunFiles
from tests.training import open_workload

FASHION = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist
BEIJING = SAMPLES.parent / "data" / "beijing-pm25.csv"


def bert(storage):
    manifest = example("bert-tiny.yaml")
    (storage / "corpus.txt").write_text(CORPUS)
    text = open_workload("bert", manifest["spec"]["train"]["bert"], storage).training_samples()
    frequencies = np.unique_counts(text.corpus.tokens).counts / len(text.corpus.tokens)
    return result_of(manifest, storage)["validation"] | {
        "unigram": float(-frequencies @ np.log(frequencies))
    }


def budget(storage):
    """Run the 24-hour recipe in two minutes, with an interruption."""
    small = {
        "bert": {"model": {"preset": "tiny"}, "data": {"shards": None, "path": "corpus.txt"}},
        "globalBatchSize": 16,
        "microBatchSize": None,
        "stop": {"time": "2m"},
        "validation": {"holdOut": 0.02},
    }
    manifest = merge(
        example("bert-24h.yaml"), {"spec": {"workers": 2, "gpusPerWorker": 0, "train": small}}
    )
    (storage / "corpus.txt").write_text(CORPUS)
    first, files = start(manifest, storage), RunFiles(storage / "bert-24h")
    eventually(lambda: max(files.each("clock"), default=0) > 40, 900)
    first.send_signal(signal.SIGINT)
    assert first.wait() == 130
    result, exports = result_of(manifest, storage), files.folder.glob("exports/*")
    return {
        "seconds": result["seconds"],
        "lastLr": files.lines[-1]["lr"],
        "exports": len(list(exports)),
    }


def forecast(storage):
    data = {"path": str(BEIJING), "target": "pollution", "validationFrom": "2014-01-01"}
    train = {
        "forecast": {"data": data},
        "globalBatchSize": 256,
        "optimizer": {"lr": 0.01},
        "stop": {"epochs": 6},
    }
    return BEIJING.exists() and result_of(job(workers=2, train=train), storage)["validation"]


def vit(storage):
    def values(name, header):
        return np.frombuffer(
            gzip.decompress((FASHION / name).read_bytes()), np.uint8, offset=header
        )

    if not FASHION.exists():
        return False
    for part in ("train", "t10k"):
        images = values(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
        np.savez(storage / part, images, values(f"{part}-labels-idx1-ubyte.gz", 8))
    data = {"path": "train.npz", "validationPath": "t10k.npz", "size": [28, 28], "augment": None}
    changes = {
        "vit": {"model": {"patch": 7}, "data": data},
        "globalBatchSize": 256,
        "stop": {"epochs": 3},
    }
    changes["validation"] = {"every": {"fraction": 1}}
    return result_of(merge(example("vit.yaml"), {"spec": {"train": changes}}), storage)[
        "validation"
    ]


def write_digits(storage):
    subprocess.run([sys.executable, ROOT / "examples/digits.py", storage / "digits"], check=True)


def pretrained(storage):
    """Compare a fine-tuned ViT-base with the small ViT that learns from scratch."""
    write_digits(storage)
    return {
        name: result_of(example(f"{name}.yaml"), storage)["validation"]
        for name in ("vit", "vit-pretrained")
    }


def vlm(storage):
    write_digits(storage)
    correct = {}
    for name in ("vlm-connector", "vlm-tune"):
        result_of(example(f"{name}.yaml"), storage)
        command = [
            DSJOB,
            "predict",
            storage / name,
            storage / "digits/test.jsonl",
            "-o",
            "json",
            "--tokens",
            "3",
        ]
        rows = list(map(json.loads, subprocess.check_output(command).splitlines()))
        correct[name] = f"{sum(row['answer'] == row['expected'] for row in rows)} of {len(rows)}"
    return correct


if __name__ == "__main__":
    for run in (forecast, vit, pretrained, budget, bert, vlm):
        if run.__name__ in (sys.argv[1:] or [run.__name__]):
            with tempfile.TemporaryDirectory() as folder:
                print(
                    f"{run.__name__}:", run(Path(folder)) or "skipped: data not found", flush=True
                )
