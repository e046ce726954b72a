"""`dsjob validate`."""

from pathlib import Path
from typing import Annotated

import typer

from deepspeed_operator.cli.formatting import print_data
from deepspeed_operator.cli.options import DataOutput


def validate(
    files: Annotated[
        list[Path] | None, typer.Argument(metavar="FILE...", help="Manifests, or - for stdin.")
    ] = None,
    schema: Annotated[
        bool, typer.Option("--schema", help="Print the JSON Schema, for an editor.")
    ] = False,
    output: DataOutput = None,
) -> None:
    """Report everything that a cluster would reject in a job. No cluster is needed."""
    if schema:
        from deepspeed_operator.api.reference import json_schema

        typer.echo(json_schema(), nl=False)
        return
    if not files:
        raise typer.BadParameter("at least one file is required", param_hint="FILE")
    results = []
    for file in files:
        valid, problems = _validate_file(file)
        results.append({"file": str(file), "valid": valid, "problems": problems})
        if not output:
            for line in [*(f"{file}: {name} is valid" for name in valid), *problems]:
                typer.echo(line)
    if output:
        print_data(results, output)
    raise typer.Exit(int(any(result["problems"] for result in results)))


def _validate_file(file: Path) -> tuple[list[str], list[str]]:
    """Return the names of the file's valid jobs, and the problems of the others."""
    from deepspeed_operator.api import manifest, yaml_io

    try:
        documents = yaml_io.read(file)
    except yaml_io.ManifestError as error:
        return [], list(error.problems)
    if not (jobs := manifest.find_jobs(documents)):
        return [], [f"{file}: expected a DeepSpeedJob, found {manifest.list_kinds(documents)}"]
    valid, problems = [], list[str]()
    for job in jobs:
        try:
            valid.append(manifest.validate(job)["metadata"]["name"])
        except yaml_io.ManifestError as error:
            problems += error.problems
    return valid, problems
