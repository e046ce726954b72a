"""Run the trainer's tools in a subprocess, so that the CLI never imports PyTorch."""

import importlib.util
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import typer

from deepspeed_operator.errors import NEEDS_TRAINER
from dsjob_runtime.wire.urls import is_url


def folder_or_url(location: str) -> str:
    """Check an argument that names an existing folder, unless it is a URL."""
    if not (is_url(location) or Path(location).is_dir()):
        problem = "is a file" if Path(location).exists() else "does not exist"
        raise typer.BadParameter(f"Directory {location!r} {problem}.")
    return location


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


def ask_trainer(module: str, request: dict[str, Any]) -> Any:
    """Run a tool that reads a request and writes an answer, both as JSON. Exit if it fails."""
    with tempfile.TemporaryDirectory() as folder:
        request_file, answer_file = Path(folder, "request.json"), Path(folder, "answer.json")
        request_file.write_text(json.dumps(request))
        if code := call_trainer(module, request_file, answer_file):
            raise typer.Exit(code)
        return json.loads(answer_file.read_bytes())
