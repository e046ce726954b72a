"""First weights that depend on the seed and their names, and so on no engine or rank."""

import zlib

import torch

DEVIATION = 0.02  # BERT's, GPT-2's and Llama's


def generator(seed: int, name: str, device: torch.device | str = "cpu") -> torch.Generator:
    device = "cpu" if str(device) == "meta" else device  # which has none, and draws nothing
    return torch.Generator(device).manual_seed(zlib.crc32(f"{seed} {name}".encode()))


def usual_weight(
    seed: int, name: str, shape: torch.Size, deviation: float = DEVIATION
) -> torch.Tensor:
    """Biases are zero, the gains of norms are one, and all else is small and normal."""
    if len(shape) == 1:
        return torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)
    return torch.randn(shape, generator=generator(seed, name)) * deviation


def uniform_weight(seed: int, name: str, shape: torch.Size, bound: float) -> torch.Tensor:
    return torch.empty(shape).uniform_(-bound, bound, generator=generator(seed, name))
