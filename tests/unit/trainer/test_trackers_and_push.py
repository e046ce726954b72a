"""What leaves a job for a tracker's server or the Hub."""

import socket

import huggingface_hub
import pytest

from deepspeed_trainer.checkpoint import push
from deepspeed_trainer.config.push import Push
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.metrics.mlflow_tracker import _key
from deepspeed_trainer.metrics.trackers import without_credentials
from dsjob_runtime.failures import JobError
from tests.train_jobs import gpt


def test_a_tracker_gets_no_credentials_of_a_url():
    paths = ["https://ann:secret@host/a.jsonl", "s3://bucket/b?X-Amz-Signature=secret"]
    assert without_credentials({"data": {"paths": paths, "prompt": "a?b=c", "length": 2}}) == {
        "data": {"paths": ["https://host/a.jsonl", "s3://bucket/b"], "prompt": "a?b=c", "length": 2}
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", ["train/x/", "/a", "a/./b", "../a", "s3://b/k", "a" * 249 + "/b"])
def test_any_name_becomes_one_that_mlflow_accepts(name):
    from mlflow.utils.validation import path_not_unique, validate_param_and_metric_name

    assert validate_param_and_metric_name(_key(name))
    assert not path_not_unique(_key(name))


@pytest.mark.slow
def test_a_hub_that_does_not_answer_fails_the_check(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "dummy")
    monkeypatch.setattr(push, "CHECK_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        config = Push(repository="us/model", endpoint=f"http://127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(JobError, match="can't write to us/model"):
            push.check_repository(config, may_be_unreachable=False)
    huggingface_hub.close_session()


def test_an_adapter_may_not_be_pushed_over_its_base():
    train = gpt(export={"adapterOnly": True, "hub": {"repository": "us/model"}})
    train["gpt"] = train["gpt"] | {"model": {"pretrained": "us/model"}, "lora": {}}
    with pytest.raises(ValueError, match="would replace the adapter's own base"):
        Train.model_validate(train)
