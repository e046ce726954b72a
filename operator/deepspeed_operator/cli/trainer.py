"""Run the trainer's tools in a subprocess, so that the CLI never imports PyTorch."""

import importlib.util
import subprocess
import sys

import typer

from deepspeed_operator.errors import NEEDS_TRAINER


def call_trainer(module: str, *arguments: object) -> int:
    """Run a module of deepspeed_trainer.tools, and return its exit code."""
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
