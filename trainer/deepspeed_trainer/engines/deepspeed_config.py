"""DeepSpeed's config for a `train` job."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from deepspeed_trainer.config.train import Train
from deepspeed_trainer.config.zero import LARGEST_BUCKET, MANY_MICRO_BATCHES, bucket_size
from dsjob_runtime.rank import records

# On disk, DeepSpeed pins several buffers of a sub-group's size, which by default is a billion.
_DISK_SUB_GROUP = 100_000_000
_FEW_RANKS = 4  # beyond that, a ring moves fewer bytes in a row than a tree does


@dataclass(frozen=True)
class DeepSpeedConfig:
    train: Train
    passed_on: dict[str, Any]  # from the user's own config
    precision: str
    ranks: int
    swap_folder: Path | None

    @property
    def stage(self) -> int:
        """In bf16 a pipeline's optimizer is sharded even in stage 0, so it may as well be in 1."""
        return 1 if self._is_pipeline and self.precision == "bf16" else self.train.zero_stage

    def build(
        self, parameters: int | None = None, largest: int = 0, casts_buffers: bool = False
    ) -> dict[str, Any]:
        """The number of parameters, and the size of the largest, may not be known yet."""
        train = self.train
        micro_size, micro_count = train.micro_batches(self.ranks)
        config = self.passed_on | {
            "train_micro_batch_size_per_gpu": micro_size,
            "gradient_accumulation_steps": micro_count,
            "gradient_clipping": train.optimizer.gradient_clipping if self.stage else 0,
            "bf16": {"enabled": self.precision == "bf16"},
            "fp16": {"enabled": self.precision == "fp16", "loss_scale": 1},  # the loop sets it
            "zero_optimization": self._zero(parameters, largest),
            "zero_force_ds_cpu_optimizer": False,
        }
        types = {"buffer_dtype": self.precision} if casts_buffers else {}
        if self.precision == "bf16" and micro_count >= MANY_MICRO_BATCHES and self._sums_in_fp32:
            types["grad_accum_dtype"] = "fp32"
        config["data_types"] = types | self.passed_on.get("data_types", {})
        if train.parallel.tensor > 1:
            size = train.parallel.tensor
            # The workload's loss needs whole logits.
            config["tensor_parallel"] = {"autotp_size": size, "vocab_parallel_lm_head": False}
        return config

    def warn(self) -> None:
        count = self.train.micro_batches(self.ranks)[1]
        is_coarse = self.precision == "bf16" and not self._sums_in_fp32 and count > 64
        if is_coarse and torch.distributed.get_rank() == 0:
            message = f"A sum of {count} gradients in bf16 is coarse. ZeRO 2 or 3 would use fp32."
            records.send(records.Notice("CoarseGradients", message, warning=True))

    @property
    def _is_pipeline(self) -> bool:
        return self.train.parallel.pipeline > 1

    @property
    def _sums_in_fp32(self) -> bool:
        """Whether it can."""
        return self.stage > 1 or self._is_pipeline

    def _reducing(self) -> dict[str, bool]:
        """By default DeepSpeed all-reduces a copy of each bucket, while the backward pass waits."""
        if torch.cuda.is_available():
            return {"overlap_comm": self.ranks > 1}
        if self.ranks <= _FEW_RANKS:  # each part goes only to its owner
            return {"use_multi_rank_bucket_allreduce": False}
        return {"reduce_scatter": False}  # in place

    def _zero(self, parameters: int | None, largest: int) -> dict[str, Any]:
        offload = self.train.offload
        bucket = bucket_size(parameters) if parameters else LARGEST_BUCKET
        zero: dict[str, Any] = {"reduce_bucket_size": bucket, "allgather_bucket_size": bucket}
        if self.stage in (1, 2) and not self._is_pipeline:
            zero |= self._reducing()
        if offload.optimizer == "nvme":
            zero["sub_group_size"] = _DISK_SUB_GROUP
        zero |= self.passed_on.get("zero_optimization", {}) | {"stage": self.stage}
        if size := self.train.parallel.shard_group_size:
            zero["zero_hpz_partition_size"] = size
        tiers = {"offload_optimizer": offload.optimizer, "offload_param": offload.parameters}
        for key, tier in tiers.items():
            section = {"pin_memory": True, **zero.pop(key, {}), "device": tier}
            if tier == "nvme":
                section["nvme_path"] = str(self.swap_folder)
            if tier == "nvme" and key == "offload_param":  # a rank's part of any weight must fit
                section.setdefault("buffer_size", max(-(-largest // self.ranks), 1 << 20))
            if tier != "none":
                zero[key] = section
        return zero
