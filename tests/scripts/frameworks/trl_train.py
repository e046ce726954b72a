"""TRL's trainers. Its further arguments are sft, dpo or grpo, and settings as JSON."""

import json
import sys

import datasets
import transformers
import trl
from common import LENGTH, MODEL, OUTPUT, RATE, ROWS, STEPS, language_model, save_losses, token_rows

method, settings = sys.argv[3], json.loads(sys.argv[4])
settings = {
    "output_dir": str(OUTPUT),
    "max_steps": STEPS,
    "per_device_train_batch_size": ROWS,
    "learning_rate": RATE,
    "logging_steps": 1,
    "save_strategy": "no",
    "activation_checkpointing": False,
    "bf16": False,
    "disable_tqdm": True,
} | settings
texts = ["".join(chr(97 + token % 26) for token in row.tolist()) for row in token_rows(64)]
prompts, half = [text[:8] for text in texts], LENGTH // 2
shared = {"processing_class": transformers.AutoTokenizer.from_pretrained(MODEL)}
if method == "sft":
    rows, config = {"text": texts}, trl.SFTConfig(**settings)
    kind = trl.SFTTrainer
elif method == "dpo":
    rows = {"prompt": prompts, "chosen": [t[:half] for t in texts]}
    rows["rejected"] = [text[half:] for text in texts]
    kind, config = trl.DPOTrainer, trl.DPOConfig(**settings)
    shared["ref_model"] = language_model()
else:
    lengths = {"max_completion_length": half, "generation_kwargs": {"min_new_tokens": half}}
    rows, config = {"prompt": prompts}, trl.GRPOConfig(num_generations=2, **lengths, **settings)
    kind = trl.GRPOTrainer
    shared["reward_funcs"] = lambda completions, **_: [sum(map(ord, c)) % 7 for c in completions]

data = datasets.Dataset.from_dict(rows)
trainer = kind(language_model(), args=config, train_dataset=data, **shared)
trainer.train()
save_losses([line["loss"] for line in trainer.state.log_history if "loss" in line])
