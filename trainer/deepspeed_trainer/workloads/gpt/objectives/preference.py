"""What the objectives that judge whole answers share: their batches, and log-probabilities."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from deepspeed_trainer.contracts import Batch, Samples, Segment, Tensors
from deepspeed_trainer.data import preview
from deepspeed_trainer.data.text.preferences import PairTokenization
from deepspeed_trainer.data.text.tokenization import Tokenization
from deepspeed_trainer.workloads.common.dropout import disable_dropout
from deepspeed_trainer.workloads.common.losses import NO_TARGET
from deepspeed_trainer.workloads.gpt.objectives.base import Objective, model_inputs
from deepspeed_trainer.workloads.gpt.samples import Row, TokenSamples


def collate(source: TokenSamples, rows: list[Row], samples: int) -> Batch:
    """Return a batch of rows whose loss has one term for each sample.

    `rows` has the row of each entry of `targets`. `inputCounts` and `targetCounts` are by row.
    """
    batch = source.collate(rows)
    counts = [np.count_nonzero(labels[1:] != NO_TARGET) for _, labels in rows]
    entries = counts if source.packs else batch.tensors["targets"].shape[1]
    tensors = {
        "rows": torch.from_numpy(np.repeat(np.arange(len(rows)), entries)),
        "inputCounts": torch.tensor([len(tokens) - 1 for tokens, _ in rows]),
        "targetCounts": torch.tensor(counts),
    }
    return Batch(batch.tensors | tensors, batch.work._replace(weight=samples, samples=samples))


@dataclass(frozen=True)
class Pairs(Samples):
    """Two rows for each sample. A batch has all the chosen rows, and then all the rejected ones."""

    source: TokenSamples

    def __len__(self) -> int:
        return len(self.source) // 2

    def batch(self, indices: Sequence[int], epoch: int) -> Batch:
        return collate(self.source, self.rows(indices), len(indices))

    def rows(self, indices: Sequence[int]) -> list[Row]:
        return [self.source.row(2 * index + side) for side in (0, 1) for index in indices]

    def lengths(self) -> NDArray[np.integer] | None:
        lengths = self.source.lengths()
        return None if lengths is None else lengths[::2] + lengths[1::2]

    def mixture(self) -> list[tuple[int, float]] | None:
        sources = self.source.mixture()
        return [(size // 2, weight) for size, weight in sources] if sources else None


class Preference(Objective):
    """An objective that judges whole answers. By default they come in pairs."""

    rows_per_sample = 2

    def tokenization(self, **rules: Any) -> Tokenization:
        return PairTokenization(**rules)

    def samples(self, rows: TokenSamples) -> Samples:
        return Pairs(rows)

    def show_sample(self, tensors: Tensors) -> list[Segment]:
        return self._show_rows(tensors, ["Chosen: ", "\nRejected: "])

    def adapt(self, model: Any) -> None:
        """Turn off the base model's dropout, whose noise would drown the answers' differences."""
        disable_dropout(m for name, m in model.named_modules() if "lora_dropout" not in name)

    def _show_rows(self, tensors: Tensors, titles: list[str]) -> list[Segment]:
        segments = []
        for title, row in zip(titles, preview.rows(tensors), strict=True):
            segments += [Segment(title, trained=False), *self._show_row(*row)]
        return segments

    def _show_row(self, inputs: list[int], targets: list[int]) -> list[Segment]:
        return preview.segments(self.model.tokenizer, inputs, targets)


def token_log_probs(model: Callable[..., Any], tensors: Tensors) -> torch.Tensor:
    """Return the log-probability of each entry of `targets`, or 0 where there is no target."""
    losses: torch.Tensor = model(**model_inputs(tensors), per_token=True)
    return -losses.double()  # the sums are large, and the loss depends on their differences


def sum_by_row(values: torch.Tensor, tensors: Tensors) -> torch.Tensor:
    """Add up values of the entries of `targets`."""
    return values.new_zeros(len(tensors["targetCounts"])).index_add(0, tensors["rows"], values)


def log_probs(model: Callable[..., Any], tensors: Tensors) -> torch.Tensor:
    """Return the log-probability of each row's answer."""
    return sum_by_row(token_log_probs(model, tensors), tensors)


def pair_sums(losses: torch.Tensor, chosen: torch.Tensor, rejected: torch.Tensor) -> Tensors:
    """Return the summed loss and metrics, given each pair's loss and its two rewards."""
    return {
        "loss": losses.sum().float(),
        "rewards/chosen": chosen.sum(),
        "rewards/rejected": rejected.sum(),
        "rewards/margins": (chosen - rejected).sum(),
        "rewards/accuracies": (chosen > rejected).sum(),
    }
