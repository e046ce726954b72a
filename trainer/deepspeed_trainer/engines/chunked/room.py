"""The tiers of this rank, and how much of each is left for chunks beside all other memory."""

import contextlib
import ctypes
import os
import shutil
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from deepspeed_trainer.config.chunks import Chunks, in_bytes
from deepspeed_trainer.engines.chunked.budgets import Limit, floors
from deepspeed_trainer.engines.chunked.kinds import Kinds
from deepspeed_trainer.engines.chunked.store import Store
from deepspeed_trainer.engines.chunked.tiers import DISK, GPU, HOST, Disk, Memory
from deepspeed_trainer.engines.devices import writable_folder
from deepspeed_trainer.memory import free_memory, sampling

# The rest is for what a trace misses: fragmentation, a checkpoint's buffer, the program's code.
_SHARE, _RESERVE = 0.9, {GPU: 512 << 20, HOST: 128 << 20}
_BEFORE_THE_TRACE = 0.25  # of that, while no one knows what the activations take
_M_MMAP_THRESHOLD = -3


class Room:
    def __init__(self, config: Chunks, kinds: Kinds, device: torch.device, folder: Path | None):
        """Every rank makes one at the same time, and all raise if the model can't fit."""
        self._device, self._is_traced = device, False
        # Under `dsjob run`, several workers share a machine.
        self._neighbours = _from_all(socket.gethostname()).count(socket.gethostname())
        sharers, on_gpu = int(os.environ["LOCAL_WORLD_SIZE"]), device.type == "cuda"
        own = {GPU: Limit(self._free(GPU, 0), in_bytes(config.gpu_memory))} if on_gpu else {}
        own[HOST] = Limit(self._free(HOST, 0), in_bytes(config.host_memory), sharers)
        if folder:
            free = shutil.disk_usage(folder).free // self._neighbours
            own[DISK] = Limit(free, in_bytes(config.disk_space), sharers)
        everyones = _from_all(own)
        self._limits = {tier: min(limits[tier] for limits in everyones) for tier in own}
        self._floors = floors(kinds.needs(), self._limits)

        memories = [Memory(GPU, device, 0)] if on_gpu else []
        memories.append(Memory(HOST, torch.device("cpu"), 0, pins=on_gpu))
        disk = Disk(folder, self._limits[DISK].most) if folder and DISK in self._floors else None
        if disk:
            _return_freed_memory()
        self.store = Store(kinds.sizes, memories, disk)
        self._set_budgets()

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """The first is watched all the time."""
        with contextlib.nullcontext() if self._is_traced else sampling(self._measure):
            yield
        self._is_traced = True
        self.adjust()

    def adjust(self) -> None:
        """For when other memory is at its height. A later step may need more than the first."""
        if self._is_traced:
            self._measure()
            self._set_budgets()

    def _measure(self) -> None:
        for memory in self.store.memories:
            taken, limit = memory.taken, self._limits[memory.name]
            free = self._free(memory.name, taken)
            if memory.taken == taken:  # or the mover came in between
                self._limits[memory.name] = limit._replace(free=min(limit.free, free))

    def _set_budgets(self) -> None:
        for memory in self.store.memories:
            limit = self._limits[memory.name]
            if not self._is_traced and (memory.name == GPU or self.store.disk):
                limit = limit._replace(free=int(limit.free * _BEFORE_THE_TRACE))
            self.store.set_budget(memory, max(self._floors[memory.name], limit.most))

    def _free(self, tier: str, taken: int) -> int:
        """For this rank's chunks, which have `taken` so much already."""
        if tier == HOST:
            return int(_SHARE * (taken + (free_memory() - _RESERVE[HOST]) / self._neighbours))
        cached = torch.cuda.memory_reserved(self._device) - torch.cuda.memory_allocated(
            self._device
        )
        free = torch.cuda.mem_get_info(self._device)[0] + cached
        return int(_SHARE * (taken + free - _RESERVE[GPU]))


def disk_folder(config: Chunks, storage: Path) -> Path | None:
    return writable_folder("chunks.path", storage / config.path) if config.path else None


def _return_freed_memory() -> None:
    """glibc would keep freed gradients in its heap, in holes that are just too small for the next
    aligned tensor, until it held nearly as much as all gradients."""
    with contextlib.suppress(AttributeError):  # another C library
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 256 << 10)


def _from_all(value: Any) -> list[Any]:
    values = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values
