"""A bare loop of PyTorch's DistributedDataParallel, with fused AdamW."""

import os

import torch
import transformers

from benchmarks.peers import case

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if case.ON_GPU else "cpu")
if case.ON_GPU:
    torch.cuda.set_device(device)
torch.distributed.init_process_group("nccl" if case.ON_GPU else "gloo")
model = transformers.AutoModelForCausalLM.from_pretrained(case.MODEL).train().to(device)
optimizer = case.adamw(model)
model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
losses = []
for batch in case.batches(device):
    with torch.autocast(device.type, torch.bfloat16, enabled=case.ON_GPU):
        loss = model(**batch, use_cache=False).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.detach())
    case.end_step()
case.finish(torch.stack(losses).mean())
