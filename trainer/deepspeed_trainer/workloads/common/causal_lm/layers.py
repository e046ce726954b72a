"""Split a decoder into layers for pipeline parallelism. Only hidden states pass between them."""

from typing import Any

import torch

from deepspeed_trainer.contracts import Layer, Tensors
from deepspeed_trainer.data.sources import bad_spec
from deepspeed_trainer.weights import value_count
from deepspeed_trainer.workloads.common.causal_lm import head, packing

# Families made of only an embedding, blocks with rotary positions, a norm and a head.
FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def unsupported_reason(config: Any, length: int) -> str | None:
    """Return why the model can't be split into layers, or None."""
    if config.model_type not in FAMILIES:
        names = ", ".join(FAMILIES)
        return f"the language model is a {config.model_type}, and must be one of {names}"
    if (window := getattr(config, "sliding_window", None) or length) < length:
        return f"sequenceLength must be at most the model's sliding window, {window} tokens"
    return None


def check_supported(field: str, config: Any, length: int) -> None:
    """Raise InvalidSpec unless the model can be split into layers."""
    if problem := unsupported_reason(config, length):
        raise bad_spec(field, problem)


def embedding_layer(model: Any) -> Layer:
    embedding = model.get_input_embeddings()
    return Layer([embedding], lambda _, tensors: embedding(tensors["inputs"]), 0)


def decoder_layers(model: Any, length: int, target_fraction: float = 1) -> list[Layer]:
    """Return a layer for each block, and a last one for the norm, the head and the loss.

    `target_fraction` is the fraction of tokens that have logits, for the head's cost.
    """
    decoder, output = model.get_decoder(), model.get_output_embeddings()

    def cost(module: torch.nn.Module) -> int:
        weights = module.parameters()
        return length * sum(value_count(p) * (6 if p.requires_grad else 4) for p in weights)

    def block_layer(block: torch.nn.Module) -> Layer:
        def forward(hidden: Any, tensors: Tensors) -> Any:
            positions = torch.arange(hidden.shape[1], device=hidden.device)[None]
            rotary = decoder.rotary_emb(hidden, tensors.get("positions", positions))
            # With no mask, fused attention is causal.
            return block(hidden, position_embeddings=rotary, **packing.model_kwargs(tensors))

        attention = 12 * model.config.hidden_size * length**2
        return Layer([block, decoder.rotary_emb], forward, cost(block) + attention)

    def loss(hidden: Any, tensors: Tensors) -> torch.Tensor:
        chosen = tensors.get("chosen")
        return head.summed_loss(output, decoder.norm(hidden), tensors["targets"], chosen)

    return [
        *map(block_layer, decoder.layers),
        Layer([decoder.norm, output], loss, cost(output) * target_fraction),
    ]
