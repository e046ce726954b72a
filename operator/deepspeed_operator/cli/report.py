"""`dsjob report`."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from deepspeed_operator.cli import options
from deepspeed_operator.cli.logs import is_path, print_note
from deepspeed_operator.errors import BadInput, DsjobError
from dsjob_runtime.wire.urls import is_url

if TYPE_CHECKING:
    from deepspeed_operator.client.run_files import RunSource


def report(
    folder: Annotated[
        str,
        typer.Argument(
            metavar="DIRECTORY|JOB", help="A run directory or its URL, or else a job's name."
        ),
    ],
    target: Annotated[
        Path | None,
        typer.Argument(
            dir_okay=False, help="Defaults to report.html in the run directory, or to JOB.html."
        ),
    ] = None,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Write a run's charts as a self-contained HTML page."""
    if is_url(folder):
        from deepspeed_operator.client.url_files import UrlFiles

        files = UrlFiles(folder)
        return _copy_and_write(files, files.output.name, target)
    if Path(folder).is_dir():
        return _write(Path(folder), target or Path(folder, "report.html"), shown_as=folder)
    if is_path(name := options.strip_kind(folder)):
        raise BadInput(f"{folder} is not a directory")

    from deepspeed_operator.client.run_files import RunFiles

    try:
        client = options.connect(namespace, context, kubeconfig)
        run = RunFiles(client.connection, client.get(name), print_note)
    except DsjobError as error:
        raise BadInput(f"{folder} is not a directory, nor a job that was found: {error}") from error
    return _copy_and_write(run, name, target)


def _copy_and_write(run: "RunSource", name: str, target: Path | None) -> None:
    from deepspeed_operator.report.run_data import FILES

    with tempfile.TemporaryDirectory(prefix="dsjob-report-") as scratch:
        (copy := Path(scratch, name)).mkdir()
        run.fetch(run.output, FILES, copy, live=True)
        _write(copy, target or Path(f"{name}.html"), shown_as=run.location)


def _write(folder: Path, target: Path, shown_as: str) -> None:
    from deepspeed_operator.report.page import page
    from deepspeed_operator.report.profiles import profiles
    from deepspeed_operator.report.run_data import UnreadableRun, read_run

    try:
        text = page(read_run(folder), profiles(folder))
        target.write_text(text, encoding="utf-8", errors="replace")
    except (UnreadableRun, OSError) as error:
        raise BadInput(str(error).replace(str(folder), shown_as)) from error
    typer.echo(f"Wrote {target}")
