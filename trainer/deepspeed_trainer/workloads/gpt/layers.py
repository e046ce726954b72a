"""A decoder as layers, for a pipeline. Only hidden states pass between them."""

from typing import Any

import torch

from deepspeed_trainer.contracts import Layer, Tensors
from deepspeed_trainer.data.sources import bad_spec
from deepspeed_trainer.workloads.common.losses import summed_cross_entropy
from deepspeed_trainer.workloads.gpt import packing

# Those that are an embedding, blocks with rotary positions, a norm and a head, and nothing else.
FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def why_not_plain(config: Any, length: int) -> str | None:
    """Only a plain decoder can be cut into layers, or take packed samples."""
    if config.model_type not in FAMILIES:
        names = ", ".join(FAMILIES)
        return f"the language model is a {config.model_type}, and must be one of {names}"
    if (window := getattr(config, "sliding_window", None) or length) < length:
        return f"the model attends to {window} tokens, so sequenceLength may be no more"
    return None


def check_family(field: str, config: Any, length: int) -> None:
    if problem := why_not_plain(config, length):
        raise bad_spec(field, problem)


def embedding_layer(model: Any) -> Layer:
    embedding = model.get_input_embeddings()
    return Layer([embedding], lambda _, tensors: embedding(tensors["inputs"]), 0)


def later_layers(model: Any, length: int, target_share: float = 1) -> list[Layer]:
    """The blocks, and then the loss."""
    decoder, head = model.get_decoder(), model.get_output_embeddings()

    def cost(module: torch.nn.Module) -> int:
        return length * sum(p.numel() * (6 if p.requires_grad else 4) for p in module.parameters())

    def block_layer(block: torch.nn.Module) -> Layer:
        def forward(hidden: Any, tensors: Tensors) -> Any:
            in_order = torch.arange(hidden.shape[1], device=hidden.device)[None]
            turns = decoder.rotary_emb(hidden, tensors.get("positions", in_order))
            # With no mask, fused attention is causal.
            return block(hidden, position_embeddings=turns, **packing.arguments(tensors))

        attention = 12 * model.config.hidden_size * length**2
        return Layer([block, decoder.rotary_emb], forward, cost(block) + attention)

    def loss(hidden: Any, tensors: Tensors) -> torch.Tensor:
        rows = decoder.norm(hidden).flatten(0, 1)
        logits = head(rows[tensors["chosen"]] if "chosen" in tensors else rows)
        return summed_cross_entropy(logits, tensors["targets"])

    return [
        *map(block_layer, decoder.layers),
        Layer([decoder.norm, head], loss, cost(head) * target_share),
    ]
