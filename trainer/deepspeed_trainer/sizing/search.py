"""Searches for the fastest settings with which a job fits in memory."""

import itertools
from collections.abc import Callable, Iterator, Sequence

from deepspeed_trainer.config.parallel import Offload
from deepspeed_trainer.config.train import Checkpointing, Train
from deepspeed_trainer.config.zero import choose_stage, is_stage_automatic, stored_size
from deepspeed_trainer.engines.conflicts import conflicts
from deepspeed_trainer.sizing.gpus import Device
from deepspeed_trainer.sizing.memory import ModelSize, memory

_OFFLOADS = (Offload(), Offload(optimizer="cpu"), Offload(optimizer="cpu", parameters="cpu"))
_POLICIES: Sequence[Checkpointing] = ("none", "selective", "full")
_MAX_SEQUENCE_RANKS = 128  # each needs a head of its own

# Takes a sequence parallel size. Returns the model's sizes, or None if it can't be split that way.
Tracer = Callable[[int], ModelSize | None]


def has_choice(train: Train) -> bool:
    """Return whether the job leaves the micro-batch size or the checkpointing to the trainer."""
    return train.micro_batch_size is None or _is_checkpointing_unset(train)


def at_default_stage(
    model: ModelSize, train: Train, ranks: int, device: Device, workers: int = 1
) -> Train:
    """Resolve an automatic ZeRO stage as the engine does."""
    if not (is_stage_automatic(train) and model.weights_by_name):
        return train
    counts = stored_size(model.parameters, model.quantized, model.bytes_per_weight), model.trained
    stage = choose_stage(
        train, train.precision, ranks, *counts, device.total_bytes, workers=workers
    )
    return train.at_stage(stage)


def fitted(model: ModelSize, train: Train, ranks: int, device: Device, workers: int = 1) -> Train:
    """Fill in the settings that the job left unset: the fastest that fit, or else the leanest.

    A model with batch normalization is left alone, because it learns something else from smaller
    micro-batches, and recomputation would count a batch twice in its statistics.
    """
    if model.has_batch_norm or not has_choice(train):
        return at_default_stage(model, train, ranks, device, workers)
    policies = _policies(model) if _is_checkpointing_unset(train) else [train.checkpointing]
    sizes = [train.micro_batch_size] if train.micro_batch_size else _micro_batch_sizes(train, ranks)
    can_shard_more = is_stage_automatic(train) and model.weights_by_name and ranks > 1
    candidates: list[Train] = []
    for policy, least_stage, size in itertools.product(
        policies, (0, 2, 3) if can_shard_more else (0,), sizes
    ):
        sized = _with_micro_batch(train.with_checkpointing(policy), size)
        candidate = at_default_stage(model, sized, ranks, device, workers)
        if candidate.zero_stage < least_stage:
            candidate = candidate.at_stage(least_stage)
        if candidates and any(conflicts(candidate, ranks)):
            continue
        if memory(model, candidate, ranks).total <= device.usable_bytes:
            return candidate
        candidates.append(candidate)
    return min(candidates, key=lambda candidate: memory(model, candidate, ranks).total)


def cheapest(traced: Tracer, train: Train, ranks: int, limit: float) -> Train | None:
    """Return the first candidate that fits, with the largest micro-batch size that does."""
    for candidate in _candidates(train, ranks):
        model = traced(candidate.parallel.sequence)
        if not model or candidate.checkpointing not in _policies(model):
            continue
        for size in _micro_batch_sizes(candidate, ranks):
            sized = _with_micro_batch(candidate, size)
            if memory(model, sized, ranks).total <= limit:
                return sized
    return None


def _candidates(train: Train, ranks: int) -> Iterator[Train]:
    """Yield valid configs from the fastest to the slowest.

    Offload costs more than splitting the sequence, that more than activation checkpointing, and
    that more than sharding. Stage 0 communicates as much as stage 1, so it is only for a job that
    cannot shard.
    """
    given = train.parallel.sequence
    larger = [n for n in range(given + 1, _MAX_SEQUENCE_RANKS + 1) if ranks % n == 0]
    # A split that leaves some ranks with no sample comes last.
    larger.sort(key=lambda size: max(ranks // size, train.global_batch_size))
    for offload, sequence, policy, stage in itertools.product(
        _OFFLOADS, (given, *larger), _POLICIES, (1, 2, 3, 0)
    ):
        parallel = train.parallel.model_copy(update={"zero": stage, "sequence": sequence})
        changes = {"offload": offload, "parallel": parallel}
        candidate = train.with_checkpointing(policy).model_copy(update=changes)
        if not any(conflicts(candidate, ranks)):
            yield candidate


def _is_checkpointing_unset(train: Train) -> bool:
    return "activation_checkpointing" not in train.model_fields_set


def _policies(model: ModelSize) -> Sequence[Checkpointing]:
    return _POLICIES if model.block_activations else ("none",)


def _micro_batch_sizes(train: Train, ranks: int) -> list[int]:
    """Return a rank's share of the batch, and the powers of two below it, largest first."""
    share = -(-train.global_batch_size // (ranks // train.parallel.model_parallel_size))
    return [share, *(2**n for n in reversed(range((share - 1).bit_length())))]


def _with_micro_batch(train: Train, size: int) -> Train:
    return train.model_copy(update={"micro_batch_size": size})
