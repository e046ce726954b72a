"""Every workload under every engine on one rank, which takes a GPU if there is one."""

import numpy as np
import pytest
import torch

from tests.local.runner import Runner
from tests.media import QFORMER, vlm, write_media
from tests.tables import forecast, readings
from tests.texts import write_shard, write_tokenizer
from tests.train_jobs import GPT, close_to
from tests.training import GPUS, on_one_rank

SMALL = {"layers": 2, "hidden": 16, "heads": 2}
WORKLOADS = {
    "gpt": GPT["gpt"],
    "bert": {"model": SMALL | {"dropout": 0}, "tokenizer": "words", "data": {"shards": "shards"}},
    "vit": {
        "model": SMALL | {"patch": 2},
        "data": {"path": "images.npz", "size": [4, 6], "channels": 1},
    },
    "vlm": vlm(freeze=[], connector=QFORMER),
    "forecast": forecast(),
}
COMMON = {
    "globalBatchSize": 5,
    "microBatchSize": 3,
    "precision": "fp32",
    "optimizer": {"lr": 0.003, "eps": 1e-4},
    "schedule": {"name": "constant"},
    "stop": {"steps": 3},
}
WAYS = {
    "torch": {"engine": "torch"},
    "chunked": {"engine": "chunked"},
    "deepspeed": {"parallel": {"zero": 3}},
    "auto": {"precision": "auto"},  # 16 bits on a GPU
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    runner = Runner(storage := tmp_path_factory.mktemp("devices"))
    write_tokenizer(storage / "words")
    write_shard(storage / "shards" / "train_shard_0.hdf5", 17)
    np.savez(
        storage / "images", np.random.default_rng(0).normal(size=(17, 4, 6)), np.arange(17) % 8
    )
    write_media(storage)
    readings().to_csv(storage / "table.csv", index=False)
    cases = {
        f"{name}-{way}": {"train": {name: options} | COMMON | changes}
        for name, options in WORKLOADS.items()
        for way, changes in WAYS.items()
    }
    runner.many(cases, gpusPerWorker=min(GPUS, 1))
    return runner


@pytest.mark.parametrize("name", WORKLOADS)
def test_it_has_the_losses_of_plain_pytorch_on_the_cpu(runs, name):
    expected = on_one_rank({name: WORKLOADS[name]} | COMMON, runs.storage)
    for way in WAYS:
        files = runs.files(f"{name}-{way}")
        tolerance = 1e-2 if GPUS and way == "auto" else 1e-5
        assert files.each("loss") == close_to(expected.losses, tolerance), way
        assert files.result["device"] == (torch.cuda.get_device_name() if GPUS else "cpu")
