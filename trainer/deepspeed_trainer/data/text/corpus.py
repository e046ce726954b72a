"""A token cache on disk, so that data is tokenized once and need not fit in memory."""

import hashlib
import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from deepspeed_trainer.data.sources import bad_data
from deepspeed_trainer.data.text.tokenization import Tokens
from dsjob_runtime.rank import records

INDEX = "index.json"  # written last, so it marks the cache as complete


class Corpus:
    """Memory-mapped tokens: one stream of text, or conversations with a loss mask."""

    def __init__(self, folder: Path) -> None:
        index = json.loads((folder / INDEX).read_bytes())
        self.digest: str = index["digest"]
        self.tokens = np.memmap(folder / "tokens", index["dtype"], mode="r")
        self.has_conversations: bool = index["conversations"] > 0
        if self.has_conversations:  # "learnt" is the loss mask's file
            self.loss_mask = np.memmap(folder / "learnt", np.bool_, mode="r")
            self.bounds = np.memmap(folder / "bounds", np.int64, mode="r")  # offsets, N + 1


def is_cached(folder: Path, cache_key: Any) -> bool:
    """Return whether `folder` holds a complete cache that was written with `cache_key`."""
    try:
        return bool(json.loads((folder / INDEX).read_bytes())["origin"] == cache_key)
    except (OSError, ValueError):
        return False


def write(
    field: str, chunks: Iterable[Tokens], vocab_size: int, length: int, folder: Path, cache_key: Any
) -> None:
    """Write the tokens to `folder`, truncating conversations to `length`.

    `cache_key` must cover everything that the tokens depend on.
    """
    (folder / INDEX).unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    dtype = np.min_scalar_type(vocab_size - 1)
    digest = hashlib.sha256()
    count = kept = truncated = dropped = 0
    with (
        (folder / "tokens").open("wb") as tokens,
        (folder / "learnt").open("wb") as loss_mask,
        (folder / "bounds").open("wb") as bounds,
    ):
        bounds.write(np.int64(0).tobytes())
        for chunk in chunks:
            ids = chunk.ids
            mask_bytes = b""
            if chunk.loss_mask is not None:
                # A sample has one token more than its length, and nothing predicts its first.
                answers = np.flatnonzero(chunk.loss_mask[1 : length + 1])
                if not len(answers):
                    dropped += 1
                    continue
                kept += 1
                if chunk.loss_mask[length + 1 :].any():
                    truncated += 1
                ids = ids[: answers[-1] + 2]
                mask_bytes = chunk.loss_mask[: len(ids)].tobytes()
                loss_mask.write(mask_bytes)
                bounds.write(np.int64(count + len(ids)).tobytes())
            values = ids.astype(dtype).tobytes()
            tokens.write(values)
            digest.update(values + mask_bytes)
            count += len(ids)

    if dropped and not kept:
        raise bad_data(field, f"no conversation has an answer within sequenceLength ({length})")
    if count < 2:
        raise bad_data(field, "it holds no text")
    if truncated or dropped:
        message = (
            f"Of {kept + dropped:,} conversations in {field}, {truncated:,} are truncated at "
            f"sequenceLength ({length}), and {dropped:,} are dropped because no answer begins "
            "within it."
        )
        records.send(records.Notice("ConversationsCut", message, warning=True))
    detail = f" in {kept:,} conversations" if kept else ""
    print(f"Tokenized {field}: {count:,} tokens{detail}")
    index = {"origin": cache_key, "digest": digest.hexdigest(), "dtype": dtype.str}
    (folder / INDEX).write_text(json.dumps(index | {"conversations": kept}))
