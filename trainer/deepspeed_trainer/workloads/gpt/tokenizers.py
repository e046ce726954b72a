"""Text to tokens: by bytes, or by a tokenizer that the job names."""

from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import transformers
from numpy.typing import NDArray
from transformers.convert_slow_tokenizer import bytes_to_unicode

from dsjob_runtime import failures
from dsjob_runtime.failures import JobError


def load_tokenizer(name: str | None, storage: Path) -> Any:
    if name is None:
        return _byte_tokenizer()
    source = str(storage / name) if (storage / name).exists() else name
    try:
        return transformers.AutoTokenizer.from_pretrained(source)
    except (OSError, ValueError) as error:
        raise JobError(
            failures.INVALID_DATA,
            f"spec.train.gpt.tokenizer: can't load {name!r} from a folder or the hub: {error}",
        ) from error


def encode(text: str, tokenizer: Any | None) -> NDArray[np.integer]:
    if tokenizer is None:
        return np.frombuffer(text.encode(), np.uint8)
    return np.array(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def _byte_tokenizer() -> Any:
    """Gives each byte its own value as its id, so that an export works in plain transformers."""
    vocabulary = {character: byte for byte, character in bytes_to_unicode().items()}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(
        add_prefix_space=False, use_regex=False
    )
    core.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)
