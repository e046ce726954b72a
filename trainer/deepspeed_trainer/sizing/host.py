"""A GPU worker's peak host memory, by component."""

from dataclasses import dataclass

from deepspeed_trainer.config.train import Train
from deepspeed_trainer.engines.registry import ENGINES
from deepspeed_trainer.sizing.gpus import GIB, Gpu
from deepspeed_trainer.sizing.memory import ModelSize, memory
from deepspeed_trainer.weights import SHARD_BYTES

_PROCESS_BYTES = 3 * GIB  # assumed for Python, PyTorch, CUDA's libraries and the loaded batches


@dataclass(frozen=True)
class HostMemory:
    """The bytes that a worker's ranks need together."""

    processes: float
    loading: float  # while the model is built. It is freed before training starts.
    offload: float
    checkpoint: float  # the copy that is written in the background
    export: float  # on the first worker

    @property
    def total(self) -> float:
        return self.processes + max(self.loading, self.offload + self.checkpoint + self.export)


def host_memory(
    model: ModelSize, train: Train, ranks: int, local_ranks: int, gpu: Gpu
) -> HostMemory:
    """Estimate the host memory of a worker that has `local_ranks` of the job's ranks."""
    rank = memory(model, train, ranks)
    is_staged = train.checkpoint.background and not ENGINES[train.engine].uses_disk(train)
    saved = 4 * (1 + model.moments(train))
    exported = (4 if train.export.precision == "fp32" else 2) * model.parameters
    return HostMemory(
        processes=local_ranks * _PROCESS_BYTES,
        loading=_loading(model, train, local_ranks, gpu),
        offload=local_ranks * (rank.offloaded - rank.on_disk),
        checkpoint=local_ranks * saved * model.trained / ranks if is_staged else 0,
        export=min(exported, 2 * SHARD_BYTES) + 4 * model.largest,
    )


def _loading(model: ModelSize, train: Train, local_ranks: int, gpu: Gpu) -> float:
    parallel, size = train.parallel, model.bytes_per_weight
    readers = local_ranks if max(parallel.tensor, parallel.pipeline, parallel.expert) > 1 else 1
    one_weight = readers * 2 * 4 * model.largest  # in fp32, and again while it is converted
    if not model.weights_by_name:
        return one_weight + local_ranks * 4 * model.parameters
    if parallel.tensor > 1 or parallel.expert > 1:
        return one_weight + local_ranks * size * model.parameters
    # Stages 1 and 2 flatten the weights in host memory if the GPU can't hold them twice.
    trained = size * model.trained / parallel.pipeline
    if train.zero_stage in (1, 2) and 2 * trained > gpu.total_bytes:
        return local_ranks * 2 * trained
    return one_weight
