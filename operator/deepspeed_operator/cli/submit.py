"""`dsjob submit`."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from deepspeed_operator.cli import options
from deepspeed_operator.cli.printing import print_jobs
from deepspeed_operator.errors import BadInput

if TYPE_CHECKING:
    from deepspeed_operator.api.reading import Document
    from deepspeed_operator.client import Client

COMMAND = "dsjob.command"  # in the context's meta: the words after --


def submit(
    ctx: typer.Context,
    files: Annotated[list[Path] | None, typer.Argument(metavar="[FILE] [-- COMMAND...]")] = None,
    name: options.Name = None,
    settings: options.Settings = None,
    workers: Annotated[int | None, typer.Option(help="Worker pods.")] = None,
    gpus: Annotated[int | None, typer.Option(help="GPUs of each worker.")] = None,
    image: Annotated[str | None, typer.Option(help="By default, the trainer's.")] = None,
    claim: Annotated[str | None, typer.Option(help="The claim to mount at /storage.")] = None,
    code: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            file_okay=False,
            help="A folder to run in, less what .gitignore names: 1 MB when compressed, at most.",
        ),
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Print its log, and exit with its result.")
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
    # Without the code, and before any cluster is looked for.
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
        typer.echo(f"{name} created" + f" ({dry_run} dry run)" * (dry_run != "none"))
    if follow and dry_run == "none":
        _follow(client, name)


def _document(files: list[Path], command: list[str] | None) -> "Document":
    from deepspeed_operator.api import manifest, reading, resource

    if len(files) > 1 or not (files or command):
        raise BadInput("Give one file, or a command after --, such as: -- python train.py")
    if not files:
        job = {"apiVersion": resource.API_VERSION, "kind": resource.KIND, "spec": {}}
        return reading.Document(job | {"metadata": {"name": _name(command or [])}}, "as set")
    document = manifest.only_job(documents := reading.read(files[0]), files[0])
    if others := [other for other in documents if other is not document]:
        typer.echo(f"Passing over {manifest.kinds_of(others)}: kubectl can apply that.", err=True)
    return document


def _name(command: list[str]) -> str:
    script = next((word for word in command if word.endswith((".py", ".sh"))), command[0])
    stem = re.sub(r"[^a-z0-9]+", "-", Path(script).stem.lower())[:30].strip("-")
    return f"{stem or 'job'}-{os.urandom(3).hex()}"


def _follow(client: "Client", name: str) -> None:
    from deepspeed_operator.cli.logs import print_log
    from deepspeed_operator.cli.wait import outcome

    try:
        print_log(client, name, follow=True)
        typer.echo(outcome(client.wait(name)), err=True)
    except KeyboardInterrupt:
        typer.echo(f"\n{name} goes on. `dsjob delete {name}` ends it.", err=True)
        raise typer.Exit(130) from None
