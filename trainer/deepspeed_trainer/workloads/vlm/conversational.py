"""What `vlm` does for any model: it reads the conversations, and caches their tokens."""

from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from deepspeed_trainer.config.vlm import Vlm
from deepspeed_trainer.contracts import Context, Samples, Workload
from deepspeed_trainer.data import datasets, downloads, preview, records
from deepspeed_trainer.data.sources import Source, find_splits
from deepspeed_trainer.data.text import format_1
from deepspeed_trainer.data.text.cache import files_key
from deepspeed_trainer.workloads.common import lora
from deepspeed_trainer.workloads.common.language_model import LanguageModel
from deepspeed_trainer.workloads.vlm import cache
from deepspeed_trainer.workloads.vlm.conversations import Encoder

TRAINING, _VALIDATION = "vlm.data", "vlm.data.validationPath"


class Conversational(Workload):
    """Trains a model, which a subclass supplies, on conversations about images."""

    name = "vlm"
    weights_by_name = True
    options: Vlm
    _language: LanguageModel

    def __init__(self, options: Vlm, context: Context) -> None:
        super().__init__(options, context)
        transformers.logging.disable_progress_bar()
        self._folders: dict[str, Path] = {}  # only on the rank that prepares

    def prepare(self) -> None:
        data, storage = self.options.data, self.context.storage
        # Find the data first: a wrong path should fail before a model is downloaded.
        version = self.context.run_version
        suffixes = format_1.SUFFIXES[1:] if version == 1 else records.SUFFIXES
        found = datasets.select_saved_splits(find_splits(TRAINING, data, storage, suffixes))
        root = None
        if data.media_root:
            root = downloads.local_path("vlm.data.mediaRoot", data.media_root, self.context)
        self._check()
        encoder, encoder_settings = self._encoder()
        template = self._language.tokenizer.chat_template
        settings = data.as_json(), self.model_fingerprints(), template, encoder_settings, str(root)
        for name, sources in found.items():
            # Named by its contents, so that a job with other data does not overwrite it.
            folder = self.context.cache / f"{name}-{files_key(sources, settings)}"
            if not cache.is_complete(folder):
                roots = [(source, root or _default_root(source, storage)) for source in sources]
                cache.write(name, roots, data, encoder, folder)
            self._folders[name] = folder

    def open(self) -> None:
        group = self.context.group
        folders = group.run_on_first(lambda: self._folders)
        self._caches = {name: cache.SampleCache(folder) for name, folder in folders.items()}
        for name, cached in self._caches.items():
            group.warn(cached.index.summary.warnings(name, self.options.data.sequence_length))
        index = self._caches[TRAINING].index
        used = index.tokens_used - {self._image_token}
        special = used & set(self._language.tokenizer.get_added_vocab().values())
        self._language.use_tokens(special, index.summary.stop_tokens, max(used))
        self._check()

    def data_fingerprints(self) -> dict[str, str]:
        return {name: cached.index.digest for name, cached in self._caches.items()}

    def training_samples(self) -> Samples:
        return self._samples(TRAINING)

    def validation_samples(self) -> Samples | None:
        return self._samples(_VALIDATION).for_validation() if _VALIDATION in self._caches else None

    def describe_data(self) -> dict[str, dict[str, Any]]:
        return {name: cached.describe() for name, cached in self._caches.items()}

    def exported_name(self, name: str) -> str | None:
        return lora.base_name(name)

    def finish_import(
        self, source: Path, weights: Mapping[str, torch.Tensor], frozen: Path
    ) -> None:
        self._language.tokens.inherit(source, frozen)

    @property
    def _image_token(self) -> int:
        """The token that stands for a part of an image in a cached sample."""
        return preview.IMAGE_TOKEN

    @abstractmethod
    def _check(self) -> None:
        """Fetch the model's files, and validate them against the spec."""

    @abstractmethod
    def _encoder(self) -> tuple[Encoder, object]:
        """Return the encoder, and the settings that its tokens depend on, for the cache's key."""

    @abstractmethod
    def _samples(self, name: str) -> Samples: ...


def _default_root(source: Source, storage: Path) -> Path:
    is_local = source.name == source.path
    return Path(source.path).parent if is_local else storage
