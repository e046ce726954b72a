"""What the loop remembers. A checkpoint's manifest stores it, so its fields are a stored format."""

from dataclasses import dataclass, field

from deepspeed_trainer.config.optimizing import LossScale
from deepspeed_trainer.training.budget import Position


@dataclass
class Scaler:
    """fp16's loss scale. The loop keeps it, so that it is the same under every engine."""

    scale: float
    good_steps: int = 0
    overflows: int = 0  # since the scale last grew
    overflows_at_floor: int = 0  # since it was last above its floor

    def update(self, overflowed: bool, config: LossScale) -> None:
        floor = config.minimum if config.dynamic else self.scale
        if overflowed:
            self.good_steps, self.overflows = 0, self.overflows + 1
            self.overflows_at_floor += self.scale <= floor
            if self.overflows >= config.hysteresis:
                self.scale = max(floor, self.scale / 2)
            return
        self.good_steps += 1
        if self.good_steps >= config.window:
            self.good_steps = self.overflows = self.overflows_at_floor = 0
            self.scale *= 2 if config.dynamic else 1


@dataclass
class Scores:
    """What validation has found."""

    at: Position = field(default_factory=Position)
    latest: dict[str, float] = field(default_factory=dict)
    best_loss: float | None = None
    best_step: int | None = None
    since_best: int = 0

    def add(self, at: Position, measures: dict[str, float], min_improvement: float) -> None:
        self.at, self.latest, self.since_best = at, measures, self.since_best + 1
        if self.best_loss is None or measures["loss"] < self.best_loss - min_improvement:
            self.best_loss, self.best_step, self.since_best = measures["loss"], at.step, 0


@dataclass
class RunState:
    scaler: Scaler
    position: Position = field(default_factory=Position)
    updates: int = 0  # steps that were not skipped
    scores: Scores = field(default_factory=Scores)
    job: str = ""  # the one that `step_seconds` counts for
    step_seconds: float = 0.0
    exported_to: Position = field(default_factory=Position)  # no export before this is owed
