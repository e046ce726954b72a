"""Builders of the jobs, pods and reports that reconcile takes."""

import dataclasses
from datetime import UTC, datetime, timedelta

from deepspeed_operator.api.status import Images, Run, Status
from deepspeed_operator.controller.job import parse_job
from deepspeed_operator.controller.pod import Exit, Pod
from deepspeed_operator.controller.settings import JobSettings
from dsjob_runtime.wire.report import Report

NOW = datetime(2030, 1, 1, tzinfo=UTC)
SETTINGS = JobSettings()
IMAGES = Images(job="trainer:1", runtime="operator:1")


def at(seconds):
    return NOW + timedelta(seconds=seconds)


def job_body(name="job", uid="uid", version=1, labels=None, **spec):
    metadata = {
        "name": name,
        "namespace": "team",
        "uid": uid,
        "resourceVersion": str(version),
        "generation": 1,
        "creationTimestamp": NOW.isoformat(),
        "labels": labels or {},
    }
    program = {} if "train" in spec else {"command": ["train"]}
    return {"metadata": metadata, "spec": {"workers": 2, **program, **spec}}


def make_job(status=None, **fields):
    return dataclasses.replace(parse_job(job_body(**fields)), status=status or Status())


def status(phase, reason=None, *, restarts=0, completion_time=None, **run):
    active = phase in ("Pending", "Starting", "Running", "Restarting")
    defaults = {
        "images": IMAGES,
        "pods_started": phase in ("Starting", "Running"),
        "active_since": NOW if active else None,
        "waiting_since": NOW if active and phase != "Running" else None,
    }
    created = Status(phase=phase, reason=reason or phase, restarts=restarts)
    return created.but(run=Run().but(**(defaults | run)), completion_time=completion_time)


def pod(worker, generation=1, **fields):
    """A running one, unless the fields say otherwise. Worker None is the launcher."""
    name = f"{'launcher' if worker is None else f'worker-{worker}'}-g{generation}"
    usual = {"node": "node", "running": True, "address": "address"}
    return Pod(name, name, 1, "uid", worker, generation, **(usual | fields))


def ended(worker, code, reason="", message="", **fields):
    return pod(worker, running=False, terminal=True, exit=Exit(code, reason, message), **fields)


def unplaced(worker, **fields):
    return pod(worker, node=None, running=False, **fields)


def running_pods():
    return (pod(None), pod(0), pod(1))


def report(state="running", generation=1, **fields):
    return Report(generation, state, **{"attempts": 1, **fields})
