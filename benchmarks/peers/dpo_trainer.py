"""TRL's DPOTrainer, in one process, with the settings in case.json."""

import datasets
import peft
import torch
import transformers
import trl

from benchmarks.peers import case


class TimedTrainer(trl.DPOTrainer):
    def _precompute_ref_logps(self, *args, **kwargs):
        """Mark both ends of the reference pass, which the constructor runs."""
        case.end_step()
        dataset = super()._precompute_ref_logps(*args, **kwargs)
        case.end_step()
        return dataset


class Clock(transformers.TrainerCallback):
    def on_train_begin(self, *_, **__):
        case.end_step()

    def on_step_end(self, *_, **__):
        case.end_step()


rows = case.SETTINGS["micro"]
options = trl.DPOConfig(
    output_dir=case.FOLDER / "trainer",
    per_device_train_batch_size=rows,
    gradient_accumulation_steps=case.ROWS // rows,
    num_train_epochs=case.SETTINGS["epochs"],
    train_sampling_strategy="sequential",
    precompute_ref_log_probs=True,  # over two epochs, this halves the reference's work
    learning_rate=case.SETTINGS["lr"],
    lr_scheduler_type="constant",
    optim="adamw_torch_fused",
    activation_checkpointing=False,
    max_length=None,
    bf16=case.ON_GPU,
    use_cpu=not case.ON_GPU,
    save_strategy="no",
    disable_tqdm=True,
    report_to="none",
)
name = case.SETTINGS["model"]
trainer = TimedTrainer(
    transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
    args=options,
    train_dataset=datasets.Dataset.from_list(case.SAMPLES),
    processing_class=transformers.AutoTokenizer.from_pretrained(name),
    peft_config=peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
    callbacks=[Clock()],
)
case.finish(torch.tensor(trainer.train().training_loss))
