"""Configs of causal language models, and building a model from one."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.initialization import no_init_weights

from deepspeed_trainer.data.sources import bad_data
from deepspeed_trainer.workloads.common.pretrained import read_config


def llama_config(sizes: tuple[int, int, int], vocab_size: int, length: int, tokenizer: Any) -> Any:
    """Return a Llama config for `sizes`: the layers, the hidden size and the heads."""
    layers, hidden, heads = sizes
    return transformers.LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=hidden,
        # Three matrices of 8/3 the width hold as much as GPT's two of 4 times the width.
        intermediate_size=-(-8 * hidden // (3 * 64)) * 64,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        max_position_embeddings=length,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )


def pretrained_config(field: str, folder: Path, may_be_nf4: bool = False) -> Any:
    """Read the config in `folder`, which must be a causal language model's."""
    config = read_config(field, folder, may_be_nf4)
    # BERT and T5-like families have causal classes too, for weights other than these.
    is_causal = getattr(config, "is_decoder", None) is not False or any(
        name.endswith(("ForCausalLM", "LMHeadModel")) for name in config.architectures or ()
    )
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or not is_causal:
        raise bad_data(field, f"it is a {config.model_type}, which is not a causal language model")
    return config


def build(config: Any) -> Any:
    """Build the model in fp32, with uninitialized weights."""
    with no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.tie_weights()
    return model
