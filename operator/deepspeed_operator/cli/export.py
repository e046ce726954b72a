"""`dsjob export`."""

import enum
from pathlib import Path
from typing import Annotated

import typer

from deepspeed_operator.cli.trainer import call_trainer


class Precision(enum.StrEnum):
    fp32 = enum.auto()
    bf16 = enum.auto()
    fp16 = enum.auto()


def export(
    source: Annotated[
        Path,
        typer.Argument(
            exists=True, file_okay=False, help="A checkpoint, or a run's folder for its newest."
        ),
    ],
    target: Annotated[Path, typer.Argument(file_okay=False, help="A new or empty folder.")],
    storage: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            file_okay=False,
            help="Where the job's relative paths start. By default, the run's folder's parent.",
        ),
    ] = None,
    precision: Annotated[Precision, typer.Option(help="Of the weights.")] = Precision.fp32,
) -> None:
    """Write a checkpoint's model as safetensors. Plain transformers or PyTorch loads it."""
    if target.exists() and any(target.iterdir()):
        raise typer.BadParameter(f"{target} is not empty", param_hint="TARGET")
    source = source.resolve()
    run = source.parents[1] if source.parent.name == "checkpoints" else source
    raise typer.Exit(call_trainer("export", source, target, storage or run.parent, precision))
