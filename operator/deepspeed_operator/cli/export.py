"""`dsjob export`."""

import enum
from pathlib import Path
from typing import Annotated

import typer

from deepspeed_operator.cli.trainer import call_trainer, folder_or_url
from dsjob_runtime.wire.urls import is_url


class Precision(enum.StrEnum):
    fp32 = enum.auto()
    bf16 = enum.auto()
    fp16 = enum.auto()


def export(
    source: Annotated[
        str,
        typer.Argument(
            callback=folder_or_url,
            help="A checkpoint, or a run directory to export its latest. It may be a URL.",
        ),
    ],
    target: Annotated[str, typer.Argument(help="A new or empty directory, or such a URL.")],
    storage: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            file_okay=False,
            help="Root of the job's relative paths. Defaults to the run directory's parent, "
            "or for a URL to the current directory.",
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
    if not is_url(target) and (path := Path(target)).exists():
        if not path.is_dir():
            raise typer.BadParameter(f"{target} is a file", param_hint="TARGET")
        if any(path.iterdir()):
            raise typer.BadParameter(f"{target} is not empty", param_hint="TARGET")
    root = Path()
    if not is_url(source):
        source = str(path := Path(source).resolve())
        root = path.parents[2] if path.parent.name == "checkpoints" else path.parent
    part = "adapter" if adapter_only else "model"
    raise typer.Exit(call_trainer("export", source, target, storage or root, precision, part))
