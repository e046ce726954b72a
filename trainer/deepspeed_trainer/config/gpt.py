"""Settings of the `gpt` workload."""

from typing import Literal, Self

from pydantic import Field, model_validator

from deepspeed_trainer.config.base import (
    Cel,
    Location,
    Model,
    Name,
    Text,
    field_error,
    one_of,
)
from deepspeed_trainer.config.gpt_data import GptData
from deepspeed_trainer.config.objective import Objective
from deepspeed_trainer.config.workload import Parallelism, Pretrained, SizedModel, WorkloadSettings

# Layers, hidden size and heads, named for the parameter count of the blocks. These are the shapes
# that PatrickStar measured, with a head size of 128 where theirs is too large for fused attention.
PRESETS = {
    "42m": (6, 768, 12),
    "300m": (24, 1024, 16),
    "680m": (24, 1536, 16),
    "1b": (20, 2048, 16),
    "1.2b": (24, 2048, 32),
    "1.9b": (24, 2560, 40),
    "2b": (40, 2048, 16),
    "4b": (64, 2304, 16),
    "6b": (53, 3072, 16),
    "8b": (72, 3072, 16),
    "10b": (50, 4096, 16),
    "11b": (55, 4096, 16),
    "12b": (60, 4096, 16),
    "13b": (65, 4096, 16),
    "16b": (78, 4096, 16),
    "18b": (90, 4096, 16),
    "18b-wide": (40, 6144, 48),
    "20b": (25, 8192, 64),
    "39b": (48, 8192, 64),
    "40b": (50, 8192, 64),
    "50b": (62, 8192, 64),
    "60b": (75, 8192, 64),
    "68b": (66, 9216, 72),
    "76b": (60, 10240, 80),
    "175b": (96, 12288, 96),
    "220b": (120, 12288, 96),
    "250b": (137, 12288, 96),
    "412b": (128, 16384, 128),
    "454b": (90, 20480, 128),
}

_ONE_MODEL = one_of("pretrained", "preset", "layers")
_HEADS_FIT = Cel(
    "!has(self.hidden) || !has(self.heads) || self.hidden % (2 * self.heads) == 0",
    "must be a multiple of twice the heads, since rotary embeddings need an even head size",
    "hidden",
)


class GptModel(SizedModel, Pretrained):
    """A pretrained model, or a randomly initialized Llama-style decoder of a given size."""

    cel = (_ONE_MODEL, *SizedModel.cel, _HEADS_FIT)

    preset: str | None = Field(None, json_schema_extra={"enum": list(PRESETS)})
    """Model size, named for the number of parameters in its transformer blocks."""

    @property
    def sizes(self) -> tuple[int, int, int] | None:
        return super().sizes or PRESETS.get(self.preset or "")

    def pipeline_error(self, stages: int) -> str | None:
        """Return an error message if the model has too few layers for this many stages."""
        if self.sizes and stages > (limit := self.sizes[0] + 2):
            return f"must be at most {limit}: the model's blocks, its embedding and its head"
        return None

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.require_one(_ONE_MODEL, self.pretrained, self.preset, self.layers)
        if self.preset is not None and self.preset not in PRESETS:
            raise field_error(f"must be one of {', '.join(PRESETS)}", "preset")
        if self.hidden and self.heads and self.hidden % (2 * self.heads):
            raise _HEADS_FIT.error()
        if self.revision and not self.pretrained:
            raise field_error("needs pretrained", "revision")
        return self


class QuantizableModel(GptModel):
    """A pretrained model, or a randomly initialized Llama-style decoder of a given size."""

    quantization: Literal["nf4"] | None = None
    """QLoRA: keep the frozen linear layers in 4-bit NormalFloat. Needs `lora`. Set it too for a
    model that bitsandbytes has already quantized."""


class Lora(Model):
    """LoRA: train low-rank adapters, and freeze the base model's weights."""

    rank: int = Field(8, ge=1, le=4096)
    """Rank of the adapters."""
    alpha: float = Field(16.0, gt=0)
    """Scaling parameter. An adapter's output is multiplied by `alpha` / `rank`."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout probability for the adapters' inputs."""
    targets: list[Text] | None = Field(None, min_length=1, max_length=64)
    """Names of the modules to adapt, such as q_proj. Defaults to all linear layers except the
    output layer."""
    experts: bool = False
    """Whether to adapt the experts of a mixture-of-experts model too. Only for gpt."""
    dora: bool = False
    """Whether to use DoRA, which also trains the magnitude of each row of an adapted weight. Only
    for gpt."""
    modules_to_save: list[Name] | None = Field(None, min_length=1, max_length=64)
    """Names of modules to train in full and save with the adapter, such as lm_head. Only for
    gpt."""
    adapter: Location | None = None
    """Folder or Hugging Face Hub ID of a peft adapter to train further. It sets all the other
    fields except `dropout`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.experts and (other := next(iter(self.changed("dropout", "dora", "adapter")), None)):
            raise field_error(f"can't be used with {other}", "experts")
        return self


class GptSample(Model):
    """Generate text with the trained model, and write it to result.json."""

    prompt: Text = Field(min_length=1, max_length=1024)
    """Text to continue, or the user's message if the model was trained on conversations."""
    tokens: int = Field(100, ge=1, le=4096)
    """Maximum number of tokens to generate."""
    temperature: float = Field(0.7, ge=0)
    """Sampling temperature. 0 means greedy decoding."""


class Gpt(WorkloadSettings):
    """A causal language model."""

    changeable_on_resume = ("data.path", "data.validationPath", "mlpTiles", "sample.", "tokenizer")

    model: QuantizableModel
    lora: Lora | None = None
    data: GptData
    objective: Objective = Objective()
    tokenizer: Location | None = None
    """Tokenizer folder or Hugging Face Hub ID. Defaults to the pretrained model's tokenizer, or
    else a byte-level one."""
    special_tokens: list[Name] | None = Field(None, min_length=1, max_length=4096)
    """Special tokens to add to the tokenizer. The embedding grows if it has no spare rows, and the
    tokens are trained under LoRA too."""
    load_balancing: float | None = Field(None, ge=0)
    """Weight of a mixture-of-experts model's load-balancing loss. Defaults to the
    `router_aux_loss_coef` of its config."""
    mlp_tiles: int = Field(1, ge=1, le=1024)
    """Number of tiles that each MLP splits its tokens into. They are computed one at a time, and
    again in the backward pass, which saves memory on long sequences."""
    sample: GptSample | None = None

    def parallelism_error(self, split: Parallelism, degree: int) -> str | None:
        if self.objective.name != "sft":
            return f"can't be used with the objective {self.objective.name}"
        if self.load_balancing and split == "sequence":
            return "can't be used with gpt.loadBalancing"
        if split == "pipeline":
            return self.model.pipeline_error(degree)
        if split == "tensor" and self.lora:
            return "can't be used with gpt.lora"
        if (sizes := self.model.sizes) and sizes[2] % degree:
            return f"must divide the model's {sizes[2]} heads"
        return None

    @model_validator(mode="after")
    def _check_objective(self) -> Self:
        conflict = f"can't be used with the objective {self.objective.name}"
        sources = [self.data, *(self.data.mix or ())]
        if self.objective.reads_preferences and any(source.text_field for source in sources):
            raise field_error(conflict, "data.textField")
        if self.objective.name == "reward" and self.sample:
            raise field_error(conflict, "sample")
        return self
