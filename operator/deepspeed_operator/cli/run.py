"""`dsjob run`."""

from pathlib import Path
from typing import Annotated

import typer

_EXIT_CODES = {"succeeded": 0, "failed": 1, "interrupted": 130}
_REFUSED = 2


def run(
    file: Annotated[Path, typer.Argument(help="A DeepSpeedJob, as you would apply it.")],
    storage: Annotated[
        Path,
        typer.Option(exists=True, file_okay=False, help="The folder that stands for /storage."),
    ] = Path(),
) -> None:
    """Run a job on this machine. Ctrl-C saves a checkpoint and stops; a second one kills it."""
    import asyncio

    from deepspeed_operator.api import manifest
    from deepspeed_operator.cli.display import Display
    from deepspeed_operator.local.environment import CannotRunHere, cluster_only_fields
    from deepspeed_operator.local.job import LocalJob

    try:
        job = manifest.load(file)
        local = LocalJob(job, storage)
    except (manifest.ManifestError, CannotRunHere) as error:
        typer.echo(str(error), err=True)
        raise typer.Exit(_REFUSED) from error
    if unused := cluster_only_fields(job.spec):
        typer.echo(f"Only a cluster can use {', '.join(unused)}; going on without.", err=True)

    with Display(job.metadata.name) as display:
        report = asyncio.run(local.run(display.lines, display.report))
    display.summary(report, local.output)
    raise typer.Exit(_EXIT_CODES[report.state])
