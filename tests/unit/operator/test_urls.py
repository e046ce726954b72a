"""A URL as a job's output: which are valid, and what the job's pods are given."""

import json

import pytest

from deepspeed_operator.client import Job, reader_pod
from deepspeed_operator.controller.children.pods import PodBuilder
from deepspeed_operator.controller.children.reader import pin_reader
from deepspeed_operator.controller.pod import parse_pod
from deepspeed_operator.controller.policies.output import saved_output
from deepspeed_operator.controller.policies.storage import storage_warning
from tests.train_jobs import GPT
from tests.unit.operator.builders import SETTINGS, job_body, make_job, status

URL = "s3://bucket/runs/$first"


@pytest.mark.parametrize(
    ("output", "problem"),
    [
        ("s3://bucket/run/", None),
        ("gs://bucket/a b/é", None),
        ("abfs://container@account.dfs.core.windows.net/run", None),
        ("s3/run", None),
        ("run-12:30", None),
        ("s3:/bucket/run", "not a valid URL"),
        ("s3:bucket/run", "not a valid URL"),
        ("s3//bucket/run", "not a valid URL"),
        ("s3;//bucket/run", "not a valid URL"),
        (r"s3:\\bucket\run", "not a valid URL"),
        ("s4://bucket/run", "has a scheme"),
        ("S3://bucket/run", "has a scheme"),
        (" s3://bucket/run", "has a scheme"),
        ("/storage/s3://bucket/run", "has a scheme"),
        ("https://bucket.example.com/run", "has a scheme"),
        ("s3:///run", "name of a bucket"),
        ("s3://minio:9000/bucket/run", "An endpoint goes"),
        ("s3://key:hunter2@bucket/run", "no credentials"),
        ("az://container/run?sig=hunter2", "no credentials"),
        ("s3://bucket/", "a prefix of its own"),
        ("s3://bucket//run", "no empty"),
        ("s3://bucket/a/../run", "no empty"),
        ("s3://bucket/run ", "no space"),
        ("s3://bucket/$(NAME)", "none of"),
        ("s3://bucket/run-*", "none of"),
    ],
)
def test_a_url_that_cannot_hold_a_run_is_refused(output, problem):
    problems = str(make_job(output=output).problems or "")
    assert ("spec.output" in problems and problem in problems) if problem else not problems
    assert "hunter2" not in problems


@pytest.mark.parametrize("field", ["initFrom", "pretrained"])
@pytest.mark.parametrize(
    ("url", "problem"),
    [
        ("s3://bucket", None),
        ("s3://bucket/model/", None),
        ("owner/model", None),
        ("ftp://host/model", "has a scheme"),
        ("s3:/bucket/model", "is not a valid URL"),
        ("s3://key:hunter2@bucket/model", "must have no credentials"),
    ],
)
def test_a_url_that_cannot_hold_a_model_is_refused(field, url, problem):
    given = {field: url} if field == "initFrom" else {"gpt": GPT["gpt"] | {"model": {field: url}}}
    problems = str(make_job(train=GPT | given).problems or "")
    assert f"{field}: {problem}" in problems if problem else not problems
    assert "hunter2" not in problems


@pytest.mark.parametrize("spec", [{}, {"output": URL, "train": GPT}])
def test_only_a_synced_folder_has_an_interval(spec):
    assert "spec.outputSyncSeconds" in str(make_job(outputSyncSeconds=5, **spec).problems)


@pytest.mark.parametrize(
    ("program", "folder", "sync_seconds"),
    [({"train": GPT}, "s3://bucket/runs/$$first", 0), ({}, "/dsjob/scratch/output", 30)],
)
def test_a_job_with_a_url_needs_no_volume(program, folder, sync_seconds):
    job = make_job(output=f"{URL}/", **program)
    worker = PodBuilder(job, status("Pending"), SETTINGS).manifest(1)
    variables = {v["name"]: v.get("value") for v in worker["spec"]["containers"][0]["env"]}
    plan = json.loads(variables["DSJOB_PLAN"].replace("$$", "$"))
    assert variables["DSJOB_OUTPUT_DIR"] == folder
    assert (plan["output_dir"], plan["sync_seconds"]) == (URL, sync_seconds)
    assert plan["max_log_bytes"]
    assert not storage_warning(job.spec, None)
    assert saved_output(job, status("Running"), None, SETTINGS) == URL
    # By this, a second job with the same URL waits for the first.
    worker["metadata"] |= job_body()["metadata"] | {"labels": worker["metadata"]["labels"]}
    assert parse_pod(worker).output == job.output


def test_the_reader_has_the_jobs_credentials_and_the_status_has_none():
    reference = {
        "name": "AWS_ACCESS_KEY_ID",
        "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}},
    }
    literal = {"name": "AWS_SECRET_ACCESS_KEY", "value": "hunter2"}
    endpoint = {"name": "AWS_ENDPOINT_URL", "value": "http://s3.storage"}
    spec = {
        "output": URL,
        "env": [reference, literal, endpoint],
        "envFrom": [{"secretRef": {"name": "more"}}],
        "volumes": [{"name": "key", "secret": {"secretName": "key"}}],
        "volumeMounts": [{"name": "key", "mountPath": "/key"}],
        "storage": {"claimName": "data"},
    }
    pinned = pin_reader(make_job(**spec), status("Pending"), SETTINGS).run.reader
    assert "hunter2" not in json.dumps(pinned)
    stored = status("Pending", reader=pinned).as_json()
    job = Job(job_body(**spec) | {"status": stored})
    settings = reader_pod.find_settings(None, job, URL)
    reader = reader_pod.manifest(job, "image", settings)["spec"]["template"]["spec"]
    (main,) = reader["containers"]
    assert [v for v in main["env"] if v["name"].startswith("AWS")] == spec["env"]
    assert (main["envFrom"], reader["volumes"]) == (spec["envFrom"], spec["volumes"])
