"""`dsjob submit`."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from deepspeed_operator.cli import options
from deepspeed_operator.cli.formatting import print_jobs
from deepspeed_operator.errors import BadInput

if TYPE_CHECKING:
    from deepspeed_operator.api.yaml_io import Document
    from deepspeed_operator.client import Client

COMMAND = "dsjob.command"  # key in the context's meta of the arguments after --


def submit(
    ctx: typer.Context,
    files: Annotated[list[Path] | None, typer.Argument(metavar="[FILE] [-- COMMAND...]")] = None,
    name: options.Name = None,
    settings: options.Settings = None,
    workers: Annotated[int | None, typer.Option(help="Number of worker pods.")] = None,
    gpus: Annotated[int | None, typer.Option(help="Number of GPUs per worker.")] = None,
    image: Annotated[
        str | None, typer.Option(help="Container image. Defaults to the trainer's.")
    ] = None,
    claim: Annotated[
        str | None, typer.Option(help="PersistentVolumeClaim to mount at /storage.")
    ] = None,
    code: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            file_okay=False,
            help="Directory to upload and run in, minus ignored files. At most 1 MB compressed.",
        ),
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Stream the log, and exit with the job's result.")
    ] = False,
    dry_run: options.DryRun = "none",
    output: options.Output = None,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Create a job, from a file or from a command. The command comes after --."""
    from deepspeed_operator.api import manifest
    from deepspeed_operator.client.jobs import prepare

    command = ctx.meta.get(COMMAND)
    flags = {"workers": workers, "gpusPerWorker": gpus, "image": image, "storage.claimName": claim}
    changes: dict[str, object] = {path: value for path, value in flags.items() if value is not None}
    changes |= {"command": command, "args": None} if command else {}
    changes |= manifest.parse_changes(settings or [], name)
    document = _document(files or [], command)
    # Validate before looking for a cluster. Only a client dry run needs the code packed here.
    body, _ = prepare(document, changes, code if dry_run == "client" else None)
    if dry_run != "client":
        client = options.connect(
            namespace or body["metadata"].get("namespace"), context, kubeconfig
        )
        body = client.submit(body, code=code, dry_run=dry_run == "server").body
    name = body["metadata"]["name"]
    if output:
        print_jobs([body], output)
    else:
        note = "" if dry_run == "none" else f" ({dry_run} dry run)"
        typer.echo(f"{name} created{note}")
    if follow and dry_run == "none":
        _follow(client, name)


def _document(files: list[Path], command: list[str] | None) -> "Document":
    from deepspeed_operator.api import manifest, resource, yaml_io

    if len(files) > 1 or not (files or command):
        raise BadInput("Give one file, or a command after --, such as: -- python train.py")
    if not files:
        job = {"apiVersion": resource.API_VERSION, "kind": resource.KIND, "spec": {}}
        return yaml_io.Document(
            job | {"metadata": {"name": _generate_name(command or [])}}, "as set"
        )
    documents = yaml_io.read(files[0])
    document = manifest.single_job(documents, files[0])
    if others := [other for other in documents if other is not document]:
        typer.echo(f"Skipping {manifest.list_kinds(others)}: apply it with kubectl.", err=True)
    return document


def _generate_name(command: list[str]) -> str:
    script = next((arg for arg in command if arg.endswith((".py", ".sh"))), command[0])
    stem = re.sub(r"[^a-z0-9]+", "-", Path(script).stem.lower())[:30].strip("-")
    return f"{stem or 'job'}-{os.urandom(3).hex()}"


def _follow(client: "Client", name: str) -> None:
    from deepspeed_operator.cli.logs import print_log
    from deepspeed_operator.cli.wait import outcome

    try:
        print_log(client, name, follow=True)
        typer.echo(outcome(client.wait(name)), err=True)
    except KeyboardInterrupt:
        typer.echo(f"\n{name} keeps running. `dsjob delete {name}` stops it.", err=True)
        raise typer.Exit(130) from None
