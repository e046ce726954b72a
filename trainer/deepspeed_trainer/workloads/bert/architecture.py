"""The encoder, as a model of transformers.

Post-LN is its BERT, and pre-LN its RoBERTa-PreLayerNorm. It has none with RMSNorm, so importing
this module registers one.
"""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.initialization import no_init_weights

from deepspeed_trainer.config.bert import BertModel
from deepspeed_trainer.data.sources import bad_data
from deepspeed_trainer.workloads.common.pretrained import read_config

PRETRAINED = "bert.model.pretrained"


class RmsBertConfig(transformers.RobertaPreLayerNormConfig):  # type: ignore[misc]
    model_type = "dsjob-rms-bert"  # so that plain transformers can't take it for a LayerNorm


def _with_rms_norms(base: Any) -> Any:
    def build(self: Any, config: Any) -> None:
        base.__init__(self, config)
        for name, module in list(self.named_modules()):
            if isinstance(module, torch.nn.LayerNorm):
                self.set_submodule(name, torch.nn.RMSNorm(config.hidden_size, module.eps))

    name = base.__name__.replace("RobertaPreLayerNorm", "RmsBert")
    members = {"__init__": build, "__module__": __name__, "config_class": RmsBertConfig}
    return type(name, (base,), members)


transformers.AutoConfig.register(RmsBertConfig.model_type, RmsBertConfig)
transformers.AutoModelForMaskedLM.register(
    RmsBertConfig, _with_rms_norms(transformers.RobertaPreLayerNormForMaskedLM)
)
transformers.AutoModelForSequenceClassification.register(
    RmsBertConfig, _with_rms_norms(transformers.RobertaPreLayerNormForSequenceClassification)
)


def sized(settings: BertModel, vocabulary: int, padding: int) -> Any:
    assert settings.sizes
    layers, hidden, heads = settings.sizes
    kinds = {"post": transformers.BertConfig, "pre": transformers.RobertaPreLayerNormConfig}
    return kinds.get(settings.norm, RmsBertConfig)(
        vocab_size=-(-vocabulary // 8) * 8,  # for tensor cores
        hidden_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        intermediate_size=settings.feed_forward or 4 * hidden,
        hidden_dropout_prob=settings.dropout,
        attention_probs_dropout_prob=settings.dropout,
        # RoBERTa's positions begin after its padding token's number.
        max_position_embeddings=settings.max_positions + (padding + 1) * (settings.norm != "post"),
        pad_token_id=padding,
        bos_token_id=None,
        eos_token_id=None,
    )


def pretrained(folder: Path) -> Any:
    config = read_config(PRETRAINED, folder)
    if type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING or config.is_encoder_decoder:
        raise bad_data(PRETRAINED, f"it is a {config.model_type}, which is no encoder like BERT")
    return config


def auto_class(classifies: bool) -> Any:
    if classifies:
        return transformers.AutoModelForSequenceClassification
    return transformers.AutoModelForMaskedLM


def build(config: Any, classifies: bool) -> Any:
    """With no values in its weights."""
    with no_init_weights():
        model = auto_class(classifies).from_config(config, dtype=torch.float32)
    model.tie_weights()
    _predict_only_where_asked(model)
    return model


def longest_sample(model: Any) -> int:
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    skipped = getattr(table, "padding_idx", None)
    return int(model.config.max_position_embeddings) - (0 if skipped is None else skipped + 1)


def _predict_only_where_asked(model: Any) -> None:
    """Given `chosen`, places in the flattened batch, the head sees only those. It has a matrix as
    large as the vocabulary, and only 15% of its rows have a target."""
    asked: list[torch.Tensor | None] = [None]

    def take(_: Any, arguments: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        asked[0] = named.get("chosen")
        return arguments, {name: value for name, value in named.items() if name != "chosen"}

    def choose(_: Any, __: Any, output: Any) -> None:
        if asked[0] is not None:
            output.last_hidden_state = output.last_hidden_state.flatten(0, 1)[None, asked[0]]

    model.register_forward_pre_hook(take, with_kwargs=True)
    model.base_model.register_forward_hook(choose)
