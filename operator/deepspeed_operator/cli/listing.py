"""`dsjob list`."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from deepspeed_operator.cli import options
from deepspeed_operator.cli.printing import ABSENT, duration, figure, print_jobs, table, tflops

if TYPE_CHECKING:
    from deepspeed_operator.client import Job


def list_jobs(
    selector: options.Selector = "",
    everywhere: options.Everywhere = False,
    sort_by: Annotated[
        Literal["name", "age", "loss", "validation-loss"], typer.Option(help="The least first.")
    ] = "name",
    output: Annotated[
        Literal["wide", "json", "yaml", "name"] | None, typer.Option("--output", "-o")
    ] = None,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """List jobs, each with its phase, step, loss and validation loss."""
    client = options.connect(namespace, context, kubeconfig)
    jobs = sorted(client.jobs(selector, everywhere), key=lambda job: _order(job, sort_by))
    if output not in (None, "wide"):
        print_jobs([job.body for job in jobs], str(output), as_list=True)
    elif jobs:
        typer.echo(table([_row(job, everywhere, output == "wide") for job in jobs]))
    else:
        where = "any namespace" if everywhere else f"the namespace {client.namespace}"
        typer.echo(f"No jobs in {where}.", err=True)


def first_columns(job: "Job", everywhere: bool) -> dict[str, str]:
    status, now = job.status, job.status.progress
    step = (status.result.steps if status.result else None) or (now.step if now else None)
    total = f"/{now.total_steps}" if now and now.total_steps and not status.result else ""
    return ({"NAMESPACE": job.namespace} if everywhere else {}) | {
        "NAME": job.name,
        "PHASE": status.phase or ABSENT,
        "STEP": figure(step, "d") + total,
    }


def _row(job: "Job", everywhere: bool, wide: bool) -> dict[str, str]:
    status, figures = job.status, job.figures
    row = first_columns(job, everywhere) | {
        "LOSS": figure(figures.loss),
        "VAL-LOSS": figure(figures.validation_loss),
        "TFLOPS": tflops(figures.tflops),
        "WORKERS": f"{status.workers}/{job.spec.get('workers', 1)}",
        "AGE": duration((datetime.now(UTC) - job.created).total_seconds()),
    }
    more = {
        "RESTARTS": str(status.restarts),
        "GOODPUT": figure(status.goodput, ".0%"),
        "MESSAGE": " ".join(status.message.split()),
    }
    return row | more if wide else row


def _order(job: "Job", by: str) -> float:
    """The server has sorted them by name already."""
    values = {
        "age": -job.created.timestamp(),
        "loss": job.figures.loss,
        "validation-loss": job.figures.validation_loss,
    }
    return float("inf") if (value := values.get(by)) is None else value
