"""Settings of the `forecast` workload."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from deepspeed_trainer.config.base import Cel, Encoding, FilePath, Model, Name, Text, field_error
from deepspeed_trainer.config.workload import WorkloadSettings

DateOrder = Literal["dayFirst", "monthFirst", "yearFirst"]
DecimalMark = Literal["point", "comma"]

_SPLITS = ("validationPath", "validationFrom", "validationFraction")
_ONE_SPLIT = Cel(
    f"[{', '.join(f'has(self.{field})' for field in _SPLITS)}].filter(given, given).size() <= 1",
    "give only one of validationPath, validationFrom and validationFraction",
)


class ForecastData(Model):
    """A time series, as a table with one row per time step."""

    cel = (_ONE_SPLIT,)

    path: FilePath
    """CSV or Parquet file, relative to the storage root, or a URL such as s3://bucket/data.csv."""
    target: Name
    """Column to forecast. Its past values are always an input."""
    features: list[Name] | None = Field(None, max_length=1024)
    """Other input columns. Defaults to all but the time column."""
    categories: list[Name] = Field([], max_length=1024)
    """Numeric columns to treat as categorical. Text columns always are."""
    time: Name | None = None
    """Column to sort the rows by. Defaults to the first date column, or else the file's order."""
    validation_path: FilePath | None = None
    """A second table, used for validation."""
    validation_from: Text | None = Field(None, min_length=1, max_length=64)
    """Use the rows from this time on for validation, such as "2014-01-01"."""
    validation_fraction: float | None = Field(None, ge=0, lt=1)
    """Fraction of the rows, taken from the end, to use for validation. Defaults to 0.2 unless
    `validationPath` or `validationFrom` is set."""
    missing: Literal["fill", "skip", "refuse"] = "fill"
    """How to handle a missing input: `fill` repeats the previous value, `skip` drops the windows
    that contain it, and `refuse` fails the job. Missing targets never count in the loss or the
    metrics."""
    missing_values: list[float] = Field([], max_length=32)
    """Numbers that mark a missing value in any column, such as -999."""
    missing_targets: list[float] = Field([], max_length=32)
    """Numbers that mark a missing value in the target column only, such as 0."""
    gaps: Literal["split", "fill", "ignore", "refuse"] = "split"
    """How to handle gaps in time: `split` lets no window cross a gap, `fill` inserts rows of
    missing values, `ignore` treats the rows as consecutive, and `refuse` fails the job."""
    encoding: Encoding | None = None
    """Encoding of the tables, such as cp1251 or shift_jis. Defaults to UTF-8 or what a byte-order
    mark says, or else to Windows-1252."""
    date_order: DateOrder | None = None
    """How to parse dates such as 01/02/24, if the file is ambiguous."""
    decimal: DecimalMark | None = None
    """Decimal separator for numbers such as 1,234, if the file is ambiguous."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        splits = self.validation_path, self.validation_from, self.validation_fraction
        if sum(split is not None for split in splits) > 1:
            raise _ONE_SPLIT.error()
        if self.target in self.categories:
            raise field_error("must not include the target, which is numeric", "categories")
        if self.time in (self.target, *(self.features or ()), *self.categories):
            raise field_error("must not also be the target or a feature", "time")
        return self


class ForecastModel(Model):
    """Stacked LSTMs, with a linear head on the last time step."""

    widths: list[Annotated[int, Field(ge=1, le=65536)]] = Field(
        [32, 16], min_length=1, max_length=32
    )
    """Hidden size of each LSTM layer."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout probability for each LSTM layer's output."""


class Forecast(WorkloadSettings):
    """Time series forecasting of one column of a table. The schedule defaults to oneCycle."""

    changeable_on_resume = (
        "data.path",
        "data.validationPath",
        "data.dateOrder",
        "data.decimal",
        "data.encoding",
    )

    data: ForecastData
    window: int = Field(24, ge=1, le=100_000)
    """Number of past rows that the model takes as input."""
    horizon: int = Field(1, ge=1, le=10_000)
    """Number of future rows to forecast."""
    model: ForecastModel = ForecastModel()
