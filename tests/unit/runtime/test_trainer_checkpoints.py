"""Which of the Trainer's checkpoints `autoResume` takes for complete, and for its own."""

import dataclasses
import json
import os

import pytest
import safetensors.torch
import torch

from dsjob_runtime.failures import JobError
from dsjob_runtime.frameworks.trainer_checkpoints import ORIGIN_FILE, Origin, find_checkpoints

OWN = Origin("SFTTrainer", call=1, job_id="a", ranks=2)


def save(folder, step, origin=OWN):
    (path := folder / f"checkpoint-{step}").mkdir()
    safetensors.torch.save_file({"weight": torch.ones(99)}, path / "model.safetensors")
    for name in ("optimizer.pt", "rng_state_0.pth", "rng_state_1.pth"):
        torch.save(torch.ones(99), path / name)
    (path / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    if origin:
        origin.write(path)
    return path


def problems(folder, own=OWN):
    return [each.problem for rank in (0, 1) for each in find_checkpoints(folder, own, rank)]


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.pt", "trainer_state.json"])
def test_a_file_that_is_cut_anywhere_makes_the_checkpoint_incomplete(tmp_path, name):
    file = save(tmp_path, 8) / name
    assert problems(tmp_path) == [None, None]
    size = file.stat().st_size
    for length in sorted({size - 1, size // 2, 12, 4, 0}, reverse=True):
        os.truncate(file, length)
        assert name in problems(tmp_path)[0]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("rng_state_1.pth", [None, "it has no rng_state_1.pth"]),
        ("optimizer.pt", ["it has no optimizer state", None]),
        ("model.safetensors", ["it has no weights", None]),
    ],
)
def test_a_missing_file_makes_it_incomplete(tmp_path, name, expected):
    (save(tmp_path, 8) / name).unlink()
    assert problems(tmp_path) == expected


def test_each_call_of_train_finds_only_its_own_checkpoints_newest_first(tmp_path):
    second, other = dataclasses.replace(OWN, call=2), dataclasses.replace(OWN, trainer="DPOTrainer")
    for step, origin in {9: None, 10: OWN, 11: second, 12: other}.items():
        save(tmp_path, step, origin)
    (tmp_path / "checkpoint-best").mkdir()
    found = [[each.step for each in find_checkpoints(tmp_path, own, 0)] for own in (OWN, second)]
    assert found == [[10, 9], [11]]


def test_a_checkpoint_from_before_auto_resume_is_complete_for_a_larger_job(tmp_path):
    save(tmp_path, 8, origin=None)
    (found,) = find_checkpoints(tmp_path, dataclasses.replace(OWN, ranks=4), rank=3)
    assert (found.problem, found.origin.ranks) == (None, 2)


def test_a_checkpoint_of_a_newer_release_is_refused(tmp_path):
    (save(tmp_path, 8) / ORIGIN_FILE).write_text('{"formatVersion": 2}')
    with pytest.raises(JobError, match="newer release"):
        problems(tmp_path)
