"""Users' own scripts, started as people start them."""

import json
import re
import signal

import psutil
import pytest

from tests.helpers import CORPUS, ROOT, SCRIPTS, eventually, example, job, python, script
from tests.local.synchronization import scrape, wait_for_output, with_test_clock

HANGS_ONCE = str(SCRIPTS / "hangs_once.py")
IMPATIENT = {"hangTimeoutSeconds": 3, "gracePeriodSeconds": 1}


def run_log(folder):
    return [json.loads(line) for line in (folder / "dsjob-log.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("spec", "messages"),
    [
        (
            {"command": ["deepspeed", "--num_gpus", "8", HANGS_ONCE, "a b"]},
            ["[rank 1] given ['--local_rank=0', 'a b'] of 2", "have no effect: --num_gpus"],
        ),
        pytest.param(
            {"command": ["sh", "-c", f"torchrun {HANGS_ONCE} $NODE_RANK"], "launch": "perWorker"},
            ["[worker 1] given ['1'] of 2", "started by the command"],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["deepspeed", "torchrun in a shell"],
)
def test_an_unchanged_script_has_its_hang_named_and_its_steps_kept(run, spec, messages):
    stall = {"attempt": 1, "beats": [[8, "training"], [8, "in the script's own code"]]}
    output = run(job(workers=2, runPolicy=IMPATIENT, **spec), under=with_test_clock(stall))
    hang = "Rank 1 on worker 1 is stuck at step 8, in the script's own code, and the others wait"
    expected = [*messages, hang, "after 1 restart(s)", "20 steps, loss"]
    assert [text for text in expected if text not in output] == [], output
    lines = run_log(run.storage / "job")
    ends = [(line["reason"], line["step"]) for line in lines if line["event"] == "ended"]
    assert ends == [("Hang", 8), ("Succeeded", 20)]
    assert sum(x["steps"] for x in lines if x["event"] == "stepped" and x["attempt"] == 2) == 15


def test_ranks_that_start_ranks_are_stopped_with_advice(run):
    output = run(job(ranksPerWorker=2, command=["sh", "-c", f"torchrun {HANGS_ONCE}"]), code=1)
    assert re.search(r"NestedLaunch: .* with torchrun. Set spec.launch to perWorker", output)
    assert "Attempt 2" not in output


def test_a_per_worker_command_gets_the_jobs_size(run):
    code = "import os, sys; print(sys.argv[1], os.environ['PET_NODE_RANK'], 'RANK' in os.environ)"
    command = python(code, "$(NNODES)x$(NPROC_PER_NODE)")
    output = run(job(workers=2, ranksPerWorker=3, launch="perWorker", command=command))
    printed = sorted(re.findall(r"\[worker \d\].*", output))
    assert printed == ["[worker 0] 2x3 0 False", "[worker 1] 2x3 1 False"]


def test_a_script_reports_metrics_and_its_counters_survive_a_restart(run):
    process = run.start(job(command=script("reporter.py", "11"), metrics={"peakTflops": 2}))

    def metrics_at_step_11():
        metrics = scrape(process)
        latest = metrics.get(("dsjob_step", "0")), metrics.get(("dsjob_loss", "0"))
        return metrics if latest == (11, 1 / 11) else None

    before = eventually(metrics_at_step_11)
    assert before["dsjob_samples_total", "0"] == 100  # the first report only starts the clock
    assert (before["dsjob_custom", "0"], before["dsjob_last_step", "0"]) == (0.5, 100_000)
    assert before["dsjob_mfu_ratio", "0"] == pytest.approx(before["dsjob_tflops", "0"] / 2)
    assert 0 < before["dsjob_samples_per_second", "0"] <= 10 / 0.05
    assert ("dsjob_tokens_total", "0") not in before

    descendants = psutil.Process(process.pid).children(recursive=True)
    next(member for member in descendants if member.cmdline()[1:2] == ["-c"]).kill()
    wait_for_output(process, "Attempt 2")
    assert eventually(metrics_at_step_11)["dsjob_samples_total", "0"] == 200
    process.send_signal(signal.SIGINT)
    assert "stopped at" in run.finish(process, 130)


def test_the_progress_bar_reaches_a_step_reported_at_exit(run):
    code = """
from dsjob_runtime import job
job.set_total_steps(2)
job.report(step=1)
job.report(step=2)
"""
    assert "step 2/2" in run.in_a_terminal(job(command=python(code)))


# The 11th call, at the end of step 11, returns only when the job has been asked to stop.
WAIT_FOR_STOP = """
import itertools, time
from dsjob_runtime import job

def should_stop(plain=job.should_stop, calls=itertools.count(1)):
    if next(calls) == 11:
        print("waiting for SIGTERM")
        while not plain():
            time.sleep(0.01)
    return plain()

job.should_stop = should_stop
"""


@pytest.mark.slow
def test_the_trainer_example_saves_when_it_is_stopped_and_resumes(run):
    source = (ROOT / "examples" / "trainer_script.py").read_text()
    (run.storage / "trainer_script.py").write_text(WAIT_FOR_STOP + source)
    (run.storage / "corpus.txt").write_text(CORPUS[:50_000])
    manifest, folder = example("trainer-script.yaml"), run.storage / "trainer-script"
    manifest["spec"]["args"] += ["--steps", "60"]
    manifest["spec"].setdefault("runPolicy", {})["gracePeriodSeconds"] = 600
    process = run.start(manifest)
    wait_for_output(process, "waiting for SIGTERM")
    process.send_signal(signal.SIGINT)
    run.finish(process, 130)
    (saved,) = (int(path.name.split("-")[1]) for path in folder.glob("checkpoint-*"))
    assert saved == run_log(folder)[-1]["step"] == 11
    assert not (folder / "model").exists()

    (run.storage / "trainer_script.py").write_text(source)
    earlier = len(run_log(folder))
    assert "60 steps, loss" in run(manifest)
    assert sum(line.get("steps", 0) for line in run_log(folder)[earlier:]) == 60 - saved
    assert (folder / "model" / "model.safetensors").exists()
