"""ZeRO's settings that follow from a model's size. The engine and the estimate share them."""

from deepspeed_trainer.config.train import Train

# Summed in bf16, gradients are off by 1% at 64 micro-batches, and by a third at 1,024.
MANY_MICRO_BATCHES = 8
# In elements. DeepSpeed's own buckets hold 500M, which it allocates however small the model is.
LARGEST_BUCKET, _SMALLEST_BUCKET = 50_000_000, 4_000_000
# Shares of a rank's memory for weights, gradients and Adam's state. Activations need the rest.
_ROOMY, _TIGHT = 0.25, 0.6


def bucket_size(trained: int) -> int:
    """Several to a model, so that one can travel while the next fills."""
    size = min(max(trained // 4, _SMALLEST_BUCKET), trained, LARGEST_BUCKET)
    return -(-size // 1024) * 1024  # DeepSpeed wants an even one


def is_left_open(train: Train) -> bool:
    """Whether no setting names or needs a stage."""
    is_plain = train.parallel.tensor == 1 and not train.offload.least_stage
    return train.parallel.zero is None and train.zero_stage == 2 and is_plain


def fitting_stage(
    train: Train, precision: str, ranks: int, parameters: int, trained: int, memory: float
) -> int:
    """The quickest that leaves room. Stage 1 sends gradients once a step, stage 2 once a
    micro-batch, and stage 3 the weights too. Stage 0 copies least, but in 16 bits every rank would
    update and cast a master of all weights."""
    if precision == "fp32" and 4 * parameters + 12 * trained <= _ROOMY * memory:
        return 0
    size, count = 4 if precision == "fp32" else 2, train.micro_batches(ranks)[1]
    common, gradients = size * parameters + 12 * trained / ranks, size * trained
    needs_fp32_sums = precision == "bf16" and count >= MANY_MICRO_BATCHES
    if count > 1 and not needs_fp32_sums and common + gradients <= _ROOMY * memory:
        return 1
    return 3 if ranks > 1 and common + gradients / ranks > _TIGHT * memory else 2
