"""A short `gpt` run, and the checks that every engine must pass on it."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.train_jobs import TEXT, close_to, gpt
from tests.training import mean_loss, windows

# In 16 bits the losses differ by rounding. A wrong scale or a skipped step differs by 0.05 or more.
TOLERANCES = {"fp32": 1e-5, "bf16": 1e-2, "fp16": 2e-3}
STEPS = 6
UNSEEN = TEXT[::-1][1:420] + "\n"  # 14 samples, the last of them short


def short(**changes):
    settings = gpt(stop={"steps": STEPS}, gpt={"data": {"validationPath": "unseen.txt"}})
    return settings | {"validation": {"every": {"steps": 3}, "batchSize": 3}} | changes


def with_resume(name, train):
    """Return cases for an uninterrupted run, one stopped half way, and its resume."""
    return {
        name: {"train": train},
        f"{name}-half": {"train": train, "stopAt": 3},
        f"{name}-resumed": {"train": train, "copy": f"{name}-half"},
    }


def assert_like_plain_pytorch(runs, name, precision="fp32"):
    files, reference, tolerance = runs.files(name), runs.reference, TOLERANCES[precision]
    assert files.each("loss") == close_to(reference.losses, tolerance)
    assert files.each("gradientNorm") == pytest.approx(reference.norms, rel=10 * tolerance)
    unseen = mean_loss(reference.model, windows(UNSEEN)).item()
    assert files.result["validation"]["loss"] == close_to(unseen, tolerance)
    exported = transformers.AutoModelForCausalLM.from_pretrained(files.folder / "model")
    assert mean_loss(exported, windows(UNSEEN)).item() == close_to(unseen, tolerance)
    if precision == "fp32":
        expected = dict(reference.model.state_dict())
        torch.testing.assert_close(dict(exported.state_dict()), expected, atol=1e-4, rtol=0)


def assert_resumes_exactly(runs, name):
    unbroken, half, resumed = (runs.files(name + suffix) for suffix in ("", "-half", "-resumed"))
    assert (half.seen["finished"], half.each("step")) == (False, [1, 2, 3])
    assert resumed.seen["notices"]["Resumed"] == "Resumed from step 3."
    tolerance = 0 if runs.device == "cpu" else 1e-3  # a GPU's sums vary
    assert resumed.each("loss") == close_to(unbroken.each("loss"), tolerance)
    for metric in ("step", "lr", "lossScale"):
        assert resumed.each(metric) == unbroken.each(metric)
    # The validation of step 3 was still due when the run stopped.
    assert [bool(v) for v in resumed.each("validation")] == [False, False, True] * 2
    weights = [load_file(files.folder / "model/model.safetensors") for files in (unbroken, resumed)]
    torch.testing.assert_close(*weights, atol=tolerance, rtol=0)
