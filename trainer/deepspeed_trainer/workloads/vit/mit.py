"""The Mix Transformer (MiT): transformers' SegFormer encoder with a classification head."""

from typing import Any

import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode
from transformers.initialization import no_init_weights

from deepspeed_trainer import compat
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
    """Build the model with uninitialized weights."""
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
    """Return a sample's model FLOPs and hardware FLOPs, counted on the meta device."""

    def count() -> float:
        pixels = torch.empty(1, options.data.channel_count, *options.data.size, device="meta")
        with FlopCounterMode(display=False, custom_mapping=CONVOLUTIONS) as counter:
            model(pixels).logits.sum().backward()
        return float(counter.get_total_flops())

    model = build(options, classes).to("meta")
    plain = count()
    if not recomputes:
        return plain, plain
    compat.activation_checkpointing_enable(model, {"use_reentrant": False})
    return plain, count()


def _convolution_backward(gradient: Any, _: Any, weight: Any, *others: Any, **__: Any) -> int:
    """Count a convolution's backward FLOPs. Each gradient costs as much as the forward pass.

    PyTorch's count for the weight gradient ignores groups, so it treats a depthwise convolution as
    a full one.
    """
    output_mask = others[-1]  # whether the input, the weight and the bias need a gradient
    return int(2 * gradient.numel() * weight[1:].numel() * sum(output_mask[:2]))


CONVOLUTIONS = {torch.ops.aten.convolution_backward: _convolution_backward}
