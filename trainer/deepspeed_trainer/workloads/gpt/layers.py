"""A decoder as layers, for a pipeline. Only hidden states pass between them."""

from typing import Any

import torch

from deepspeed_trainer.contracts import Layer, Tensors
from deepspeed_trainer.workloads.data.sources import bad_spec
from deepspeed_trainer.workloads.gpt.samples import NO_TARGET

# Those that are an embedding, blocks with rotary positions, a norm and a head, and nothing else.
FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def check_family(field: str, config: Any, length: int) -> None:
    if config.model_type not in FAMILIES:
        problem = f"the language model is a {config.model_type}, and must be one of"
        raise bad_spec(field, f"{problem} {', '.join(FAMILIES)}")
    if (window := getattr(config, "sliding_window", None) or length) < length:
        raise bad_spec(
            field, f"the model attends to {window} tokens, so sequenceLength may be no more"
        )


def embedding_layer(model: Any) -> Layer:
    embedding = model.get_input_embeddings()
    return Layer([embedding], lambda _, tensors: embedding(tensors["inputs"]), 0)


def later_layers(model: Any, length: int, target_share: float = 1) -> list[Layer]:
    """The blocks, and then the loss."""
    decoder, head = model.get_decoder(), model.get_output_embeddings()

    def cost(module: torch.nn.Module) -> int:
        return length * sum(p.numel() * (6 if p.requires_grad else 4) for p in module.parameters())

    def block_layer(block: torch.nn.Module) -> Layer:
        def forward(hidden: Any, _: Tensors) -> Any:
            places = torch.arange(hidden.shape[1], device=hidden.device)[None]
            # With no mask, fused attention is causal.
            return block(hidden, position_embeddings=decoder.rotary_emb(hidden, places))

        attention = 12 * model.config.hidden_size * length**2
        return Layer([block, decoder.rotary_emb], forward, cost(block) + attention)

    def loss(hidden: Any, tensors: Tensors) -> torch.Tensor:
        rows = decoder.norm(hidden).flatten(0, 1)
        return token_loss(head(rows[tensors["chosen"]] if "chosen" in tensors else rows), tensors)

    return [
        *map(block_layer, decoder.layers),
        Layer([decoder.norm, head], loss, cost(head) * target_share),
    ]


def token_loss(logits: torch.Tensor, tensors: Tensors) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(
        logits.flatten(0, -2).float(),
        tensors["targets"].flatten(),
        ignore_index=NO_TARGET,
        reduction="sum",
    )
