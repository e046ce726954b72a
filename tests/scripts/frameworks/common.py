"""What the frameworks' scripts share. Like them, it knows nothing of dsjob.

Each is run as `SCRIPT MODEL OUTPUT`, trains for six steps, and saves the losses that it saw.
"""

import json
import os
import sys
from pathlib import Path

import torch
import transformers

MODEL, OUTPUT = sys.argv[1], Path(sys.argv[2])
STEPS, ROWS, LENGTH, RATE = 6, 2, 24, 0.01


def language_model():
    transformers.set_seed(0)
    # PyTorch's FLOP counter takes the CPU's fused attention for free.
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="eager")


def token_rows(count):
    return list(torch.randint(256, (count, LENGTH), generator=torch.Generator().manual_seed(1)))


def save_losses(losses):
    (OUTPUT / f"losses-{os.environ['RANK']}.json").write_text(json.dumps(losses))
