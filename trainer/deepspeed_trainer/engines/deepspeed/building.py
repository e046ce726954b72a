"""Building the model of the `deepspeed` engine, and giving it its initial weights."""

from typing import Any

import torch

from deepspeed_trainer.config.train import Train
from deepspeed_trainer.config.zero import choose_stage, is_stage_automatic, stored_size
from deepspeed_trainer.engines.base import EngineArgs
from deepspeed_trainer.engines.deepspeed import internals
from deepspeed_trainer.engines.deepspeed.config import DeepSpeedConfig, validate_config
from deepspeed_trainer.engines.deepspeed.library import deepspeed
from deepspeed_trainer.engines.deepspeed.tensor_parallel import TensorBlocks
from deepspeed_trainer.engines.passes import checkpoint_activations
from deepspeed_trainer.engines.replicas import init_buffers
from deepspeed_trainer.engines.weight_loading import build_on_device
from deepspeed_trainer.memory import rank_memory
from deepspeed_trainer.weights import DTYPES, is_quantized, value_count


def at_fitting_stage(args: EngineArgs, device: torch.device, precision: str) -> Train:
    """Resolve an automatic ZeRO stage: the fastest that fits on the rank with least memory."""
    config, ranks = args.config, torch.distributed.get_world_size()
    if not (is_stage_automatic(config) and args.workload.weights_by_name):
        return config
    with torch.device("meta"):
        weights = list(args.workload.build_model().parameters())
    quantized = sum(map(value_count, filter(is_quantized, weights)))
    parameters = stored_size(sum(map(value_count, weights)), quantized, DTYPES[precision].itemsize)
    trained = sum(p.numel() for p in weights if p.requires_grad)
    local_memory = rank_memory(device, args.env.local_world_size)
    memory = torch.tensor(local_memory, device=device)
    torch.distributed.all_reduce(memory, torch.distributed.ReduceOp.MIN)
    workers = ranks // args.env.local_world_size
    return config.at_stage(
        choose_stage(config, precision, ranks, parameters, trained, memory.item(), workers=workers)
    )


def build_model(
    args: EngineArgs, settings: DeepSpeedConfig, device: torch.device
) -> tuple[Any, TensorBlocks | None]:
    """Return the model with its initial weights, and its slices under tensor parallelism."""
    config, workload = settings.train, args.workload
    is_sliced = config.parallel.tensor > 1 or config.parallel.expert > 1
    # DeepSpeed broadcasts rank 0's weights, but only after AutoTP or AutoEP has sliced them.
    is_source = args.env.rank == 0 or is_sliced
    if config.zero_stage == 3 and workload.weights_by_name:
        model = _build_partitioned(args, settings)
    else:
        # A model that is yet to be partitioned or sliced may not fit on the device.
        place = torch.device("cpu") if config.zero_stage == 3 or is_sliced else device
        model = build_on_device(args, place, DTYPES[settings.precision], is_source)
    blocks = (
        TensorBlocks(model, placeholders=args.in_checkpoint) if config.parallel.tensor > 1 else None
    )
    checkpoint_activations(model, config.checkpointing)
    return model, blocks


def _build_partitioned(args: EngineArgs, settings: DeepSpeedConfig) -> torch.nn.Module:
    """Build the model under ZeRO-3, and gather one weight at a time to initialize it.

    This needs `weights_by_name`, since a parameter is partitioned before its parent initializes it.
    """
    config, workload = settings.train, args.workload
    torch.manual_seed(config.seed)
    largest = 0
    if config.offload.parameters == "nvme":
        with torch.device("meta"):
            largest = max(p.numel() for p in workload.build_model().parameters())
    with deepspeed.zero.Init(config_dict_or_path=validate_config(settings.build(largest=largest))):
        model = workload.build_model()
    is_source = args.env.rank == 0
    for name, parameter in model.named_parameters():
        is_partitioned = internals.is_partitioned(parameter)
        with deepspeed.zero.GatheredParameters(parameter, modifier_rank=0, enabled=is_partitioned):
            if is_source and (value := args.initial_weights(name, parameter.shape)) is not None:
                parameter.data.copy_(value)
    init_buffers(model, args.initial_weights)
    return model


def partition(model: torch.nn.Module, settings: dict[str, Any], dtype: torch.dtype) -> None:
    """Partition a built model weight by weight. DeepSpeed would first move it all to the GPU."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    deepspeed.zero.Init(model, config_dict_or_path=settings)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(deepspeed.get_accelerator().current_device_name())
