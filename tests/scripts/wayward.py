"""Workloads that use their parameters in ways that are hard for an engine."""

import torch
from spirals import Spirals


class Wayward(torch.nn.Module):
    """Each micro-batch takes a path of its own, so neither two steps nor two ranks are alike."""

    def __init__(self, width, arms):
        super().__init__()
        self.first = torch.nn.Linear(2, width)
        self.blocks = torch.nn.ModuleList(torch.nn.Linear(width, width) for _ in range(7))
        self.blocks[1].requires_grad_(False)
        self.blocks[5].weight = self.blocks[2].weight
        self.attention = torch.nn.MultiheadAttention(width, 2)  # it never calls its child
        self.last = torch.nn.Linear(width, arms)

    def forward(self, points):
        rng = torch.Generator().manual_seed(int(points[0, 0].half().item() * 1000) % 1000)
        # Detached, it is still needed after the gradient of its chunk is complete.
        state = self.first(points) @ self.blocks[6].weight.detach()
        for number in torch.randperm(len(self.blocks), generator=rng).tolist():
            state = state + self.blocks[number](state).tanh()
        state = state + self.attention(*[state[None]] * 3)[0][0]
        three = torch.stack([self.blocks[number].bias for number in (0, 3, 6)])
        return self.last(state + three.sum(dim=0))


class WaywardSpirals(Spirals):
    def build_model(self):
        return Wayward(self.options["width"], self.options["arms"])


class Renormed(Spirals):
    def build_model(self):
        def clamp(layer, _):
            layer.weight.data.clamp_(-1, 1)

        model = super().build_model()
        model[0].register_forward_pre_hook(clamp)
        return model


class Nameless(Spirals):
    weights_by_name = True


class WrongGradient(Spirals):
    """Plants a fault in the chunked engine: it takes one weight's gradient twice."""

    def open(self):
        from deepspeed_trainer.engines.chunked.gradients import Gradients

        take = Gradients._accumulate

        def twice(gradients, slot, parameter):
            parameter.grad *= 2 if slot.name == "2.bias" else 1
            take(gradients, slot, parameter)

        Gradients._accumulate = twice
