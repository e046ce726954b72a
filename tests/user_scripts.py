"""Jobs of the scripts in tests/scripts/frameworks, which have nothing of dsjob's in them."""

import json

from tests.helpers import ONE_THREAD, SCRIPTS, job

FRAMEWORKS = SCRIPTS / "frameworks"
ZERO_2 = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 1e6},
}


def save_base_model(folder):
    """Save a Llama with dropout, whose head is a small part of its work."""
    from tests.language_models import save_model

    save_model(folder, hidden_size=128, intermediate_size=384, attention_dropout=0.1)


def trl(method, **settings):
    return ["trl_train.py", method, json.dumps(settings)]


def script_job(name, model, script, launcher=("python3",), folder=FRAMEWORKS, **spec):
    """`script` is a file's name, followed by its further arguments."""
    file, *arguments = script
    command = [*launcher, f"{folder}/{file}", str(model), "$(DSJOB_OUTPUT_DIR)", *arguments]
    defaults = {"workers": 2, "env": ONE_THREAD, "runPolicy": {"backoffLimit": 0}}
    return job(name, command=command, **(defaults | spec))


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def interrupted_job(
    name, model, script, pause_at, folder=FRAMEWORKS, launcher=("python3",), **spec
):
    """Return a job with autoResume that pauses in the steps `pause_at`, by attempt."""
    spec["env"] = [
        *spec.get("env", ONE_THREAD),
        {"name": "PAUSE_AT", "value": json.dumps(pause_at)},
    ]
    launcher = [*launcher, f"{folder}/interrupted.py"]
    policy = {"gracePeriodSeconds": 300}
    return script_job(
        name, model, script, launcher, folder, autoResume=True, runPolicy=policy, **spec
    )
