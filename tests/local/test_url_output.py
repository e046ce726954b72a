"""`dsjob run` with a URL as output, and the commands that read one, on a real S3 server."""

import json
import os
import signal

import psutil
import pytest

from dsjob_runtime.host.ports import reserved_port
from tests import s3, s3_proxy
from tests.bucket_jobs import CORPUS_PATH, check_resized_run, example_job
from tests.commands import NO_CLUSTER, dsjob
from tests.helpers import CORPUS, ROOT, eventually, example, job, python
from tests.local.synchronization import RANK_PRELUDE, wait_for_output
from tests.train_jobs import RunFiles

pytestmark = pytest.mark.slow

s3_server, bucket = s3.s3_server, s3.bucket

URL = "s3://data/runs/my $run é"
PREFIX = URL.removeprefix("s3://")
LISTS = """
def files():
    return {str(p.relative_to(OUTPUT)): p.read_text() for p in OUTPUT.rglob("*") if p.is_file()}

def write(name, text):
    (OUTPUT / name).parent.mkdir(parents=True, exist_ok=True)
    (OUTPUT / name).write_text(text)

print("found", sorted(files().items()))
"""


def script_job(code, **spec):
    return job(command=python(RANK_PRELUDE + LISTS + code), **({"output": URL} | spec))


def stored(bucket):
    """Return the objects that the script wrote."""
    names = (p.removeprefix(f"{PREFIX}/") for p in bucket.find(PREFIX) if p != PREFIX)
    own = ("_logs/", ".dsjob-", "dsjob-log.jsonl", "dsjob-metrics.jsonl", "metrics.jsonl")
    return {n: bucket.cat_file(f"{PREFIX}/{n}").decode() for n in names if not n.startswith(own)}


def found(output, rank):
    """Return what a rank found in its folder, at each start."""
    lines = (line.partition(f"[rank {rank}] found ") for line in output.splitlines())
    return [files for _, matched, files in lines if matched]


@pytest.fixture
def laptop(s3_server, tmp_path):
    """Runs `dsjob` in a folder of its own, with the server's credentials."""
    (folder := tmp_path / "laptop").mkdir()

    def command(*words, code=0, **variables):
        variables = NO_CLUSTER | s3.environment(s3_server) | variables
        return dsjob(*words, code=code, cwd=folder, env=variables)

    command.folder = folder
    return command


SHARDS = """
from dsjob_runtime import job
job.report(step=1, loss=2.5)
if not files():
    write(f"checkpoint/{RANK}", f"shard {RANK}")
    if RANK == 0:
        write("old", "")
else:
    write("model/weights [1].bin", "w" * 20_000_000)
    write("checkpoint/0", "replaced")
    (OUTPUT / "old").unlink()
    print("my secret is", os.environ["AWS_SECRET_ACCESS_KEY"])
"""


def test_a_scripts_folders_reach_the_bucket_and_come_back_at_another_size(run, bucket, laptop):
    output = run(script_job(SHARDS, workers=2))
    assert found(output, 0) == found(output, 1) == ["[]"]
    assert f"Output: {URL}" in output
    first = {"checkpoint/0": "shard 0", "checkpoint/1": "shard 1", "old": ""}
    assert stored(bucket) == first
    assert b'"step": 1, "loss": 2.5' in bucket.cat_file(f"{PREFIX}/metrics.jsonl")

    assert found(run(script_job(SHARDS)), 0) == [str(sorted(first.items()))]
    weights = {"model/weights [1].bin": "w" * 20_000_000}
    assert stored(bucket) == {"checkpoint/0": "replaced", "checkpoint/1": "shard 1"} | weights
    assert {path.name for path in run.storage.iterdir()} == {"corpus.txt", "spirals.py", "job.yaml"}

    assert laptop("logs", URL).stdout.count("Every rank succeeded") == 2
    assert laptop("logs", URL, "--rank", 1).stdout == "[rank 1] found []\n"
    assert "my secret is ***" in laptop("logs", f"{URL}/", "--rank", 0).stdout
    secret = os.environ["AWS_SECRET_ACCESS_KEY"].encode()
    assert not [path for path in bucket.find(PREFIX) if secret in bucket.cat_file(path)]
    lines = bucket.cat_file(f"{PREFIX}/dsjob-log.jsonl").splitlines()
    events = [json.loads(line)["event"] for line in lines]
    assert (events.count("stepped"), events.count("ended")) == (2, 2)

    laptop("report", URL)
    assert "2.5" in (laptop.folder / "my $run é.html").read_text()
    laptop("download", URL)
    copy = laptop.folder / "my $run é-model" / "weights [1].bin"
    assert [copy.read_text()] == list(weights.values())
    assert "has no absent" in laptop("download", URL, "--path", "absent", code=1).stderr


CRASHES = """
if os.environ["DSJOB_ATTEMPT"] == "1":
    write(f"shard-{RANK}", "saved")
    print("wrote")
    while not Path(os.environ["DSJOB_STORAGE_DIR"], "crash").exists():
        time.sleep(0.05)
    if RANK == 0:
        write("last", "words")
        sys.exit(1)
    signal.pause()
"""


def test_files_are_uploaded_during_an_attempt_and_every_worker_has_them_in_the_next(run, bucket):
    process = run.start(script_job(CRASHES, workers=2, outputSyncSeconds=1))
    shards = {"shard-0": "saved", "shard-1": "saved"}
    eventually(lambda: stored(bucket) == shards)
    (run.storage / "crash").touch()
    output = run.finish(process)
    expected = ["[]", str(sorted((shards | {"last": "words"}).items()))]
    assert found(output, 0) == found(output, 1) == expected


SAVES_ON_REQUEST = """
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print("waiting")
signal.sigwait([signal.SIGTERM])
write("checkpoint", "saved")
"""


@pytest.mark.parametrize("stopped", ["job", "worker"])
def test_what_a_script_saves_when_it_is_stopped_is_uploaded(run, bucket, stopped):
    process = run.start(script_job(SAVES_ON_REQUEST))
    wait_for_output(process, "waiting")
    (agent,) = (c for c in psutil.Process(process.pid).children() if "agent" in c.cmdline())
    (process if stopped == "job" else agent).terminate()
    run.finish(process, 130 if stopped == "job" else 1)  # only a cluster replaces a worker
    assert stored(bucket) == {"checkpoint": "saved"}


WAITS_FOR_GO = """
print("waiting")
while not Path(os.environ["DSJOB_STORAGE_DIR"], "go").exists():
    time.sleep(0.05)
write("model", "first")
"""


def test_a_script_goes_on_through_an_outage_and_succeeds_after_it(run, bucket, s3_server):
    with s3_proxy.running(s3_server) as proxy:
        env = [{"name": "AWS_ENDPOINT_URL", "value": proxy.endpoint}]
        code = WAITS_FOR_GO + WAITS_FOR_GO.replace('"go"', '"end"').replace("first", "second")
        process = run.start(script_job(code, env=env, outputSyncSeconds=1))
        wait_for_output(process, "waiting")
        proxy.fault = lambda request: s3_proxy.THROTTLE
        (run.storage / "go").touch()
        wait_for_output(process, "The output folder is not synced")
        (run.storage / "end").touch()
        wait_for_output(process, "Uploading the output folder")
        proxy.reset()
        assert "Attempt 2" not in run.finish(process)
    assert stored(bucket) == {"model": "second"}


def test_a_job_whose_url_was_taken_over_fails_and_keeps_its_files(run, bucket):
    first = run.start(script_job(WAITS_FOR_GO))
    wait_for_output(first, "waiting")
    run(script_job("write('model', 'second')"))
    (run.storage / "go").touch()
    output = run.finish(first, 1)
    assert "OutputConflict" in output
    assert stored(bucket) == {"model": "second"}
    (kept,) = run.storage.glob("job-unsynced-*/worker-0/model")
    assert kept.read_text() == "first"
    assert str(kept.parents[1]) in output


MISTAKES = {
    "secret": ({"AWS_SECRET_ACCESS_KEY": "not-the-secret"}, URL, "signature"),
    "key": ({"AWS_ACCESS_KEY_ID": "not-the-key"}, URL, "access key"),
    "bucket": ({}, "s3://dta/run", "bucket does not exist"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_fails_the_job_before_its_ranks_start(run, bucket, laptop, mistake):
    variables, url, cause = MISTAKES[mistake]
    env = [{"name": name, "value": value} for name, value in variables.items()]
    output = run(script_job("", output=url, env=env), code=1)
    assert "StorageNotWritable" in output
    assert f"Can't use {url}: " in output
    assert cause in output.lower()
    assert "[rank 0]" not in output
    assert bucket.ls("") == ["data"]
    assert cause in laptop("logs", url, code=1, **variables).stderr.lower()


def test_an_endpoint_that_does_not_answer_is_named(run, bucket):
    with reserved_port(s3.HOST) as port:
        env = [{"name": "AWS_ENDPOINT_URL", "value": f"http://{s3.HOST}:{port}"}]
        output = run(script_job("", env=env, runPolicy={"backoffLimit": 0}), code=1)
    assert "StorageUnavailable" in output
    assert f"{s3.HOST}:{port}" in output
    assert "[rank 0]" not in output


def test_an_image_without_the_package_is_told_which(run, bucket):
    (run.storage / "fsspec.py").write_text("raise ImportError('No module named fsspec')")
    env = [{"name": "PYTHONPATH", "value": str(run.storage)}]
    output = run(script_job("", env=env), code=1)
    assert "UnusableImage" in output
    assert "pip install fsspec s3fs" in output


def test_the_example_is_killed_and_resumes_at_another_size(
    run, bucket, s3_server, laptop, tmp_path
):
    steps = 60
    bucket.pipe(CORPUS_PATH, CORPUS.encode())
    process = run.start(example_job("j", s3_server, steps))
    eventually(lambda: process.poll() or bucket.glob("data/runs/j/checkpoints/*/manifest.json"))
    process.send_signal(signal.SIGINT)
    wait_for_output(process, "Stopping on request")
    process.send_signal(signal.SIGINT)  # the second one kills it
    run.finish(process, 130)
    output = run(example_job("j", s3_server, steps, workers=1))
    assert "Resum" in output
    assert "Sample output:" in output
    run(example_job("calm", s3_server, steps))
    for name in ("j", "calm"):
        bucket.get(f"data/runs/{name}", str(tmp_path / name), recursive=True)
    check_resized_run(RunFiles(tmp_path / "j"), RunFiles(tmp_path / "calm"), steps)

    laptop("report", "s3://data/runs/j")
    laptop("download", "s3://data/runs/j")
    assert (laptop.folder / "j-model" / "model.safetensors").exists()
    bucket.rm_file("data/runs/j/model/export.json")
    assert "is incomplete" in laptop("download", "s3://data/runs/j", "again", code=1).stderr


def test_a_trainer_script_keeps_two_checkpoints_and_resumes_on_new_workers(run, bucket):
    source = (ROOT / "examples" / "trainer_script.py").read_text()
    often = source.replace("save_steps=100", "save_steps=10")
    (run.storage / "trainer_script.py").write_text(often)
    (run.storage / "corpus.txt").write_text(CORPUS[:50_000])
    for steps in (20, 40):
        manifest = example("trainer-script.yaml")
        manifest["spec"] |= {"storage": None, "output": "s3://data/run", "outputSyncSeconds": 1}
        manifest["spec"]["args"] += ["--steps", str(steps)]
        assert f"{steps} steps, loss" in run(manifest)
    shards = bucket.glob("data/run/checkpoint-*/*/*optim_states.pt")
    assert [path.split("/")[2] for path in shards] == ["checkpoint-30"] * 2 + ["checkpoint-40"] * 2
    lines = bucket.cat_file("data/run/dsjob-log.jsonl").splitlines()
    assert sum(json.loads(line).get("steps", 0) for line in lines) == 40
    assert bucket.exists("data/run/model/model.safetensors")
