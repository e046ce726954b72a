"""A transformers Trainer script that saves when its job is evicted, and resumes from there.

Only the calls to `job.should_stop` and one variable are specific to dsjob. Metrics, progress and
hang detection need no changes to the script.
"""

import argparse
import os
from pathlib import Path

import torch
import transformers

from dsjob_runtime import job


class SaveAndStop(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if job.should_stop():
            control.should_save = control.should_training_stop = True


def last_checkpoint(output):
    """Return the newest complete checkpoint. The Trainer writes trainer_state.json last."""
    complete = [state.parent for state in output.glob("checkpoint-*/trainer_state.json")]
    return max(complete, key=lambda folder: int(folder.name.split("-")[1]), default=None)


parser = argparse.ArgumentParser()
parser.add_argument("--text", type=Path, required=True)
parser.add_argument("--output", type=Path, required=True)
parser.add_argument("--deepspeed", required=True)
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--local_rank")  # passed by the deepspeed launcher
args = parser.parse_args()

transformers.set_seed(0)
training_args = transformers.TrainingArguments(
    args.output,
    deepspeed=args.deepspeed,
    use_cpu=not torch.cuda.is_available(),
    max_steps=args.steps,
    learning_rate=0.003,
    logging_steps=10,
    save_steps=100,
    save_total_limit=2,
    # With a URL as output, each worker has its own folder, and removes its own old checkpoints.
    save_on_each_node=os.environ.get("DSJOB_OUTPUT_SHARED") == "0",
    disable_tqdm=True,
)
sizes = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 4}
model = transformers.LlamaForCausalLM(
    transformers.LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes)
)
windows = torch.tensor(list(args.text.read_bytes())).unfold(0, 64, 64)
rows = [{"input_ids": window, "labels": window} for window in windows]

trainer = transformers.Trainer(model, training_args, train_dataset=rows, callbacks=[SaveAndStop()])
resumed = last_checkpoint(args.output)
trainer.train(resume_from_checkpoint=resumed and str(resumed))
if not job.should_stop():
    trainer.save_model(args.output / "model")
