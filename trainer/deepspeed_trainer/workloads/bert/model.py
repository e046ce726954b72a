"""The model of `bert`: its tokenizer, initial weights and export."""

import copy
import json
import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from deepspeed_trainer.config.bert import BERT_VOCABULARY, Bert
from deepspeed_trainer.contracts import Context
from deepspeed_trainer.data.sources import bad_data, bad_spec
from deepspeed_trainer.data.text.tokenizers import load_tokenizer, vocabulary_digest
from deepspeed_trainer.workloads.bert import architecture
from deepspeed_trainer.workloads.bert.architecture import PRETRAINED
from deepspeed_trainer.workloads.bert.flops import Flops, count_flops
from deepspeed_trainer.workloads.common import hub, seeded
from deepspeed_trainer.workloads.common.pretrained import (
    PretrainedWeights,
    model_digest,
    read_export,
    save_config,
)

LABELS = "bert.labels"  # key of `context.pins`; the value is JSON
FIELDS = "dsjob_fields"  # key of a classifier's config: the record fields that held its texts

_TOKENIZER = "bert.tokenizer"
_DEFAULT_TOKENIZER = "google-bert/bert-base-uncased"
_BASE_WIDTH = 768


class Encoder:
    """Builds an encoder from a spec. Loads lazily, and never reads the data."""

    def __init__(self, options: Bert, context: Context) -> None:
        self._options, self._context = options, context

    @property
    def text_fields(self) -> list[str]:
        fields = [self._options.data.text_field]
        if self._options.classify and self._options.classify.pair_field:
            fields.append(self._options.classify.pair_field)
        return fields

    @cached_property
    def tokenizer(self) -> Any:
        """The tokenizer, or None if the data is already tokenized and the spec names none."""
        data, name = self._options.data, self._options.tokenizer
        has_text = data.path or data.paths
        if not name and self._folder:
            has_tokenizer = (self._folder / "tokenizer_config.json").exists() or has_text
            return (
                _require_special_tokens(load_tokenizer(PRETRAINED, self._folder))
                if has_tokenizer
                else None
            )
        if not (name or has_text):
            return None
        folder = hub.fetch(_TOKENIZER, name or _DEFAULT_TOKENIZER, self._context)
        return _require_special_tokens(load_tokenizer(_TOKENIZER, folder))

    @cached_property
    def config(self) -> Any:
        if self._folder:
            config = architecture.pretrained(self._folder)
        else:
            settings, synthetic = self._options.model, self._options.data.synthetic
            default_size = synthetic.vocabulary if synthetic else BERT_VOCABULARY
            tokens = settings.vocabulary or (
                len(self.tokenizer) if self.tokenizer else default_size
            )
            padding = self.tokenizer.pad_token_id if self.tokenizer else 0
            config = architecture.sized(settings, tokens, padding)
        if self._options.classify:
            config.id2label = dict(enumerate(json.loads(self._context.pins[LABELS])))
            config.label2id = {label: number for number, label in config.id2label.items()}
            config.problem_type = "single_label_classification"
            setattr(config, FIELDS, self.text_fields)
        return config

    @cached_property
    def flops(self) -> Flops:
        return count_flops(self._meta_model, self._context.recomputes)

    @cached_property
    def longest_sample(self) -> int:
        return architecture.longest_sample(self._meta_model)

    def check(self) -> None:
        """Fetch the model's files and validate them against the spec, so that errors come early."""
        data, tokens = self._options.data, self.config.vocab_size
        if not data.shards and data.sequence_length > self.longest_sample:
            problem = (
                f"is {data.sequence_length}, but the model has {self.longest_sample} positions"
            )
            raise bad_spec("bert.data.sequenceLength", problem)
        if self.tokenizer and len(self.tokenizer) > tokens:
            raise bad_spec(
                _TOKENIZER, f"has {len(self.tokenizer)} tokens, but the model has only {tokens}"
            )
        _ = self._weights, self._untied

    def fingerprints(self) -> dict[str, str]:
        digests = {_TOKENIZER: vocabulary_digest(self.tokenizer)} if self.tokenizer else {}
        return digests | ({PRETRAINED: model_digest(self._folder)} if self._folder else {})

    def build(self) -> Any:
        return self._build(self._untied)

    def initial_weight(self, name: str, shape: torch.Size) -> torch.Tensor:
        saved = self._weights.get(name) if self._weights else None
        if saved is None or (name.startswith("classifier.") and not self._has_same_labels):
            # With BERT's standard deviation, a narrow model's attention stays uniform for long.
            scale = math.sqrt(max(1, _BASE_WIDTH / self.config.hidden_size))
            return seeded.normal_weight(self._context.seed, name, shape, scale * seeded.DEFAULT_STD)
        return saved

    def saved_tensors(
        self, weights: Mapping[str, torch.Tensor], dtype: torch.dtype
    ) -> Iterable[tuple[str, torch.Tensor]] | None:
        """Yield the weights as the pretrained model's files have them, if there are any."""
        return self._weights.saved(weights, dtype) if self._weights else None

    def read_export(self, folder: Path) -> Mapping[str, torch.Tensor]:
        with torch.device("meta"):
            model = self.build()
        return read_export(folder, model, self._weights)

    def finish_export(self, folder: Path, dtype: torch.dtype) -> None:
        """Write the config and any tokenizer beside the exported weights."""
        save_config(self._meta_model, folder, dtype, self._folder)
        if self.tokenizer:
            self.tokenizer.save_pretrained(folder)

    def _build(self, untied: Iterable[str] = ()) -> Any:
        return architecture.build(copy.deepcopy(self.config), bool(self._options.classify), untied)

    @cached_property
    def _untied(self) -> set[str]:
        """The weights that the config ties, and the files don't. Version 1 tied them anyway."""
        return self._weights.untied() if self._weights and self._context.run_version > 1 else set()

    @cached_property
    def _folder(self) -> Path | None:
        return hub.fetch_model("bert.model", self._options.model, self._context)

    @cached_property
    def _meta_model(self) -> Any:
        _ = self.config  # it may load files, which must not be on the meta device
        with torch.device("meta"):
            return self._build()

    @cached_property
    def _has_same_labels(self) -> bool:
        assert self._folder
        return bool(architecture.pretrained(self._folder).id2label == self.config.id2label)

    @cached_property
    def _weights(self) -> PretrainedWeights | None:
        if not (self._folder and self._context.needs_weights):
            return None
        encoder = f"{self._meta_model.base_model_prefix}."

        def is_head(name: str) -> bool:
            return not name.startswith(encoder) or ".pooler." in name

        return PretrainedWeights(PRETRAINED, self._folder, self._meta_model, is_optional=is_head)


def _require_special_tokens(tokenizer: Any) -> Any:
    for name in ("cls", "sep", "mask", "pad"):
        if getattr(tokenizer, f"{name}_token_id") is None:
            raise bad_data(_TOKENIZER, f"it has no {name} token, which an encoder needs")
    return tokenizer
