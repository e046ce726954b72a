"""From saved pieces to a model that plain transformers or PyTorch loads. This takes one process."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch

from deepspeed_trainer.checkpoint import formats
from deepspeed_trainer.checkpoint.initial_weights import Start, skeleton
from deepspeed_trainer.checkpoint.shards import ShardReader
from deepspeed_trainer.contracts import Workload
from deepspeed_trainer.weights import DTYPES, WeightFiles, write_weights

RECEIPT = "export.json"  # written last


def export(
    workload: Workload,
    pieces: Path,
    frozen: Path,
    target: Path,
    step: int,
    precision: str,
    guard: Callable[[], None] = lambda: None,
) -> None:
    """`guard` is called before each write, and raises if that may not be done."""
    weights, dtype = _AllWeights(workload, pieces, frozen), DTYPES[precision]

    def exported() -> Iterator[tuple[str, torch.Tensor]]:
        for name in weights:
            if key := workload.exported_name(name):
                weight = workload.exported_weight(name, weights)
                guard()
                yield key, weight.to(dtype) if weight.is_floating_point() else weight

    guard()
    (target / RECEIPT).unlink(missing_ok=True)
    shutil.rmtree(target, ignore_errors=True)
    write_weights(exported(), target)
    guard()
    workload.finish_export(target, weights, dtype)
    formats.write(target / RECEIPT, {"step": step, "workload": workload.name})


class _AllWeights(Mapping[str, torch.Tensor]):
    """The trained weights, and the frozen ones as they were at the start."""

    def __init__(self, workload: Workload, pieces: Path, frozen: Path) -> None:
        self._model = skeleton(workload)
        self._saved = ShardReader(pieces)
        self._start = Start(workload, WeightFiles(frozen))

    def __getitem__(self, name: str) -> torch.Tensor:
        built = self._model[name]
        if built.requires_grad or name in self._saved:
            return self._saved[name]
        first = self._start(name, built.shape)
        return built.detach() if first is None else first

    def __iter__(self) -> Iterator[str]:
        return iter(self._model)

    def __len__(self) -> int:
        return len(self._model)
