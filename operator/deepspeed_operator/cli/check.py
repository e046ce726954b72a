"""`dsjob check`."""

from pathlib import Path
from typing import Annotated

import typer

from deepspeed_operator.cli.options import Settings

_DISAGREES, _NOT_CHECKED, _INTERRUPTED = 1, 2, 130


def check(
    file: Annotated[Path, typer.Argument(help="A DeepSpeedJob with spec.train.")],
    storage: Annotated[
        Path,
        typer.Option(exists=True, file_okay=False, help="The folder that stands for /storage."),
    ] = Path(),
    steps: Annotated[int, typer.Option(min=2, max=1000, help="How many steps to compare.")] = 5,
    changed: Settings = None,
) -> None:
    """Hold a job's first steps against plain PyTorch's. It exits with 1 if they disagree."""
    import asyncio
    import json
    import sys
    import tempfile

    from deepspeed_operator.api import manifest
    from deepspeed_operator.cli.comparison import Way, disagreements, table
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
        job = manifest.load(file, manifest.parse_changes(changed or []))
        if not job.spec.train:
            raise CannotRunHere(f"{file}: only a job with spec.train can be checked")
        once = {"backoff_limit": 0, "warm_spares": False, "grace_period_seconds": 1}
        changes = {
            "command": [str(word).replace("$", "$$") for word in command],
            "output": str(output),
            "run_policy": job.spec.run_policy.model_copy(update=once),
        }
        spec = job.spec.model_copy(update=changes)
        local = LocalJob(job.model_copy(update={"spec": spec}), storage)
        settings.write_text(json.dumps(job.spec.train.as_given()))
        with Display(f"The check of {job.metadata.name}") as display:
            report = asyncio.run(local.run(display.lines, display.report))
        if report.state == "interrupted":
            raise typer.Exit(_INTERRUPTED)
        if report.state != "succeeded":
            display.summary(report, output)
            raise typer.Exit(_NOT_CHECKED)
        ways = {name: Way(**way) for name, way in json.loads(result.read_bytes()).items()}

    problems = list(disagreements(**ways))
    verdict = f"{job.metadata.name} {'disagrees' if problems else 'agrees'} with plain PyTorch."
    typer.echo("\n".join(["", *table(**ways), "", *problems, verdict]))
    raise typer.Exit(_DISAGREES if problems else 0)
