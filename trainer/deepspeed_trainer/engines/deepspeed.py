"""The `deepspeed` engine: data parallelism with ZeRO 0 to 3."""

import logging
import math
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

# DeepSpeed would probe for other accelerators, and warn when it finds none.
os.environ.setdefault("DS_ACCELERATOR", "cuda" if torch.cuda.is_available() else "cpu")

import deepspeed
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine import TorchCheckpointEngine
from deepspeed.utils import safe_get_full_fp32_param

from deepspeed_trainer.config.train import Optimizer, Train
from deepspeed_trainer.contracts import Batch, CheckpointSink, Workload
from deepspeed_trainer.engines.deepspeed_config import deepspeed_config
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError

_TAG = "deepspeed"  # the folder of its files inside a checkpoint


class DeepSpeedEngine:
    def __init__(self, config: Train, workload: Workload) -> None:
        self._workload = workload
        self._stage = config.parallel.zero
        self.device = _join_ranks()
        self.data_rank = torch.distributed.get_rank()
        self.data_ranks = torch.distributed.get_world_size()
        self.precision = _resolve_precision(config.precision, self.device)

        sharding = deepspeed_config(config, self.precision, self.data_ranks)
        with deepspeed.zero.Init(config_dict_or_path=sharding, enabled=self._stage == 3):
            model = workload.build_model()
        for name, parameter in model.named_parameters():
            whole = deepspeed.zero.GatheredParameters(parameter, 0, enabled=self._stage == 3)
            with whole, torch.no_grad():
                if self.data_rank == 0:  # DeepSpeed sends rank 0's weights to the others
                    parameter.copy_(workload.initial_weight(name, parameter.shape))
        self.parameter_count = sum(math.prod(_shape(p)) for p in model.parameters())

        optimizer = _adamw(model, config.optimizer)
        self._engine, *_ = deepspeed.initialize(
            model=model,
            optimizer=optimizer,
            config=deepspeed_config(config, self.precision, self.data_ranks, self.parameter_count),
        )
        if self._stage == 0:
            # In 16 bits DeepSpeed has taken a step of zeros, which would skew Adam's averages.
            optimizer.state.clear()

    def train_step(self, micro_batches: Sequence[Batch], weight: float, lr: float) -> float:
        for group in self._engine.optimizer.param_groups:
            group["lr"] = lr
        self._engine.train()
        # DeepSpeed averages over ranks and micro-batches. We want their sum, over the weight.
        scale = self.data_ranks * len(micro_batches) / weight
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        for batch in micro_batches:
            loss = self._summed_loss(batch)
            self._engine.backward(loss * scale)
            self._engine.step()
            total += loss.detach()
        # ZeRO passes over a gradient that is not finite. Only fp16's loss scaling expects one.
        if self.precision != "fp16" and not self._engine.was_step_applied():
            return math.nan
        return _sum_over_ranks(total) / weight

    def evaluate(self, micro_batches: Sequence[Batch]) -> float:
        self._engine.eval()
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        with torch.no_grad():
            for batch in micro_batches:
                total += self._summed_loss(batch)
        return _sum_over_ranks(total)

    def layout(self) -> dict[str, Any]:
        return {
            "train.engine": "deepspeed",
            "train.parallel.zero": self._stage,
            "train.precision": self.precision,
            "the number of ranks": self.data_ranks if self._stage else "any",
        }

    def save(self, sink: CheckpointSink) -> None:
        self._engine.checkpoint_engine = _WriteToSink(sink)
        self._engine.save_checkpoint(str(sink.folder), _TAG, save_latest=False)

    def load(self, folder: Path) -> None:
        loaded, _ = self._engine.load_checkpoint(str(folder), _TAG)
        if loaded is None:  # DeepSpeed would go on with the weights that it has
            raise FileNotFoundError(f"DeepSpeed found no checkpoint in {folder}")

    def named_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, parameter in self._engine.module.named_parameters():
            master = safe_get_full_fp32_param(parameter) if self._stage else parameter
            yield name, master.detach().to("cpu", torch.float32, copy=True)

    def _summed_loss(self, batch: Batch) -> torch.Tensor:
        tensors = {
            k: tensor.to(self.device, non_blocking=True) for k, tensor in batch.tensors.items()
        }
        loss = self._workload.summed_loss(self._engine, tensors)
        return loss if batch.work.weight else loss * 0


class _WriteToSink(TorchCheckpointEngine):  # type: ignore[misc]
    def __init__(self, sink: CheckpointSink) -> None:
        super().__init__()
        self._sink = sink

    def save(self, state_dict: object, path: str) -> None:
        self._sink.write(Path(path), state_dict)


def _join_ranks() -> torch.device:
    deepspeed.utils.logger.setLevel(logging.WARNING)
    # About DeepSpeed's own calls, so nothing that a user can act on.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    # Or start-up would probe the compiler, and build an op that only inference uses.
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
    device = torch.device("cpu")
    if get_accelerator().device_name() == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)  # before NCCL starts, or all ranks would take GPU 0
    deepspeed.init_distributed(
        "nccl" if device.type == "cuda" else "gloo", auto_mpi_discovery=False
    )
    return device


def _resolve_precision(wanted: str, device: torch.device) -> str:
    if device.type == "cuda":
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        offered = ["bf16", "fp16", "fp32"] if has_bf16 else ["fp16", "fp32"]
    else:
        offered = ["fp32", "bf16"] + (["fp16"] if get_accelerator().is_fp16_supported() else [])
    if wanted not in ("auto", *offered):
        raise JobError(
            failures.INVALID_SPEC,
            f"spec.train.precision: this {device.type} has no {wanted}; use {' or '.join(offered)}",
        )
    return offered[0] if wanted == "auto" else wanted


def _adamw(model: torch.nn.Module, config: Optimizer) -> torch.optim.Optimizer:
    """PyTorch's own fused kernel, which unlike DeepSpeed's needs no compiler."""
    matrices = [p for p in model.parameters() if len(_shape(p)) > 1]
    vectors = [p for p in model.parameters() if len(_shape(p)) <= 1]
    groups: list[dict[str, Any]] = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    return torch.optim.AdamW(
        groups,
        lr=config.lr,
        betas=(config.betas[0], config.betas[1]),
        eps=config.eps,
        weight_decay=config.weight_decay,
        fused=True,
    )


def _shape(parameter: torch.nn.Parameter) -> torch.Size:
    """Under ZeRO-3 the parameter itself is empty."""
    return getattr(parameter, "ds_shape", parameter.shape)


def _sum_over_ranks(value: torch.Tensor) -> float:
    torch.distributed.all_reduce(value)
    return value.item()
