"""DeepSpeed's config for a `train` job."""

from typing import Any

from deepspeed_trainer.config.train import Train

# DeepSpeed's own buckets hold 500M elements, which it allocates however small the model is.
_LARGEST_BUCKET = 50_000_000


def deepspeed_config(
    config: Train, precision: str, ranks: int, parameters: int | None = None
) -> dict[str, Any]:
    """`parameters` is unknown while ZeRO-3 builds the model, which needs no buckets."""
    micro_size, micro_count = config.micro_batches(ranks)
    bucket = min(parameters or _LARGEST_BUCKET, _LARGEST_BUCKET)
    return {
        "train_micro_batch_size_per_gpu": micro_size,
        "gradient_accumulation_steps": micro_count,
        "gradient_clipping": config.optimizer.gradient_clipping,
        "bf16": {"enabled": precision == "bf16"},
        "fp16": {"enabled": precision == "fp16"},
        "zero_optimization": {
            "stage": config.parallel.zero,
            "reduce_bucket_size": bucket,
            "allgather_bucket_size": bucket,
        },
    }
