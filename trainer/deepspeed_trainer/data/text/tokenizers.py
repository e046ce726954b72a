"""Load a pretrained tokenizer, or build a byte-level one."""

import hashlib
import json
from pathlib import Path
from typing import Any

import tokenizers
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from deepspeed_trainer.data.sources import bad_data

BYTES = "bytes"  # the byte tokenizer's `name_or_path`


def load_tokenizer(field: str, folder: Path) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # transformers raises many types
        raise bad_data(field, f"can't load a tokenizer from {folder}: {error}") from error
    # Without tokenizer files, transformers may build one that has only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        workload = field.partition(".")[0]
        raise bad_data(field, f"{folder} has no tokenizer. Name one in {workload}.tokenizer")
    return tokenizer


def vocabulary_digest(tokenizer: Any) -> str:
    return hashlib.sha256(json.dumps(tokenizer.get_vocab(), sort_keys=True).encode()).hexdigest()


def byte_tokenizer() -> Any:
    """Return a tokenizer whose ids are byte values. Plain transformers can load its export."""
    vocabulary = {character: byte for byte, character in bytes_to_unicode().items()}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(
        add_prefix_space=False, use_regex=False
    )
    core.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, name_or_path=BYTES)
