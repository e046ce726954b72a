"""examples/dpo.yaml, interrupted once, and judged in plain transformers."""

import math
import os
import signal
import subprocess
import sys

import peft
import pytest
import torch
import transformers

from tests.helpers import ONE_THREAD, ROOT, eventually, example
from tests.preferences import turn
from tests.train_jobs import close_to

# The data has none of these questions. Each comes with its distance in kilometres and in miles.
UNSEEN = [
    ("How long is the road to the farm?", 9.6, 6.0),
    ("What is the distance to Oslo?", 4.8, 3.0),
    ("Are we near the beach?", 3.2, 2.0),
]


@torch.no_grad()
def margins(model, tokenizer):
    """Return by how much the model prefers each metric answer, in log-probability."""

    def log_prob(question, distance):
        messages = [turn("user", question), turn("assistant", f"It is {distance} away.")]
        tokens = tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"]
        return -model(tokens, labels=tokens).loss.item() * (tokens.shape[1] - 1)

    return [log_prob(q, f"{km} kilometres") - log_prob(q, f"{mi} miles") for q, km, mi in UNSEEN]


@pytest.mark.slow
def test_the_tuned_model_prefers_the_chosen_answers(run):
    data = subprocess.check_output([sys.executable, ROOT / "examples/preferences.py"])
    (run.storage / "preferences.jsonl").write_bytes(data)
    manifest, files = example("dpo.yaml"), run.files("dpo")
    manifest["spec"]["env"] = ONE_THREAD
    first = run.start(manifest)
    eventually(lambda: files.lines or first.poll() is not None, 400)
    first.send_signal(signal.SIGINT)
    assert "Computed the reference's" in run.finish(first, code=130)
    output = run(manifest)
    assert "Resumed from step" in output
    assert "Computed the reference's" not in output

    assert files.each("step") == [1, 2, 3, 4]
    assert files.each("loss")[0] == close_to(math.log(2), 1e-3)
    assert files.result["validation"]["rewards/accuracies"] == 1
    export = files.folder / "model"
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    base = peft.PeftConfig.from_pretrained(export / "adapter")
    untuned = transformers.AutoModelForCausalLM.from_pretrained(
        base.base_model_name_or_path,
        revision=base.revision,
        cache_dir=os.environ.get("HF_HUB_CACHE") or run.storage / ".dsjob-hub",
        dtype=torch.float32,
    )
    before = margins(untuned, tokenizer)
    after = margins(transformers.AutoModelForCausalLM.from_pretrained(export), tokenizer)
    print(f"margins before: {before}, and after: {after}")
    assert sum(before) < 0
    assert min(after) > max(0, *before)
