"""From a table's values to a model's inputs. It is fitted on the training rows, and exported."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deepspeed_trainer.data.sources import Source
from deepspeed_trainer.workloads.forecast.series import Columns

MOST_CATEGORIES = 256


@dataclass(frozen=True)
class Encoding:
    columns: Columns
    means: list[float]  # for each column of numbers
    deviations: list[float]
    target_range: float  # which the scaled errors are a part of
    categories: list[list[str]]

    @property
    def width(self) -> int:
        return len(self.means) + sum(map(len, self.categories))

    def scaled(self, values: Any) -> NDArray[np.float32]:
        """The numbers in deviations from their means, then each category's place in its list, or -1
        for one that is not there. What is missing stays NaN."""
        numbers = (values[self.columns.numbers].to_numpy(float) - self.means) / self.deviations
        places = [
            values[key]
            .map({word: n for n, word in enumerate(known)})
            .fillna(-1)
            .mask(values[key].isna())
            for key, known in zip(self.columns.categories, self.categories, strict=True)
        ]
        return np.column_stack([numbers, *places]).astype(np.float32)

    def one_hot(self, scaled: NDArray[np.float32]) -> NDArray[np.float32]:
        """Of any number of rows. A category that is not known has no one."""
        count = len(self.means)
        ones = [
            scaled[..., count + number, None] == np.arange(len(known))
            for number, known in enumerate(self.categories)
        ]
        return np.concatenate([scaled[..., :count], *ones], axis=-1, dtype=np.float32)

    def unscaled_target(self, scaled: NDArray[Any]) -> NDArray[np.float64]:
        return scaled.astype(np.float64) * self.deviations[0] + self.means[0]


def fit(source: Source, columns: Columns, values: Any) -> Encoding:
    for key in columns.numbers:
        if values[key].isna().all():
            raise source.bad(f"the column {key!r} has no value in the rows to train on")
    categories = [sorted(values[key].dropna().unique()) for key in columns.categories]
    for key, known in zip(columns.categories, categories, strict=True):
        if len(known) > MOST_CATEGORIES:
            raise source.bad(
                f"the column {key!r} has {len(known):,} categories, such as {known[0][:40]!r}, and "
                f"may have {MOST_CATEGORIES}. Name the other columns in forecast.data.features"
            )
    numbers = values[columns.numbers]
    spread, target = numbers.std(ddof=0), numbers.iloc[:, 0]
    deviations = spread.where(numbers.max() > numbers.min(), 1).tolist()
    target_range = float(target.max() - target.min()) or 1
    return Encoding(columns, numbers.mean().tolist(), deviations, target_range, categories)
