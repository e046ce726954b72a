"""The verbs reach whatever needs PyTorch through a process of its own."""

import importlib.util
import subprocess
import sys

import typer

from deepspeed_operator.errors import NEEDS_TRAINER


def call_trainer(module: str, *arguments: object) -> int:
    if not importlib.util.find_spec("torch"):
        typer.echo(f"This {NEEDS_TRAINER}", err=True)
        return 2
    command = [
        sys.executable,
        "-P",
        "-m",
        f"deepspeed_trainer.tools.{module}",
        *map(str, arguments),
    ]
    return subprocess.call(command)
