"""`dsjob convert`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from deepspeed_operator.cli.printing import as_yaml, print_jobs


def convert(
    file: Annotated[Path, typer.Argument(help="With an MPIJob or a PyTorchJob, or several.")],
    output: Annotated[Literal["yaml", "json"], typer.Option("--output", "-o")] = "yaml",
) -> None:
    """Print a Kubeflow job as a DeepSpeedJob. It warns of all that is not carried over."""
    from deepspeed_operator.api import manifest, reading
    from deepspeed_operator.kubeflow.converting import KINDS, converted

    documents = reading.read(file)
    if not any(document.body.get("kind") in KINDS for document in documents):
        found = manifest.kinds_of(documents)
        raise reading.ManifestError(f"{file}: expected an {' or a '.join(KINDS)}, found {found}")
    bodies, problems = [], list[str]()
    for document in documents:
        if document.body.get("kind") not in KINDS:  # such as its claim
            bodies.append(document.body)
            continue
        job, warnings = converted(document)
        bodies.append(job)
        for warning in warnings:
            typer.echo(f"warning: {warning}", err=True)
        try:
            manifest.checked(reading.Document(job, "mend in the result"))
        except reading.ManifestError as error:
            problems += error.problems
    if output == "json":
        print_jobs(bodies, output)
    else:
        typer.echo("---\n".join(map(as_yaml, bodies)), nl=False)
    for problem in problems:
        typer.echo(problem, err=True)
    raise typer.Exit(int(bool(problems)))
