"""The `bert` workload: an encoder learns masked tokens, or the labels of texts."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from deepspeed_trainer.config.bert import Bert
from deepspeed_trainer.contracts import Context, Samples, Tensors, Workload
from deepspeed_trainer.data import fields
from deepspeed_trainer.data.sources import (
    bad_data,
    find_parts,
    find_sources,
    sampled_digest,
)
from deepspeed_trainer.data.text import corpus, tokenizing
from deepspeed_trainer.workloads.bert import labelled, masking, shards
from deepspeed_trainer.workloads.bert.model import LABELS, Encoder
from deepspeed_trainer.workloads.common.losses import summed_cross_entropy

_TRAINING, _VALIDATION, _SHARDS = "bert.data", "bert.data.validationPath", "bert.data.shards"
_SHARD_PROBES = 4  # there may be thousands of shards


class BertWorkload(Workload):
    name = "bert"
    weights_by_name = True
    options: Bert

    def __init__(self, options: Bert, context: Context) -> None:
        super().__init__(options, context)
        transformers.logging.disable_progress_bar()
        self._encoder = Encoder(options, context)

    def prepare(self) -> None:
        options, cache, encoder = self.options, self.context.cache, self._encoder
        suffixes = fields.SUFFIXES if options.classify else tokenizing.SUFFIXES
        # First, since a wrong path is quicker to find than a model is to download.
        found = find_parts(_TRAINING, options.data, self.context.storage, suffixes)
        if options.data.shards:
            self._index_shards(options.data.shards)
        if options.classify:
            labels = None
            for name, sources in found.items():
                labels = labelled.write(sources, options, encoder, cache / name, labels)
            self.context.pins[LABELS] = json.dumps(labels)
        encoder.check()
        for name, sources in () if options.classify else found.items():
            field, tokenizer = options.data.text_field, encoder.tokenizer
            origin = [*(source.stamp() for source in sources), self.model_fingerprints(), field]
            if not corpus.is_cached(cache / name, origin):
                parts = tokenizing.tokenize_texts(sources, field, tokenizer, tokenizer.sep_token_id)
                corpus.write(name, parts, len(tokenizer), 0, cache / name, origin)

    def open(self) -> None:
        data, cache, encoder = self.options.data, self.context.cache, self._encoder
        encoder.check()
        self._samples: dict[str, Samples] = {}
        self._digests: dict[str, str] = {}
        if data.shards:
            self._open_shards(data.shards)
            return
        known = masking.Marks(encoder.config.vocab_size, encoder.config.pad_token_id or 0)
        marks = masking.Marks.of(encoder.tokenizer) if encoder.tokenizer else known
        common = marks, data.sequence_length - 2, data.mask_rate, self.context.seed, encoder.flops
        if data.synthetic:
            self._samples[_TRAINING] = masking.MaskedNoise(*common, data.synthetic.samples)
            return
        for name in [_TRAINING] + [_VALIDATION] * bool(data.validation_path):
            if self.options.classify:
                self._samples[name] = texts = labelled.LabelledTexts(cache / name, encoder)
                self._digests[name] = texts.digest
            else:
                self._samples[name] = text = masking.MaskedText(
                    *common, corpus.Corpus(cache / name)
                )
                self._digests[name] = text.corpus.digest

    def data_fingerprints(self) -> dict[str, str]:
        return self._digests

    def model_fingerprints(self) -> dict[str, str]:
        return self._encoder.fingerprints()

    def training_samples(self) -> Samples:
        return self._samples[_TRAINING]

    def validation_samples(self) -> Samples | None:
        return self._samples.get(_VALIDATION)

    def build_model(self) -> torch.nn.Module:
        model: torch.nn.Module = self._encoder.build()
        return model

    def initial_weight(self, name: str, shape: torch.Size) -> torch.Tensor:
        return self._encoder.initial_weight(name, shape)

    def summed_loss(self, model: Callable[..., Any], tensors: Tensors) -> torch.Tensor:
        return summed_cross_entropy(_logits(model, tensors), tensors["targets"])

    def summed_measures(self, model: Callable[..., Any], tensors: Tensors) -> Tensors:
        logits, targets = _logits(model, tensors), tensors["targets"]
        guesses = logits.argmax(dim=1)
        sums = {
            "loss": summed_cross_entropy(logits, targets),
            "accuracy": (guesses == targets).sum(),
        }
        if logits.shape[1] == 2:  # the second label counts as positive
            sums |= {
                "said": guesses.sum(),
                "true": targets.sum(),
                "both": (guesses * targets).sum(),
            }
        return sums

    def final_measures(self, means: dict[str, float]) -> dict[str, float]:
        if "both" in means:
            said, true, both = (means.pop(name) for name in ("said", "true", "both"))
            spread = math.sqrt(said * (1 - said) * true * (1 - true))
            means["f1"] = 2 * both / (said + true) if both else 0
            means["matthews"] = (both - said * true) / spread if spread else 0
        return means

    def finish_export(
        self, folder: Path, weights: Mapping[str, torch.Tensor], dtype: torch.dtype
    ) -> None:
        self._encoder.describe(folder, dtype)

    def _index_shards(self, given: str) -> None:
        sources = shards.in_order(
            find_sources(_SHARDS, given, self.context.storage, shards.SUFFIXES)
        )
        if all(map(shards.is_for_testing, sources)):
            raise bad_data(_SHARDS, "it has only shards to test on")
        rows = {source.path: shards.count_rows(source) for source in sources}
        index = {"rows": rows, "digest": sampled_digest(sources, _SHARD_PROBES)}
        self.context.cache.mkdir(parents=True, exist_ok=True)
        (self.context.cache / _SHARDS).write_text(json.dumps(index))

    def _open_shards(self, given: str) -> None:
        index = json.loads((self.context.cache / _SHARDS).read_bytes())
        found = find_sources(_SHARDS, given, self.context.storage, shards.SUFFIXES, quietly=True)
        sources = [source for source in shards.in_order(found) if index["rows"].get(source.path)]
        self._digests[_SHARDS] = index["digest"]
        for name in (_TRAINING, _VALIDATION):
            part = [s for s in sources if shards.is_for_testing(s) == (name == _VALIDATION)]
            if part or name == _TRAINING:
                rows = [index["rows"][source.path] for source in part]
                self._samples[name] = shards.Shards(part, rows, self._encoder)


def _logits(model: Callable[..., Any], tensors: Tensors) -> torch.Tensor:
    """A row for each target."""
    logits: torch.Tensor = model(**{n: t for n, t in tensors.items() if n != "targets"}).logits
    return logits.flatten(0, -2)
