"""The options that several verbs share, spelt as kubectl spells them."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from deepspeed_operator.errors import DsjobError

if TYPE_CHECKING:
    from deepspeed_operator.client import Client


def connect(namespace: str | None, context: str | None, kubeconfig: str | None) -> "Client":
    from deepspeed_operator.client import Client

    return Client(namespace, context, kubeconfig)


def _job_names(ctx: typer.Context, incomplete: str) -> list[str]:
    given = ctx.find_root().params | {name: value for name, value in ctx.params.items() if value}
    try:
        jobs = connect(given["namespace"], given["context"], given["kubeconfig"]).jobs()
    except DsjobError:
        return []
    return [job.name for job in jobs if job.name.startswith(incomplete)]


def bare(name: str) -> str:
    """kubectl's `-o name`, and ours, put the kind before it."""
    kind, _, rest = name.partition("/")
    return rest if rest and kind.lower().startswith(("dsjob", "deepspeedjob")) else name


Namespace = Annotated[
    str | None, typer.Option("--namespace", "-n", help="By default, the context's.")
]
Context = Annotated[str | None, typer.Option(help="The kubeconfig's context to use.")]
Kubeconfig = Annotated[str | None, typer.Option(help="In place of KUBECONFIG or ~/.kube/config.")]

JobName = Annotated[str, typer.Argument(metavar="JOB", autocompletion=_job_names, parser=bare)]
JobNames = Annotated[
    list[str], typer.Argument(metavar="JOB...", autocompletion=_job_names, parser=bare)
]
AnyJobNames = Annotated[
    list[str] | None, typer.Argument(metavar="[JOB]...", autocompletion=_job_names, parser=bare)
]
Selector = Annotated[str, typer.Option("--selector", "-l", help="Labels, such as sweep=lr.")]
Everywhere = Annotated[bool, typer.Option("--all-namespaces", "-A", help="In every namespace.")]

Format = Literal["json", "yaml", "name"]
Output = Annotated[Format | None, typer.Option("--output", "-o", help="Print it for a program.")]
DataOutput = Annotated[
    Literal["json", "yaml"] | None, typer.Option("--output", "-o", help="Print it for a program.")
]
DryRun = Annotated[
    Literal["none", "client", "server"],
    typer.Option(
        help="Change nothing. With server, the cluster checks it too. Bare, it is server."
    ),
]

Name = Annotated[str | None, typer.Option(help="In place of the file's metadata.name.")]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="PATH=VALUE", help="Such as train.optimizer.lr=1e-3."),
]
