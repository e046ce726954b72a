"""Settings of what the `gpt` workload optimizes."""

from typing import Literal, Self

from pydantic import Field, model_validator

from deepspeed_trainer.config.base import Model, field_error
from deepspeed_trainer.config.workload import Pretrained

# The settings that each objective reads.
_SETTINGS = {
    "sft": (),
    "dpo": ("beta", "loss", "label_smoothing"),
    "kto": ("beta", "desirable_weight", "undesirable_weight"),
    "orpo": ("beta",),
    "reward": ("center_rewards",),
    "distill": ("teacher", "temperature", "interpolation"),
}


class Teacher(Pretrained):
    """distill: the model to imitate. It must have the same tokenizer."""


class Objective(Model):
    """What the model learns from the data."""

    name: Literal["sft", "dpo", "kto", "orpo", "reward", "distill"] = "sft"
    """`sft` predicts the data's tokens. `dpo` and `orpo` learn from pairs of a chosen and a
    rejected answer, and `kto` from single answers that are labelled good or bad. `reward` trains a
    reward model on pairs. `distill` learns a teacher's predictions."""
    beta: float = Field(0.1, gt=0)
    """dpo and kto: higher values keep the model closer to its initial weights. orpo: the weight of
    the odds-ratio loss."""
    loss: Literal["sigmoid", "ipo", "robust"] = "sigmoid"
    """dpo: the original loss, IPO, or Robust DPO."""
    label_smoothing: float = Field(0.0, ge=0, lt=0.5)
    """dpo: the probability that a pair is labelled the wrong way round. Not for `ipo`."""
    desirable_weight: float = Field(1.0, ge=0)
    """kto: the weight of the good answers' loss."""
    undesirable_weight: float = Field(1.0, ge=0)
    """kto: the weight of the bad answers' loss."""
    center_rewards: float = Field(0.0, ge=0)
    """reward: the weight of a penalty that keeps the mean reward near zero, such as 0.01."""
    teacher: Teacher | None = None
    temperature: float = Field(1.0, gt=0)
    """distill: both models' logits are divided by this."""
    interpolation: float = Field(0.0, ge=0, le=1)
    """distill: 0 is the forward KL divergence, 1 the reverse one, and a value between them the
    generalized Jensen-Shannon divergence."""

    @property
    def reads_preferences(self) -> bool:
        return self.name not in ("sft", "distill")

    @model_validator(mode="after")
    def _check(self) -> Self:
        unread = (n for n in type(self).model_fields if n not in ("name", *_SETTINGS[self.name]))
        if fields := self.changed(*unread):
            raise field_error(f"can't be used with the objective {self.name}", fields[0])
        if self.label_smoothing and self.loss == "ipo":
            raise field_error("can't be used with loss: ipo", "labelSmoothing")
        if self.name == "distill" and not (self.teacher and self.teacher.pretrained):
            raise field_error("is required for distill", "teacher.pretrained")
        return self
