"""Data for small encoders: small tokenizers, shards, and labelled texts."""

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
    """Each row has its own number, from `first`, as its second token. Returns the tables."""
    chance, length = np.random.default_rng(first), 12
    lengths = chance.integers(6, length + 1, rows)
    mask = np.arange(length) < lengths[:, None]
    tokens = chance.integers(5, 200, (rows, length)) * mask
    tokens[:, 1] = 5 + first + np.arange(rows)
    places = np.array([[2, 4, 0, 0], [3, 0, 0, 0], [2, 3, 5, 0]])[np.arange(rows) % 3]
    tables = {
        "input_ids": tokens.astype("i4"),
        "input_mask": mask.astype("i1"),
        "segment_ids": (mask & (np.arange(length) > 4)).astype("i1"),
        "masked_lm_positions": places.astype("i4"),
        "masked_lm_ids": (chance.integers(5, 200, places.shape) * (places > 0)).astype("i4"),
        "next_sentence_labels": np.zeros(rows, "i1"),
    } | changes
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        for key, values in tables.items():
            if values is not None:
                file.create_dataset(key, data=values, compression="gzip")
    return tables


def labelled(count, seed):
    """The label says whether the text has the word `not`."""
    chance, others = random.Random(seed), [word for word in COMMON[:40] if word != "not"]
    for _ in range(count):
        words, label = chance.choices(others, k=chance.randint(3, 8)), chance.choice(["no", "yes"])
        words[chance.randrange(len(words))] = "not" if label == "yes" else "the"
        yield {"text": " ".join(words), "label": label}
