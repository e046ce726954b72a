"""The bookkeeping of a checkpoint, a resume and an export of Llama-8B's tensors on many ranks.

The files are those of ZeRO-3 with Adam. Each matrix and each file of the export has 1/256 of its
real size, so the counts are real and the time is not spent on bytes. Its arguments are rank counts.
"""

import contextlib
import sys
import tempfile
import time
from pathlib import Path

import torch

from deepspeed_trainer.checkpoint import manifest
from deepspeed_trainer.checkpoint.async_writer import Written
from deepspeed_trainer.checkpoint.export import Exporter
from deepspeed_trainer.checkpoint.reader import ShardReader
from deepspeed_trainer.checkpoint.run_directory import RunIdentity
from deepspeed_trainer.checkpoint.shards import pack, write_files
from deepspeed_trainer.checkpoint.state import LossScaler, RunState
from deepspeed_trainer.contracts import Context, Workload
from deepspeed_trainer.engines.base import WEIGHT, TensorShard
from deepspeed_trainer.storage.folder import FolderStorage
from deepspeed_trainer.weights import SHARD_BYTES, WeightFiles

SCALE = 256
HIDDEN, KEYS, MLP, VOCABULARY, LAYERS = 4096, 1024, 14336, 128256, 32
FILE_BYTES = (256 << 20) // SCALE


class Llama(Workload):
    training_samples = summed_loss = None

    def build_model(self):
        rows = [HIDDEN, KEYS, KEYS, HIDDEN, MLP, MLP, MLP]
        layer = [(n, HIDDEN // SCALE) for n in rows] + [(HIDDEN,)] * 2
        embedding = (VOCABULARY, HIDDEN // SCALE)
        shapes = [embedding, *layer * LAYERS, (HIDDEN,), embedding]
        return torch.nn.ParameterList(map(torch.randn, shapes))


class CountingStorage(FolderStorage):
    reads = 0

    def open(self, name):
        CountingStorage.reads += 1
        return super().open(name)


@contextlib.contextmanager
def measured(what):
    reads, began = CountingStorage.reads, time.process_time()
    yield
    seconds = time.process_time() - began
    print(f"  {what}: {seconds:.2f} CPU-seconds, {CountingStorage.reads - reads:,} reads of shards")


def shards(weights, rank, ranks):
    for name, weight in weights.items():
        count = -(-weight.numel() // ranks)
        values = weight.view(-1)[rank * count : (rank + 1) * count]
        for kind in (WEIGHT, "exp_avg", "exp_avg_sq"):
            yield TensorShard(name, kind, values, tuple(weight.shape), start=rank * count)


def measure(ranks, folder):
    workload = Llama(None, Context(seed=1, storage=folder, cache=folder))
    torch.manual_seed(0)  # not the workload's seed, so these values can only come from the files
    weights = workload.build_model().state_dict()
    checkpoint, target = CountingStorage(folder / "checkpoint"), FolderStorage(folder / "model")
    buffers = iter(lambda: torch.empty(FILE_BYTES, dtype=torch.uint8), None)
    parts = [
        Written.of(write_files(pack(shards(weights, rank, ranks), buffers), checkpoint, rank), 0)
        for rank in range(ranks)
    ]
    print(f"{len(weights)} tensors on {ranks:,} ranks, in {len(checkpoint.files()):,} files")

    with measured("indexing, on rank 0's background thread"):
        run, state = RunIdentity("id", {}, {}, {}), RunState(LossScaler(1))
        described = manifest.describe(run, state, map(Written.unpack, parts))
        manifest.write_manifest(checkpoint, described, guard=lambda: None)
    print(f"  the manifest: {checkpoint.size(manifest.MANIFEST) / 1e3:,.0f} kB")
    with measured("finding the names of the weights, for a resume"):
        names = set(ShardReader(checkpoint, manifest.read_manifest(checkpoint).index))
    exporter = Exporter(workload, frozen=FolderStorage(folder / "frozen"), precision="fp32")
    exporter.file_bytes = SHARD_BYTES // SCALE
    with measured("the export"):
        exporter.write(ShardReader(checkpoint, manifest.read_manifest(checkpoint).index), target, 1)
    exported = WeightFiles(target.path)
    assert names == weights.keys() == exported.keys()
    assert all(torch.equal(exported[name], weight) for name, weight in weights.items())


if __name__ == "__main__":
    torch.set_num_threads(1)
    for count in map(int, sys.argv[1:] or (64, 256, 1024)):
        with tempfile.TemporaryDirectory() as temporary:
            measure(count, Path(temporary))
