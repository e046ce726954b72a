"""Save scikit-learn's 1,797 handwritten digits (UCI, by Alpaydin and Kaynak) under a folder.

It writes train/ and test/ with a folder per class, for vit.yaml, and question-answer records in
train.jsonl and test.jsonl, for vlm-*.yaml.
"""

import json
import sys
from pathlib import Path

from PIL import Image
from sklearn.datasets import load_digits  # pip install scikit-learn

root = Path(sys.argv[1])
digits = load_digits()
questions = {"train": [], "test": []}
for number, (values, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
    split = "train" if number % 5 else "test"
    file = f"{split}/{digit}/{number:04d}.png"
    (root / file).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((values * 255 / 16).astype("uint8")).save(root / file)
    record = {"image": file, "instruction": "<image>Which digit is this?", "output": str(digit)}
    questions[split].append(json.dumps(record) + "\n")
for split, lines in questions.items():
    (root / f"{split}.jsonl").write_text("".join(lines))
