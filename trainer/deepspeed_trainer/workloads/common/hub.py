"""Fetch models and tokenizers from a folder or, with caching, a URL or the Hugging Face hub."""

import contextlib
import fnmatch
import json
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import disable_progress_bars

from deepspeed_trainer.config.workload import Pretrained
from deepspeed_trainer.contracts import Context
from deepspeed_trainer.data.sources import bad_data
from deepspeed_trainer.storage import transfer
from deepspeed_trainer.storage.locations import open_input
from deepspeed_trainer.weights import ADAPTER_CONFIG, weight_files
from deepspeed_trainer.workloads.common.pretrained import entry_files
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError
from dsjob_runtime.wire.urls import is_url

_METADATA_PATTERNS = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_PROBE_FILES = ("config.json", "tokenizer_config.json", ADAPTER_CONFIG)  # a repository has one
CACHE = ".dsjob-hub"  # in the storage root


def cache_folder(context: Context) -> Path:
    return Path(os.environ.get("HF_HUB_CACHE") or (context.downloads or context.storage) / CACHE)


def fetch(
    field: str, name: str, context: Context, revision: str | None = None, weights: bool = False
) -> Path:
    """Return the folder with the files of `name`, downloading them if needed.

    The first call resolves the revision to a commit and pins it for the run.
    """
    if is_url(name):
        return _fetch_url(field, name, context, weights)
    if (context.storage / name).is_dir():
        return context.storage / name
    cache = cache_folder(context)
    pin = f"{field}={name}"
    # It marks a complete download, and holds the path of its snapshot.
    marker = cache / ".dsjob-whole" / f"{context.pins.get(pin)}-{weights}"
    if marker.exists() and (cached := cache / marker.read_text()).is_dir() and cached != cache:
        return cached  # only one rank ever contacts the hub, and only once

    def download(patterns: Sequence[str], commit: str | None = None) -> Path:
        path = huggingface_hub.snapshot_download(
            name,
            revision=commit or context.pins.get(pin, revision),
            cache_dir=cache,
            allow_patterns=list(patterns),
            ignore_patterns="*/*" if patterns is _METADATA_PATTERNS else None,
        )
        context.pins[pin] = Path(path).name
        return Path(path)

    disable_progress_bars()
    try:
        try:
            folder = download(_METADATA_PATTERNS)
        except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
            may_change = _missing_commit(error) and pin not in context.pins
            if not (commit := may_change and _served_commit(name, revision)):
                raise
            folder = download(_METADATA_PATTERNS, commit)
        if weights:
            _download_weights(folder, download)
    except Exception as error:
        raise _translate_error(error, field, name, context.storage) from error
    marker.parent.mkdir(exist_ok=True)
    marker.with_name(f"{context.pins[pin]}-{weights}").write_text(str(folder.relative_to(cache)))
    return folder


def fetch_model(field: str, settings: Pretrained, context: Context) -> Path | None:
    """Fetch the pretrained model that the settings under `field` name, if any."""
    if not settings.pretrained:
        return None
    folder = fetch(
        f"{field}.pretrained",
        settings.pretrained,
        context,
        revision=settings.revision,
        weights=context.needs_weights,
    )
    if (folder / ADAPTER_CONFIG).exists() and not (folder / "config.json").exists():
        base = json.loads((folder / ADAPTER_CONFIG).read_bytes()).get("base_model_name_or_path")
        raise bad_data(
            f"{field}.pretrained",
            f"{settings.pretrained} is a LoRA adapter. Set `pretrained` to its base model, {base}, "
            f"and `lora.adapter` to {settings.pretrained}",
        )
    return folder


def _fetch_url(field: str, url: str, context: Context, weights: bool) -> Path:
    source = open_input(f"spec.train.{field}", url)
    files = {name: info for name, info in source.files().items() if "/" not in name}
    if not files:
        raise bad_data(field, f"there are no files directly under {url}")
    folder = transfer.url_cache(source, files, context.downloads or context.storage)

    def download(patterns: Sequence[str]) -> Path:
        names = (name for pattern in patterns for name in fnmatch.filter(files, pattern))
        transfer.download(source, folder, {name: files[name] for name in names})
        return folder

    download(_METADATA_PATTERNS)
    if weights:
        _download_weights(folder, download)
    return folder


def _download_weights(folder: Path, download: Callable[[Sequence[str]], Path]) -> None:
    """Download the files that transformers or peft would read. Any index is in `folder` by now."""
    for entry in entry_files(folder):
        listed = [str(path.relative_to(folder)) for path in weight_files(folder, [entry])]
        if (listed or not entry.endswith(".json")) and (
            download(listed or [entry]) / entry
        ).exists():
            return


def _served_commit(name: str, revision: str | None) -> str | None:
    """Return the commit of the files that the hub serves. A mirror's index may name another."""
    for file in _PROBE_FILES:
        with contextlib.suppress(errors.HfHubHTTPError):
            url = huggingface_hub.hf_hub_url(name, file, revision=revision)
            return huggingface_hub.get_hf_file_metadata(url).commit_hash
    return None


def _cause(error: Exception) -> BaseException | None:
    return error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error


def _missing_commit(error: Exception) -> str | None:
    """Return the commit whose files the hub lacks, if that is the error."""
    response = getattr(_cause(error), "response", None)
    if response is None or isinstance(_cause(error), errors.RepositoryNotFoundError):
        return None
    commit = re.search(r"/(?:tree|resolve)/([0-9a-f]{40})", str(response.url))
    return commit[1] if commit and response.status_code == 404 else None


def _translate_error(error: Exception, field: str, name: str, storage: Path) -> Exception:
    cause = _cause(error)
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
    if commit := _missing_commit(error):
        return bad_data(
            field,
            f"the hub lacks the files of {name} at commit {commit}. If it is a mirror, set "
            "the model's `revision` to a commit that it holds, or use a folder",
        )
    if status == 404 or isinstance(cause, errors.HFValidationError):
        return bad_data(field, f"{no_folder}, and no such model on the hub")
    if isinstance(error, OSError) and error.filename:  # a local error, such as a full disk
        return error
    problem = f"{no_folder}, and the hub can't be reached: {cause or error}"
    return JobError(failures.DOWNLOAD_FAILED, f"spec.train.{field}: {problem}")
