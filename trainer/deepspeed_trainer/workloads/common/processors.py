"""A pretrained model's processor: its files, and the part that prepares images."""

import hashlib
from pathlib import Path
from typing import Any

# In transformers 5.17, the name at the top level refuses to work without torchvision.
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from deepspeed_trainer.workloads.common.pretrained import model_digest


def load_image_processor(folder: Path, **changes: Any) -> Any:
    """Load the Pillow version of a model's image processor, with some settings changed."""
    return AutoImageProcessor.from_pretrained(
        folder, backend="pil", trust_remote_code=False, **changes
    )


def processor_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*processor_config.json"))


def digest_with_model(folder: Path) -> str:
    """Return a digest of a model's config, its weights and its processor's settings."""
    settings = b"".join(file.read_bytes() for file in processor_files(folder))
    return hashlib.sha256(model_digest(folder).encode() + settings).hexdigest()
