"""Tokenizers: one that a job names, or one that takes each byte for a token."""

import hashlib
import json
from pathlib import Path
from typing import Any

import tokenizers
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from deepspeed_trainer.data.sources import bad_data

BYTES = "bytes"  # the name of the second kind


def load_tokenizer(field: str, folder: Path) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # it raises many kinds
        raise bad_data(field, f"can't load a tokenizer from {folder}: {error}") from error
    # With no tokenizer's files, transformers may make one that knows no words.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        workload = field.partition(".")[0]
        raise bad_data(field, f"{folder} has no tokenizer. Name one in {workload}.tokenizer")
    return tokenizer


def vocabulary_digest(tokenizer: Any) -> str:
    return hashlib.sha256(json.dumps(tokenizer.get_vocab(), sort_keys=True).encode()).hexdigest()


def byte_tokenizer() -> Any:
    """Gives each byte its own value as its id, so that an export works in plain transformers."""
    vocabulary = {character: byte for byte, character in bytes_to_unicode().items()}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(
        add_prefix_space=False, use_regex=False
    )
    core.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, name_or_path=BYTES)
