"""The `bert` workload: an encoder learns masked tokens, or the labels of texts."""

import functools
import json
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from deepspeed_trainer.config.bert import Bert
from deepspeed_trainer.contracts import Context, Samples, Tensors, Workload
from deepspeed_trainer.data import datasets, fields
from deepspeed_trainer.data.sources import (
    Source,
    bad_data,
    find_sources,
    find_splits,
    sampled_digest,
)
from deepspeed_trainer.data.text import cache as token_cache
from deepspeed_trainer.data.text import format_1, tokenization
from deepspeed_trainer.data.text.corpus import Corpus
from deepspeed_trainer.data.text.format_1 import ReleasedTokenization
from deepspeed_trainer.data.text.tokenization import Tokenization
from deepspeed_trainer.workloads.bert import classification, masking, shards
from deepspeed_trainer.workloads.bert.model import LABELS, Encoder
from deepspeed_trainer.workloads.common.losses import summed_cross_entropy

_TRAINING, _VALIDATION, _SHARDS = "bert.data", "bert.data.validationPath", "bert.data.shards"
_SHARD_PROBES = 4  # there may be thousands of shards


class BertWorkload(Workload):
    """Trains an encoder on masked language modeling or text classification."""

    name = "bert"
    weights_by_name = True
    options: Bert

    def __init__(self, options: Bert, context: Context) -> None:
        super().__init__(options, context)
        transformers.logging.disable_progress_bar()
        self._encoder = Encoder(options, context)
        self._found: dict[str, list[Source]] = {}  # only on the rank that prepares

    def prepare(self) -> None:
        options, encoder = self.options, self._encoder
        text_suffixes = (
            format_1.SUFFIXES if self.context.run_version == 1 else tokenization.SUFFIXES
        )
        suffixes = fields.SUFFIXES if options.classify else text_suffixes
        # Find the data first: a wrong path should fail before a model is downloaded.
        found = find_splits(_TRAINING, options.data, self.context.storage, suffixes)
        self._found = datasets.select_saved_splits(found)
        if options.data.shards:
            self._index_shards(options.data.shards)
        if options.classify:
            labels = None
            for name, sources in self._found.items():
                labels = classification.write(sources, options, encoder, self._folder(name), labels)
            self.context.pins[LABELS] = json.dumps(labels)
        encoder.check()

    def open(self) -> None:
        data, encoder, group = self.options.data, self._encoder, self.context.group
        group.run_on_all(encoder.check)
        self._samples: dict[str, Samples] = {}
        self._digests: dict[str, str] = {}
        if data.shards:
            self._open_shards(data.shards)
            return
        if encoder.tokenizer:
            special = masking.SpecialTokens.of(encoder.tokenizer)
        else:
            special = masking.SpecialTokens(
                encoder.config.vocab_size, encoder.config.pad_token_id or 0
            )
        common: dict[str, Any] = {
            "special": special,
            "length": data.sequence_length - 2,
            "rate": data.mask_rate,
            "seed": self.context.seed,
            "flops": encoder.flops,
        }
        if data.synthetic:
            self._samples[_TRAINING] = masking.MaskedRandomTokens(
                count=data.synthetic.samples, **common
            )
            return
        for name in (_TRAINING, _VALIDATION) if data.validation_path else (_TRAINING,):
            if self.options.classify:
                folder = group.run_on_first(functools.partial(self._folder, name))
                self._samples[name] = texts = classification.LabelledTexts(folder, encoder)
                self._digests[name] = texts.digest
            else:
                tokens = self._tokenize(name)
                self._samples[name] = masking.MaskedText(corpus=tokens, **common)
                self._digests[name] = tokens.digest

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
        predictions = logits.argmax(dim=1)
        sums = {
            "loss": summed_cross_entropy(logits, targets),
            "accuracy": (predictions == targets).sum(),
        }
        if logits.shape[1] == 2:  # the second label counts as positive
            sums |= {
                "predictedPositive": predictions.sum(),
                "actualPositive": targets.sum(),
                "truePositive": (predictions * targets).sum(),
            }
        return sums

    def final_measures(self, means: dict[str, float]) -> dict[str, float]:
        if "truePositive" in means:
            predicted = means.pop("predictedPositive")
            actual = means.pop("actualPositive")
            both = means.pop("truePositive")
            spread = math.sqrt(predicted * (1 - predicted) * actual * (1 - actual))
            means["f1"] = 2 * both / (predicted + actual) if both else 0
            means["matthews"] = (both - predicted * actual) / spread if spread else 0
        return means

    def saved_tensors(
        self, weights: Mapping[str, torch.Tensor], dtype: torch.dtype
    ) -> Iterable[tuple[str, torch.Tensor]]:
        return self._encoder.saved_tensors(weights, dtype) or super().saved_tensors(weights, dtype)

    def read_export(self, folder: Path) -> Mapping[str, torch.Tensor]:
        return self._encoder.read_export(folder)

    def finish_export(
        self, folder: Path, weights: Mapping[str, torch.Tensor], dtype: torch.dtype
    ) -> None:
        self._encoder.finish_export(folder, dtype)

    def _tokenize(self, name: str) -> Corpus:
        tokenizer = self._encoder.tokenizer
        rules = ReleasedTokenization if self.context.run_version == 1 else Tokenization
        tokenizing = rules(
            tokenizer=tokenizer,
            workload=self.name,
            text_field=self.options.data.text_field,
            separator=tokenizer.sep_token_id,
        )
        corpus = token_cache.load(name, self._found.get(name, []), tokenizing, self.context)
        self.context.group.warn(corpus.index.summary.warnings(name, length=0))
        return corpus

    def _folder(self, name: str) -> Path:
        """Return where labelled texts are cached. Other data must not overwrite them."""
        return self.context.cache / f"{name}-{token_cache.files_key(self._found[name])}"

    def _index_shards(self, path: str) -> None:
        sources = shards.natural_sort(
            find_sources(_SHARDS, path, self.context.storage, shards.SUFFIXES)
        )
        if all(map(shards.is_test_shard, sources)):
            raise bad_data(_SHARDS, "it has only test shards, and no training shard")
        rows = {source.path: shards.count_rows(source) for source in sources}
        index = {"rows": rows, "digest": sampled_digest(sources, _SHARD_PROBES)}
        self.context.cache.mkdir(parents=True, exist_ok=True)
        (self.context.cache / _SHARDS).write_text(json.dumps(index))

    def _open_shards(self, path: str) -> None:
        index = json.loads((self.context.cache / _SHARDS).read_bytes())
        found = find_sources(_SHARDS, path, self.context.storage, shards.SUFFIXES, quiet=True)
        sources = [
            source for source in shards.natural_sort(found) if index["rows"].get(source.path)
        ]
        self._digests[_SHARDS] = index["digest"]
        for name in (_TRAINING, _VALIDATION):
            split_sources = [s for s in sources if shards.is_test_shard(s) == (name == _VALIDATION)]
            if split_sources or name == _TRAINING:
                rows = [index["rows"][source.path] for source in split_sources]
                self._samples[name] = shards.Shards(split_sources, rows, self._encoder)


def _logits(model: Callable[..., Any], tensors: Tensors) -> torch.Tensor:
    """Return one row of logits for each target."""
    logits: torch.Tensor = model(**{n: t for n, t in tensors.items() if n != "targets"}).logits
    return logits.flatten(0, -2)
