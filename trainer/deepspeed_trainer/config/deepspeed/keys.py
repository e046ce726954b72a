"""How `train` treats each key of a DeepSpeed config."""

import re

EQUIVALENT_FIELDS = {
    "train_batch_size": "globalBatchSize",
    "train_micro_batch_size_per_gpu": "microBatchSize",
    "gradient_clipping": "optimizer.gradientClipping",
    "deterministic_mode": "deterministic",
    "optimizer.params.lr": "optimizer.lr",
    "optimizer.params.betas": "optimizer.betas",
    "optimizer.params.eps": "optimizer.eps",
    "optimizer.params.weight_decay": "optimizer.weightDecay",
    "optimizer.params.min_coeff": "optimizer.minTrust",
    "optimizer.params.max_coeff": "optimizer.maxTrust",
    "optimizer.params.bias_correction": "optimizer.biasCorrection",
    "scheduler.params.warmup_max_lr": "optimizer.lr",
    "scheduler.params.total_num_steps": "schedule.horizon.steps",
    "fp16.loss_scale_window": "lossScale.window",
    "fp16.hysteresis": "lossScale.hysteresis",
    "zero_optimization.stage": "parallel.zero",
    "zero_optimization.offload_optimizer.device": "offload.optimizer",
    "zero_optimization.offload_optimizer.nvme_path": "offload.path",
    "zero_optimization.offload_param.device": "offload.parameters",
    "zero_optimization.offload_param.nvme_path": "offload.path",
}
# Deprecated switches, and the field that each sets to cpu.
CPU_OFFLOADS = {
    "zero_optimization.cpu_offload": "offload.optimizer",
    "zero_optimization.cpu_offload_param": "offload.parameters",
}
BF16_STATE = ("bf16.bf16_master_weights_and_grads", "bf16.bf16_optimizer_states")
# DeepSpeed's Adam uses decoupled weight decay by default, so it is AdamW.
OPTIMIZERS = {"adamw": "adamw", "adam": "adamw", "lamb": "lamb"}
SCHEDULES = {"warmuplr": "constant", "warmupdecaylr": "linear", "warmupcosinelr": "cosine"}
CURVES = {"log": "logarithmic", "linear": "linear"}
# Other ZeRO keys move tensors to where the engine can't find them, or need DeepSpeed's optimizers.
_ZERO_PASSTHROUGH = (
    r"max_live_parameters|max_reuse_distance|module_granularity_threshold"
    r"|(param|model)_persistence_threshold|prefetch_bucket_size|use_all_reduce_for_fetch_params"
    r"|(allgather|reduce)_bucket_size|allgather_partitions|contiguous_gradients|leaf_module(\..*)?"
    r"|ignore_unused_parameters|log_trace_cache_warnings|memory_efficient_linear|overlap_comm"
    r"|reduce_scatter|sub_group_size|use_multi_rank_bucket_allreduce|zero_hpz_partition_size"
    r"|offload_(optimizer|param)(\.(buffer_count|buffer_size|fast_init|max_in_cpu|pin_memory))?"
)
PASSTHROUGH = re.compile(
    r"(aio|comms_logger|data_types|flops_profiler)(\..*)?|communication_data_type"
    r"|disable_allgather|dump_state|gradient_predivide_factor|memory_breakdown|prescale_gradients"
    rf"|wall_clock_breakdown|zero_optimization(\.({_ZERO_PASSTHROUGH}))?"
)
# These select a kernel or silence a check, which the trainer decides for itself.
IGNORED = (
    "bf16.auto_cast",
    "fp16.auto_cast",
    "optimizer.params.foreach",
    "optimizer.params.fused",
    "optimizer.legacy_fusion",
    "optimizer.params.torch_adam",
    "steps_per_print",
    "zero_allow_untested_optimizer",
    "zero_force_ds_cpu_optimizer",
    "zero_optimization.gather_16bit_weights_on_model_save",
    "zero_optimization.stage3_gather_fp16_weights_on_model_save",
    # Often copied from fp16's section, though bf16 has no loss scale.
    "bf16.consecutive_hysteresis",
    "bf16.hysteresis",
    "bf16.initial_scale_power",
    "bf16.loss_scale",
    "bf16.loss_scale_window",
    "bf16.min_loss_scale",
)
# These apply only to a user's script, or to features that `train` implements differently.
IGNORED_WITH_WARNING = (
    "activation_checkpointing",
    "bf16.check_grad_overflow",
    "bf16.immediate_grad_update",
    "checkpoint",
    "comet",
    "comms_config",  # this and monitor_config are copied from DeepSpeed's log. It ignores them.
    "compile.backend",
    "compile.disable",
    "csv_monitor",
    "fp16.consecutive_hysteresis",
    "monitor_config",
    "sparse_attention",
    "tensorboard",
    "timers",
    "wandb",
    "zero_optimization.cpu_offload_use_pin_memory",
    "zero_optimization.offload_optimizer.pipeline_read",
    "zero_optimization.offload_optimizer.pipeline_write",
    "zero_optimization.round_robin_gradients",
)
