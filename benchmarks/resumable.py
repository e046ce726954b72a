"""An ordinary DeepSpeed script that resumes from its checkpoints, and logs when each step ends."""

import os
import sys
import time
from pathlib import Path

import deepspeed
import torch

folder = Path(sys.argv[1])
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # avoids a JIT build on each start
deepspeed.init_distributed(
    "nccl" if torch.cuda.is_available() else "gloo", auto_mpi_discovery=False
)
model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4)))
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(model.parameters()),
    config={
        "train_micro_batch_size_per_gpu": 64,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 2e6},
    },
)
engine.load_checkpoint(folder)
while True:
    engine.backward(engine(torch.randn(64, 512, device=engine.device)).square().mean())
    engine.step()
    with (folder / f"rank-{engine.global_rank}").open("a") as log:
        print(os.getpid(), time.time(), file=log)
    if engine.global_steps % 50 == 0:
        engine.save_checkpoint(folder)
