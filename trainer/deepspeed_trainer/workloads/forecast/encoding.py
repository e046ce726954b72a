"""Standardization and one-hot encoding of a table, fitted on the training rows and exported."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deepspeed_trainer.data.sources import Source
from deepspeed_trainer.workloads.forecast.series import Columns

MAX_CATEGORIES = 256


@dataclass(frozen=True)
class Encoding:
    """The fitted statistics and vocabularies. Its fields are keys of forecast.json."""

    columns: Columns
    means: list[float]  # of each numeric column
    deviations: list[float]
    target_range: float  # the scaled error metrics are fractions of this
    categories: list[list[str]]

    @property
    def width(self) -> int:
        """The number of input features after one-hot encoding."""
        return len(self.means) + sum(map(len, self.categories))

    def scaled(self, values: Any) -> NDArray[np.float32]:
        """Return the standardized numeric columns, followed by each category's index.

        An unknown category is -1, and a missing value stays NaN.
        """
        numbers = (values[self.columns.numbers].to_numpy(float) - self.means) / self.deviations
        codes = [
            values[key]
            .map({category: n for n, category in enumerate(known)})
            .fillna(-1)
            .mask(values[key].isna())
            for key, known in zip(self.columns.categories, self.categories, strict=True)
        ]
        return np.column_stack([numbers, *codes]).astype(np.float32)

    def one_hot(self, scaled: NDArray[np.float32]) -> NDArray[np.float32]:
        """Expand the category indices on the last axis. An unknown category is all zeros."""
        count = len(self.means)
        indicators = [
            scaled[..., count + number, None] == np.arange(len(known))
            for number, known in enumerate(self.categories)
        ]
        return np.concatenate([scaled[..., :count], *indicators], axis=-1, dtype=np.float32)

    def unscaled_target(self, scaled: NDArray[Any]) -> NDArray[np.float64]:
        return scaled.astype(np.float64) * self.deviations[0] + self.means[0]


def fit(source: Source, columns: Columns, values: Any) -> Encoding:
    """Fit an encoding to the training rows."""
    for key in columns.numbers:
        if values[key].isna().all():
            raise source.error(f"the column {key!r} has no value in the training rows")
    categories = [sorted(values[key].dropna().unique()) for key in columns.categories]
    for key, known in zip(columns.categories, categories, strict=True):
        if len(known) > MAX_CATEGORIES:
            raise source.error(
                f"the column {key!r} has {len(known):,} categories, such as {known[0][:40]!r}, but "
                f"the limit is {MAX_CATEGORIES}. List the other columns in forecast.data.features"
            )
    numbers = values[columns.numbers]
    stds = numbers.std(ddof=0)
    target = numbers.iloc[:, 0]
    deviations = stds.where(numbers.max() > numbers.min(), 1).tolist()
    target_range = float(target.max() - target.min()) or 1
    return Encoding(columns, numbers.mean().tolist(), deviations, target_range, categories)
