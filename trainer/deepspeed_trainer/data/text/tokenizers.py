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
_VOCABULARY_FILES = ("tokenizer.*", "*vocab*", "*.model", "*.spm", "*.tiktoken", "tekken.json")


def load_tokenizer(field: str, folder: Path) -> Any:
    remedy = f"Add the tokenizer's files, or name one in {field.partition('.')[0]}.tokenizer"
    missing = bad_data(field, f"{folder} has no tokenizer. {remedy}")
    has_vocabulary = any(any(folder.glob(pattern)) for pattern in _VOCABULARY_FILES)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # transformers raises many types
        if not has_vocabulary:
            raise missing from error
        raise bad_data(field, f"can't load a tokenizer from {folder}: {error}") from error
    # Without tokenizer files, transformers may build one that has only special tokens.
    is_empty = len(tokenizer) <= len(tokenizer.all_special_ids) + 1
    if is_empty or (tokenizer.vocab_files_names and not has_vocabulary):
        raise missing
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


def tokenizer_differences(old: Any, new: Any) -> list[str]:
    """Describe what a model that was trained with the tokenizer `old` would miss in `new`."""
    found = []
    if lost := sorted(old.get_vocab().items() - new.get_vocab().items(), key=lambda item: item[1]):
        found.append(f"{len(lost)} other token(s) ({', '.join(token for token, _ in lost[:8])})")
    if old.chat_template and old.chat_template != new.chat_template:
        found.append("another chat template")
    return found
