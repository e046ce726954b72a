"""A text file as tokens on disk, so that it is tokenized once and need not fit in memory."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np

from deepspeed_trainer.workloads.gpt.text import bad_data, read_blocks
from deepspeed_trainer.workloads.gpt.tokenizers import encode, load_tokenizer


class Corpus:
    """What `prepare` left in a cache folder."""

    def __init__(self, cache: Path) -> None:
        index = json.loads((cache / "index.json").read_text())
        self.tokenizer_folder = cache / "tokenizer"
        self.text_digest: str = index["text"]
        self.tokenizer_digest: str = index["tokenizer"]
        self.vocabulary: int = index["vocabulary"]
        self.special_tokens: dict[str, int | None] = index["special"]
        self.tokens = np.memmap(cache / "tokens.bin", index["dtype"], mode="r")


def prepare(path: Path, tokenizer_name: str | None, storage: Path, cache: Path) -> None:
    try:
        status = path.stat()
    except OSError as error:
        raise bad_data(f"can't read {path}: {error.strerror}") from error
    source = [str(path), status.st_size, status.st_mtime_ns, tokenizer_name]
    if _cached_source(cache) == source:
        return
    shutil.rmtree(cache, ignore_errors=True)
    cache.mkdir(exist_ok=True)

    tokenizer = load_tokenizer(tokenizer_name, storage)
    tokenizer.save_pretrained(cache / "tokenizer")
    dtype = np.min_scalar_type(len(tokenizer) - 1)
    text_digest = hashlib.sha256()
    with (cache / "tokens.bin").open("wb") as file:
        for block in read_blocks(path):
            text_digest.update(block.encode())
            file.write(encode(block, tokenizer if tokenizer_name else None).astype(dtype).tobytes())
        if not file.tell():
            raise bad_data(f"{path} holds no text")
    vocabulary = json.dumps(tokenizer.get_vocab(), sort_keys=True).encode()
    index = {
        "source": source,
        "text": text_digest.hexdigest(),
        "tokenizer": hashlib.sha256(vocabulary).hexdigest(),
        "vocabulary": len(tokenizer),
        "special": {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id")},
        "dtype": dtype.str,
    }
    (cache / "index.json").write_text(json.dumps(index))  # last: it says that the rest is whole


def _cached_source(cache: Path) -> object:
    try:
        return json.loads((cache / "index.json").read_text())["source"]
    except (OSError, ValueError):
        return None
