"""What earlier releases stored: a run that was stopped, and the unbroken one's steps and export."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.helpers import ROOT
from tests.train_jobs import close_to
from tests.training import predictions


@pytest.mark.parametrize("folder", sorted((ROOT / "tests/stored").iterdir()), ids=lambda p: p.name)
def test_it_goes_on_as_its_own_release_did(run, folder):
    shutil.copytree(folder, run.storage, dirs_exist_ok=True)
    run.many({"run": {"train": json.loads((folder / "run/run.json").read_text())["train"]}})
    files, unbroken = run.files("run"), (folder / "unbroken.jsonl").read_text().splitlines()
    assert "Resumed" in files.seen["notices"]
    assert files.each("loss") == close_to([json.loads(line)["loss"] for line in unbroken], 1e-5)

    exports = files.folder / "model", folder / "export"
    weights = (load_file(export / "model.safetensors") for export in exports)
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)
    now, then = (predictions(export, folder / "corpus.txt", tokens=2) for export in exports)
    assert now == then != []
