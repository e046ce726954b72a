"""The modules that are trained in full beside an adapter, and saved with it.

peft trains a copy of each, so that the adapter can be switched off. Here they are only unfrozen.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from deepspeed_trainer.data.sources import bad_spec
from deepspeed_trainer.weights import stored_tensors
from deepspeed_trainer.workloads.common.saved_adapter import SavedAdapter
from dsjob_runtime.perf.language_models import text_parts


class ModulesToSave:
    """The modules of one model whose names end in given ones."""

    def __init__(self, field: str, endings: Iterable[str], model: Any) -> None:
        """`model` has no adapter. An embedding and a head that are tied are trained together."""
        modules = dict(model.named_modules())
        in_text = {p for part in text_parts(model) for p in part.parameters()}
        self._endings = set(endings)
        for ending in sorted(self._endings):
            found = (module for name, module in modules.items() if _ends_in(name, [ending]))
            if not any(p in in_text for module in found for p in module.parameters()):
                known = (n.split(".")[-2] for n, p in model.named_parameters() if p in in_text)
                problem = f"the model has no module {ending!r} with weights"
                raise bad_spec(field, f"{problem}. It has {', '.join(sorted(set(known)))}")

        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        ends = [name for name, module in modules.items() if module in (embedding, head)]
        self._are_tied = head.weight is embedding.weight and any(map(self.covers, ends))
        if self._are_tied:
            self._endings.update(name for name in ends if not self.covers(name))
        self.embedding_and_head = [name for name in ends if self.covers(name)]
        self.names = [name for name in modules if _ends_in(name, self._endings)]
        for name in self.names:
            if self.covers(name.rpartition(".")[0]):
                raise bad_spec(field, f"{name} is inside another of them. List only the outer one")

        # Each tensor's name in the adapter's file and in the model, where a tied one has only one.
        model_names = {tensor: name for name, tensor in stored_tensors(model).items()}
        state = model.state_dict(keep_vars=True) if self.names else {}
        self._keys = {k: model_names[t] for k, t in state.items() if self.covers(k)}
        self._shapes = {key: state[key].shape for key in self._keys}

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments of peft's LoraConfig."""
        if not self.names:
            return {}
        return {"modules_to_save": sorted(self._endings), "ensure_weight_tying": self._are_tied}

    def covers(self, name: str) -> bool:
        """Return whether a module or a weight is one of these modules, or inside one."""
        return any(f".{ending}." in f".{name}." for ending in self._endings)

    def unfreeze(self, model: Any) -> None:
        for name in self.names:
            model.get_submodule(name).requires_grad_(True)

    def tensors(self, weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Return the modules' tensors for the adapter's file."""
        return {key: weights[name].contiguous() for key, name in self._keys.items()}

    def check(self, saved: SavedAdapter) -> None:
        """Raise JobError unless a saved adapter has exactly these modules' tensors."""
        if unknown := set(saved.weights) - self._keys.keys():
            raise saved.unsupported(f"has the tensor {min(unknown)}")
        for key, name in self._keys.items():
            if key != name and not _are_equal(saved.weights.get(key), saved.weights.get(name)):
                raise saved.unsupported(f"has untied {key} from {name}")
        for key, shape in self._shapes.items():
            if key not in saved.weights or saved.weights[key].shape != shape:
                problem = f"has no {key} of the shape {list(shape)}, so it is for another model"
                raise saved.error(f"{problem}, or it added tokens that gpt.specialTokens lacks")


def _ends_in(name: str, endings: Iterable[str]) -> bool:
    return any(f".{name}".endswith(f".{ending}") for ending in endings)


def _are_equal(first: torch.Tensor | None, second: torch.Tensor | None) -> bool:
    return first is not None and second is not None and torch.equal(first, second)
