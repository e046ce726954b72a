"""A summary of what one rank computed in a step, before it was reduced with the other ranks'."""

import torch

from deepspeed_trainer.config.train import Train


class Fingerprinter:
    """Sums the norms of a rank's gradients as its backward passes produce them.

    Create it before the engine adds the hooks that reduce them, since hooks run in that order.
    """

    def __init__(self, model: torch.nn.Module, config: Train) -> None:
        self._norms: list[torch.Tensor] = []
        if config.on_divergence.compare_gradients and torch.distributed.get_world_size() > 1:
            for parameter in model.parameters():
                if parameter.requires_grad:
                    parameter.register_post_accumulate_grad_hook(self._measure)

    def take(self, forward: torch.Tensor) -> torch.Tensor:
        """Return `forward`, a scalar from the step's forward passes, and the sum of the norms.

        They stay on the device, because they are read only if the step is repeated.
        """
        norms, self._norms = self._norms, []
        backward = torch.stack(norms).sum().to(forward) if norms else torch.zeros_like(forward)
        return torch.stack([forward, backward])

    def _measure(self, parameter: torch.Tensor) -> None:
        if parameter.grad is not None:
            self._norms.append(fp32_norm(parameter.grad))


def fp32_norm(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor's L2 norm in at least fp32, without waiting for the device."""
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    result: torch.Tensor = torch.linalg.vector_norm(tensor.detach(), dtype=dtype)
    return result
