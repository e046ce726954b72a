"""The model side of `bert`: its tokenizer, its first weights and its export. It needs no data."""

import copy
import json
import math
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
from deepspeed_trainer.workloads.common import hub, initialization
from deepspeed_trainer.workloads.common.pretrained import (
    PretrainedWeights,
    model_digest,
    save_config,
)

LABELS = "bert.labels"  # among the pins, as JSON
FIELDS = "dsjob_fields"  # in a classifier's config: those that held its texts

_TOKENIZER, _USUAL_TOKENIZER = "bert.tokenizer", "google-bert/bert-base-uncased"
_BASE_WIDTH = 768


class Encoder:
    """Each part is loaded when it is first needed."""

    def __init__(self, options: Bert, context: Context) -> None:
        self._options, self._context = options, context

    @property
    def text_fields(self) -> list[str]:
        pair = self._options.classify.pair_field if self._options.classify else None
        return [self._options.data.text_field, *filter(None, [pair])]

    @cached_property
    def tokenizer(self) -> Any:
        """None if the data is tokens already, and none is named."""
        data, name = self._options.data, self._options.tokenizer
        has_text = data.path or data.paths
        if not name and self._folder:
            has_own = (self._folder / "tokenizer_config.json").exists() or has_text
            return _with_marks(load_tokenizer(PRETRAINED, self._folder)) if has_own else None
        if not (name or has_text):
            return None
        folder = hub.fetch(_TOKENIZER, name or _USUAL_TOKENIZER, self._context)
        return _with_marks(load_tokenizer(_TOKENIZER, folder))

    @cached_property
    def config(self) -> Any:
        if self._folder:
            config = architecture.pretrained(self._folder)
        else:
            settings, synthetic = self._options.model, self._options.data.synthetic
            usual = synthetic.vocabulary if synthetic else BERT_VOCABULARY
            tokens = settings.vocabulary or (len(self.tokenizer) if self.tokenizer else usual)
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
        return count_flops(self._skeleton, self._context.recomputes)

    @cached_property
    def longest_sample(self) -> int:
        return architecture.longest_sample(self._skeleton)

    def check(self) -> None:
        """Whatever can be wrong with it is found now, and its files are fetched."""
        data, tokens = self._options.data, self.config.vocab_size
        if not data.shards and data.sequence_length > self.longest_sample:
            problem = (
                f"is {data.sequence_length}, and the model has {self.longest_sample} positions"
            )
            raise bad_spec("bert.data.sequenceLength", problem)
        if self.tokenizer and len(self.tokenizer) > tokens:
            raise bad_spec(
                _TOKENIZER, f"has {len(self.tokenizer)} tokens, and the model only {tokens}"
            )
        _ = self._weights

    def fingerprints(self) -> dict[str, str]:
        digests = {_TOKENIZER: vocabulary_digest(self.tokenizer)} if self.tokenizer else {}
        return digests | ({PRETRAINED: model_digest(self._folder)} if self._folder else {})

    def build(self) -> Any:
        return architecture.build(copy.deepcopy(self.config), bool(self._options.classify))

    def initial_weight(self, name: str, shape: torch.Size) -> torch.Tensor:
        saved = self._weights.get(name) if self._weights else None
        if saved is None or (name.startswith("classifier.") and not self._has_same_labels):
            # With BERT's own deviation, a narrow model would long attend to all tokens alike.
            wider = math.sqrt(max(1, _BASE_WIDTH / self.config.hidden_size))
            return initialization.usual_weight(
                self._context.seed, name, shape, wider * initialization.DEVIATION
            )
        return saved

    def describe(self, folder: Path, dtype: torch.dtype) -> None:
        save_config(self._skeleton, folder, dtype)
        if self.tokenizer:
            self.tokenizer.save_pretrained(folder)

    @cached_property
    def _folder(self) -> Path | None:
        return hub.fetch_model("bert.model", self._options.model, self._context)

    @cached_property
    def _skeleton(self) -> Any:
        _ = self.config  # it may load files, which must not be on the meta device
        with torch.device("meta"):
            return self.build()

    @cached_property
    def _has_same_labels(self) -> bool:
        assert self._folder
        return bool(architecture.pretrained(self._folder).id2label == self.config.id2label)

    @cached_property
    def _weights(self) -> PretrainedWeights | None:
        if not (self._folder and self._context.needs_weights):
            return None
        encoder, cache = f"{self._skeleton.base_model_prefix}.", self._context.cache / "converted"

        def is_head(name: str) -> bool:
            return not name.startswith(encoder) or ".pooler." in name

        return PretrainedWeights(PRETRAINED, self._folder, self._skeleton, cache, is_head)


def _with_marks(tokenizer: Any) -> Any:
    for mark in ("cls", "sep", "mask", "pad"):
        if getattr(tokenizer, f"{mark}_token_id") is None:
            raise bad_data(_TOKENIZER, f"it has no {mark} token, which an encoder's would")
    return tokenizer
