"""The recipe for LLaMA-Factory, with the older transformers and Accelerate that it pins."""

import json
import os
import signal
import sys

import pytest
import yaml

from tests.cluster import clusters
from tests.helpers import ONE_THREAD, example
from tests.local.runner import Runner
from tests.local.synchronization import wait_for_output
from tests.user_scripts import json_lines, save_base_model

pytestmark = pytest.mark.slow
VENV = clusters.CACHE / "llama-factory"
STEPS = 12
CONFIG = {
    "model_name_or_path": "base",
    "stage": "sft",
    "do_train": True,
    "finetuning_type": "lora",
    "lora_dropout": 0.1,
    "dataset": "sums",
    "dataset_dir": ".",
    "template": "default",
    "dataloader_num_workers": 1,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "learning_rate": 0.01,
    "max_steps": STEPS,
    "logging_steps": 1,
    "report_to": "none",
}
# As sitecustomize, it holds a job in step 5 until that is stopped.
PAUSE = """
import os, signal, time
if os.environ.get("RANK") == "0" and os.environ.get("PAUSE"):
    from transformers.trainer_callback import DefaultFlowCallback

    def pause(self, args, state, control, **_):
        if state.global_step == 4:
            received, handler = [], signal.getsignal(signal.SIGTERM)
            signal.signal(signal.SIGTERM, lambda *arguments: received.append(handler(*arguments)))
            print("paused")
            while not received:
                time.sleep(0.01)

    DefaultFlowCallback.on_step_begin = pause
"""


@pytest.fixture
def run(tmp_path):
    """LLaMA-Factory splits its arguments at spaces, which the usual fixture's path has."""
    with Runner(tmp_path) as runner:
        yield runner


def test_the_recipe_shows_its_figures_and_loses_no_step_to_a_stop(run):
    if not (VENV / "bin" / "llamafactory-cli").exists():
        clusters.run(sys.executable, "-m", "venv", VENV)
        clusters.run(VENV / "bin" / "pip", "install", "llamafactory==0.9.5")
    storage = run.storage
    save_base_model(storage / "base")
    sums = [{"instruction": f"{n} + {n}?", "output": str(2 * n)} for n in range(64)]
    (storage / "sums.json").write_text(json.dumps(sums))
    columns = {"prompt": "instruction", "response": "output", "query": None}
    info = {"sums": {"file_name": "sums.json", "columns": columns}}
    (storage / "dataset_info.json").write_text(json.dumps(info))
    (storage / "sft.yaml").write_text(yaml.safe_dump(CONFIG))
    (storage / "sitecustomize.py").write_text(PAUSE)

    def manifest(output, **variables):
        variables |= {"PATH": f"{VENV}/bin:{os.environ['PATH']}", "PYTHONPATH": str(storage)}
        given = example("llama-factory.yaml")
        given["spec"]["output"] = output
        given["spec"]["command"][0] = str(VENV / "bin" / "llamafactory-cli")
        given["spec"]["env"] += [
            *ONE_THREAD,
            *({"name": n, "value": v} for n, v in variables.items()),
        ]
        return given

    def lines(output):
        return json_lines((storage / output / "metrics.jsonl").read_text())

    run(manifest("unbroken"))
    state = json.loads((storage / "unbroken" / "trainer_state.json").read_text())
    logged = [line["loss"] for line in state["log_history"] if "loss" in line]
    assert [line["loss"] for line in lines("unbroken")] == pytest.approx(logged, rel=1e-5)
    assert lines("unbroken")[-1]["tflops"] > 0

    process = run.start(manifest("stopped", PAUSE="1"))
    wait_for_output(process, "paused")
    process.send_signal(signal.SIGINT)
    assert "Saved checkpoint-5 before stopping" in run.finish(process, 130)
    assert "checkpoint-5." in run(manifest("stopped"))
    assert [line["loss"] for line in lines("stopped")] == [x["loss"] for x in lines("unbroken")]
    assert (storage / "stopped" / "adapter_model.safetensors").exists()
