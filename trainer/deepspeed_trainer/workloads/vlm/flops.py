"""What a batch costs: its images, its tokens, and the logits of its answers."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from deepspeed_trainer.contracts import Work
from deepspeed_trainer.workloads.gpt import flops as language


@dataclass(frozen=True)
class Flops:
    text: language.Flops  # as if every token had logits
    per_image: float
    per_image_run: float  # with recomputation

    def work(self, lengths: list[int], targets: int, images: int) -> Work:
        model = sum(map(self.text.model, lengths)) - (sum(lengths) - targets) * self.text.per_logits
        padded = len(lengths) * max(lengths)
        run = (
            len(lengths) * self.text.of_hardware(max(lengths))
            - (padded - targets) * self.text.per_logits
        )
        run += max(images, 1) * self.per_image_run
        return Work(targets, len(lengths), sum(lengths), model + images * self.per_image, run)


def count_flops(model: Any, image_size: int, recomputes: bool) -> Flops:
    """`model` is on the meta device, and is spent afterwards."""

    def counted() -> tuple[float, bool]:
        with FlopCounterMode(display=False) as counter:
            tokens = model.see(torch.empty(1, 3, image_size, image_size, device="meta"))
            if tokens.requires_grad:
                tokens.sum().backward()
        return counter.get_total_flops(), tokens.requires_grad

    per_image, learns = counted()
    per_image_run = per_image
    if recomputes and any(p.requires_grad for p in model.vision.parameters()):
        model.vision.activation_checkpointing_enable({"use_reentrant": False})
        per_image_run, _ = counted()
    text = language.count_flops(model.language, recomputes, learning=learns)
    return Flops(text, per_image, per_image_run)
