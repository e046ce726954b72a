"""A reward model: the decoder with a head that scores a whole answer, trained on pairs."""

import copy
import json
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.functional import logsigmoid

from deepspeed_trainer.contracts import Batch, Samples, Segment, Tensors
from deepspeed_trainer.data.sources import bad_spec
from deepspeed_trainer.data.text.preferences import ScoredTokenization
from deepspeed_trainer.data.text.tokenization import Tokenization
from deepspeed_trainer.weights import WeightFiles
from deepspeed_trainer.workloads.common import seeded
from deepspeed_trainer.workloads.common.causal_lm import head, packing
from deepspeed_trainer.workloads.common.language_model import LanguageModel
from deepspeed_trainer.workloads.common.pretrained import entry_files
from deepspeed_trainer.workloads.gpt.exports import Exports, Weights
from deepspeed_trainer.workloads.gpt.objectives import preference
from deepspeed_trainer.workloads.gpt.samples import TokenSamples

_SCORE = "score.weight"  # as transformers' sequence classifiers name it


class _Pairs(preference.Pairs):
    """`last` has the position of each row's last token, in the flattened inputs."""

    def batch(self, indices: Sequence[int], epoch: int) -> Batch:
        batch = super().batch(indices, epoch)
        lengths, width = batch.tensors["inputCounts"], batch.tensors["inputs"].shape[1]
        ends = (
            lengths.cumsum(0) if self.source.packs else lengths + width * torch.arange(len(lengths))
        )
        margins = torch.tensor([self.source.value(2 * index) for index in indices])
        # No logits are computed.
        flops, hardware_flops = self.source.flops.packed(lengths.tolist(), targets=0)
        work = batch.work._replace(flops=flops, hardware_flops=hardware_flops)
        return Batch(batch.tensors | {"last": ends - 1, "margins": margins}, work)


class _Exports(Exports):
    """Writes a sequence classifier with one label, and with any adapter merged in."""

    def finish(self, folder: Path, weights: Weights, dtype: torch.dtype) -> None:
        self._save_configs(folder, dtype)
        (folder / "generation_config.json").unlink(missing_ok=True)
        config = json.loads((folder / "config.json").read_bytes()) | {
            "architectures": [_classifier_class(self.model).__name__],
            "id2label": {"0": "LABEL_0"},
            "label2id": {"LABEL_0": 0},
            "pad_token_id": _pad_token_id(self.model),
        }
        (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")

    def write_adapter(self, folder: Path, weights: Weights) -> None:
        raise bad_spec(
            "gpt.objective", "a reward model can be exported only with its adapter merged"
        )


class Reward(preference.Preference):
    """The Bradley-Terry loss: the chosen answer should score higher than the rejected one."""

    exports = _Exports

    def check(self) -> None:
        """Refuse a model whose export transformers would not load as a sequence classifier."""
        meta_model, config = self.model.meta_model, copy.deepcopy(self.model.config)
        config.num_labels, classifier = 1, _classifier_class(self.model)
        with torch.device("meta"):
            expected = set(classifier(config).state_dict()) if classifier else None
        prefix = f"{_head_name(meta_model)}."
        own = {name for name in meta_model.state_dict() if not name.startswith(prefix)}
        if expected != {*own, _SCORE}:
            problem = (
                f"transformers has no plain sequence classifier for {config.model_type} models"
            )
            raise bad_spec("gpt.objective.name", f"{problem}, so this can't be a reward model")

    def tokenization(self, **rules: Any) -> Tokenization:
        return ScoredTokenization(**rules, pad_token_id=_pad_token_id(self.model))

    def samples(self, rows: TokenSamples) -> Samples:
        return _Pairs(rows)

    def adapt(self, model: Any) -> None:
        super().adapt(model)
        width = self.model.meta_model.get_output_embeddings().in_features
        delattr(model, _head_name(self.model.meta_model))
        model.score = torch.nn.Linear(width, 1, bias=False)
        model.forward = types.MethodType(_scores, model)

    def initial_weight(self, name: str, shape: torch.Size) -> torch.Tensor | None:
        if name != _SCORE:
            return super().initial_weight(name, shape)
        if folder := self.model.folder:  # with tied embeddings, it may be a reward model already
            files = WeightFiles(folder, entry_files(folder))
            if name in files and files.shapes[name] == shape:
                return files[name]
        return seeded.normal_weight(self.context.seed, name, shape)

    def summed_loss(self, model: Callable[..., Any], tensors: Tensors) -> Tensors:
        layout = packing.model_kwargs(tensors)
        scores = model(input_ids=tensors["inputs"], last=tensors["last"], use_cache=False, **layout)
        chosen, rejected = scores.view(2, -1)
        losses = -logsigmoid(chosen - rejected - tensors["margins"])
        penalties = self.settings.center_rewards * (chosen + rejected).square()
        return preference.pair_sums(losses + penalties, chosen, rejected)

    def _show_row(self, inputs: list[int], targets: list[int]) -> list[Segment]:
        """Mark the token that is scored."""
        return super()._show_row(inputs[:-1] or inputs, targets[1:] or targets)


def _scores(model: Any, *, last: torch.Tensor, **inputs: Any) -> torch.Tensor:
    hidden = head.hidden_states(model, **inputs).flatten(0, 1).index_select(0, last)
    scores: torch.Tensor = model.score(hidden)
    return scores.flatten().float()


def _head_name(meta_model: Any) -> str:
    output = meta_model.get_output_embeddings()
    return str(next(name for name, module in meta_model.named_modules() if module is output))


def _classifier_class(model: LanguageModel) -> Any:
    if model.config.get_text_config() is not model.config:  # it is multimodal
        return None
    return transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING.get(type(model.config), None)


def _pad_token_id(model: LanguageModel) -> int | None:
    """Return the token that a user of the export would pad with."""
    ids = model.tokenizer.pad_token_id, model.tokenizer.eos_token_id
    return next((i for i in ids if i is not None and i < model.config.vocab_size), None)
