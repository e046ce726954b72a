"""A transformer's size, as several workloads take it."""

from typing import ClassVar, Self

from pydantic import Field, model_validator

from deepspeed_trainer.config.base import Cel, Model, refusal

_ALL_SIZES = Cel(
    "has(self.layers) == has(self.hidden) && has(self.layers) == has(self.heads)",
    "give layers, hidden and heads together",
)
HEADS_DIVIDE = Cel(
    "!has(self.hidden) || !has(self.heads) || self.hidden % self.heads == 0",
    "must be a multiple of heads",
    "hidden",
)


class SizedModel(Model):
    cel: ClassVar[tuple[Cel, ...]] = (_ALL_SIZES,)

    layers: int | None = Field(None, ge=1, le=1024)
    """Transformer blocks."""
    hidden: int | None = Field(None, ge=2, le=65536)
    """The width of the model."""
    heads: int | None = Field(None, ge=1, le=1024)
    """Attention heads."""

    @property
    def sizes(self) -> tuple[int, int, int] | None:
        if self.layers and self.hidden and self.heads:
            return self.layers, self.hidden, self.heads
        return None

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if len({self.layers is None, self.hidden is None, self.heads is None}) > 1:
            raise _ALL_SIZES.broken()
        if HEADS_DIVIDE in self.cel and self.hidden and self.heads and self.hidden % self.heads:
            lower = self.hidden // self.heads * self.heads
            nearest = " or ".join(str(n) for n in (lower, lower + self.heads) if n)
            raise refusal(f"{HEADS_DIVIDE.message}, such as {nearest}", "hidden")
        return self
