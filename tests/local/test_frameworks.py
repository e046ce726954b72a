"""Scripts for each framework show their figures on two ranks, and train as without dsjob's hook."""

import json
import re
import statistics

import pytest

from tests.helpers import SCRIPTS, job, python, slow_except
from tests.local.runner import Runner
from tests.user_scripts import ZERO_2, json_lines, save_base_model, script_job, trl

# The script, and its samples and tokens in a step. DPO's rows are a pair's two answers.
CASES = {
    "ddp": (["ddp.py"], 8, None),
    "fsdp2": (["fsdp2.py"], 4, 96),
    "accelerate": (["accelerate_loop.py"], 4, 96),
    "lightning": (["lightning_fit.py"], 8, 192),
    "trl-sft": (trl("sft"), 4, 100),
    "trl-sft-zero-2": (trl("sft", deepspeed=ZERO_2, gradient_accumulation_steps=2), 8, 200),
    "trl-dpo-zero-2": (trl("dpo", deepspeed=ZERO_2), 8, 168),
    "trl-grpo": (trl("grpo"), 4, 80),
}
CUSTOM = {
    "lightning": "accuracy",
    "trl-sft": "mean_token_accuracy",
    "trl-dpo-zero-2": "rewards/margins",
    "trl-grpo": "reward",
}


class Runs:
    """Runs each job once, when a test first asks for it."""

    def __init__(self, run):
        self.run, self._outputs = run, {}

    def output(self, name, script, **spec):
        if name not in self._outputs:
            model = self.run.storage / "base"
            if script != ["ddp.py"] and not model.exists():
                save_base_model(model)
            self._outputs[name] = self.run(script_job(name, model, script, **spec))
        return self._outputs[name]

    def lines(self, name):
        return json_lines((self.run.storage / name / "metrics.jsonl").read_text())

    def losses(self, name):
        files = sorted((self.run.storage / name).glob("losses-*.json"))
        return [json.loads(file.read_text()) for file in files]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    with Runner(tmp_path_factory.mktemp("frameworks")) as run:
        yield Runs(run)


@pytest.mark.parametrize("case", slow_except(["ddp"], CASES))
def test_a_script_shows_its_figures(runs, case):
    script, samples, tokens = CASES[case]
    output = runs.output(case, script)
    lines, losses = runs.lines(case), runs.losses(case)
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5, 6]
    means = list(map(statistics.mean, zip(*losses, strict=True)))
    assert len(losses) == 2
    assert [line["loss"] for line in lines] == pytest.approx(means, rel=1e-5, abs=1e-7)
    assert f"6 steps, loss {means[-1]:.4f}" in output
    assert lines[0]["lr"] == 0.01
    last = lines[-1]
    assert last["samplesPerSecond"] * last["seconds"] == pytest.approx(samples, rel=0.5)
    if tokens:
        assert last["tokensPerSecond"] / last["samplesPerSecond"] == pytest.approx(tokens / samples)
    assert last["tflops"] > 0 < last["memoryBytes"]["host_resident"]
    if custom := CUSTOM.get(case):
        assert all(custom in line["custom"] for line in lines)
    assert ("validation" in last) == (case == "lightning")
    assert output.count("has no figure for") == (tokens is None)
    assert not re.search("Warning: |dsjob: |CompilingOp", "".join(re.findall(r"\[dsjob.*", output)))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_hook_changes_no_loss(runs, case):
    script, *_ = CASES[case]
    runs.output(case, script)
    runs.output(f"{case}-alone", script, metrics={"hook": False})
    assert runs.losses(case) == runs.losses(f"{case}-alone")
    assert not (runs.run.storage / f"{case}-alone" / "metrics.jsonl").exists()


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_flops_are_within_5_percent_of_pytorchs_count(runs, case):
    script, samples, _ = CASES[case]
    runs.output(case, script)
    launcher = ["python3", str(SCRIPTS / "counted.py")]
    output = runs.output(f"{case}-counted", script, launcher=launcher, metrics={"hook": False})
    first, second = map(int, re.findall(r"counted (\d+) FLOPs", output))
    last = runs.lines(case)[-1]
    measured = last["tflops"] * 1e12 / last["samplesPerSecond"]
    print(f"{case}: {measured / ((first + second) / (6 * samples)):.4f} of PyTorch's count")
    assert measured == pytest.approx((first + second) / (6 * samples), rel=0.05)


CONFIG_OF_ANOTHER_CLUSTER = """
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  deepspeed_multinode_launcher: pdsh
  gradient_accumulation_steps: 1
  gradient_clipping: 0.0
  zero_stage: 1
machine_rank: 3
main_process_ip: 127.0.0.1
main_process_port: 9
num_machines: 4
num_processes: 32
mixed_precision: "no"
use_cpu: false
"""


@pytest.mark.slow
@pytest.mark.parametrize("launch", ["perRank", "perWorker"])
@pytest.mark.parametrize("kind", ["MULTI_CPU", "DEEPSPEED"])
def test_accelerate_launch_needs_no_flags(runs, launch, kind):
    config = runs.run.storage / "accelerate.yaml"
    config.write_text(CONFIG_OF_ANOTHER_CLUSTER)
    launcher = ["accelerate", "launch", *(["--config_file", str(config)] * (kind == "DEEPSPEED"))]
    name = f"{launch}-{kind}".lower().replace("_", "-")
    output = runs.output(name, ["accelerate_loop.py"], launcher=launcher, launch=launch)
    assert output.count(f"2 processes, {kind}") == 2
    runs.output("accelerate", ["accelerate_loop.py"])
    expected = [line["loss"] for line in runs.lines("accelerate")]
    assert [line["loss"] for line in runs.lines(name)] == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_ranks_get_every_variable_that_torchrun_sets(run):
    code = "import json, os; print('variables', json.dumps(sorted(os.environ)))"
    (script := run.storage / "variables.py").write_text(code)

    def variables(**spec):
        return set(json.loads(re.search("variables (.*)", run(job(**spec)))[1]))

    per_worker = variables(command=python(code), launch="perWorker")
    from_torchrun = variables(command=["torchrun", str(script)], launch="perWorker") - per_worker
    assert "TORCHELASTIC_RUN_ID" in from_torchrun
    # These two concern only torchrun's own process.
    missing = from_torchrun - variables(command=python(code))
    assert missing == {"TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_SIGNALS_TO_HANDLE"}


ALONE = """
import os, torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(5):
    model(torch.ones(3, 4)).sum().backward()
    optimizer.step()
with open(os.environ["DSJOB_OUTPUT_DIR"] + "/metrics.jsonl", "w") as own:
    own.write('{"step": 1}')
if os.environ["DSJOB_ATTEMPT"] == "1":
    raise SystemExit(1)
"""


@pytest.mark.slow
def test_a_script_that_does_not_train_as_its_job_asks_gets_warnings(run):
    output = run(job(ranksPerWorker=2, command=python(ALONE)))
    assert output.count("Warning: The job's 2 ranks have formed no process group") == 1
    assert re.search(r"Warning: The script began again at step 1, .* set spec.autoResume", output)
    assert (run.storage / "job" / "metrics.jsonl").read_text() == '{"step": 1}'

    output = run(job("other", command=python(ALONE), autoResume=True))
    assert "Warning: spec.autoResume has no effect" in output
    assert "no process group" not in output
