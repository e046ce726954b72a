"""Trains in the ways that users' scripts do, and saves the hook's records for each."""

import dataclasses
import hashlib
import json
import os
import sys
import time
from pathlib import Path

import deepspeed
import torch
import transformers
from torch import nn

from dsjob_runtime.rank import records
from dsjob_runtime.rank.outbox import outbox

OUTPUT, RANK = Path(os.environ["DSJOB_OUTPUT_DIR"]), int(os.environ["RANK"])
STEPS, ROWS, PAUSE = 4, 3, 0.05
ON_GPU = torch.cuda.is_available()
deepspeed.get_accelerator().is_fp16_supported = lambda: True  # if slowly, on some CPUs
deepspeed.init_distributed("nccl" if ON_GPU else "gloo", auto_mpi_discovery=False)


def layers():
    return [nn.Linear(16, 64), nn.Dropout(0.2), nn.Linear(64, 32), nn.Linear(32, 16)]


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=99, num_hidden_layers=2, **sizes)
    )


def engine_of(model, stage, **more):
    config = {
        "train_micro_batch_size_per_gpu": ROWS,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1e5},
    }
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config | more)[0]


def slow_batches(count):
    def collate(rows):
        time.sleep(PAUSE)  # the test asserts only a lower bound
        return torch.stack(rows)

    return torch.utils.data.DataLoader(
        list(torch.randn(count * ROWS, 16)), ROWS, collate_fn=collate
    )


def plain(stage=2, saves=True, **more):
    engine, losses = engine_of(nn.Sequential(*layers()), stage, **more), []
    for number, x in enumerate(slow_batches(2 * STEPS)):
        x = x.to(engine.device, torch.half if "fp16" in more else torch.float)
        losses.append((engine(x) - x).square().mean())
        engine.backward(losses[-1])
        engine.step()
        if number == 3 and saves:
            engine.eval()
            with torch.no_grad():
                engine(x)
            engine.train()
            engine.save_checkpoint(OUTPUT / "saved")
    return [loss.item() for loss in losses]


def pipeline():
    module = deepspeed.PipelineModule(layers(), num_stages=2, loss_fn=nn.MSELoss())
    engine, batches = engine_of(module, 0), ((x, x) for x in slow_batches(2 * STEPS))
    return [engine.train_batch(batches).item() for _ in range(STEPS)]


def padded_text():
    engine, losses = engine_of(llama(), 1), []
    mask = (torch.arange(8) < torch.tensor([[8], [5], [2]])).to(engine.device)
    for tokens in torch.randint(99, (2 * STEPS, ROWS, 8)).to(engine.device):
        losses.append(engine(input_ids=tokens, attention_mask=mask, labels=tokens).loss)
        engine.backward(losses[-1])
        engine.step()
    return [loss.item() for loss in losses]


def trainer():
    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 1e5},
    }
    settings = transformers.TrainingArguments(
        OUTPUT / "trainer",
        per_device_train_batch_size=ROWS,
        gradient_accumulation_steps=2,
        max_steps=STEPS,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        use_cpu=not ON_GPU,
        disable_tqdm=True,
        deepspeed=config,
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(99, (48, 8))]
    trainer = transformers.Trainer(llama(), settings, train_dataset=rows, eval_dataset=rows[:6])
    trainer.train()
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


def faulty_hook():
    if watcher := sys.modules.get("dsjob_runtime.hook.watcher"):
        watcher.memory_bytes = lambda device: 1 / 0
    return plain()


CASES = {
    "plain": plain,
    "zero-3": lambda: plain(3, saves=False),
    "fp16": lambda: plain(saves=False, fp16={"enabled": True, "initial_scale_power": 4}),
    "pipeline": pipeline,
    "padded text": padded_text,
    "trainer": trainer,
    "faulty hook": faulty_hook,
}
seen, sent = {"version": deepspeed.__version__}, []
outbox.put = outbox.heart._send = sent.append
for name, case in CASES.items():
    sent.clear()
    deepspeed.utils.groups.mpu = None  # a pipeline leaves its own behind
    torch.manual_seed(RANK)
    losses = case()
    if ON_GPU and (loops := sys.modules.get("dsjob_runtime.hook.loops")):
        loops.loop.watcher._flush_at_exit()  # as at the script's end
    seen[name] = {
        "result": {
            "losses": losses,
            "random": hashlib.md5(torch.get_rng_state().numpy()).hexdigest(),
        },
        "steps": [dataclasses.asdict(r) for r in sent if isinstance(r, records.Step)],
        "beats": [r.phase for r in sent if isinstance(r, records.Beat)],
        "others": [
            repr(r)
            for r in sent
            if not isinstance(r, records.Step | records.Beat | records.Settings)
        ],
    }
(OUTPUT / f"rank-{RANK}.json").write_text(json.dumps(seen))
