"""`dsjob download`."""

from pathlib import Path
from typing import Annotated

import typer

from deepspeed_operator.cli import options
from deepspeed_operator.cli.logs import print_note
from dsjob_runtime.wire.urls import is_url


def download(
    job: options.JobName,
    target: Annotated[
        Path | None, typer.Argument(help="The path to create. Defaults to JOB-model.")
    ] = None,
    path: Annotated[
        str, typer.Option(help="What to copy from the run directory, such as exports/step-100 or .")
    ] = "model",
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Copy a job's model from the cluster's storage to this machine.

    JOB may also be the URL of a run, such as s3://bucket/runs/my-job.
    """
    if is_url(job):
        from deepspeed_operator.client.download import download_url

        typer.echo(f"Wrote {download_url(job, path, target)}")
        return
    client = options.connect(namespace, context, kubeconfig)
    typer.echo(f"Wrote {client.download(job, target, path=path, on_note=print_note)}")
