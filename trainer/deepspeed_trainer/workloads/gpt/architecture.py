"""The model's config, and the FLOPs that follow from it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.initialization import no_init_weights

from deepspeed_trainer.workloads.data.sources import bad_data

PRETRAINED = "gpt.model.pretrained"


def llama(sizes: tuple[int, int, int], vocabulary: int, length: int, tokenizer: Any) -> Any:
    layers, hidden, heads = sizes
    return transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=hidden,
        # Three matrices of 8/3 the width hold as much as GPT's two of 4 times the width.
        intermediate_size=-(-8 * hidden // (3 * 64)) * 64,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        max_position_embeddings=length,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )


def pretrained(folder: Path) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # it raises many kinds
        problem = f"transformers can't read the config in {folder}: {str(error).splitlines()[0]}"
        raise bad_data(PRETRAINED, problem) from error
    # BERT and T5-like families have causal classes too, for weights other than these.
    is_causal = getattr(config, "is_decoder", None) is not False or any(
        name.endswith(("ForCausalLM", "LMHeadModel")) for name in config.architectures or ()
    )
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or not is_causal:
        raise bad_data(
            PRETRAINED, f"it is a {config.model_type}, which is no causal language model"
        )
    if getattr(config, "quantization_config", None):
        raise bad_data(PRETRAINED, "its weights are quantized. Name the model that they came from")
    return config


def build(config: Any) -> Any:
    """With no values in its weights."""
    with no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.tie_weights()
    return model


def text_parts(model: Any) -> list[torch.nn.Module]:
    """All of it, unless it also has a tower for images or sound."""
    if model.config.get_text_config() is model.config:
        return [model]
    return [model.get_decoder(), model.get_output_embeddings()]


def flops_by_length(model: Any) -> Callable[[int], float]:
    """PaLM's count: 6 for each weight in a matrix product, and attention with no discount for the
    causal mask. A frozen weight needs no gradient of its own, so it counts 4."""
    config = model.config.get_text_config()
    chosen = getattr(config, "num_experts_per_tok", 0)
    per_token = 0.0
    for module in (module for part in text_parts(model) for module in part.modules()):
        if not isinstance(module, torch.nn.Embedding):  # a tied head is another module
            for weight in (w for w in module.parameters(recurse=False) if w.ndim > 1):
                is_experts = chosen and weight.ndim == 3 and not isinstance(module, torch.nn.Conv1d)
                used = weight.numel() * (chosen / len(weight) if is_experts else 1)
                per_token += used * (6 if weight.requires_grad else 4)

    heads = getattr(config, "num_attention_heads", 0)
    width = heads and heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    full, sliding = kinds.count("full_attention"), kinds.count("sliding_attention")
    window = getattr(config, "sliding_window", None)

    def flops(length: int) -> float:
        attended = full * length + sliding * min(length, window or length)
        return float(length * (per_token + 12 * width * attended))

    return flops
