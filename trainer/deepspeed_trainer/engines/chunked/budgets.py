"""Checks that a model fits in the tiers, and computes each tier's minimum budget."""

import math
from typing import NamedTuple

from deepspeed_trainer.engines.chunked.kinds import Needs
from deepspeed_trainer.engines.chunked.tiers import DISK, GPU, HOST
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError

_FIELDS = {GPU: "chunks.gpuMemory", HOST: "chunks.hostMemory", DISK: "chunks.diskSpace"}


class Limit(NamedTuple):
    """The capacity of a tier for one rank, in bytes."""

    free: int
    configured: int | None = None  # in the job's spec
    ranks: int = 1  # that share the configured size

    @property
    def usable(self) -> int:
        if self.configured is None:
            return self.free
        return min(self.free, self.configured // self.ranks)


def minimum_budgets(needs: Needs, limits: dict[str, Limit]) -> dict[str, int]:
    """Return the minimum budget of each tier to be used. Raise JobError if the model can't fit."""
    minimum = {HOST: needs.in_use}
    if GPU in limits:  # the host also stages one chunk in transit
        minimum = {GPU: needs.in_use, HOST: needs.in_use + needs.largest}
    for tier, size in minimum.items():
        if limits[tier].usable < size:
            requirement = _describe_requirement(tier, size, limits[tier])
            raise _capacity_error(f"The chunks in use at once need {requirement}.")
    if DISK in limits and limits[DISK].usable >= needs.state:
        return minimum | {DISK: needs.state}

    total = needs.state + needs.in_use
    if GPU in limits:  # two chunks must be able to swap tiers
        total += 2 * needs.largest
        minimum[GPU] = max(minimum[GPU], min(limits[GPU].usable, total - limits[HOST].usable))
    minimum[HOST] = max(minimum[HOST], total - minimum.get(GPU, 0))
    if limits[HOST].usable >= minimum[HOST]:
        return minimum
    disk = f"chunks.path on a disk with {_format_size(needs.state * limits[HOST].ranks)} free"
    if DISK in limits:
        disk = _describe_requirement(DISK, needs.state, limits[DISK])
    memory = _describe_requirement(HOST, minimum[HOST], limits[HOST])
    raise _capacity_error(f"The model's state needs {memory}, or else {disk}.")


def _format_size(size: int) -> str:
    """Format a size in bytes as a quantity such as 512Mi, rounded up."""
    for unit, suffix in ((1 << 30, "Gi"), (1 << 20, "Mi")):
        if size >= 100 * unit:
            return f"{math.ceil(size / unit)}{suffix}"
    return f"{math.ceil(size / 1024)}Ki"


def _describe_requirement(tier: str, size: int, limit: Limit) -> str:
    """Describe what would give each rank `size` bytes: a higher setting, or more free space."""
    minimum = _format_size(size * limit.ranks)
    if size <= limit.free:
        return f"{_FIELDS[tier]} of at least {minimum}"
    place = {GPU: "of each GPU", HOST: "of each worker's memory", DISK: "in chunks.path"}[tier]
    free = _format_size(max(limit.free, 0) * limit.ranks)
    return f"{minimum} {place}, where {free} is free for them"


def _capacity_error(problem: str) -> JobError:
    return JobError(failures.INVALID_SPEC, f"spec.train.chunks: {problem}")
