"""A convolutional network under DDP, with gradient accumulation, loss scaling and validation."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
torch.manual_seed(0)
images, labels = torch.randn(48, 3, 8, 8), torch.randint(4, (48,))
data = TensorDataset(images, labels)
layers = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Dropout(0.1), nn.Flatten(), nn.Linear(576, 4)
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
scaler = torch.amp.GradScaler("cpu", init_scale=64)
losses = [0.0]
for number, (x, y) in enumerate(DataLoader(data, 2, sampler=DistributedSampler(data)), 1):
    loss = nn.CrossEntropyLoss()(model(x), y) / 2
    scaler.scale(loss).backward()
    losses[-1] += loss.item()
    if number % 2 == 0:
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        losses.append(0.0)
    if number == 8:
        with torch.no_grad():
            model.module.eval()(images[:1])
        model.train()
Path(sys.argv[2], f"losses-{dist.get_rank()}.json").write_text(json.dumps(losses[:-1]))
dist.destroy_process_group()
