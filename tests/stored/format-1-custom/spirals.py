"""A workload of your own, for custom.yaml: telling interleaved spirals apart."""

import math

import torch

from deepspeed_trainer.contracts import Batch, Samples, Work, Workload


class Points(Samples):
    def __init__(self, count, arms, seed):
        chance = torch.Generator().manual_seed(seed)
        self.arms = torch.arange(count) % arms
        radius = 0.1 + torch.rand(count, generator=chance)
        angle = 2 * math.pi * (self.arms / arms + radius / 2)
        self.points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)

    def __len__(self):
        return len(self.points)

    def batch(self, indices, epoch):
        chosen = list(indices)
        tensors = {"points": self.points[chosen], "arms": self.arms[chosen]}
        return Batch(tensors, Work(weight=len(chosen), samples=len(chosen)))


class Spirals(Workload):
    def training_samples(self):
        return Points(2000, self.options["arms"], self.context.seed)

    def validation_samples(self):
        return Points(301, self.options["arms"], self.context.seed + 1)

    def build_model(self):
        width = self.options["width"]
        return torch.nn.Sequential(
            torch.nn.Linear(2, width),
            torch.nn.GELU(),
            torch.nn.Linear(width, width),
            torch.nn.GELU(),
            torch.nn.Dropout(0.1),
            torch.nn.Linear(width, self.options["arms"]),
        )

    def summed_loss(self, model, tensors):
        return self.summed_measures(model, tensors)["loss"]

    def summed_measures(self, model, tensors):
        logits, arms = model(tensors["points"]).float(), tensors["arms"]
        return {
            "loss": torch.nn.functional.cross_entropy(logits, arms, reduction="sum"),
            "accuracy": (logits.argmax(dim=1) == arms).sum(),
        }
