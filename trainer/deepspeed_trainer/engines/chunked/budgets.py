"""Whether the tiers can hold a model, and the least that each must give."""

import math
from typing import NamedTuple

from deepspeed_trainer.engines.chunked.kinds import Needs
from deepspeed_trainer.engines.chunked.tiers import DISK, GPU, HOST
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError

_FIELDS = {GPU: "chunks.gpuMemory", HOST: "chunks.hostMemory", DISK: "chunks.diskSpace"}


class Limit(NamedTuple):
    """Of a tier, for one rank."""

    free: int
    given: int | None = None  # by the job
    sharers: int = 1  # ranks, among which the job's figure is divided

    @property
    def most(self) -> int:
        return self.free if self.given is None else min(self.free, self.given // self.sharers)


def floors(needs: Needs, limits: dict[str, Limit]) -> dict[str, int]:
    """The least budget of each tier that is to be used. Raises if they can't work."""
    least = {HOST: needs.in_use}
    if GPU in limits:  # and a chunk on its way through the host
        least = {GPU: needs.in_use, HOST: needs.in_use + needs.largest}
    for tier, size in least.items():
        if limits[tier].most < size:
            raise _refusal(f"The chunks in use at once need {_wanted(tier, size, limits[tier])}.")
    if DISK in limits and limits[DISK].most >= needs.state:
        return least | {DISK: needs.state}

    total = needs.state + needs.in_use
    if GPU in limits:  # two chunks must be able to change places
        total += 2 * needs.largest
        least[GPU] = max(least[GPU], min(limits[GPU].most, total - limits[HOST].most))
    least[HOST] = max(least[HOST], total - least.get(GPU, 0))
    if limits[HOST].most >= least[HOST]:
        return least
    disk = f"chunks.path on a disk with {in_words(needs.state * limits[HOST].sharers)} free"
    if DISK in limits:
        disk = _wanted(DISK, needs.state, limits[DISK])
    memory = _wanted(HOST, least[HOST], limits[HOST])
    raise _refusal(f"The model's state needs {memory}, or else {disk}.")


def in_words(size: int) -> str:
    """Rounded up, and as a job would write it."""
    unit, suffix = next(
        (unit, suffix)
        for unit, suffix in ((1 << 30, "Gi"), (1 << 20, "Mi"), (1 << 10, "Ki"))
        if size >= 100 * unit or suffix == "Ki"
    )
    return f"{math.ceil(size / unit)}{suffix}"


def _wanted(tier: str, size: int, limit: Limit) -> str:
    least = in_words(size * limit.sharers)
    if size <= limit.free:
        return f"{_FIELDS[tier]} of at least {least}"
    place = {GPU: "of each GPU", HOST: "of each worker's memory", DISK: "in chunks.path"}[tier]
    return f"{least} {place}, where {in_words(max(limit.free, 0) * limit.sharers)} is free for them"


def _refusal(problem: str) -> JobError:
    return JobError(failures.INVALID_SPEC, f"spec.train.chunks: {problem}")
