"""The engines, by their name in `train.engine`. This must not import torch."""

from deepspeed_trainer.engines.chunked.spec import CHUNKED
from deepspeed_trainer.engines.spec import EngineSpec

DEEPSPEED = EngineSpec(
    name="deepspeed",
    factory="deepspeed_trainer.engines.deepspeed.engine:create_engine",
    warm_imports=("deepspeed.runtime.zero.muon.muon_optimizer",),
    supports_model_parallelism=True,
    uses_disk=lambda train: train.offload.uses_disk,
)
TORCH = EngineSpec(
    name="torch",
    factory="deepspeed_trainer.engines.ddp:TorchEngine",
    replicates_state=True,
)

ENGINES = {spec.name: spec for spec in (DEEPSPEED, TORCH, CHUNKED)}
# The fields of `train` that belong to a single engine, and that engine's name.
ENGINE_SECTIONS = {
    spec.config_section: spec.name for spec in ENGINES.values() if spec.config_section
}
