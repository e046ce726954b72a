"""`dsjob check`."""

from pathlib import Path
from typing import Annotated

import typer

from deepspeed_operator.cli.options import Settings

# Exit codes.
_DISAGREES = 1
_NOT_CHECKED = 2
_INTERRUPTED = 130


def check(
    file: Annotated[Path, typer.Argument(help="A DeepSpeedJob manifest with spec.train.")],
    storage: Annotated[
        Path,
        typer.Option(exists=True, file_okay=False, help="Local directory to use as /storage."),
    ] = Path(),
    steps: Annotated[int, typer.Option(min=2, max=1000, help="Number of steps to compare.")] = 5,
    overrides: Settings = None,
) -> None:
    """Compare a job's first steps with plain PyTorch. Exit with 1 if they disagree."""
    import asyncio
    import json
    import sys
    import tempfile

    from deepspeed_operator.api import manifest
    from deepspeed_operator.cli.comparison import CheckRun, disagreements, table
    from deepspeed_operator.cli.display import Display
    from deepspeed_operator.local.environment import CannotRunHere
    from deepspeed_operator.local.job import LocalJob

    with tempfile.TemporaryDirectory(prefix="dsjob-check-") as folder:
        settings, result, output = (Path(folder, name) for name in ("train", "result", "run"))
        command = [
            sys.executable,
            "-P",
            "-m",
            "deepspeed_trainer.tools.check",
            settings,
            steps,
            result,
        ]
        job = manifest.load(file, manifest.parse_changes(overrides or []))
        if not job.spec.train:
            raise CannotRunHere(f"{file}: only a job with spec.train can be checked")
        single_attempt = {"backoff_limit": 0, "warm_spares": False, "grace_period_seconds": 1}
        changes = {
            "command": [str(arg).replace("$", "$$") for arg in command],
            "output": str(output),
            "run_policy": job.spec.run_policy.model_copy(update=single_attempt),
        }
        spec = job.spec.model_copy(update=changes)
        local = LocalJob(job.model_copy(update={"spec": spec}), storage)
        settings.write_text(json.dumps(job.spec.train.as_given()))
        with Display(f"The check of {job.metadata.name}") as display:
            report = asyncio.run(local.run(display.lines, display.report))
        if report.state == "interrupted":
            raise typer.Exit(_INTERRUPTED)
        if report.state != "succeeded":
            display.summary(report, local.output, {})
            raise typer.Exit(_NOT_CHECKED)
        runs = {name: CheckRun(**run) for name, run in json.loads(result.read_bytes()).items()}

    problems = list(disagreements(**runs))
    summary = f"{job.metadata.name} {'disagrees' if problems else 'agrees'} with plain PyTorch."
    typer.echo("\n".join(["", *table(**runs), "", *problems, summary]))
    raise typer.Exit(_DISAGREES if problems else 0)
