"""A language model under FSDP2."""

import torch
import torch.distributed as dist
from common import RATE, ROWS, STEPS, language_model, save_losses, token_rows
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
model = language_model().train()
for part in (*model.model.layers, model):
    fully_shard(part, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), RATE)
losses = []
for tokens in torch.utils.data.DataLoader(token_rows(2 * ROWS * STEPS)[dist.get_rank() :: 2], ROWS):
    optimizer.zero_grad()
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
save_losses(losses)
dist.destroy_process_group()
