"""The transformers Trainer: with DeepSpeed if the case has a ZeRO stage, or else with DDP."""

import torch
import transformers

from benchmarks.peers import case

# The configs from the transformers documentation, without offload.
ZERO = {
    2: {"allgather_bucket_size": 5e8, "reduce_bucket_size": 5e8},
    3: {
        "reduce_bucket_size": "auto",
        "stage3_prefetch_bucket_size": "auto",
        "stage3_param_persistence_threshold": "auto",
    },
}


def deepspeed_config(stage):
    import deepspeed

    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}  # avoids a JIT build
    return {
        "zero_optimization": {"stage": stage, "overlap_comm": True, **ZERO[stage]},
        "bf16": {"enabled": "auto"},
        "gradient_clipping": "auto",
        "gradient_accumulation_steps": "auto",
        "train_micro_batch_size_per_gpu": "auto",
    }


class Clock(transformers.TrainerCallback):
    def on_step_end(self, *_, **__):
        case.end_step()


stage = case.SETTINGS["zero"]
arguments = transformers.TrainingArguments(
    case.FOLDER / "trainer",
    per_device_train_batch_size=case.ROWS,
    num_train_epochs=1,
    train_sampling_strategy="sequential",
    learning_rate=case.SETTINGS["lr"],
    lr_scheduler_type="constant",
    optim="adamw_torch_fused",
    bf16=case.ON_GPU,
    use_cpu=not case.ON_GPU,
    deepspeed=stage and deepspeed_config(stage),
    ddp_find_unused_parameters=False,
    remove_unused_columns=False,
    save_strategy="no",
    disable_tqdm=True,
    report_to="none",
)
(architecture,) = transformers.AutoConfig.from_pretrained(case.MODEL).architectures
model = getattr(transformers, architecture).from_pretrained(case.MODEL)
trainer = transformers.Trainer(model, arguments, case.padded, case.SAMPLES, callbacks=[Clock()])
# BERT accepts **kwargs, so the Trainer would assume that it normalizes its loss across ranks.
trainer.model_accepts_loss_kwargs = "CausalLM" in architecture
case.finish(torch.tensor(trainer.train().training_loss, device=arguments.device))
