"""`train` jobs with their output, data and models in a bucket of a real S3 server."""

import json
import re
import signal
from unittest import mock

import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file

from deepspeed_operator.controller.children.strategic_merge import merge
from deepspeed_trainer.training.init_from import initial_weights
from dsjob_runtime.failures import JobError
from tests import s3, s3_proxy
from tests.helpers import ONE_THREAD, eventually, job
from tests.image_classifiers import write_images
from tests.local.runner import Runner
from tests.local.synchronization import scrape, wait_for_output
from tests.media import vlm, write_media
from tests.train_jobs import TEXT, RunFiles, close_to, gpt, spirals

pytestmark = pytest.mark.slow

s3_server = s3.s3_server

TRAIN = gpt(
    gpt={"data": {"path": "s3://data/corpus.txt"}, "sample": {"prompt": "The", "tokens": 4}},
    parallel={"zero": 3},
    validation={"holdOut": 0.1, "every": {"steps": 4}},
    checkpoint={"every": {"steps": 2}},
    export={"at": [0.5], "best": True},
    logging={"tensorboard": True},
    profile={"steps": [2]},
)
LORA = gpt(gpt={"lora": {}}, stop={"steps": 4})
PRETRAINED = {"layers": None, "hidden": None, "heads": None, "pretrained": "s3://data/run/model"}
AFTER_RUN = {"needs": ["run"]}
UNSHARED = {"ownStorage": True, **AFTER_RUN}
ONE_STEP = gpt(gpt={"data": TRAIN["gpt"]["data"]}, stop={"steps": 1}, parallel={"zero": 3})
ON_TWO_WORKERS = {
    "folder": {"train": TRAIN},
    "half": {"train": TRAIN, "output": "s3://data/run", "stopAt": 7},
    "folder-lora": {"train": LORA | {"initFrom": "folder"}, "needs": ["folder"]},
    "lora-half": {
        "train": LORA | {"initFrom": "s3://data/run"},
        "output": "s3://data/lora",
        "stopAt": 2,
        **AFTER_RUN,
    },
    "from-export": {"train": gpt(initFrom="s3://data/run/model", stop={"steps": 1}), **AFTER_RUN},
    "unshared-export": {"train": ONE_STEP | {"initFrom": "s3://data/run/model"}, **UNSHARED},
    "unshared-pretrained": {"train": merge(ONE_STEP, {"gpt": {"model": PRETRAINED}}), **UNSHARED},
    "pretrained": {
        "train": gpt(gpt={"model": PRETRAINED}, stop={"steps": 1}),
        "output": "s3://data/pretrained",
        "exportFileBytes": 30_000,
        **AFTER_RUN,
    },
    "no-bucket": {"train": TRAIN, "output": "s3://absent/run"},
    "no-source-bucket": {"train": gpt(initFrom="s3://absent/run")},
    "no-model": {"train": gpt(gpt={"model": PRETRAINED | {"pretrained": "s3://data/absent"}})},
}
ON_ONE_WORKER = {
    "run": {"train": TRAIN, "output": "s3://data/run", "needs": ["half"]},
    "lora": {**ON_TWO_WORKERS["lora-half"], "stopAt": None, "needs": ["lora-half"]},
}


@pytest.fixture(scope="module")
def proxy(s3_server):
    with s3_proxy.running(s3_server) as proxy, pytest.MonkeyPatch.context() as patch:
        for name, value in s3.environment(proxy.endpoint).items():
            patch.setenv(name, value)
        yield proxy


@pytest.fixture(scope="module")
def bucket(s3_server):
    (client := s3.client(s3_server)).pipe("data/corpus.txt", TEXT.encode())
    return client


@pytest.fixture(scope="module")
def runs(proxy, bucket, tmp_path_factory):
    with Runner(tmp_path_factory.mktemp("storage")) as runner:
        runner.define(ON_TWO_WORKERS, workers=2)
        runner.define(ON_ONE_WORKER)
        yield runner


def assert_same_model(first, second, tolerance):
    weights = (load_file(folder / "model.safetensors") for folder in (first, second))
    torch.testing.assert_close(*weights, atol=tolerance, rtol=0)


def test_a_run_resumes_at_another_size_and_ends_as_one_in_a_folder(runs, bucket):
    files, expected = runs.files("run"), runs.files("folder")
    assert files.seen["notices"]["Resumed"] == "Resumed from step 6."
    assert files.each("loss") == close_to(expected.each("loss"), 1e-5)
    assert files.result["sample"] == expected.result["sample"]
    assert files.result["best"]["model"] == expected.result["best"]["model"]
    for export in ("model", "exports/step-000000006", files.result["best"]["model"]):
        assert_same_model(files.folder / export, expected.folder / export, 1e-4)
    transformers.AutoModelForCausalLM.from_pretrained(files.folder / "model")
    assert {p.name for p in files.folder.iterdir()} == {p.name for p in expected.folder.iterdir()}
    assert len(list(files.folder.glob("exports/*"))) == 2
    assert len(list(files.folder.glob("checkpoints/*"))) == len(files.checkpoints) == 2
    assert not bucket.list_multipart_uploads("data")
    assert not list(runs.storage.glob("s3*"))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("chunked", {"engine": "chunked", "chunks": {"path": "chunks"}}),
        ("zero2-bf16", {"parallel": {"zero": 2}, "precision": "bf16"}),
        ("pipeline", {"parallel": {"pipeline": 2}}),
    ],
)
def test_each_engine_resumes_from_a_bucket_to_the_same_losses(runs, name, settings):
    train = gpt(stop={"steps": 5}, **settings)
    stored = {"train": train, "output": f"s3://data/{name}"}
    cases = {name: {"train": train}, f"{name}-half": stored | {"stopAt": 2}}
    runs.many(cases | {f"{name}-resumed": stored}, workers=2)
    files = runs.files(f"{name}-resumed")
    assert files.seen["notices"]["Resumed"] == "Resumed from step 2."
    assert files.each("loss") == runs.files(name).each("loss")


def test_init_from_and_pretrained_take_urls(runs):
    names = "from-export", "pretrained", "lora", "folder-lora"
    losses = [runs.files(name).lines[0]["loss"] for name in names]
    assert losses == close_to([losses[-1]] * 4, 1e-4)
    transformers.AutoModelForCausalLM.from_pretrained(runs.files("pretrained").folder / "model")
    assert losses[0] < runs.files("run").lines[0]["loss"] - 0.5


@pytest.mark.parametrize("name", ["unshared-export", "unshared-pretrained"])
def test_workers_that_share_only_the_output_all_get_the_weights_at_a_url(runs, name):
    assert runs.files(name).each("loss") == close_to(runs.files("from-export").each("loss"), 1e-4)
    if name == "unshared-export":  # on one machine, rank 1 could read rank 0's storage too
        assert not list(runs.storage.glob(f"{name}-0/.dsjob-downloads"))


@pytest.mark.parametrize("workload", ["vit", "vlm"])
def test_workers_with_no_shared_volume_train_on_images_at_a_url(runs, bucket, workload):
    def train(root):
        model = {"layers": 1, "hidden": 8, "heads": 2, "patch": 4}
        options = {
            "vit": {"model": model, "data": {"path": f"{root}images", "size": [8, 8]}},
            "vlm": vlm(data={"path": f"{root}media/records.json", "mediaRoot": f"{root}media"}),
        }
        return {workload: options[workload], "globalBatchSize": 4, "stop": {"steps": 4}}

    write_images(runs.storage / "images")
    write_media(runs.storage)
    for folder in ("images", "media"):
        bucket.put(f"{runs.storage / folder}/", f"data/{folder}/", recursive=True)
    unshared = {"train": train("s3://data/"), "ownStorage": True}
    stored = unshared | {"output": f"s3://data/{workload}"}
    cases = {"local": {"train": train("")}, "half": stored | {"stopAt": 2}, "resumed": stored}
    cases["shared-output"] = unshared
    runs.many({f"{workload}-{name}": case for name, case in cases.items()}, workers=2)
    expected = runs.files(f"{workload}-local").each("loss")
    assert runs.files(f"{workload}-resumed").seen["notices"]["Resumed"] == "Resumed from step 2."
    assert runs.files(f"{workload}-resumed").each("loss") == expected
    assert runs.files(f"{workload}-shared-output").each("loss") == expected


def test_init_from_a_folder_that_a_worker_lacks_is_an_error(tmp_path):
    run = mock.Mock(**{"checkpoints.latest": None, "comm.rank": 1})
    run.workload.context.group.run_on_first.return_value = tmp_path / "on-another-worker"
    run.comm.run_on_all = lambda action: [action()]
    with pytest.raises(JobError, match="rank 1 finds no weights"):
        initial_weights(run)


def test_frozen_weights_come_back_to_a_new_worker_and_stay_the_adapters_base(runs):
    files = runs.files("lora")
    assert files.each("loss") == close_to(runs.files("folder-lora").each("loss"), 1e-4)
    adapter = json.loads((files.folder / "model/adapter/adapter_config.json").read_text())
    assert adapter["base_model_name_or_path"] == "s3://data/lora/frozen"


def test_export_and_predict_take_urls(runs, tmp_path):
    files = runs.files("lora")
    runs.dsjob("export", "s3://data/lora", tmp_path / "out", "--storage", tmp_path)
    assert_same_model(tmp_path / "out", files.folder / "model", 0)
    runs.dsjob("export", "s3://data/lora", "s3://data/adapter", "--adapter-only")
    assert "is not empty" in runs.dsjob("export", "s3://data/lora", "s3://data/run", code=1)
    (prompts := tmp_path / "prompts.txt").write_text("The\n")
    options = prompts, "--tokens", "4", "--storage", tmp_path
    expected = runs.dsjob("predict", tmp_path / "out", *options)
    assert runs.dsjob("predict", "s3://data/adapter", *options) == expected


@pytest.mark.parametrize(
    ("name", "reason", "message"),
    [
        ("no-bucket", "StorageNotWritable", "the bucket absent does not exist"),
        ("no-source-bucket", "InvalidData", "initFrom: Can't use s3://absent/run: the bucket"),
        ("no-model", "InvalidData", "pretrained: there are no files directly under s3://data/abs"),
    ],
)
def test_a_wrong_url_fails_before_the_first_step(runs, name, reason, message):
    seen = runs.files(name).seen
    assert (seen["failure"]["reason"], seen["totalSteps"]) == (reason, [])
    assert message in seen["failure"]["message"]


def test_training_goes_on_through_an_outage_and_survives_a_kill(run, proxy, bucket):
    def saved_steps():
        manifests = bucket.glob("data/outage/checkpoints/*/manifest.json")
        return [int(re.search(r"step-(\d+)", path)[1]) for path in manifests]

    def printed_step():
        matches = (re.search(r"step (\d+)  loss", line) for line in process.stdout)
        return int(next(filter(None, matches))[1])

    train = spirals(engine="torch", stop={"epochs": 10**6}, checkpoint={"every": {"steps": 20}})
    train |= {"schedule": {"name": "constant"}, "earlyStop": {}}
    manifest = job(train=train, output="s3://data/outage", ranksPerWorker=2, env=ONE_THREAD)
    process = run.start(manifest)
    eventually(saved_steps)
    proxy.fault = lambda _: s3_proxy.DROP
    wait_for_output(process, "is more than 10 s behind")
    before, during = printed_step(), printed_step()
    assert max(saved_steps()) + 40 < before < during
    assert scrape(process)["dsjob_storage_lag_seconds", "0"] > 10
    proxy.reset()
    wait_for_output(process, "The store answers again")
    eventually(lambda: scrape(process)["dsjob_storage_lag_seconds", "0"] == 0)
    eventually(lambda: max(saved_steps(), default=0) > during)

    family = psutil.Process(process.pid).children(recursive=True)
    max(family, key=lambda child: child.cpu_times().user).kill()  # a rank
    wait_for_output(process, "Resumed from step")
    process.send_signal(signal.SIGTERM)
    run.finish(process, code=130)
    bucket.get("data/outage", str(run.storage / "copy"), recursive=True)
    files = RunFiles(run.storage / "copy")
    last = files.saved_state["position"]["step"]
    assert files.each("step") == list(range(1, last + 1))
    assert not bucket.list_multipart_uploads("data")
