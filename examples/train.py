"""An ordinary DeepSpeed script, with no dsjob code in it. It learns to add eight numbers."""

import argparse

import deepspeed
import torch

parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
parser.add_argument("--local_rank", type=int)  # passed by the deepspeed launcher
arguments = parser.parse_args()
model = torch.nn.Linear(8, 1)
engine, optimizer, _, _ = deepspeed.initialize(
    args=arguments, model=model, model_parameters=model.parameters()
)
for _ in range(200):
    numbers = torch.randn(engine.train_micro_batch_size_per_gpu(), 8, device=engine.device)
    loss = torch.nn.functional.mse_loss(engine(numbers), numbers.sum(1, keepdim=True))
    engine.backward(loss)
    engine.step()
print(f"final loss {loss.item():.6f} with {type(engine.basic_optimizer).__name__}")
