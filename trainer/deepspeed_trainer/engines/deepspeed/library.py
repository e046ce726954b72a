"""Imports DeepSpeed. This package gets it from here, because it reads variables on import."""

import os

import torch

# DeepSpeed would probe for other accelerators, and warn when it finds none.
os.environ.setdefault("DS_ACCELERATOR", "cuda" if torch.cuda.is_available() else "cpu")

import deepspeed

__all__ = ["deepspeed"]
