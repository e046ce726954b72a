"""Small `train` jobs and the files that they leave. This module does not import PyTorch."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from deepspeed_operator.controller.children.strategic_merge import merge
from tests.helpers import CORPUS, example

LENGTH, BATCH, RATE = 32, 16, 0.003
# The text has 156 samples, the last of them short. So step 10 is short too, and takes fewer
# micro-batches.
TEXT = CORPUS.encode("ascii", "ignore")[:4979].decode() + "\n"
GPT = {
    "gpt": {
        "model": {"layers": 2, "hidden": 32, "heads": 2},
        "data": {"path": "corpus.txt", "sequenceLength": LENGTH},
    },
    "globalBatchSize": BATCH,
    "microBatchSize": 5,
    "precision": "fp32",
    "optimizer": {"lr": RATE, "weightDecay": 0.1},
    "stop": {"steps": 12},
}
CHAT = {
    "path": "chat.jsonl",
    "sequenceLength": 96,
    "chatTemplate": "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}",
}
SPIRALS = example("custom.yaml")["spec"]["train"]


def gpt(**changes):
    return merge(GPT, changes)


def spirals(**changes):
    return merge(SPIRALS, changes)


def write_chat(storage):
    """Conversations of mixed length."""
    words = TEXT.split()
    turns = [
        (" ".join(words[n : n + 1 + n % 4]), " ".join(words[n : n + 1 + n % 7])) for n in range(23)
    ]
    records = (json.dumps({"instruction": a, "output": b}) + "\n" for a, b in turns)
    (storage / "chat.jsonl").write_text("".join(records))


@dataclass
class RunFiles:
    folder: Path

    @property
    def lines(self):
        path = self.folder / "metrics.jsonl"
        return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []

    def each(self, name):
        return [line.get(name) for line in self.lines]

    @property
    def result(self):
        return json.loads((self.folder / "result.json").read_text())

    @property
    def checkpoints(self):
        return sorted(path.parent for path in self.folder.glob("checkpoints/*/manifest.json"))

    @property
    def saved_state(self):
        return json.loads((self.checkpoints[-1] / "manifest.json").read_text())["state"]

    @property
    def seen(self):
        """The outcome that tests/scripts/runs.py recorded."""
        return json.loads(self.folder.with_name(f"{self.folder.name}.json").read_text())


def close_to(expected, tolerance):
    return pytest.approx(expected, abs=tolerance, rel=0)
