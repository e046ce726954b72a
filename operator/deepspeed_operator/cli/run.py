"""`dsjob run`."""

from pathlib import Path
from typing import Annotated

import typer

from deepspeed_operator.cli.options import Name, Settings

_EXIT_CODES = {"succeeded": 0, "failed": 1, "interrupted": 130}


def run(
    file: Annotated[Path, typer.Argument(help="A DeepSpeedJob manifest.")],
    storage: Annotated[
        Path,
        typer.Option(exists=True, file_okay=False, help="Local directory to use as /storage."),
    ] = Path(),
    name: Name = None,
    settings: Settings = None,
) -> None:
    """Run a job on this machine. Ctrl-C saves a checkpoint and stops; a second one kills it."""
    import asyncio

    from deepspeed_operator.api import manifest
    from deepspeed_operator.cli.display import Display
    from deepspeed_operator.local.environment import cluster_only_fields, job_variables
    from deepspeed_operator.local.job import LocalJob

    job = manifest.load(file, manifest.parse_changes(settings or [], name))
    local = LocalJob(job, storage)
    if unused := cluster_only_fields(job.spec):
        typer.echo(f"Only a cluster can use {', '.join(unused)}; ignoring it.", err=True)

    with Display(job.metadata.name) as display:
        report = asyncio.run(local.run(display.lines, display.report))
    display.summary(report, local.output, job_variables(job.spec, {}))
    if local.unsynced:
        typer.echo(f"The output that could not be uploaded is in {local.unsynced}")
    raise typer.Exit(_EXIT_CODES[report.state])
