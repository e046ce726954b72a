"""The request that `dsjob predict` sends to the trainer."""

from typing import Literal

from pydantic import BaseModel

from deepspeed_trainer.config.forecast import DateOrder, DecimalMark


class Request(BaseModel):
    """The arguments of `dsjob predict`. Each workload's `predict` lists the options it takes."""

    model: str
    input: str
    output: Literal["csv", "json"] = "csv"

    encoding: str | None = None
    plot: str | None = None
    date_order: DateOrder | None = None
    decimal: DecimalMark | None = None
    top: int | None = None
    tokens: int | None = None
    storage: str | None = None
    question: str | None = None
