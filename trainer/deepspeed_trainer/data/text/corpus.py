"""Tokens on disk, so that data is tokenized once and need not fit in memory."""

import hashlib
import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from deepspeed_trainer.data.sources import bad_data
from deepspeed_trainer.data.text.tokenizing import Tokens
from dsjob_runtime.rank import records

INDEX = "index.json"  # written last: it says that the rest is whole


class Corpus:
    def __init__(self, folder: Path) -> None:
        index = json.loads((folder / INDEX).read_bytes())
        self.digest: str = index["digest"]
        self.tokens = np.memmap(folder / "tokens", index["dtype"], mode="r")
        self.of_conversations: bool = index["conversations"] > 0
        if self.of_conversations:
            self.learnt = np.memmap(folder / "learnt", np.bool_, mode="r")
            self.bounds = np.memmap(folder / "bounds", np.int64, mode="r")  # one more than samples


def is_cached(folder: Path, origin: Any) -> bool:
    try:
        return bool(json.loads((folder / INDEX).read_bytes())["origin"] == origin)
    except (OSError, ValueError):
        return False


def write(
    field: str, parts: Iterable[Tokens], vocabulary: int, length: int, folder: Path, origin: Any
) -> None:
    """`origin` is all that the tokens depend on."""
    (folder / INDEX).unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    dtype, digest = np.min_scalar_type(vocabulary - 1), hashlib.sha256()
    count = kept = cut = dropped = 0
    with (
        (folder / "tokens").open("wb") as tokens,
        (folder / "learnt").open("wb") as learnt,
        (folder / "bounds").open("wb") as bounds,
    ):
        bounds.write(np.int64(0).tobytes())
        for part in parts:
            ids, marks = part.ids, b""
            if part.learnt is not None:
                # A sample has one token more than its length, and nothing predicts its first.
                if not len(answers := np.flatnonzero(part.learnt[1 : length + 1])):
                    dropped += 1
                    continue
                kept, cut = kept + 1, cut + bool(part.learnt[length + 1 :].any())
                ids = ids[: answers[-1] + 2]
                learnt.write(marks := part.learnt[: len(ids)].tobytes())
                bounds.write(np.int64(count + len(ids)).tobytes())
            tokens.write(values := ids.astype(dtype).tobytes())
            digest.update(values + marks)
            count += len(ids)

    if dropped and not kept:
        raise bad_data(field, f"no conversation has an answer within sequenceLength ({length})")
    if count < 2:
        raise bad_data(field, "it holds no text")
    if cut or dropped:
        message = (
            f"Of {kept + dropped:,} conversations in {field}, {cut:,} are cut at sequenceLength "
            f"({length}), and {dropped:,} are left out, as no answer begins before it."
        )
        records.send(records.Notice("ConversationsCut", message, warning=True))
    print(f"Tokenized {field}: {count:,} tokens" + f" in {kept:,} conversations" * bool(kept))
    index = {"origin": origin, "digest": digest.hexdigest(), "dtype": dtype.str}
    (folder / INDEX).write_text(json.dumps(index | {"conversations": kept}))
