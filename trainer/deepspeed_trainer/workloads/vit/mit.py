"""The Mix Transformer, which is transformers' SegFormer with a head for classes."""

from typing import Any

import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode
from transformers.initialization import no_init_weights

from deepspeed_trainer.config.vit import Vit

# Blocks in each stage, from Xie et al. (2021).
_DEPTHS = {
    "b0": (2, 2, 2, 2),
    "b1": (2, 2, 2, 2),
    "b2": (3, 4, 6, 3),
    "b3": (3, 4, 18, 3),
    "b4": (3, 8, 27, 3),
    "b5": (3, 6, 40, 3),
}


def build(options: Vit, classes: list[str]) -> Any:
    assert options.model.mit
    config = transformers.SegformerConfig(
        num_channels=options.data.channel_count,
        depths=list(_DEPTHS[options.model.mit]),
        hidden_sizes=[32, 64, 160, 256] if options.model.mit == "b0" else [64, 128, 320, 512],
        hidden_dropout_prob=options.model.dropout,
        id2label=dict(enumerate(classes)),
    )
    with no_init_weights():
        return transformers.SegformerForImageClassification(config)


def training_flops(options: Vit, classes: list[str], recomputes: bool) -> tuple[float, float]:
    """A sample's, of the model and of the hardware, by a pass with no values."""

    def counted() -> float:
        pixels = torch.empty(1, options.data.channel_count, *options.data.size, device="meta")
        with FlopCounterMode(display=False, custom_mapping=_CONVOLUTIONS) as counter:
            model(pixels).logits.sum().backward()
        return float(counter.get_total_flops())

    model = build(options, classes).to("meta")
    plain = counted()
    if not recomputes:
        return plain, plain
    model.activation_checkpointing_enable({"use_reentrant": False})
    return plain, counted()


def _convolution_backward(gradient: Any, _: Any, weight: Any, *others: Any, **__: Any) -> int:
    """Each gradient costs what the forward pass did. PyTorch's own count of the weight's leaves out
    the groups, and so takes a depthwise convolution for a full one."""
    return int(2 * gradient.numel() * weight[1:].numel() * sum(others[-1][:2]))


_CONVOLUTIONS = {torch.ops.aten.convolution_backward: _convolution_backward}
