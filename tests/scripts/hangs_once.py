"""An ordinary DeepSpeed script that resumes. In its first attempt rank 1 gets stuck at step 8."""

import os
import sys
import time
from pathlib import Path

import deepspeed
import torch

output = Path(os.environ["DSJOB_OUTPUT_DIR"])
deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
model = torch.nn.Linear(8, 1)
config = {"train_micro_batch_size_per_gpu": 4}
engine, *_ = deepspeed.initialize(
    model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), config=config
)
engine.load_checkpoint(output)
print("given", sys.argv[1:], "of", torch.distributed.get_world_size())
while engine.global_steps < 20:
    if (os.environ["DSJOB_ATTEMPT"], engine.global_rank, engine.global_steps) == ("1", 1, 8):
        time.sleep(1000)
    engine.backward(engine(torch.randn(4, 8)).square().mean())
    engine.step()
    if engine.global_steps == 5:
        engine.save_checkpoint(output)
