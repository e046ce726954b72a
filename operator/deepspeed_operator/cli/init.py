"""`dsjob init`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from deepspeed_operator.cli.made_up import MADE_UP
from deepspeed_operator.errors import BadInput

TEMPLATES = Path(__file__).with_name("templates")
_WORKLOADS = sorted(path.stem for path in TEMPLATES.glob("*.yaml"))


def init(
    workload: Annotated[
        str, typer.Argument(help=", ".join(_WORKLOADS), autocompletion=lambda: _WORKLOADS)
    ],
    name: Annotated[str | None, typer.Option(help="By default, the workload's.")] = None,
) -> None:
    """Print a commented job that runs as it is. Try: dsjob init gpt >job.yaml"""
    if workload not in _WORKLOADS:
        raise BadInput(f"There is no workload {workload}. There are {', '.join(_WORKLOADS)}.")
    text = (TEMPLATES / f"{workload}.yaml").read_text(encoding="utf-8")
    if name is not None:
        from deepspeed_operator.api import manifest

        manifest.load(TEMPLATES / f"{workload}.yaml", {"metadata.name": name})
        text = text.replace(f"  name: {workload}\n", f"  name: {json.dumps(name)}\n", 1)
    if workload in MADE_UP and not (folder := Path(f"sample-{workload}")).exists():
        try:
            folder.mkdir()
            MADE_UP[workload](folder)
        except OSError as error:
            raise BadInput(f"Can't write {folder} here: {error.strerror}") from error
        typer.echo(f"Wrote {folder}, with made-up data for the job to learn.", err=True)
    typer.echo(text, nl=False)
