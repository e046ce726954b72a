"""`dsjob logs`."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from deepspeed_operator.cli import options

if TYPE_CHECKING:
    from deepspeed_operator.client import Client, Job

_UNTOLD = ("", "Creating", "Connecting", "RestartingInPlace")  # brief, or in the log itself


def logs(
    job: options.JobName,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on through restarts, to the job's end.")
    ] = False,
    ranks: Annotated[
        list[int] | None,
        typer.Option("--rank", "-r", help="This rank's output. It can be repeated."),
    ] = None,
    tail: Annotated[int | None, typer.Option(min=0, help="Begin with the last so many.")] = None,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Print a job's log. That is what befell it and what rank 0 wrote, unless ranks are named."""
    client = options.connect(namespace, context, kubeconfig)
    if not print_log(client, job, follow, ranks or (), tail) and tail != 0:
        state = client.status(job).phase or "new"
        typer.echo(f"No pod of {job} has such a log. It is {state}: try `dsjob why`.", err=True)


def print_log(
    client: "Client", name: str, follow: bool, ranks: Sequence[int] = (), tail: int | None = None
) -> bool:
    """Whether there was any."""
    from deepspeed_operator.client.logs import Logs

    line, watch = None, _telling_waits(client.watch(name)) if follow else None
    for line in Logs(client.connection, client.get(name), ranks).lines(tail, watch):
        typer.echo(line)
    return line is not None


def _telling_waits(watch: Iterator["Job"]) -> Iterator["Job"]:
    """Or a job that can't start would look like one that is silent."""
    told = None
    for job in watch:
        status = job.status
        waits = not (status.finished or status.phase == "Running" or status.reason in _UNTOLD)
        if waits and status.reason != told:
            typer.echo(f"{job.name} is {status.phase}: {status.message}", err=True)
        told = status.reason
        yield job
