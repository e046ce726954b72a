"""The base model of `gpt` and `vlm`: its files, tokenizer, config and pretrained weights."""

import contextlib
import copy
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from deepspeed_trainer.config.gpt import Gpt, GptModel
from deepspeed_trainer.config.gpt_data import GptData
from deepspeed_trainer.config.vlm import Vlm
from deepspeed_trainer.contracts import Context
from deepspeed_trainer.data.sources import bad_spec
from deepspeed_trainer.data.text.tokenizers import byte_tokenizer, load_tokenizer, vocabulary_digest
from deepspeed_trainer.workloads.common import hub
from deepspeed_trainer.workloads.common.causal_lm import architecture, generation, token_rows
from deepspeed_trainer.workloads.common.pretrained import PretrainedWeights, model_digest
from dsjob_runtime.failures import JobError
from dsjob_runtime.rank import records


class BaseLanguageModel:
    """A causal language model before any adapter. Loads lazily, and never reads the data."""

    def __init__(
        self,
        options: Gpt | Vlm,
        context: Context,
        adapt_tokenizer: Callable[[Any], Any] = lambda tokenizer: tokenizer,
        field: str = "gpt.model",
    ) -> None:
        self._options = options
        self._context = context
        self._adapt_tokenizer = adapt_tokenizer
        if isinstance(options, Gpt):
            self.workload, self._field = "gpt", field
            self._settings: GptModel = options.model
            self.new_tokens = options.special_tokens or []
        else:
            self.workload, self._field = "vlm", "vlm.language" if options.language else "vlm"
            self._settings = options.language_model
            self.new_tokens = []
        self._is_quantized = bool(getattr(self._settings, "quantization", None))
        self.pretrained_field = f"{self._field}.pretrained"
        self.tokenizer_field = f"{self.workload}.tokenizer"

    @cached_property
    def folder(self) -> Path | None:
        """The pretrained model's files."""
        return hub.fetch_model(self._field, self._settings, self._context)

    @cached_property
    def tokenizer(self) -> Any:
        if name := self._options.tokenizer:
            folder = hub.fetch(self.tokenizer_field, name, self._context)
            tokenizer = load_tokenizer(self.tokenizer_field, folder)
        elif self.folder:
            tokenizer = load_tokenizer(self.pretrained_field, self.folder)
        else:
            tokenizer = byte_tokenizer()
        tokenizer.chat_template = self._options.data.chat_template or tokenizer.chat_template
        tokenizer.add_tokens(self.new_tokens, special_tokens=True)
        return self._adapt_tokenizer(tokenizer)

    @cached_property
    def base_config(self) -> Any:
        """The config as the files or the spec's sizes give it."""
        if self.folder:
            field = self.pretrained_field
            return architecture.pretrained_config(field, self.folder, self._is_quantized)
        data = self._options.data
        sizes = self._settings.sizes
        vocab_size = len(self.tokenizer)
        if isinstance(data, GptData) and data.synthetic and not self._options.tokenizer:
            vocab_size = data.synthetic.vocabulary
        assert sizes
        return architecture.llama_config(sizes, vocab_size, data.sequence_length, self.tokenizer)

    @cached_property
    def config(self) -> Any:
        """The config of the model that is trained, with room for `specialTokens`."""
        config = copy.deepcopy(self.base_config)
        text = config.get_text_config()
        if max(self.new_token_ids, default=0) >= text.vocab_size:
            # Some Gemma models have a second table, with an embedding for each layer.
            if getattr(text, "vocab_size_per_layer_input", None) == text.vocab_size:
                text.vocab_size_per_layer_input = len(self.tokenizer)
            text.vocab_size = len(self.tokenizer)
        if self.is_untied_by_files:
            config.tie_word_embeddings = text.tie_word_embeddings = False
        return config

    @cached_property
    def is_untied_by_files(self) -> bool:
        """Whether the config ties a head that has its own values. Version 1 tied it anyway."""
        return self._context.run_version > 1 and bool(self.weights and self.weights.untied())

    @cached_property
    def meta_model(self) -> Any:
        """The model without an adapter, on the meta device."""
        return self._on_meta(self.config)

    @cached_property
    def weights(self) -> PretrainedWeights | None:
        """The pretrained weights. A tool that needs none gets them if they are at hand."""
        if self.folder:
            model = self._on_meta(self.base_config)
            with contextlib.suppress(*([] if self._context.needs_weights else [JobError])):
                return PretrainedWeights(self.pretrained_field, self.folder, model)
        return None

    @cached_property
    def new_token_ids(self) -> list[int]:
        return [self.tokenizer.convert_tokens_to_ids(token) for token in self.new_tokens]

    @cached_property
    def eos_token_ids(self) -> list[int]:
        """The tokens on which the base model stops, or that its tokenizer calls EOS."""
        in_config = {"eos_token_id": self.config.get_text_config().eos_token_id}
        given = generation.stops(generation.read(self.folder)) + generation.stops(in_config)
        ids = dict.fromkeys([self.tokenizer.eos_token_id, *given])
        return [i for i in ids if i is not None and 0 <= i < len(self.tokenizer)]

    @property
    def generation_settings(self) -> dict[str, Any]:
        return generation.read(self.folder) or generation.from_config(self.config)

    def check(self) -> None:
        """Fetch the model's files and validate them against the spec, so that errors come early."""
        text = self.config.get_text_config()
        length = self._options.data.sequence_length
        if length > (positions := getattr(text, "max_position_embeddings", None) or length):
            problem = f"is {length}, but the model has {positions} positions"
            raise bad_spec(f"{self.workload}.data.sequenceLength", problem)
        if len(self.tokenizer) > text.vocab_size and self._options.tokenizer:
            problem = f"has {len(self.tokenizer)} tokens, but the model has only {text.vocab_size}"
            raise bad_spec(self.tokenizer_field, problem)
        # Some models have an added token or two that only their images use.
        extra = range(text.vocab_size, len(self.tokenizer))
        if not set(extra) <= self.tokenizer.added_tokens_decoder.keys():
            warn(
                "TokenizerTooLarge",
                self.too_many_tokens("The data must not have the others") + ".",
            )

    def fingerprints(self) -> dict[str, str]:
        digests = {self.tokenizer_field: vocabulary_digest(self.tokenizer)}
        if self.folder:
            digests[self.pretrained_field] = model_digest(self.folder)
        return digests

    def with_new_rows(self, weight: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        """Grow a weight to `shape`, if it lacks only the rows of `specialTokens`."""
        if weight.shape == shape or weight.shape[1:] != shape[1:] or not self.new_tokens:
            return weight
        size = self.config.get_text_config().vocab_size
        base_size = self.base_config.get_text_config().vocab_size
        can_grow = min(base_size, size - len(self.new_tokens)) <= len(weight) < shape[0] == size
        return token_rows.grown(weight, size) if can_grow else weight

    def model_name(self, key: str) -> str:
        """Return the model's name for a weight that was saved as `key`."""
        return self.weights.model_name(key) if self.weights else key

    def too_many_tokens(self, detail: str) -> str:
        """Explain that the embedding is too small for the tokenizer, and what to do."""
        size = self.config.get_text_config().vocab_size
        remedy = "list the extra tokens in gpt.specialTokens, or " if self.workload == "gpt" else ""
        return (
            f"its tokenizer has {len(self.tokenizer)} tokens, but its embedding has only {size} "
            f"rows. {detail}. To use them, {remedy}resize the model's embedding"
        )

    def _new_model(self, config: Any) -> Any:
        """Build the architecture, with uninitialized weights."""
        return architecture.build(copy.deepcopy(config))

    def _on_meta(self, config: Any) -> Any:
        with torch.device("meta"):
            return self._new_model(config)


def warn(reason: str, message: str) -> None:
    records.send(records.Notice(reason, message, warning=True))
