"""Save scikit-learn's 1,797 handwritten digits (UCI, by Alpaydin and Kaynak) under a folder.

They go into train/ and test/ by class for vit.yaml, with questions about them for vlm-*.yaml.
"""

import json
import sys
from pathlib import Path

from PIL import Image
from sklearn.datasets import load_digits  # pip install scikit-learn

root, digits, questions = Path(sys.argv[1]), load_digits(), {"train": [], "test": []}
for number, (values, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
    part = "train" if number % 5 else "test"
    file = f"{part}/{digit}/{number:04d}.png"
    (root / file).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((values * 255 / 16).astype("uint8")).save(root / file)
    record = {"image": file, "instruction": "<image>Which digit is this?", "output": str(digit)}
    questions[part].append(json.dumps(record) + "\n")
for part, lines in questions.items():
    (root / f"{part}.jsonl").write_text("".join(lines))
