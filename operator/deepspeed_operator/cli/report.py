"""`dsjob report`."""

from pathlib import Path
from typing import Annotated

import typer


def report(
    folder: Annotated[Path, typer.Argument(exists=True, file_okay=False, help="A run directory.")],
    target: Annotated[
        Path | None,
        typer.Argument(dir_okay=False, help="Defaults to report.html in the run directory."),
    ] = None,
) -> None:
    """Write a run's charts as a self-contained HTML page."""
    from deepspeed_operator.report.page import page
    from deepspeed_operator.report.profiles import profiles
    from deepspeed_operator.report.run_data import UnreadableRun, read_run

    target = target or folder / "report.html"
    try:
        text = page(read_run(folder), profiles(folder))
        target.write_text(text, encoding="utf-8", errors="replace")
    except (UnreadableRun, OSError) as error:
        typer.echo(str(error), err=True)
        raise typer.Exit(2) from error
    typer.echo(f"Wrote {target}")
