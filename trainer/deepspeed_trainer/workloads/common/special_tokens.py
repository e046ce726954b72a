"""A language model's special tokens: those whose rows are trained, and those that it stops on."""

import contextlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from deepspeed_trainer.contracts import Context
from deepspeed_trainer.data.sources import bad_data, bad_spec
from deepspeed_trainer.data.text.tokenizers import load_tokenizer, tokenizer_differences
from deepspeed_trainer.workloads.common.base_model import BaseLanguageModel, warn
from deepspeed_trainer.workloads.common.causal_lm import generation, token_rows
from deepspeed_trainer.workloads.common.lora import Adapter
from deepspeed_trainer.workloads.common.saved_adapter import SavedAdapter
from dsjob_runtime.failures import JobError
from dsjob_runtime.rank import records


@dataclass(frozen=True, kw_only=True)
class SpecialTokens:
    """Decides about the tokens from the data, and pins the result for resumes and exports."""

    base: BaseLanguageModel
    context: Context
    adapter: Adapter | None
    saved_adapter: SavedAdapter | None  # that `adapter` starts from
    is_frozen: bool  # whether the base model's weights are

    @property
    def trained(self) -> list[int]:
        """The tokens whose rows of the embedding and the head are trained beside the adapter."""
        if not (self.adapter and self.can_train_rows):
            return []
        sizes = (c.get_text_config().vocab_size for c in (self.base.base_config, self.base.config))
        added = {*self.base.new_token_ids, *range(*sizes), *self.adapter.saved_tokens}
        return sorted(added.union(self._pinned("untrainedTokens")))

    @cached_property
    def can_train_rows(self) -> bool:
        is_saved = self.adapter and self.adapter.modules_to_save.embedding_and_head
        return token_rows.is_supported(self.base.meta_model) and not is_saved

    def use(self, special: Iterable[int], stop: Iterable[int], largest: int = 0) -> None:
        """Pin the added tokens that occur in the training data, and those that end its answers.

        `largest` is the largest id of any token in the data. Call this before the model is built.
        """
        special, stop = sorted(set(map(int, special))), sorted(set(map(int, stop)))
        token = max([largest, *special, *stop])
        if token >= self.base.config.get_text_config().vocab_size:
            name = self.base.tokenizer.convert_ids_to_tokens(int(token))
            raise bad_data(
                self.base.pretrained_field, self.base.too_many_tokens(f"The data has {name}")
            )
        self._pin("specialTokens", special)
        self._pin("stopTokens", stop)
        if self.is_frozen and not self._trains_vocabulary:
            self._train_or_report(self._untrained(special))

    def check_new(self) -> None:
        """Raise JobError unless the rows of `specialTokens` can be added and trained."""
        model, size = self.base.meta_model, self.base.config.get_text_config().vocab_size
        if self.adapter and not (self.can_train_rows or self._trains_vocabulary):
            problem = "can't be trained under LoRA, because of this model's embedding or head"
            problem += ". List both in lora.modulesToSave"
            raise bad_spec("gpt.specialTokens", problem)
        rows = {
            len(end.weight) for end in (model.get_input_embeddings(), model.get_output_embeddings())
        }
        if size > self.base.base_config.get_text_config().vocab_size and rows != {size}:
            problem = "this model has no spare rows, and its embedding and head differ in size"
            raise bad_spec("gpt.specialTokens", f"{problem}. Use tokens that it has reserved")

    def save(self, folder: Path) -> None:
        """Write the tokenizer, and a generation config that stops where the answers end."""
        self.base.tokenizer.save_pretrained(folder)
        stops = self._pinned("stopTokens")
        if self.context.init_from:
            stops += generation.stops(generation.read(self.context.frozen))
        if self.saved_adapter:
            stops += self._shared_stops(self.saved_adapter.folder)
        generation.write(folder, self.base.generation_settings, stops)

    def inherit(self, source: Path, frozen: Path) -> None:
        """Keep the stops of the export `source`, and warn if its tokenizer is not this one."""
        self.compare_tokenizer("initFrom", source)
        generation.write(frozen, self.base.generation_settings, self._shared_stops(source))

    def compare_tokenizer(self, field: str, folder: Path) -> None:
        """Warn if the model in `folder`, which `field` names, has another tokenizer."""
        if (other := _tokenizer_in(folder)) and (
            found := tokenizer_differences(other, self.base.tokenizer)
        ):
            warn(
                "TokenizerDiffers",
                f"{field} was trained with {' and '.join(found)}, which this job does not use. "
                "To keep its tokenizer and template, "
                f"set {self.base.tokenizer_field} to its export.",
            )

    @property
    def _trains_vocabulary(self) -> bool:
        """Whether `lora.modulesToSave` has both the embedding and the head."""
        return bool(self.adapter and len(self.adapter.modules_to_save.embedding_and_head) == 2)

    def _untrained(self, special: list[int]) -> list[int]:
        """Return those of the tokens that the initial weights may never have been trained on."""
        if f"{self.base.workload}.untrainedTokens" in self.context.pins:
            return self._pinned("untrainedTokens")
        if not self.base.folder:  # a new model's unused rows are random, like its other rows
            return special if self.context.init_from and self.adapter else []
        size = self.base.base_config.get_text_config().vocab_size
        if not (self.base.weights and (tokens := [token for token in special if token < size])):
            return []
        model = self.base.meta_model
        ends = model.get_input_embeddings().weight, model.get_output_embeddings().weight
        names = [n for n, p in model.named_parameters() if any(p is end for end in ends)]
        matrices = (matrix for matrix in map(self.base.weights.get, names) if matrix is not None)
        return sorted({t for matrix in matrices for t in token_rows.untrained(matrix, tokens)})

    def _train_or_report(self, tokens: list[int]) -> None:
        """Make these tokens' rows trainable, or warn that they stay frozen."""
        names = ", ".join(self.base.tokenizer.convert_ids_to_tokens(tokens[:8]))
        found = f"{len(tokens)} token(s) in the data that the base model never learnt ({names})"
        if self.context.run_version == 1:
            remedy = "A new run would train them" if self.adapter else "Set lora"
        elif not self.adapter:
            remedy = "Set lora, or don't freeze the language model"
        elif self.adapter.modules_to_save.embedding_and_head:
            remedy = "List both the embedding and the head in lora.modulesToSave"
        elif not self.can_train_rows:
            remedy = "LoRA can't train them in this model, so train without it"
        else:
            self._pin("untrainedTokens", tokens)
            if tokens:
                message = f"LoRA also trains the embedding and the head for {found}."
                records.send(records.Notice("TokensTrained", message))
            return
        if tokens:
            effect = "so the model may never stop, or misread its chat template"
            warn("TokensUntrained", f"The weights stay frozen for {found}, {effect}. {remedy}.")

    def _shared_stops(self, folder: Path) -> list[int]:
        """Return the stops in another model's folder that are the same tokens in this model."""
        stops = [
            i for i in generation.stops(generation.read(folder)) if i < len(self.base.tokenizer)
        ]
        if not (other := _tokenizer_in(folder)):
            return stops
        token = self.base.tokenizer.convert_ids_to_tokens
        return [i for i in stops if other.convert_ids_to_tokens(i) == token(i)]

    def _pin(self, name: str, tokens: list[int]) -> None:
        self.context.pins.setdefault(f"{self.base.workload}.{name}", json.dumps(tokens))

    def _pinned(self, name: str) -> list[int]:
        return list(json.loads(self.context.pins.get(f"{self.base.workload}.{name}", "[]")))


def _tokenizer_in(folder: Path) -> Any:
    with contextlib.suppress(JobError):
        return load_tokenizer("", folder)
