"""A custom workload whose metrics depend only on its samples."""

import torch

from deepspeed_trainer.contracts import Workload
from examples.spirals import Points


class Reporting(Workload):
    def training_samples(self):
        return Points(13, arms=3, seed=0)

    def validation_samples(self):
        return Points(7, arms=3, seed=1)

    def build_model(self):
        return torch.nn.Linear(2, 3)

    def summed_loss(self, model, tensors):
        logits, arms = model(tensors["points"]).float(), tensors["arms"]
        return {
            "loss": torch.nn.functional.cross_entropy(logits, arms, reduction="sum"),
            "share": torch.nn.functional.one_hot(arms, 3).sum(dim=0),
            "arm": arms.sum(),
        }

    def final_measures(self, means):
        return means | {"ratio": means["share/0"] / means["share/1"], "undefined": float("nan")}
