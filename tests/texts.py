"""Test data for small encoders: tokenizers, HDF5 shards and labelled texts."""

import collections
import random
import re
import string

import h5py
import numpy as np
import transformers

from tests.helpers import CORPUS

WORDS = re.findall(r"[a-z]+", CORPUS.lower())
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
COMMON = [word for word, _ in collections.Counter(WORDS).most_common(200)]
LETTERS = [mark + letter for mark in ("", "##") for letter in string.ascii_lowercase]


def write_tokenizer(folder, pieces=COMMON):
    vocabulary = {word: number for number, word in enumerate(SPECIAL + pieces)}
    transformers.BertTokenizer(vocabulary).save_pretrained(folder)


def write_shard(path, rows, first=0, **changes):
    """Write a shard and return its datasets. A row's second token is 5 + `first` + its index."""
    rng = np.random.default_rng(first)
    length = 12
    lengths = rng.integers(6, length + 1, rows)
    mask = np.arange(length) < lengths[:, None]
    tokens = rng.integers(5, 200, (rows, length)) * mask
    tokens[:, 1] = 5 + first + np.arange(rows)
    positions = np.array([[2, 4, 0, 0], [3, 0, 0, 0], [2, 3, 5, 0]])[np.arange(rows) % 3]
    datasets = {
        "input_ids": tokens.astype("i4"),
        "input_mask": mask.astype("i1"),
        "segment_ids": (mask & (np.arange(length) > 4)).astype("i1"),
        "masked_lm_positions": positions.astype("i4"),
        "masked_lm_ids": (rng.integers(5, 200, positions.shape) * (positions > 0)).astype("i4"),
        "next_sentence_labels": np.zeros(rows, "i1"),
    } | changes
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        for key, values in datasets.items():
            if values is not None:
                file.create_dataset(key, data=values, compression="gzip")
    return datasets


def labelled(count, seed):
    """Yield records whose label is whether the text has the word `not`."""
    rng = random.Random(seed)
    others = [word for word in COMMON[:40] if word != "not"]
    for _ in range(count):
        words = rng.choices(others, k=rng.randint(3, 8))
        label = rng.choice(["no", "yes"])
        words[rng.randrange(len(words))] = "not" if label == "yes" else "the"
        yield {"text": " ".join(words), "label": label}
