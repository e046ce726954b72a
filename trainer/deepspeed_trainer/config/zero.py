"""ZeRO settings that depend on the model's size, shared by the engine and `dsjob estimate`."""

import math

from deepspeed_trainer.config.train import Train

# Accumulated in bf16, gradients are off by 1% at 64 micro-batches, and by a third at 1,024.
MANY_MICRO_BATCHES = 8
# In elements. DeepSpeed's default is 500M, which it allocates however small the model is.
LARGEST_BUCKET = 50_000_000
_SMALLEST_BUCKET = 4_000_000
# Fractions of a rank's memory for weights, gradients and Adam's state. Activations need the rest.
_MAX_FRACTION_BELOW_STAGE_2 = 0.25
_MAX_FRACTION_AT_STAGE_2 = 0.6
_NF4_BYTES = 1 / 2 + 4 / 64  # a 4-bit code, and its share of a block's fp32 scale


def bucket_size(trained: int) -> int:
    """Return the size in elements of a gradient bucket, for this many trainable parameters.

    A model gets several buckets, so that one can be reduced while the next fills.
    """
    size = min(max(trained // 4, _SMALLEST_BUCKET), trained, LARGEST_BUCKET)
    return math.ceil(size / 1024) * 1024  # DeepSpeed requires an even size


def master_itemsize(train: Train) -> int:
    """Return the bytes in a master weight, and in each of its optimizer's moments."""
    return 2 if train.optimizer_precision == "bf16" else 4


def stored_size(parameters: int, quantized: int, itemsize: int) -> int:
    """Return how many weights of `itemsize` bytes take the memory of a partly quantized model."""
    return parameters - quantized + round(quantized * _NF4_BYTES / itemsize)


def is_stage_automatic(train: Train) -> bool:
    """Return whether the ZeRO stage is automatic, because no setting names or requires one."""
    parallel = train.parallel
    is_unconstrained = parallel.tensor == parallel.expert == 1 and not train.offload.min_zero_stage
    return train.parallel.zero is None and train.zero_stage == 2 and is_unconstrained


def choose_stage(
    train: Train,
    precision: str,
    ranks: int,
    parameters: int,
    trained: int,
    memory: float,
    *,
    workers: int = 1,
) -> int:
    """Return the fastest ZeRO stage that leaves enough of `memory` for activations.

    Stage 1 communicates gradients once per step, stage 2 once per micro-batch, and stage 3 the
    parameters too. Stage 0 copies least, but in 16-bit precision every rank would update and cast
    the fp32 master copy of all weights. Between several `workers` the network is the bottleneck,
    so stage 1 may take as much of the memory as stage 2.
    """
    fits_stage_0 = 4 * parameters + 12 * trained <= _MAX_FRACTION_BELOW_STAGE_2 * memory
    if precision == "fp32" and fits_stage_0:
        return 0
    itemsize = 4 if precision == "fp32" else 2
    state_size = 3 * master_itemsize(train)  # a master weight and Adam's two moments
    weights_and_state = itemsize * parameters + state_size * trained / ranks
    gradients = itemsize * trained
    _, accumulation_steps = train.micro_batches(ranks)
    needs_fp32_accumulation = precision == "bf16" and accumulation_steps >= MANY_MICRO_BATCHES
    fraction = _MAX_FRACTION_AT_STAGE_2 if workers > 1 else _MAX_FRACTION_BELOW_STAGE_2
    fits_stage_1 = weights_and_state + gradients <= fraction * memory
    if accumulation_steps > 1 and not needs_fp32_accumulation and fits_stage_1:
        return 1
    if ranks > 1 and weights_and_state + gradients / ranks > _MAX_FRACTION_AT_STAGE_2 * memory:
        return 3
    return 2
