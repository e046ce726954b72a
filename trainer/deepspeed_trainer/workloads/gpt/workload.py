"""The `gpt` workload: transformers' Llama, from sizes, predicting the next token of a text."""

import shutil
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.initialization import no_init_weights

from deepspeed_trainer.config.gpt import Gpt, GptSample
from deepspeed_trainer.contracts import Batch, Tensors, Work
from deepspeed_trainer.workloads.gpt import corpus
from deepspeed_trainer.workloads.gpt.text import bad_data

_INITIAL_DEVIATION = 0.02  # GPT-2's and Llama's


class GptWorkload:
    def __init__(self, config: Gpt, seed: int, storage: Path) -> None:
        self._config = config
        self._seed = seed
        self._storage = storage
        self._length = config.data.sequence_length
        # Three matrices of 8/3 the width hold as much as GPT's two of 4 times the width.
        self._feed_forward = -(-8 * config.model.hidden // (3 * 64)) * 64

    def prepare(self, cache: Path) -> None:
        path = self._storage / self._config.data.path
        corpus.prepare(path, self._config.tokenizer, self._storage, cache)

    def open(self, cache: Path) -> None:
        self._corpus = corpus.Corpus(cache)
        if not self.sample_count():
            raise bad_data(
                f"{self._config.data.path} has {len(self._corpus.tokens)} tokens, and one sample "
                f"of sequenceLength {self._length} needs {self._length + 1}"
            )

    def fingerprints(self) -> dict[str, str]:
        return {
            "gpt.data.path": self._corpus.text_digest,
            "gpt.tokenizer": self._corpus.tokenizer_digest,
        }

    def sample_count(self) -> int:
        return (len(self._corpus.tokens) - 1) // self._length

    def batch(self, indices: Sequence[int]) -> Batch:
        """A sample has one token more than its length: the last one's target."""
        starts = [index * self._length for index in indices]
        rows = np.stack([self._corpus.tokens[start : start + self._length + 1] for start in starts])
        tokens = len(indices) * self._length
        work = Work(tokens, len(indices), tokens, tokens * self._flops_per_token())
        return Batch({"tokens": torch.from_numpy(rows.astype(np.int64))}, work)

    def build_model(self) -> torch.nn.Module:
        with no_init_weights():
            model: torch.nn.Module = transformers.LlamaForCausalLM(self._model_config())
        return model

    def initial_weight(self, name: str, shape: torch.Size) -> torch.Tensor:
        if len(shape) == 1:  # a norm's gain
            return torch.ones(shape)
        generator = torch.Generator().manual_seed(zlib.crc32(f"{self._seed} {name}".encode()))
        return torch.randn(shape, generator=generator) * _INITIAL_DEVIATION

    def summed_loss(self, model: Callable[..., Any], tensors: Tensors) -> torch.Tensor:
        tokens = tensors["tokens"]
        logits = model(input_ids=tokens[:, :-1], use_cache=False).logits
        return torch.nn.functional.cross_entropy(
            logits.flatten(0, 1).float(), tokens[:, 1:].flatten(), reduction="sum"
        )

    def finish_export(self, folder: Path) -> dict[str, Any]:
        self._model_config().save_pretrained(folder)
        for file in self._corpus.tokenizer_folder.iterdir():
            if file.is_file():
                shutil.copyfile(file, folder / file.name)
        wanted = self._config.sample
        return {"sample": self._write_sample(folder, wanted)} if wanted else {}

    def _model_config(self) -> Any:
        sizes = self._config.model
        return transformers.LlamaConfig(
            architectures=["LlamaForCausalLM"],
            vocab_size=self._corpus.vocabulary,
            hidden_size=sizes.hidden,
            intermediate_size=self._feed_forward,
            num_hidden_layers=sizes.layers,
            num_attention_heads=sizes.heads,
            max_position_embeddings=self._length,
            **self._corpus.special_tokens,
        )

    def _flops_per_token(self) -> int:
        """PaLM's count: 6 for each weight in a matrix product, and attention with no discount for
        the causal mask."""
        layers, hidden = self._config.model.layers, self._config.model.hidden
        block = 4 * hidden * hidden + 3 * hidden * self._feed_forward
        weights = layers * block + hidden * self._corpus.vocabulary
        return 6 * weights + 12 * layers * hidden * self._length

    def _write_sample(self, folder: Path, wanted: GptSample) -> str:
        """From the export, as a user would load it."""
        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        prompt = tokenizer(wanted.prompt, add_special_tokens=False, return_tensors="pt")
        torch.manual_seed(self._seed)
        tokens = model.generate(
            prompt["input_ids"], max_new_tokens=wanted.tokens, do_sample=True, temperature=0.7
        )
        return str(tokenizer.decode(tokens[0]))
