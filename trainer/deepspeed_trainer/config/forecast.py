"""The settings of the `forecast` workload."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from deepspeed_trainer.config.base import Cel, FilePath, Model, Name, Text, refusal
from deepspeed_trainer.config.workload import WorkloadSettings

DateOrder = Literal["dayFirst", "monthFirst", "yearFirst"]
DecimalMark = Literal["point", "comma"]

_SPLITS = ("validationPath", "validationFrom", "validationFraction")
_ONE_SPLIT = Cel(
    f"[{', '.join(f'has(self.{field})' for field in _SPLITS)}].filter(given, given).size() <= 1",
    "give only one of validationPath, validationFrom and validationFraction",
)


class ForecastData(Model):
    """A table with a row for each point in time."""

    cel = (_ONE_SPLIT,)

    path: FilePath
    """A CSV or Parquet file, under the storage root or as a URL such as s3://bucket/data.csv."""
    target: Name
    """The column to forecast. Its own past is always an input."""
    features: list[Name] | None = Field(None, max_length=1024)
    """The other columns to learn from. By default, all but the time."""
    categories: list[Name] = Field([], max_length=1024)
    """Columns whose numbers stand for categories. Columns of words always do."""
    time: Name | None = None
    """The column that orders the rows. By default the first of dates, or else the file's order."""
    validation_path: FilePath | None = None
    """A second table, to validate on."""
    validation_from: Text | None = Field(None, min_length=1, max_length=64)
    """Validate on the rows from this time on, such as "2014-01-01"."""
    validation_fraction: float | None = Field(None, ge=0, lt=1)
    """Validate on this last part of the rows. With none of these three, it is 0.2."""
    missing: Literal["fill", "skip", "refuse"] = "fill"
    """An input that is missing repeats the one before, or its windows are left out, or the job
    fails. A missing target is never learnt or scored."""
    missing_values: list[float] = Field([], max_length=32)
    """Numbers that stand for a missing one in any column, such as -999."""
    missing_targets: list[float] = Field([], max_length=32)
    """The same, in the target alone, such as 0."""
    gaps: Literal["split", "fill", "ignore", "refuse"] = "split"
    """Where rows are missing in time: no window crosses the gap, or they count as rows of missing
    values, or the rows count as neighbours, or the job fails."""
    date_order: DateOrder | None = None
    """For dates such as 01/02/24, if the file leaves it open."""
    decimal: DecimalMark | None = None
    """For numbers such as 1,234, if the file leaves it open."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        splits = self.validation_path, self.validation_from, self.validation_fraction
        if sum(split is not None for split in splits) > 1:
            raise _ONE_SPLIT.broken()
        if self.target in self.categories:
            raise refusal("must not have the target, which is a number", "categories")
        if self.time in (self.target, *(self.features or ()), *self.categories):
            raise refusal("must not also be the target or a feature", "time")
        return self


class ForecastModel(Model):
    """LSTMs on top of each other, and a linear layer on their last step."""

    widths: list[Annotated[int, Field(ge=1, le=65536)]] = Field(
        [32, 16], min_length=1, max_length=32
    )
    """The width of each LSTM."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Of each LSTM's output."""


class Forecast(WorkloadSettings):
    """The next values of a column of a table. By default its schedule is oneCycle."""

    free_to_change = ("data.path", "data.validationPath", "data.dateOrder", "data.decimal")

    data: ForecastData
    window: int = Field(24, ge=1, le=100_000)
    """The rows that a forecast is made from."""
    horizon: int = Field(1, ge=1, le=10_000)
    """The rows that it forecasts."""
    model: ForecastModel = ForecastModel()
