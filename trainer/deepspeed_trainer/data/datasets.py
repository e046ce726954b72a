"""The files of one split of a Hugging Face dataset: on the Hub, or saved by `save_to_disk`.

They are read as any other files are, so a record means the same wherever it comes from.
"""

import dataclasses
import hashlib
import json
import os
import posixpath
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from deepspeed_trainer.config.gpt_data import DataSource
from deepspeed_trainer.data.sources import Source, bad_data, local_source
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError

DEFAULT_SPLIT = "train"


def select_saved(sources: list[Source], split: str, is_required: bool = False) -> list[Source]:
    """Replace the contents of each `save_to_disk` folder among `sources` with its data files.

    Of a folder with several splits, only `split` is kept. `is_required` demands such a folder.
    """
    by_path = {source.path: source for source in sources}
    has_splits = False
    for source in sources:
        folder, name = posixpath.split(source.path)
        if name == "dataset_dict.json":
            has_splits = True
            _check_split(source.field, split, _read_json(source, "splits"))
            kept = [path for path in by_path if path.startswith(f"{folder}/{split}/")]
        elif name == "state.json" and f"{folder}/dataset_info.json" in by_path:
            # The folder may also have the cache files of `Dataset.map`.
            kept = [f"{folder}/{file['filename']}" for file in _read_json(source, "_data_files")]
            if missing := next((path for path in kept if path not in by_path), None):
                raise source.error(f"its data file {posixpath.basename(missing)} is missing")
        else:
            continue
        inside = {path for path in by_path if path.startswith(f"{folder}/")}
        by_path = {p: s for p, s in by_path.items() if p not in inside or p in kept}
    if is_required and not has_splits:
        problem = f"it has no split {split!r}, because it is not a saved dataset with splits"
        raise bad_data(sources[0].field, problem)
    return [source for source in sources if source.path in by_path]


def select_saved_splits(found: dict[str, list[Source]]) -> dict[str, list[Source]]:
    """Apply `select_saved` to the training files and the validation files of `find_splits`."""
    splits = zip(found.items(), (DEFAULT_SPLIT, "validation"), strict=False)
    return {name: select_saved(sources, split) for (name, sources), split in splits}


def fetch(
    field: str, config: DataSource, split: str, cache: Path, pins: dict[str, str]
) -> list[Source]:
    """Download a split from the Hub to `cache`. The first call pins the commit for the run."""
    pin = f"{field}={config.dataset}"

    def listing() -> Path:
        """Return the file that marks a complete download, so that a restart needs no Hub."""
        key = json.dumps([config.dataset, config.subset, split, pins.get(pin)])
        return cache / ".dsjob-whole" / hashlib.sha256(key.encode()).hexdigest()

    files: dict[str, str] = json.loads(listing().read_bytes()) if listing().exists() else {}
    if not (files and all((cache / path).exists() for path in files.values())):
        try:
            pins[pin], files = _download(field, config, split, pins.get(pin), cache)
        except JobError:
            raise
        except Exception as error:  # datasets raises many types
            raise _translate_error(field, str(config.dataset), error) from error
        listing().parent.mkdir(exist_ok=True)
        listing().write_text(json.dumps(files))
    return [
        dataclasses.replace(
            local_source(field, cache / path, config.encoding), name=f"{config.dataset}/{name}"
        )
        for name, path in files.items()
    ]


def _download(
    field: str, config: DataSource, split: str, commit: str | None, cache: Path
) -> tuple[str, dict[str, str]]:
    """Return the commit, and each of the split's files with its path in `cache`."""
    import datasets
    import huggingface_hub
    from huggingface_hub.utils.tqdm import disable_progress_bars

    # Each of these would contact a host other than the Hub, which a cluster may not reach.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.USE_PARQUET_EXPORT = False
    datasets.disable_progress_bars()
    disable_progress_bars()
    name = str(config.dataset)
    hub = huggingface_hub.HfApi()
    commit = commit or str(hub.dataset_info(name, revision=config.revision).sha)
    with tempfile.TemporaryDirectory() as scratch:
        builder = datasets.load_dataset_builder(
            name, config.subset, revision=commit, cache_dir=scratch
        )
    _check_split(field, split, list(map(str, builder.config.data_files)))
    files = {}
    for url in builder.config.data_files[split]:
        file = url.partition(f"@{commit}/")[2]
        path = hub.hf_hub_download(
            name, file, repo_type="dataset", revision=commit, cache_dir=cache
        )
        files[file] = os.path.relpath(path, cache)
    return commit, files


def _translate_error(field: str, name: str, error: Exception) -> Exception:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403) or (status is None and "gated" in str(error)):
        return JobError(
            failures.ACCESS_DENIED,
            f"spec.train.{field}: the hub refused access to the dataset {name}. Check the name, "
            "and that HF_TOKEN is set to the token of someone who has accepted its terms.",
        )
    if status == 404:
        return bad_data(field, f"the hub has no dataset {name}, or not that revision of it")
    if isinstance(error, OSError) and error.filename:  # a local error, such as a full disk
        return error
    if status is None and isinstance(error, ValueError | FileNotFoundError | RuntimeError):
        return bad_data(field, f"can't load {name}: {error}")
    return JobError(failures.DOWNLOAD_FAILED, f"spec.train.{field}: can't download {name}: {error}")


def _check_split(field: str, split: str, splits: Sequence[str]) -> None:
    if split not in splits:
        raise bad_data(field, f"the dataset has no split {split!r}, only {', '.join(splits)}")


def _read_json(source: Source, key: str) -> Any:
    with source.reading(), source.open() as file:
        return json.load(file).get(key, [])
