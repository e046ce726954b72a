"""`dsjob validate`."""

from pathlib import Path
from typing import Annotated

import typer

from deepspeed_operator.cli.options import DataOutput
from deepspeed_operator.cli.printing import print_data


def validate(
    files: Annotated[
        list[Path] | None, typer.Argument(metavar="FILE...", help="Or - for the standard input.")
    ] = None,
    schema: Annotated[
        bool, typer.Option("--schema", help="Print the JSON Schema, for an editor.")
    ] = False,
    output: DataOutput = None,
) -> None:
    """Find all that a cluster would refuse in a job. It needs no cluster."""
    if schema:
        from deepspeed_operator.api.reference import json_schema

        typer.echo(json_schema(), nl=False)
        return
    if not files:
        raise typer.BadParameter("name a file", param_hint="FILE")
    verdicts = [(file, *_judge(file)) for file in files]
    if output:
        print_data([{"file": str(f), "valid": v, "problems": p} for f, v, p in verdicts], output)
    for file, valid, problems in () if output else verdicts:
        for line in [*(f"{file}: {name} is valid" for name in valid), *problems]:
            typer.echo(line)
    raise typer.Exit(int(any(problems for *_, problems in verdicts)))


def _judge(file: Path) -> tuple[list[str], list[str]]:
    """The names of its valid jobs, and the problems of the others."""
    from deepspeed_operator.api import manifest, reading

    try:
        documents = reading.read(file)
    except reading.ManifestError as error:
        return [], list(error.problems)
    if not (jobs := manifest.jobs_among(documents)):
        return [], [f"{file}: expected a DeepSpeedJob, found {manifest.kinds_of(documents)}"]
    valid, problems = [], list[str]()
    for job in jobs:
        try:
            valid.append(manifest.checked(job)["metadata"]["name"])
        except reading.ManifestError as error:
            problems += error.problems
    return valid, problems
