"""Recovery on a real GPU."""

import pytest
import torch

from tests.helpers import job
from tests.train_jobs import gpt


@pytest.mark.skipif(not torch.cuda.device_count(), reason="there is no GPU")
def test_on_a_gpu_the_spare_works_and_a_real_lack_of_memory_shrinks_the_micro_batch(run):
    model = {
        "model": {"hidden": 1024, "heads": 8},
        "data": {"path": None, "synthetic": {}, "sequenceLength": 1024},
    }
    train = gpt(
        gpt=model, globalBatchSize=1024, microBatchSize=None, stop={"steps": 2}, precision="auto"
    )
    output = run(job(gpusPerWorker=1, train=train, runPolicy={"backoffLimit": 0}))
    assert "Continuing with train.microBatchSize at" in output
    assert "start cold" not in output
    assert torch.cuda.get_device_name() == run.files().result["device"]
