"""This rank's memory tiers, and how much of each is left for chunks after all other uses."""

import contextlib
import ctypes
import shutil
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from deepspeed_trainer.config.chunks import Chunks, parse_size
from deepspeed_trainer.engines.chunked.budgets import Limit, minimum_budgets
from deepspeed_trainer.engines.chunked.kinds import Kinds
from deepspeed_trainer.engines.chunked.store import Store
from deepspeed_trainer.engines.chunked.tiers import DISK, GPU, HOST, Disk, Memory
from deepspeed_trainer.engines.devices import writable_folder
from deepspeed_trainer.memory import free_memory, sampling

# Headroom for what measuring misses: fragmentation, a checkpoint's buffer, the program's code.
_USABLE_FRACTION = 0.9
_RESERVED_BYTES = {GPU: 512 << 20, HOST: 128 << 20}
_FIRST_STEP_FRACTION = 0.25  # of the usable memory, until the activations' size is known
_M_MMAP_THRESHOLD = -3  # from malloc.h


class Capacity:
    """Creates the chunk store, and keeps its budgets in line with the memory that is free."""

    def __init__(
        self,
        config: Chunks,
        kinds: Kinds,
        device: torch.device,
        folder: Path | None,
        local_ranks: int,
    ) -> None:
        """All ranks must create one together. All of them raise if the model cannot fit."""
        self._device = device
        self._is_measured = False
        # Under `dsjob run`, several workers share a machine.
        hostname = socket.gethostname()
        self._ranks_on_machine = _all_gather(hostname).count(hostname)
        on_gpu = device.type == "cuda"
        local = {GPU: Limit(self._free(GPU, 0), parse_size(config.gpu_memory))} if on_gpu else {}
        local[HOST] = Limit(self._free(HOST, 0), parse_size(config.host_memory), local_ranks)
        if folder:
            free = shutil.disk_usage(folder).free // self._ranks_on_machine
            local[DISK] = Limit(free, parse_size(config.disk_space), local_ranks)
        gathered = _all_gather(local)
        self._limits = {tier: min(limits[tier] for limits in gathered) for tier in local}
        self._floors = minimum_budgets(kinds.needs(), self._limits)

        memories = [Memory(GPU, device, 0)] if on_gpu else []
        memories.append(Memory(HOST, torch.device("cpu"), 0, pins=on_gpu))
        disk = Disk(folder, self._limits[DISK].usable) if folder and DISK in self._floors else None
        if disk:
            _return_freed_memory()
        self.store = Store(kinds.sizes, memories, disk)
        self._set_budgets()

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Wrap a step. Free memory is sampled throughout the first one."""
        with contextlib.nullcontext() if self._is_measured else sampling(self._measure):
            yield
        self._is_measured = True
        self.adjust()

    def adjust(self) -> None:
        """Update the budgets. Call this when other memory peaks, as a later step may need more."""
        if self._is_measured:
            self._measure()
            self._set_budgets()

    def _measure(self) -> None:
        for memory in self.store.memories:
            allocated, limit = memory.allocated, self._limits[memory.name]
            free = self._free(memory.name, allocated)
            if memory.allocated == allocated:  # otherwise a chunk moved during the measurement
                self._limits[memory.name] = limit._replace(free=min(limit.free, free))

    def _set_budgets(self) -> None:
        for memory in self.store.memories:
            limit = self._limits[memory.name]
            if not self._is_measured and (memory.name == GPU or self.store.disk):
                limit = limit._replace(free=int(limit.free * _FIRST_STEP_FRACTION))
            self.store.set_budget(memory, max(self._floors[memory.name], limit.usable))

    def _free(self, tier: str, allocated: int) -> int:
        """Return the bytes of a tier that this rank's chunks can use, including `allocated`."""
        if tier == HOST:
            share = (free_memory() - _RESERVED_BYTES[HOST]) / self._ranks_on_machine
            return int(_USABLE_FRACTION * (allocated + share))
        reserved = torch.cuda.memory_reserved(self._device)
        cached = reserved - torch.cuda.memory_allocated(self._device)
        free = torch.cuda.mem_get_info(self._device)[0] + cached
        return int(_USABLE_FRACTION * (allocated + free - _RESERVED_BYTES[GPU]))


def disk_folder(config: Chunks, storage: Path) -> Path | None:
    """Create and return the disk tier's folder, if the job has one."""
    return writable_folder("chunks.path", storage / config.path) if config.path else None


def _return_freed_memory() -> None:
    """Make glibc mmap large blocks, so that freeing them returns the memory.

    Otherwise freed gradients leave holes in the heap that are just too small for the next aligned
    tensor, until the heap holds nearly as much as all gradients.
    """
    with contextlib.suppress(AttributeError):  # another C library
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 256 << 10)


def _all_gather(value: Any) -> list[Any]:
    values = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values
