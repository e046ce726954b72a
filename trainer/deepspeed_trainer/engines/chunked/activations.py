"""Activation offload: what a forward pass keeps for the backward one waits a tier further down."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from deepspeed_trainer.engines.chunked.tiers import File

_WORTH_MOVING = 16 << 10  # bytes

Restore = Callable[[], torch.Tensor]


class Activations:
    """From a GPU they go to the host, and from the host to a file."""

    def __init__(self, device: torch.device, folder: Path | None) -> None:
        self._device = device
        self._file = File(folder, direct=False) if folder and device.type == "cpu" else None
        self._end = 0

    @contextlib.contextmanager
    def offloaded(self) -> Iterator[None]:
        """Around a forward pass. The backward pass of the one before must be over."""
        self._end = 0
        with torch.autograd.graph.saved_tensors_hooks(self._put_away, lambda restore: restore()):
            yield

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _put_away(self, tensor: torch.Tensor) -> Restore:
        tensor = tensor.detach()
        is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
        if not is_plain or tensor.device != self._device or tensor.nbytes < _WORTH_MOVING:
            return lambda: tensor
        # With its gaps and repeats as they are, since attention's kernels count on strides.
        shape, strides = tensor.shape, tensor.stride()
        length = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        flat = tensor.as_strided([length], [1])
        restore = self._to_file(flat, self._file) if self._file else self._to_host(flat)
        return lambda: restore().as_strided(shape, strides)

    def _to_host(self, flat: torch.Tensor) -> Restore:
        kept = torch.empty_like(flat, device="cpu", pin_memory=True).copy_(flat, non_blocking=True)
        return lambda: kept.to(self._device, non_blocking=True)

    def _to_file(self, flat: torch.Tensor, file: File) -> Restore:
        offset, size, dtype = self._end, flat.nbytes, flat.dtype
        file.write(flat.view(torch.uint8), offset)
        self._end += size

        def restore() -> torch.Tensor:
            file.read(buffer := torch.empty(size, dtype=torch.uint8), offset)
            return buffer.view(dtype)

        return restore
