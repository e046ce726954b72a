"""`dsjob logs`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from deepspeed_operator.cli import options
from deepspeed_operator.cli.staleness import warn_once_stale
from deepspeed_operator.errors import BadInput
from dsjob_runtime.wire.urls import is_url

if TYPE_CHECKING:
    from deepspeed_operator.client import Client, Job

_QUIET_REASONS = ("", "Creating", "Connecting", "RestartingInPlace")  # brief, or already in the log


def logs(
    job: options.JobName,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Stream across restarts until the job finishes.")
    ] = False,
    ranks: Annotated[
        list[int] | None,
        typer.Option("--rank", "-r", help="Print this rank's output. Can be repeated."),
    ] = None,
    tail: Annotated[
        int | None, typer.Option(min=0, help="Start with only this many recent lines.")
    ] = None,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Print a job's events and rank 0's output, or the output of chosen ranks.

    JOB may also be the path or the URL of a run directory, such as ./runs/my-job.
    """
    if is_path(job):
        if follow:
            raise BadInput("--follow needs the name of a job on a cluster, not a directory")
        _print_folder(job, ranks or (), tail)
        return
    client = options.connect(namespace, context, kubeconfig)
    if not print_log(client, job, follow, ranks or (), tail) and tail != 0:
        state = client.status(job).phase or "new"
        typer.echo(f"{job} has no such log. It is {state}: try `dsjob why`.", err=True)


def is_path(name: str) -> bool:
    """Return whether an argument can only be a path or a URL, and not the name of a job."""
    return "/" in name or name.startswith(".") or is_url(name)


def print_note(note: str) -> None:
    typer.echo(note, err=True)


def print_log(
    client: "Client", name: str, follow: bool, ranks: Sequence[int] = (), tail: int | None = None
) -> bool:
    """Print a job's log, and return whether it had any lines."""
    from deepspeed_operator.client.logs import Logs

    if follow:
        warn_once_stale(client, [name])
    line = None
    watch = _report_waits(client.watch(name)) if follow else None
    for line in Logs(client.connection, client.get(name), ranks, print_note).lines(tail, watch):
        typer.echo(line)
    return line is not None


def _print_folder(run: str, ranks: Sequence[int], tail: int | None) -> None:
    from deepspeed_operator.client.folder_logs import folder_logs, url_logs
    from deepspeed_operator.client.logs import last, texts

    line = None
    lines = url_logs(run, ranks) if is_url(run) else folder_logs(Path(run), ranks)
    for line in texts(last(lines, tail), print_note):
        typer.echo(line)
    if line is None and tail != 0:
        print_note(f"{run} has no such log.")


def _report_waits(watch: Iterator["Job"]) -> Iterator["Job"]:
    """Print why the job is waiting, or one that can't start would just look silent."""
    last_reason = None
    for job in watch:
        status = job.status
        waits = not (
            status.finished or status.phase == "Running" or status.reason in _QUIET_REASONS
        )
        if waits and status.reason != last_reason:
            typer.echo(f"{job.name} is {status.phase}: {status.message}", err=True)
        last_reason = status.reason
        yield job
