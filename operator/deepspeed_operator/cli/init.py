"""`dsjob init`."""

import datetime
import json
import math
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from deepspeed_operator.errors import BadInput

TEMPLATES = Path(__file__).with_name("templates")
_WORKLOADS = sorted(path.stem for path in TEMPLATES.glob("*.yaml"))
_SAMPLE_TABLE = Path("sample-series.csv")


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
    if str(_SAMPLE_TABLE) in text and not _SAMPLE_TABLE.exists():
        try:
            _SAMPLE_TABLE.write_text("".join(_made_up_series()))
        except OSError as error:
            raise BadInput(f"Can't write {_SAMPLE_TABLE} here: {error.strerror}") from error
        typer.echo(f"Wrote {_SAMPLE_TABLE}, a made-up table for the job to learn.", err=True)
    typer.echo(text, nl=False)


def _made_up_series() -> Iterator[str]:
    chance, start = random.Random(0), datetime.datetime(2024, 1, 1)
    yield "time,temperature,demand\n"
    for hour in range(2000):
        temperature = 12 + 6 * math.sin(hour * math.tau / 24) + 4 * math.sin(hour / 50)
        demand = 100 - 3 * temperature + chance.gauss(0, 1)
        yield f"{start + datetime.timedelta(hours=hour)},{temperature:.1f},{demand:.1f}\n"
