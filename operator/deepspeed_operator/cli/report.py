"""`dsjob report`."""

from pathlib import Path
from typing import Annotated

import typer


def report(
    folder: Annotated[Path, typer.Argument(exists=True, file_okay=False, help="A run's folder.")],
    target: Annotated[
        Path | None, typer.Argument(dir_okay=False, help="By default, report.html in that folder.")
    ] = None,
) -> None:
    """Write a run's charts as one HTML page. It needs no server and no network."""
    from deepspeed_operator.report.page import page
    from deepspeed_operator.report.profiles import profiles
    from deepspeed_operator.report.reading import NoRun, read_run

    target = target or folder / "report.html"
    try:
        text = page(read_run(folder), profiles(folder))
        target.write_text(text, encoding="utf-8", errors="replace")
    except (NoRun, OSError) as error:
        typer.echo(str(error), err=True)
        raise typer.Exit(2) from error
    typer.echo(f"Wrote {target}")
