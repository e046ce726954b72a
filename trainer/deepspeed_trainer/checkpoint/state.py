"""The loop's state. A checkpoint's manifest stores it, so its field names must not change."""

from dataclasses import dataclass, field

from deepspeed_trainer.budget import Position
from deepspeed_trainer.config.optimizer import LossScale


@dataclass
class LossScaler:
    """The loss scale for fp16. The loop owns it, so that it is the same under every engine."""

    scale: float
    good_steps: int = 0
    overflows: int = 0  # since the scale last grew
    overflows_at_floor: int = 0  # since it was last above its floor

    def update(self, overflowed: bool, config: LossScale) -> None:
        """Halve the scale after enough overflows, or double it after a window of good steps."""
        floor = config.minimum if config.dynamic else self.scale
        if overflowed:
            self.good_steps = 0
            self.overflows += 1
            if self.scale <= floor:
                self.overflows_at_floor += 1
            if self.overflows >= config.hysteresis:
                self.scale = max(floor, self.scale / 2)
            return
        self.good_steps += 1
        if self.good_steps >= config.window:
            self.good_steps = self.overflows = self.overflows_at_floor = 0
            if config.dynamic:
                self.scale *= 2


@dataclass
class ValidationScores:
    """The latest and the best validation results."""

    at: Position = field(default_factory=Position)
    latest: dict[str, float] = field(default_factory=dict)
    best_loss: float | None = None
    best_step: int | None = None
    since_best: int = 0  # validations

    def add(self, at: Position, metrics: dict[str, float], min_improvement: float) -> None:
        self.at = at
        self.latest = metrics
        self.since_best += 1
        if self.best_loss is None or metrics["loss"] < self.best_loss - min_improvement:
            self.best_loss = metrics["loss"]
            self.best_step = at.step
            self.since_best = 0


@dataclass
class RunState:
    """Everything that a resume needs apart from tensors."""

    scaler: LossScaler
    position: Position = field(default_factory=Position)
    updates: int = 0  # optimizer updates: steps that did not overflow
    scores: ValidationScores = field(default_factory=ValidationScores)
    job: str = ""  # the ID of the job that `step_seconds` is counted for
    step_seconds: float = 0.0  # spent in steps, for goodput
    exported_to: Position = field(default_factory=Position)  # all earlier exports are done
    recent_losses: list[float] = field(default_factory=list)  # only while spikes are looked for
    never_finite: list[str] | None = None  # the tensors that began so, such as a mask of -inf
