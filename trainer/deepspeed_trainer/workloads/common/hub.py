"""Fetch models and tokenizers from a local folder or, with caching, the Hugging Face hub."""

import os
import re
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import disable_progress_bars

from deepspeed_trainer.config.workload import Pretrained
from deepspeed_trainer.contracts import Context
from deepspeed_trainer.data.sources import bad_data
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError

_METADATA_PATTERNS = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_WEIGHT_PATTERNS = (["model*.safetensors"], ["pytorch_model*.bin"])  # in order of preference


def cache_folder(context: Context) -> Path:
    return Path(os.environ.get("HF_HUB_CACHE") or context.storage / ".dsjob-hub")


def fetch(
    field: str, name: str, context: Context, revision: str | None = None, weights: bool = False
) -> Path:
    """Return the folder with the files of `name`, downloading them if needed.

    The first call resolves the revision to a commit and pins it for the run.
    """
    if (context.storage / name).is_dir():
        return context.storage / name
    cache = cache_folder(context)
    pin = f"{field}={name}"
    # It marks a complete download, and holds the path of its snapshot.
    marker = cache / ".dsjob-whole" / f"{context.pins.get(pin)}-{weights}"
    if marker.exists() and (cached := cache / marker.read_text()).is_dir() and cached != cache:
        return cached  # only one rank ever contacts the hub, and only once

    def download(patterns: list[str]) -> Path:
        wanted = context.pins.get(pin, revision)
        path = huggingface_hub.snapshot_download(
            name, revision=wanted, cache_dir=cache, allow_patterns=patterns, ignore_patterns="*/*"
        )
        context.pins[pin] = Path(path).name
        return Path(path)

    disable_progress_bars()
    try:
        folder = download(_METADATA_PATTERNS)
        for patterns in _WEIGHT_PATTERNS if weights else ():
            if any(download(patterns).glob(patterns[0])):
                break
    except Exception as error:
        raise _translate_error(error, field, name, context.storage) from error
    marker.parent.mkdir(exist_ok=True)
    marker.with_name(f"{context.pins[pin]}-{weights}").write_text(str(folder.relative_to(cache)))
    return folder


def fetch_model(field: str, settings: Pretrained, context: Context) -> Path | None:
    """Fetch the pretrained model that the settings under `field` name, if any."""
    if not settings.pretrained:
        return None
    return fetch(
        f"{field}.pretrained",
        settings.pretrained,
        context,
        revision=settings.revision,
        weights=context.needs_weights,
    )


def _translate_error(error: Exception, field: str, name: str, storage: Path) -> Exception:
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
    response = getattr(cause, "response", None)
    status = getattr(response, "status_code", None)
    no_folder = f"there is no folder {storage / name}"
    if isinstance(cause, errors.RevisionNotFoundError):
        return bad_data(field, f"{name} has no such revision")
    if status in (401, 403):
        token = (
            "the token in HF_TOKEN" if os.environ.get("HF_TOKEN") else "a request with no HF_TOKEN"
        )
        return JobError(
            failures.ACCESS_DENIED,
            f"spec.train.{field}: {no_folder}, and the hub refused {token} ({status}). Check the "
            "name, and that the token's owner has accepted the model's terms.",
        )
    commit = re.search(r"/(?:tree|resolve)/([0-9a-f]{40})", str(getattr(response, "url", "")))
    if status == 404 and commit and not isinstance(cause, errors.RepositoryNotFoundError):
        return bad_data(
            field,
            f"the hub lacks the files of {name} at commit {commit[1]}. If it is a mirror, set "
            "the model's `revision` to a commit that it holds, or use a folder",
        )
    if status == 404 or isinstance(cause, errors.HFValidationError):
        return bad_data(field, f"{no_folder}, and no such model on the hub")
    if isinstance(error, OSError) and error.filename:  # a local error, such as a full disk
        return error
    problem = f"{no_folder}, and the hub can't be reached: {cause or error}"
    return JobError(failures.DOWNLOAD_FAILED, f"spec.train.{field}: {problem}")
