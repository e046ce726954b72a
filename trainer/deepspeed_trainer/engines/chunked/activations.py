"""Activation offloading: tensors saved for the backward pass move to the next slower tier."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from deepspeed_trainer.engines.chunked.tiers import File

_MIN_BYTES = 16 << 10  # smaller tensors are not worth moving

Restore = Callable[[], torch.Tensor]


class Activations:
    """Offloads activations from a GPU to host memory, or from the CPU to a file."""

    def __init__(self, device: torch.device, folder: Path | None) -> None:
        self._device = device
        self._file = File(folder, direct=False) if folder and device.type == "cpu" else None
        self._end = 0

    @contextlib.contextmanager
    def offloaded(self) -> Iterator[None]:
        """Offload the tensors saved in a forward pass. The previous backward pass must be over."""
        self._end = 0
        with torch.autograd.graph.saved_tensors_hooks(self._offload, lambda restore: restore()):
            yield

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _offload(self, tensor: torch.Tensor) -> Restore:
        tensor = tensor.detach()
        is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
        if not is_plain or tensor.device != self._device or tensor.nbytes < _MIN_BYTES:
            return lambda: tensor
        # Copy the underlying memory and keep the strides, on which attention kernels depend.
        shape, strides = tensor.shape, tensor.stride()
        length = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        flat = tensor.as_strided([length], [1])
        restore = self._to_file(flat, self._file) if self._file else self._to_host(flat)
        return lambda: restore().as_strided(shape, strides)

    def _to_host(self, flat: torch.Tensor) -> Restore:
        on_host = torch.empty_like(flat, device="cpu", pin_memory=True)
        on_host.copy_(flat, non_blocking=True)
        return lambda: on_host.to(self._device, non_blocking=True)

    def _to_file(self, flat: torch.Tensor, file: File) -> Restore:
        offset = self._end
        size, dtype = flat.nbytes, flat.dtype  # `restore` must not keep `flat` alive
        file.write(flat.view(torch.uint8), offset)
        self._end += size

        def restore() -> torch.Tensor:
            buffer = torch.empty(size, dtype=torch.uint8)
            file.read(buffer, offset)
            return buffer.view(dtype)

        return restore
