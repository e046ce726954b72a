"""`spec.autoResume`: an unchanged Trainer script saves when it is stopped, and resumes."""

import json
import os
import re
import signal

import pytest

from tests.helpers import job, python
from tests.local.runner import Runner
from tests.local.synchronization import wait_for_output
from tests.user_scripts import (
    ZERO_2,
    interrupted_job,
    json_lines,
    save_base_model,
    script_job,
    trl,
)

pytestmark = pytest.mark.slow
STEPS = 20  # an epoch has 16
SAVES = {"max_steps": STEPS, "save_strategy": "steps", "save_steps": 4, "save_total_limit": 2}
SCRIPTS = {
    "ddp": trl("sft", **SAVES),
    "zero-2": trl("dpo", **SAVES, deepspeed=ZERO_2),
    "loader": trl("sft", max_steps=STEPS, dataloader_num_workers=1),  # it never saves by itself
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with Runner(tmp_path_factory.mktemp("resume")) as runner:
        save_base_model(runner.storage / "base")
        yield runner


def logged_losses(run, name):
    return json.loads((run.storage / name / "losses-0.json").read_text())


def unbroken(run, script):
    if not (run.storage / script).exists():
        run(script_job(script, run.storage / "base", SCRIPTS[script]))
    return logged_losses(run, script)


def stop_at(run, name, script, step, **spec):
    manifest = interrupted_job(name, run.storage / "base", SCRIPTS[script], {1: step}, **spec)
    process = run.start(manifest)
    wait_for_output(process, "paused in step")
    process.send_signal(signal.SIGINT)
    assert f"Saved checkpoint-{step} before stopping" in run.finish(process, 130)
    assert not (run.storage / name / "losses-0.json").exists()  # the script's end did not run


def resume(run, name, script, **spec):
    return run(interrupted_job(name, run.storage / "base", SCRIPTS[script], {}, **spec))


@pytest.mark.parametrize(
    ("script", "step", "spec"),
    [
        ("ddp", 16, {}),  # an epoch's last step
        ("ddp", STEPS, {}),
        ("zero-2", 6, {}),
        ("loader", 6, {"launch": "perWorker", "launcher": ["torchrun"]}),
    ],
)
def test_a_stopped_script_loses_no_step_and_ends_with_its_unbroken_losses(run, script, step, spec):
    name = f"{script}-{step}"
    stop_at(run, name, script, step, **spec)
    output = resume(run, name, script, **spec)
    assert f"Resumed from {run.storage / name}/checkpoint-{step}." in output
    assert "Warning: " not in "".join(re.findall(r"\[dsjob.*", output))
    assert logged_losses(run, name) == unbroken(run, script)
    written = json_lines((run.storage / name / "dsjob-metrics.jsonl").read_text())
    assert [line["step"] for line in written] == list(range(1, STEPS + 1))


def test_a_killed_script_resumes_and_passes_over_a_half_written_checkpoint(run):
    process = run.start(interrupted_job("killed", run.storage / "base", SCRIPTS["ddp"], {1: 10}))
    pid = re.search(r"as process (\d+)\.", wait_for_output(process, "as process"))[1]
    os.truncate(run.storage / "killed" / "checkpoint-8" / "optimizer.pt", 5000)
    os.kill(int(pid), signal.SIGKILL)
    output = run.finish(process)
    assert re.search(r"Passed over \S+checkpoint-8: its optimizer.pt is truncated", output)
    assert re.search(r"Resumed from \S+checkpoint-4\.", output)
    assert "began again" not in output
    assert logged_losses(run, "killed") == unbroken(run, "ddp")
    lines = json_lines((run.storage / "killed" / "metrics.jsonl").read_text())
    assert [(line["step"], line["attempt"]) for line in lines] == [
        (step, 1 if step <= 4 else 2) for step in range(1, STEPS + 1)
    ]
    assert [line["loss"] for line in lines] == pytest.approx(unbroken(run, "ddp"), rel=1e-5)


TWO_STAGES = """
import os, torch, transformers

def trainer(steps):
    args = transformers.TrainingArguments(
        os.environ["DSJOB_OUTPUT_DIR"], max_steps=steps, save_steps=2, disable_tqdm=True
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(99, (64, 4))]
    model = transformers.AutoModelForCausalLM.from_pretrained("base")
    return transformers.Trainer(model, args, train_dataset=rows)

trainer(4).train(resume_from_checkpoint=True)
trainer(6).train(resume_from_checkpoint=True)
"""


def test_a_script_may_resume_from_nothing_and_from_its_earlier_stage(run):
    run(job("stages", workingDir=str(run.storage), command=python(TWO_STAGES), autoResume=True))
    written = json_lines((run.storage / "stages" / "dsjob-metrics.jsonl").read_text())
    assert [line["step"] for line in written] == [1, 2, 3, 4, 5, 6]


def test_checkpoints_without_an_optimizer_are_refused_before_the_first_step(run):
    script = trl("sft", save_only_model=True)
    output = run(interrupted_job("refused", run.storage / "base", script, {}), code=1)
    assert re.search("InvalidSpec: spec.autoResume needs .* save_only_model", output)
    assert "Attempt 2" not in output
