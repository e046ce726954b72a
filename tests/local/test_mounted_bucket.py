"""Jobs in a mounted bucket: tests/scripts/mountpoint.c enforces Mountpoint's rules."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import transformers

from tests.helpers import ONE_THREAD, SCRIPTS, job, python, unavailable
from tests.train_jobs import close_to, gpt

pytestmark = pytest.mark.slow


@pytest.fixture
def mounted(run, tmp_path):
    """The environment of a process that sees the storage as a mounted bucket."""
    if not shutil.which("cc"):
        unavailable("It needs a C compiler")
    library = tmp_path / "mountpoint.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, SCRIPTS / "mountpoint.c"], check=True)
    return os.environ | {"LD_PRELOAD": str(library), "MOUNTPOINT": str(run.storage)}


@pytest.mark.parametrize(
    "code",
    [
        "open(old, 'a')",
        "open(old, 'r+')",
        "os.rename(old, new)",
        "os.symlink(old, new)",
        "f = open(old); open(old, 'w')",
        "f = open(new, 'w'); open(new)",
        "f = open(new, 'wb', 0); os.fsync(f.fileno()); f.write(b'a')",
        "f = open(new, 'wb', 0); f.seek(1); f.write(b'a')",
        "open(new, 'wb').truncate(1)",
    ],
)
def test_the_layer_refuses_what_mountpoint_does(run, mounted, code):
    paths = run.storage / "corpus.txt", run.storage / "new"
    program = f"import os, sys; old, new = sys.argv[1:]; {code}"
    done = subprocess.run([sys.executable, "-c", program, *paths], env=mounted, capture_output=True)
    assert b"Error: [Errno" in done.stderr


def test_a_run_resumes_exports_and_seeds_another(run, mounted):
    def train(name, steps, env, workers=2, **changes):
        config = gpt(
            engine="torch",
            stop={"steps": steps},
            schedule={"name": "constant"},
            checkpoint={"every": {"steps": 2}},
            export={"at": [0.5]},
            logging={"tensorboard": True},
            profile={"steps": [2]},
            **changes,
        )
        policy = {"backoffLimit": 0}
        manifest = job(name, train=config, workers=workers, env=ONE_THREAD, runPolicy=policy)
        output = run(manifest, env=env)
        assert "TrackerFailed" not in output
        return run.files(name)

    train("job", 6, mounted)
    files = train("job", 12, mounted, workers=1)
    assert files.each("loss") == close_to(train("plain", 12, os.environ, 1).each("loss"), 1e-5)
    assert [path.name[:14] for path in files.checkpoints] == ["step-000000010", "step-000000012"]
    for pattern in ("exports/step-000000003/export.json", "tensorboard/*", "profile/*.trace.json"):
        assert list(files.folder.glob(pattern))
    assert list(files.folder.glob("_logs/*/*/*"))
    events = map(json.loads, (files.folder / "dsjob-log.jsonl").read_text().splitlines())
    assert [line["event"] for line in events].count("ended") == 2
    transformers.AutoModelForCausalLM.from_pretrained(files.folder / "model")

    tuned = train("tuned", 2, mounted, initFrom="job", gpt={"lora": {}})
    adapter = json.loads((tuned.folder / "model/adapter/adapter_config.json").read_text())
    assert adapter["base_model_name_or_path"] == "tuned/frozen"
    assert (tuned.folder / "frozen" / "model.safetensors").exists()


SAVES_LATE = """\
import os, time
from pathlib import Path
from dsjob_runtime import job
output = Path(os.environ["DSJOB_OUTPUT_DIR"])
print("found", os.listdir(output))
while not list(output.parent.glob(".job_logs/*/worker-0/*")):
    time.sleep(0.05)
(output / "model").write_text("")
job.report(step=1)
"""


def test_a_scripts_logs_move_into_its_folder(run, mounted):
    run(job(command=python(SAVES_LATE)), env=mounted)
    folder = run.storage / "job"
    logs = {"_logs", "dsjob-log.jsonl", "dsjob-metrics.jsonl", "metrics.jsonl"}
    assert {path.name for path in folder.iterdir()} == {"model", *logs}
    assert run.files().each("step") == [1]
    assert not (run.storage / ".job_logs").exists()
    assert run.dsjob("logs", folder, "--rank", "0") == "[rank 0] found []\n"
    lines = (folder / "dsjob-log.jsonl").read_text().splitlines()
    assert [json.loads(line)["event"] for line in lines] == ["began", "stepped", "ended"]
