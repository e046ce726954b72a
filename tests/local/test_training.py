"""`train:` jobs on real ranks, against a plain PyTorch loop in this process."""

import json
import os
import pty
import shutil
import signal
import sys

import pytest
import torch
import transformers

from deepspeed_trainer.config.train import Train
from deepspeed_trainer.training.sampling import SampleOrder
from deepspeed_trainer.workloads.gpt.workload import GptWorkload
from tests.helpers import SCRIPTS, eventually, job

LENGTH, BATCH, RATE = 32, 16, 0.003
# The text has 156 samples. So step 10 is short, and with three ranks one micro-batch is empty.
TRAIN = {
    "gpt": {
        "model": {"layers": 2, "hidden": 32, "heads": 2},
        "data": {"path": "corpus.txt", "sequenceLength": LENGTH},
    },
    "globalBatchSize": BATCH,
    "microBatchSize": 5,
    "precision": "fp32",
    "optimizer": {"lr": RATE, "weightDecay": 0.1},
    "stop": {"steps": 12},
    "parallel": {"zero": 2},
}
GPUS = min(torch.cuda.device_count(), 2)


def training(workers=2, **changes):
    return job(workers=workers, train=TRAIN | changes)


def plain_pytorch(storage, steps):
    """Only the first weights and the order of the samples are the trainer's."""
    workload = GptWorkload(Train.model_validate(TRAIN).gpt, 0, storage)
    workload.prepare(storage / "reference")
    workload.open(storage / "reference")
    model = workload.build_model()
    model.load_state_dict(
        {n: workload.initial_weight(n, p.shape) for n, p in model.named_parameters()}
    )
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=RATE)
    text = torch.tensor(list((storage / "corpus.txt").read_bytes()))
    samples = text.unfold(0, LENGTH + 1, LENGTH)
    order, losses = SampleOrder(len(samples), BATCH, seed=0), []
    for step in range(1, steps + 1):
        batch = samples[order.share(step)]
        logits = model(batch[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.transpose(1, 2), batch[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return losses, model


def metrics(run):
    path = run.storage / "job" / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def assert_same_as_plain_pytorch(run, steps):
    losses, model = plain_pytorch(run.storage, steps)
    assert [(line["step"], line["lr"]) for line in metrics(run)] == [
        (n + 1, RATE) for n in range(steps)
    ]
    assert [line["loss"] for line in metrics(run)] == pytest.approx(losses, abs=1e-5, rel=0)
    exported = transformers.AutoModelForCausalLM.from_pretrained(run.storage / "job" / "model")
    tokens = torch.tensor([list(b"The value of")])
    torch.testing.assert_close(exported(tokens).logits, model(tokens).logits, atol=1e-4, rtol=0)


def test_three_ranks_that_do_not_divide_the_batch_match_plain_pytorch(run):
    """In a terminal, so that the progress bar and the summary are seen too."""
    gpt = TRAIN["gpt"] | {"sample": {"prompt": "[bold]", "tokens": 3}}
    reader, terminal = pty.openpty()
    process = run.start(training(3, gpt=gpt), stdout=terminal, env=os.environ | {"TERM": "xterm"})
    os.close(terminal)
    shown = b""
    with pytest.raises(OSError, match="Input/output"):  # noqa: PT012 (how a terminal ends)
        while True:
            shown += os.read(reader, 4096)
    assert process.wait() == 0, shown
    assert_same_as_plain_pytorch(run, 12)

    result = json.loads((run.storage / "job" / "result.json").read_text())
    assert (result["steps"], result["ranks"], result["loss"]) == (12, 3, metrics(run)[-1]["loss"])
    assert result["sample"].startswith("[bold]")
    for words in (
        "step 12/12",
        "━",
        f"12 steps, loss {result['loss']:.4f}",
        "TFLOPS",
        "    [bold]",
    ):
        assert words in shown.decode()


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_two_ranks_match_plain_pytorch_and_only_the_same_run_resumes(run):
    folder = run.storage / "job"
    run(training(stop={"epochs": 1}, checkpoint={"every": {"steps": 4}}))
    assert_same_as_plain_pytorch(run, 10)
    assert sorted(os.listdir(folder)) == [
        "checkpoints",
        "metrics.jsonl",
        "model",
        "result.json",
        "run.json",
    ]
    older, newest = sorted((folder / "checkpoints").iterdir())
    assert (older.name[:14], newest.name[:14]) == ("step-000000008", "step-000000010")

    before = snapshot(folder)
    output = run(training(optimizer={"lr": 0.5, "weightDecay": 0.1}), code=1)
    assert "OutputConflict: " in output
    assert "train.optimizer.lr was 0.003 and is now 0.5" in output
    assert snapshot(folder) == before

    next(newest.rglob("*optim_states.pt")).write_bytes(b"cut short")
    shutil.copytree(older / "deepspeed", folder / "checkpoints" / "step-000000011-unsaved")
    output = run(training(stop={"steps": 14}))
    assert f"Passing over {newest}" in output
    assert "Resumed from step 8" in output
    assert_same_as_plain_pytorch(run, 14)


def test_ctrl_c_loses_no_step_and_a_time_budget_goes_on(run):
    process = run.start(training(stop={"time": "1h"}))
    eventually(lambda: len(metrics(run)) > 2, 120)
    process.send_signal(signal.SIGINT)
    run.finish(process, 130)
    (manifest,) = (
        json.loads(p.read_text()) for p in run.storage.glob("job/checkpoints/*/manifest.json")
    )
    assert manifest["step"] == len(metrics(run))
    assert not (run.storage / "job" / "result.json").exists()

    budget = manifest["seconds"] + 0.3
    assert f"Resumed from step {manifest['step']}" in run(training(stop={"time": f"{budget:.3f}s"}))
    result = json.loads((run.storage / "job" / "result.json").read_text())
    assert result["seconds"] >= round(budget, 3)
    assert [line["step"] for line in metrics(run)] == list(range(1, result["steps"] + 1))


def test_a_diverged_run_is_no_success(run):
    output = run(training(1, optimizer={"lr": 1e30}), code=1)
    assert "Diverged: The loss or its gradient is not finite at step 2." in output
    assert "Attempt 2" not in output


# In 16 bits the losses differ by rounding. A wrong scale or a skipped step differs by 0.05 or more.
TOLERANCES = {"fp32": 1e-5, "bf16": 1e-2}


@pytest.mark.parametrize(
    "device",
    ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not GPUS, reason="there is no GPU"))],
)
def test_every_zero_stage_trains_evaluates_saves_and_exports(run, device):
    precisions = (
        ["fp32", "bf16"] if device == "cpu" or torch.cuda.is_bf16_supported(False) else ["fp32"]
    )
    names = [f"{stage}:{precision}" for precision in precisions for stage in range(4)]
    size = {"workers": 2} if device == "cpu" else {"gpusPerWorker": GPUS}
    command = [sys.executable, str(SCRIPTS / "engines.py"), json.dumps(TRAIN), *names]
    run(job(command=command, runPolicy={"backoffLimit": 0}, **size))

    losses, model = plain_pytorch(run.storage, 6)
    for name in names:
        seen, tolerance = torch.load(run.storage / "job" / f"{name}.pt"), TOLERANCES[name[2:]]
        assert seen["device"] == device
        assert seen["losses"] == pytest.approx(losses, abs=tolerance, rel=0), name
        assert seen["evaluated"] == pytest.approx(losses[3], abs=tolerance, rel=0), name
        assert seen["resumed"] == pytest.approx(seen["losses"][3:], abs=1e-6, rel=0), name
        if name.endswith("fp32"):
            torch.testing.assert_close(seen["weights"], dict(model.state_dict()), atol=1e-4, rtol=0)


@pytest.mark.skipif(not GPUS, reason="there is no GPU")
@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_a_job_on_gpus_learns_and_measures_the_device(run, precision):
    train = TRAIN | {"precision": precision, "stop": {"steps": 60}}
    run(job(workers=GPUS, gpusPerWorker=1, train=train))
    result = json.loads((run.storage / "job" / "result.json").read_text())
    assert result["device"] == torch.cuda.get_device_name()
    assert result["loss"] < metrics(run)[0]["loss"] - 1.5
    assert metrics(run)[-1]["memoryBytes"]["device_peak"] > 0
