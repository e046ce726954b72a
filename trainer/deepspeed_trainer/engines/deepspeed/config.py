"""DeepSpeed's config for a `train` job."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from deepspeed_trainer.config.train import Train
from deepspeed_trainer.config.zero import LARGEST_BUCKET, MANY_MICRO_BATCHES, bucket_size
from deepspeed_trainer.engines.deepspeed.library import deepspeed
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError
from dsjob_runtime.rank import records

# On disk, DeepSpeed pins several buffers of a sub-group's size, which by default is a billion.
_DISK_SUB_GROUP = 100_000_000
_FEW_RANKS = 4  # on more CPU ranks, a ring has a shorter critical path than a tree


@dataclass(frozen=True, kw_only=True)
class DeepSpeedConfig:
    """Builds the dict that `deepspeed.initialize` takes."""

    train: Train
    overrides: dict[str, Any]  # from spec.deepspeed
    precision: str
    ranks: int
    swap_folder: Path | None = None

    @property
    def stage(self) -> int:
        """The ZeRO stage. A bf16 pipeline shards its optimizer even in stage 0, so it uses 1."""
        return 1 if self._is_pipeline and self.precision == "bf16" else self.train.zero_stage

    def build(
        self, parameters: int | None = None, largest: int = 0, casts_buffers: bool = False
    ) -> dict[str, Any]:
        """Return the config. The count of trained parameters and the largest may be unknown."""
        train = self.train
        micro_size, micro_count = train.micro_batches(self.ranks)
        config: dict[str, Any] = self.overrides | {
            "train_micro_batch_size_per_gpu": micro_size,
            "gradient_accumulation_steps": micro_count,
            "gradient_clipping": train.optimizer.gradient_clipping if self.stage else 0,
            "bf16": {"enabled": self.precision == "bf16"},
            "fp16": {"enabled": self.precision == "fp16", "loss_scale": 1},  # the loop sets it
            "zero_optimization": self._zero_settings(parameters, largest),
            "zero_force_ds_cpu_optimizer": False,
            "timers": {"throughput": {"enabled": False}},  # it waits for the GPU twice a pass
        }
        if train.optimizer.name == "muon":
            config["zero_allow_untested_optimizer"] = True
        if train.optimizer_precision == "bf16":
            config["bf16"] |= {"bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}
        data_types = {"buffer_dtype": self.precision} if casts_buffers else {}
        if (
            self.precision == "bf16"
            and micro_count >= MANY_MICRO_BATCHES
            and self._can_accumulate_in_fp32
        ):
            data_types["grad_accum_dtype"] = "fp32"
        config["data_types"] = data_types | self.overrides.get("data_types", {})
        if train.parallel.tensor > 1:
            size = train.parallel.tensor
            # The workload's loss needs the logits of the entire vocabulary.
            config["tensor_parallel"] = {"autotp_size": size, "vocab_parallel_lm_head": False}
        return config

    def warn_if_imprecise(self) -> None:
        count = self.train.micro_batches(self.ranks)[1]
        is_imprecise = self.precision == "bf16" and not self._can_accumulate_in_fp32 and count > 64
        if is_imprecise and torch.distributed.get_rank() == 0:
            message = (
                f"Accumulating {count} micro-batches' gradients in bf16 loses precision. "
                "ZeRO stage 2 or 3 would accumulate them in fp32."
            )
            records.send(records.Notice("CoarseGradients", message, warning=True))

    @property
    def _is_pipeline(self) -> bool:
        return self.train.parallel.pipeline > 1

    @property
    def _can_accumulate_in_fp32(self) -> bool:
        return self.stage > 1 or self._is_pipeline

    def _reduction_settings(self) -> dict[str, bool]:
        """Send each gradient partition only to its owner.

        Despite the name of `reduce_scatter`, every other choice of DeepSpeed's is an all-reduce,
        which sends twice the bytes.
        """
        to_owner = {"use_multi_rank_bucket_allreduce": False}
        if torch.cuda.is_available():
            return to_owner | {"overlap_comm": self.ranks > 1}
        needs_scatter = self.train.parallel.expert > 1
        return to_owner if self.ranks <= _FEW_RANKS or needs_scatter else {"reduce_scatter": False}

    def _zero_settings(self, parameters: int | None, largest: int) -> dict[str, Any]:
        offload = self.train.offload
        bucket = bucket_size(parameters) if parameters else LARGEST_BUCKET
        zero: dict[str, Any] = {"reduce_bucket_size": bucket, "allgather_bucket_size": bucket}
        if self.stage in (1, 2) and not self._is_pipeline:
            zero |= self._reduction_settings()
        if self.stage == 3 and self.ranks <= _FEW_RANKS and not torch.cuda.is_available():
            # Copying tensors into one message costs a CPU more than a message for each.
            zero |= {"contiguous_gradients": False, "stage3_allgather_sequential": True}
        if offload.optimizer == "nvme":
            zero["sub_group_size"] = _DISK_SUB_GROUP
        zero |= self.overrides.get("zero_optimization", {}) | {"stage": self.stage}
        if size := self.train.parallel.shard_group_size:
            zero["zero_hpz_partition_size"] = size
        tiers = {"offload_optimizer": offload.optimizer, "offload_param": offload.parameters}
        for key, tier in tiers.items():
            section = {"pin_memory": True, **zero.pop(key, {}), "device": tier}
            if tier == "nvme":
                section["nvme_path"] = str(self.swap_folder)
            if tier == "nvme" and key == "offload_param":  # must fit any weight's partition
                section.setdefault("buffer_size", max(-(-largest // self.ranks), 1 << 20))
            if tier != "none":
                zero[key] = section
        return zero


def validate_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config, or raise JobError if DeepSpeed rejects it."""
    try:
        tensor = config.get("tensor_parallel", {}).get("autotp_size", 1)
        deepspeed.DeepSpeedConfig({**config, "tensor_parallel": {}} if tensor > 1 else config)
    except Exception as error:  # it raises many types
        raise JobError(failures.INVALID_SPEC, f"DeepSpeed rejects its config: {error}") from error
    return config
