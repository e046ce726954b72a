"""Settings of pushing an export to the Hugging Face Hub."""

from pydantic import Field

from deepspeed_trainer.config.base import Model, ServerUrl


class Push(Model):
    """Push the final export to the Hugging Face Hub. Set a write token as HF_TOKEN in spec.env."""

    repository: str = Field(
        pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*/[A-Za-z0-9_][A-Za-z0-9_.-]*$", max_length=193
    )
    """Model repository, as owner/name. It is created if it is missing."""
    private: bool = True
    """Whether the repository must be private. An existing one's visibility is never changed."""
    endpoint: ServerUrl | None = None
    """URL of the Hub. Defaults to HF_ENDPOINT, or else to https://huggingface.co."""
