"""The files of a pretrained model's processor."""

import hashlib
from pathlib import Path

from deepspeed_trainer.workloads.common.pretrained import model_digest


def processor_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*processor_config.json"))


def digest_with_model(folder: Path) -> str:
    """Return a digest of a model's config, its weights and its processor's settings."""
    settings = b"".join(file.read_bytes() for file in processor_files(folder))
    return hashlib.sha256(model_digest(folder).encode() + settings).hexdigest()
