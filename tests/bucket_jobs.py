"""The example job that needs no volume, on a test's S3 server, and a check of its result."""

import pytest

from deepspeed_operator.controller.children.strategic_merge import merge
from tests.helpers import ONE_THREAD, example
from tests.train_jobs import close_to

CORPUS_PATH = "data/corpus.txt"


def example_job(name, endpoint, steps, **spec):
    manifest = example("object-storage.yaml")
    store = {"AWS_ENDPOINT_URL": endpoint, "AWS_EC2_METADATA_DISABLED": "true"}
    changes = {
        "output": f"s3://data/runs/{name}",
        "env": [*({"name": key, "value": value} for key, value in store.items()), *ONE_THREAD],
        "train": {
            "gpt": {"data": {"path": f"s3://{CORPUS_PATH}"}, "sample": {"prompt": "The "}},
            "optimizer": {"lr": 1e-4},  # a higher one amplifies the rounding of another size
            "stop": {"steps": steps},
            "checkpoint": {"every": {"steps": 5}},
            "logging": {"samples": True},  # a list for each rank
        },
    }
    return merge(merge(manifest, {"metadata": {"name": name}, "spec": changes}), {"spec": spec})


def check_resized_run(resized, undisturbed, steps):
    """Check a run that went from two ranks to one. Both are RunFiles, copied from the bucket."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    ranks = list(map(len, resized.each("samples")))
    assert (ranks[0], ranks[-1]) == (2, 1)
    assert resized.each("step") == list(range(1, steps + 1))
    assert resized.each("loss") == close_to(undisturbed.each("loss"), 1e-5)

    def loss_of_model(run):
        tokenizer = AutoTokenizer.from_pretrained(run.folder / "model")
        tokens = tokenizer("The return statement", return_tensors="pt").input_ids
        with torch.no_grad():
            model = AutoModelForCausalLM.from_pretrained(run.folder / "model")
            return model(tokens, labels=tokens).loss.item()

    assert loss_of_model(resized) == pytest.approx(loss_of_model(undisturbed), abs=1e-4)
    assert loss_of_model(resized) < resized.each("loss")[0] - 0.5
