"""Turns saved shards into a model that plain transformers or PyTorch loads."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from deepspeed_trainer.checkpoint import formats
from deepspeed_trainer.checkpoint.initial_weights import InitialWeights, model_tensors, read_frozen
from deepspeed_trainer.checkpoint.reader import ShardReader
from deepspeed_trainer.contracts import Workload
from deepspeed_trainer.memory import fit_buffer_size
from deepspeed_trainer.storage import transfer
from deepspeed_trainer.storage.base import Guard, Storage
from deepspeed_trainer.weights import (
    DTYPES,
    SHARD_BYTES,
    LazyWeights,
    group_by_size,
    is_quantized,
    save_tensors,
    weight_file_names,
    write_weight_index,
    write_weights,
)

EXPORT_MANIFEST = "export.json"  # written last, so it marks an export as complete
_HOOKS = ("initial_weight", "exported_weight", "saved_tensors", "finish_export", "export_adapter")

NamedTensors = Iterable[tuple[str, torch.Tensor]]


class Part(NamedTuple):
    """One safetensors file of an export."""

    file: str
    sizes: dict[str, int]  # of its tensors, in bytes
    sources: list[str]  # the exported names of the weights that they are made from


def has_custom_export(workload: Workload) -> bool:
    """Return whether a user's code takes part in an export.

    That code may need real values, the global RNGs, and all of the export's files in one folder.
    """
    modules = (getattr(workload, hook).__module__ for hook in _HOOKS)
    return not all(module.startswith("deepspeed_trainer.") for module in modules)


class Exporter:
    """Exports a workload's model: all at once with `write`, or in parts that ranks can share.

    Constructing it seeds PyTorch and builds the model. Unless `has_custom_export`, its methods can
    then run in a thread beside training.
    """

    def __init__(
        self,
        workload: Workload,
        *,
        frozen: Storage,
        precision: str,
        adapter_only: bool = False,
        guard: Guard = lambda: None,
        scratch: Path | None = None,
    ) -> None:
        """`frozen` is a local folder. `guard` is called before each file, and may raise."""
        self._workload = workload
        self._dtype = DTYPES[precision]
        self._adapter_only = adapter_only
        self._guard = guard
        self._scratch = scratch
        self._model = model_tensors(workload)
        self._initial = InitialWeights(workload, imported=read_frozen(frozen, workload))
        self._names = {key: name for name in self._model if (key := workload.exported_name(name))}
        self.file_bytes = fit_buffer_size(SHARD_BYTES, workload.context.local_ranks)

    def write(self, saved: ShardReader, target: Storage, step: int) -> None:
        """Replace `target` with the model in `saved`."""
        parts = self.begin(target)
        for part in parts:
            self.write_part(saved, target, part)
        self.finish(saved, target, parts, step)

    def begin(self, target: Storage) -> list[Part]:
        """Empty `target`, and divide its weights into files."""
        transfer.clear(target, self._guard, marker=EXPORT_MANIFEST)
        if self._adapter_only or has_custom_export(self._workload):
            return []
        groups, sources = self._trace()
        return [
            Part(file, sizes, list(dict.fromkeys(key for name in sizes for key in sources[name])))
            for file, sizes in zip(weight_file_names(len(groups)), groups, strict=True)
        ]

    def write_part(self, saved: ShardReader, target: Storage, part: Part) -> None:
        sources, weights = set(part.sources), self._weights(saved)
        adapter = [name for name in saved if not self._workload.exported_name(name)]
        saved.expect_weights(
            [*adapter, *map(self._names.__getitem__, part.sources)], self.file_bytes
        )

        def weight(key: str) -> torch.Tensor:
            return self._exported(key, weights) if key in sources else self._placeholder(key)

        self._guard()
        tensors = {}
        for name, tensor in self._saved_tensors(weight):
            if name in part.sizes:
                tensors[name] = tensor.contiguous()
            if len(tensors) == len(part.sizes):
                break
        self._guard()
        target.make_folder()
        save_tensors(tensors, target, part.file)

    def finish(self, saved: ShardReader, target: Storage, parts: list[Part], step: int) -> None:
        """Write all that the parts lack, and mark the export as complete."""
        workload, weights = self._workload, self._weights(saved)
        saved.expect_weights(saved, self.file_bytes)
        self._guard()
        target.make_folder()
        with transfer.writing(target, self._scratch) as folder:
            if self._adapter_only:
                workload.export_adapter(folder, weights)
            else:
                if parts:
                    write_weight_index({part.file: part.sizes for part in parts}, folder)
                else:
                    tensors = self._saved_tensors(lambda key: self._exported(key, weights))
                    write_weights(self._guarded(tensors), folder, self.file_bytes)
                workload.finish_export(folder, weights, self._dtype)
            self._guard()
        contents = {"step": step, "workload": workload.name}
        formats.save(target, EXPORT_MANIFEST, contents, self._guard)

    def _trace(self) -> tuple[list[dict[str, int]], dict[str, list[str]]]:
        """Export placeholders. Return each file's tensor sizes, and what each tensor is made of."""
        asked: list[str] = []
        sources: dict[str, list[str]] = {}

        def weight(key: str) -> torch.Tensor:
            asked.append(key)
            return self._placeholder(key)

        def outputs() -> Iterator[tuple[str, torch.Tensor]]:
            latest: list[str] = []
            for name, tensor in self._saved_tensors(weight):
                # A fused weight is read once, and gives several tensors.
                sources[name] = latest = asked.copy() or latest
                asked.clear()
                yield name, tensor.to("meta")

        groups = group_by_size(outputs(), self.file_bytes)
        return [{name: t.nbytes for name, t in group.items()} for group in groups], sources

    def _saved_tensors(self, weight: Callable[[str], torch.Tensor]) -> NamedTensors:
        return self._workload.saved_tensors(LazyWeights(self._names, weight), self._dtype)

    def _guarded(self, tensors: NamedTensors) -> NamedTensors:
        for named_tensor in tensors:
            self._guard()
            yield named_tensor

    def _exported(self, key: str, weights: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return self._workload.exported_weight(self._names[key], weights)

    def _placeholder(self, key: str) -> torch.Tensor:
        weight: Any = self._model[self._names[key]]
        if is_quantized(weight):
            return torch.empty(weight.unpacked_shape, device="meta")
        return torch.empty_like(weight, device="meta")

    def _weights(self, saved: ShardReader) -> Mapping[str, torch.Tensor]:
        """Return the trained weights as they were saved, and the frozen ones as they began."""

        def read(name: str) -> torch.Tensor:
            built = self._model[name]
            if built.requires_grad or name in saved:
                return saved[name]
            initial = self._initial(name, built.shape)
            return built.detach() if initial is None else initial

        return LazyWeights(self._model, read)
