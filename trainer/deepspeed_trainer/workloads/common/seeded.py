"""Seeded RNGs and initial weights that depend on a seed and a name, not on engine or rank."""

import zlib

import torch

DEFAULT_STD = 0.02  # as in BERT, GPT-2 and Llama


def generator(seed: int, name: str, device: torch.device | str = "cpu") -> torch.Generator:
    """Return an RNG that is determined by `seed` and `name`."""
    device = "cpu" if str(device) == "meta" else device  # meta has no RNG, and needs none
    return torch.Generator(device).manual_seed(zlib.crc32(f"{seed} {name}".encode()))


def normal_weight(
    seed: int, name: str, shape: torch.Size, std: float = DEFAULT_STD
) -> torch.Tensor:
    """Return zeros for a bias, ones for a norm's gain, and normal values for anything else."""
    if len(shape) == 1:
        return torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)
    return torch.randn(shape, generator=generator(seed, name)) * std


def uniform_weight(seed: int, name: str, shape: torch.Size, bound: float) -> torch.Tensor:
    return torch.empty(shape).uniform_(-bound, bound, generator=generator(seed, name))
