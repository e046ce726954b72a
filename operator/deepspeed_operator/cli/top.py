"""`dsjob top`."""

import time
from typing import TYPE_CHECKING, Annotated

import typer

from deepspeed_operator.cli import options
from deepspeed_operator.cli.listing import first_columns
from deepspeed_operator.cli.printing import ABSENT, duration, figure, size, table, tflops

if TYPE_CHECKING:
    from deepspeed_operator.client import Job

_REFRESH_SECONDS = 2
_BAR = 10
_SPARED_FIRST = ("SAMPLES/S", "RESTARTS", "VAL-LOSS", "PROGRESS")  # in a narrow terminal


def top(
    jobs: options.AnyJobNames = None,
    selector: options.Selector = "",
    everywhere: options.Everywhere = False,
    once: Annotated[bool, typer.Option("--once", help="Print it once, as into a pipe.")] = False,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Watch jobs' progress, loss, TFLOPS, memory and time left. Ctrl-C leaves."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    from deepspeed_operator.client import ClusterError

    client, console = options.connect(namespace, context, kubeconfig), Console()
    watched = {client.get(name).uid for name in jobs or ()}

    def look() -> list["Job"]:
        """A job that ends while we watch stays in view."""
        found = client.jobs(selector, everywhere)
        watched.update(job.uid for job in found if not (jobs or job.status.finished))
        return [job for job in found if job.uid in watched]

    shown, trouble = look(), ""
    if once or not console.is_terminal:
        typer.echo(screen(shown, everywhere))
        return
    with Live(console=console, auto_refresh=False) as live:
        while True:
            text = Text(screen(shown, everywhere, console.width) + trouble, no_wrap=True)
            text.overflow = "ellipsis"
            text.highlight_regex(r"^NAME.*", "bold")
            live.update(text, refresh=True)
            if jobs and all(job.status.finished for job in shown):
                return
            try:
                time.sleep(_REFRESH_SECONDS)
                shown, trouble = look(), ""
            except ClusterError as error:
                trouble = f"\n\nNot up to date: {error}"
            except KeyboardInterrupt:
                return


def screen(jobs: list["Job"], everywhere: bool, width: int | None = None) -> str:
    if not jobs:
        return "No job is under way."
    rows = [_row(job, everywhere) for job in jobs]
    for heading in _SPARED_FIRST:
        if width and max(map(len, table(rows).splitlines())) > width:
            for row in rows:
                del row[heading]
    notes = [f"{job.name}: {note}" for job in jobs if (note := _note(job))]
    return "\n".join([table(rows), *[""] * bool(notes), *notes])


def _row(job: "Job", everywhere: bool) -> dict[str, str]:
    now, figures, left = job.status.progress, job.figures, job.seconds_left
    done = None
    if job.status.phase == "Succeeded":
        done = 1.0
    elif now and now.total_steps:
        done = min(1, now.step / now.total_steps)
    elif now and now.kept_seconds and left is not None:
        done = now.kept_seconds / (now.kept_seconds + left)
    return first_columns(job, everywhere) | {
        "PROGRESS": ABSENT if done is None else ("█" * int(done * _BAR)).ljust(_BAR, "░"),
        "LOSS": figure(figures.loss),
        "VAL-LOSS": figure(figures.validation_loss),
        "TFLOPS": tflops(figures.tflops),
        "SAMPLES/S": figure(figures.samples_per_second, ",.1f"),
        "MEMORY": size(now.memory_bytes if now else None),
        "RESTARTS": str(job.status.restarts),
        "LEFT": duration(left),
    }


def _note(job: "Job") -> str | None:
    status = job.status
    if status.phase not in ("Running", "Succeeded"):
        return " ".join(status.message.split())
    if status.progress and status.progress.slow_rank is not None and not status.finished:
        return f"rank {status.progress.slow_rank} is slow"
    return None
