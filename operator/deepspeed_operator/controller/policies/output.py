"""Decide whether a job that succeeded has left any output."""

import contextlib
from pathlib import PurePosixPath

from deepspeed_operator.api.pod import Opaque
from deepspeed_operator.api.status import Status
from deepspeed_operator.controller.children.templates import main_container, worker_template
from deepspeed_operator.controller.job import Job
from deepspeed_operator.controller.settings import JobSettings, UnknownPreset
from deepspeed_operator.job_files import STORAGE_DIR, output_dir
from dsjob_runtime.wire.report import Report


def saved_output(job: Job, status: Status, report: Report | None, settings: JobSettings) -> str:
    """Return the run directory, or "" if the job saved nothing there or it ends with the pods.

    The field is not left out, since released clients require it.
    """
    if report and report.saved_output is False:  # None: an older launcher, which does not look
        return ""
    if job.spec.output_url:
        return job.spec.output_url
    folder = output_dir(job.spec, job.name, STORAGE_DIR)
    images = status.run.images
    with contextlib.suppress(UnknownPreset):  # removed since the pods were made
        if images and not _outlives_pod(worker_template(job, images, settings, ()), folder):
            return ""
    return folder


def _outlives_pod(template: Opaque, folder: str) -> bool:
    mounts = {
        PurePosixPath(mount["mountPath"]): mount["name"]
        for mount in main_container(template)["volumeMounts"]
    }
    path = PurePosixPath(folder)
    nearest = next((mounts[above] for above in (path, *path.parents) if above in mounts), None)
    names = {nearest, *(name for inside, name in mounts.items() if inside.is_relative_to(path))}
    return any(
        volume["name"] in names and not volume.keys() & {"emptyDir", "ephemeral"}
        for volume in template["spec"]["volumes"]
    )
