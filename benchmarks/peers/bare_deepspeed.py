"""A bare DeepSpeed loop, with fused AdamW and exactly the config that dsjob ran with."""

import deepspeed
import torch
import transformers

from benchmarks.peers import case

deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}  # avoids a JIT build
deepspeed.init_distributed("nccl" if case.ON_GPU else "gloo")
model = transformers.AutoModelForCausalLM.from_pretrained(case.MODEL).train()
engine, *_ = deepspeed.initialize(
    model=model, optimizer=case.adamw(model), config=case.SETTINGS["deepspeed"]
)
losses = []
for batch in case.batches(engine.device):
    loss = engine(**batch, use_cache=False).loss
    engine.backward(loss)
    engine.step()
    losses.append(loss.detach())
    case.end_step()
case.finish(torch.stack(losses).mean())
