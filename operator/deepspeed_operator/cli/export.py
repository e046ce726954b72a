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
            exists=True,
            file_okay=False,
            help="A checkpoint, or a run directory to export its latest.",
        ),
    ],
    target: Annotated[Path, typer.Argument(file_okay=False, help="A new or empty directory.")],
    storage: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            file_okay=False,
            help="Root of the job's relative paths. Defaults to the run directory's parent.",
        ),
    ] = None,
    precision: Annotated[
        Precision, typer.Option(help="Precision of the exported weights.")
    ] = Precision.fp32,
    adapter_only: Annotated[
        bool,
        typer.Option("--adapter-only", help="gpt with LoRA: export the adapter alone, for peft."),
    ] = False,
) -> None:
    """Export a checkpoint's model as safetensors, for plain transformers or PyTorch."""
    if target.exists() and any(target.iterdir()):
        raise typer.BadParameter(f"{target} is not empty", param_hint="TARGET")
    source = source.resolve()
    run = source.parents[1] if source.parent.name == "checkpoints" else source
    part = "adapter" if adapter_only else "model"
    raise typer.Exit(call_trainer("export", source, target, storage or run.parent, precision, part))
