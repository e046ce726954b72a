import pytest

from deepspeed_trainer.data.text.tokenizers import byte_tokenizer
from tests.train_jobs import GPT
from tests.training import open_gpt


@pytest.fixture
def open_data(tmp_path):
    """Write files to a storage, and open a `gpt` workload on the first or on the given data.

    The tokenizer `words` is created, with ChatML's tokens and an EOS.
    """
    storage = tmp_path / "runs [1]"

    def open_files(files, tokenizer=None, context=None, **data):
        for name, contents in files.items():
            (storage / name).parent.mkdir(parents=True, exist_ok=True)
            (storage / name).write_bytes(
                contents if isinstance(contents, bytes) else contents.encode()
            )
        if not data.keys() & {"path", "paths", "mix", "dataset", "synthetic"}:
            data["path"] = next(iter(files))
        if tokenizer == "words":
            created = byte_tokenizer()
            special = ["<|im_start|>", "<|im_end|>"]
            created.add_special_tokens({"eos_token": "</s>", "extra_special_tokens": special})
            created.save_pretrained(storage / tokenizer)
        options = {"data": {"sequenceLength": 32, **data}, "tokenizer": tokenizer}
        return open_gpt(GPT["gpt"] | options, storage, **(context or {}))

    open_files.storage = storage
    return open_files
