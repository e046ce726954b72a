"""Pushes an export to a repository on the Hugging Face Hub."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
from huggingface_hub.utils.tqdm import disable_progress_bars

from deepspeed_trainer.config.push import Push
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError
from dsjob_runtime.rank import records

_FIELD = "spec.train.export.hub"
CHECK_SECONDS, _PUSH_SECONDS = 30, 600  # for each answer of the server
# An earlier model's files could be loaded in place of this one's, such as model.safetensors in
# place of shards. The repository's other files stay.
_MODEL_FILES = [
    "adapter/adapter_*",
    "adapter_config.json",
    "adapter_model.*",
    "added_tokens.json",
    "chat_template.*",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "model-?????-of-?????.safetensors",
    "model.safetensors*",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer.*",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
    "vit.json",
    "vlm.json",
    "vocab.*",
]


def check_repository(config: Push, may_be_unreachable: bool) -> None:
    """Create the repository if it is missing, and raise JobError unless a push would be allowed."""
    try:
        with _connect(config, CHECK_SECONDS):
            pass
    except JobError as error:
        if not (may_be_unreachable and error.failure.reason == failures.UPLOAD_FAILED):
            raise
        records.send(records.Notice("HubUnreachable", str(error)[:500], warning=True))


def push(config: Push, folder: Path, step: int) -> dict[str, str]:
    """Replace the repository's model with the one in `folder`. Return the entry of result.json."""
    with _connect(config, _PUSH_SECONDS) as api:
        commit = api.upload_folder(
            repo_id=config.repository,
            folder_path=folder,
            commit_message=f"Upload the model of step {step}",
            delete_patterns=_MODEL_FILES,
        )
    print(f"Pushed the model to {api.endpoint}/{config.repository}")
    return {"repository": config.repository, "commit": commit.oid}


@contextlib.contextmanager
def _connect(config: Push, timeout: float) -> Iterator["huggingface_hub.HfApi"]:
    """Yield a client that may write to the repository, and translate its errors."""
    if not (token := huggingface_hub.get_token()):
        raise JobError(failures.ACCESS_DENIED, f"{_FIELD}: needs a write token in HF_TOKEN")
    disable_progress_bars()
    huggingface_hub.get_session().timeout = timeout  # by default it would wait for ever
    api, name = huggingface_hub.HfApi(config.endpoint, token), config.repository
    try:
        api.create_repo(name, private=config.private, exist_ok=True)
        api.auth_check(name, write=True)  # for one that exists, create_repo needs no such right
        if config.private and not api.model_info(name).private:
            problem = f"{name} exists and is public. To publish the model there, set private: false"
            raise JobError(failures.INVALID_SPEC, f"{_FIELD}: {problem}")
        yield api
    except JobError:
        raise
    except Exception as error:  # the client raises many types
        status = getattr(getattr(error, "response", None), "status_code", None)
        problem = f"{_FIELD}: can't write to {name} at {api.endpoint}"
        if status in (401, 403):
            cause = f"it refused the token in HF_TOKEN ({status}), which needs write access"
            raise JobError(failures.ACCESS_DENIED, f"{problem}: {cause}") from error
        reason = failures.INVALID_SPEC if status in (400, 404) else failures.UPLOAD_FAILED
        raise JobError(reason, f"{problem}: {error}") from error
