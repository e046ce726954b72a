"""A loop with a bare Accelerator."""

import torch
from accelerate import Accelerator
from common import RATE, ROWS, STEPS, language_model, save_losses, token_rows

accelerator = Accelerator()
print(f"{accelerator.num_processes} processes, {accelerator.distributed_type.value}")
model = language_model().train()
model, optimizer, loader = accelerator.prepare(
    model,
    torch.optim.AdamW(model.parameters(), RATE),
    torch.utils.data.DataLoader(token_rows(2 * ROWS * STEPS), ROWS),
)
losses = []
for tokens in loader:
    loss = model(input_ids=tokens, labels=tokens).loss
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
save_losses(losses)
accelerator.end_training()
