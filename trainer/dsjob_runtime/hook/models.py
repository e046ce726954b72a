"""What the hook can tell from a model itself: a formula for its FLOPs, and how it is run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from dsjob_runtime.perf.language_models import Formula, inference_flops, products, training_flops

_HALF = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class LanguageModel:
    """The FLOPs of a transformers causal language model, whatever kernels it uses."""

    training: Formula
    inference: Formula
    head_weights: float
    trains_head: bool
    has_towers: bool  # for images or audio

    def call(self, kwargs: dict[str, Any]) -> Callable[[int], float]:
        """Return the FLOPs of one sequence in the call that is about to run, by its length."""
        has_backward = torch.is_grad_enabled()
        formula = self.training if has_backward else self.inference
        per_logits = 2 * self.head_weights * (2 + self.trains_head if has_backward else 1)
        cache, kept = kwargs.get("past_key_values"), kwargs.get("logits_to_keep")
        cached = cache.get_seq_length() if hasattr(cache, "get_seq_length") else 0  # type: ignore[union-attr]
        cached = cached if isinstance(cached, int) else 0  # a tensor would have to be waited for
        kept = kept if isinstance(kept, int) else 0

        def flops(length: int) -> float:
            without_logits = max(0, length - kept) if kept else 0
            share = length / max(1, cached + length)
            return formula(cached + length) * share - per_logits * without_logits

        return flops


def language_model(model: Any) -> LanguageModel | None:
    """Return the formulas of a model, or None unless it is a causal LM that they cover."""
    if isinstance(model, torch.nn.DataParallel):
        model = model.module
    model = getattr(model, "_orig_mod", model)  # torch.compile's
    if _own_class(model).__module__.startswith("peft.") and hasattr(model, "get_base_model"):
        if model.active_peft_config.peft_type != "LORA":
            return None
        model = model.get_base_model()
    kind = _own_class(model)
    is_causal = kind.__name__.endswith(("ForCausalLM", "LMHeadModel"))
    if not (is_causal and kind.__module__.startswith("transformers.")):
        return None
    # Other methods pack their weights in ways that the formula can't read.
    is_quantized = getattr(model.config, "quantization_config", None)
    if is_quantized and getattr(model, "quantization_method", None) != "bitsandbytes":
        return None
    if not (formula := training_flops(model)):
        return None
    head, config = model.get_output_embeddings(), model.config.get_text_config()
    weights = list(products(head, config)) if head else []
    return LanguageModel(
        training=formula,
        inference=inference_flops(model),
        head_weights=sum(used for _, used in weights),
        trains_head=any(weight.requires_grad for weight, _ in weights),
        has_towers=config is not model.config,
    )


def tensor_parallel_size(model: torch.nn.Module) -> int:
    """Return the number of ranks that PyTorch's tensor parallelism splits a model over."""
    meshes = {weight.device_mesh for weight in model.parameters() if hasattr(weight, "device_mesh")}
    if not is_fully_sharded(model):
        return max((mesh.size() for mesh in meshes), default=1)
    named = [mesh for mesh in meshes if "tp" in (mesh.mesh_dim_names or ())]
    return max((mesh.size(mesh.mesh_dim_names.index("tp")) for mesh in named), default=1)


def is_fully_sharded(model: torch.nn.Module) -> bool:
    """Return whether any part of a model is under FSDP, of either version."""
    kinds = {kind.__name__ for part in model.modules() for kind in type(part).__mro__}
    return not kinds.isdisjoint(["FSDPModule", "FullyShardedDataParallel"])


def computes_in_16_bits(model: Any, device: torch.device) -> bool:
    """Return whether the call that is about to run uses half or mixed precision."""
    model = getattr(model, "_orig_mod", model)
    policy = getattr(model, "mixed_precision", None)  # FSDP's
    if hasattr(model, "_get_fsdp_state"):
        policy = model._get_fsdp_state()._mp_policy
    return (
        (device.type == "cuda" and torch.is_autocast_enabled())
        or hasattr(model, "_original_forward")  # Accelerate has wrapped it in autocast
        or getattr(policy, "param_dtype", None) in _HALF
        or any(weight.dtype in _HALF for weight in model.parameters())
    )


def _own_class(model: Any) -> type:
    """Return a model's class. FSDP2 gives it a new one, with the old one as its second base."""
    bases = type(model).__bases__
    return bases[1] if bases[0].__name__ == "FSDPModule" else type(model)
