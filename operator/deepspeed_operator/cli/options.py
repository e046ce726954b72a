"""Options that several subcommands share, spelled as in kubectl."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from deepspeed_operator.errors import DsjobError

if TYPE_CHECKING:
    from deepspeed_operator.client import Client


def connect(namespace: str | None, context: str | None, kubeconfig: str | None) -> "Client":
    from deepspeed_operator.client import Client

    return Client(namespace, context, kubeconfig)


def _complete_job_names(ctx: typer.Context, incomplete: str) -> list[str]:
    given = ctx.find_root().params | {name: value for name, value in ctx.params.items() if value}
    try:
        jobs = connect(given["namespace"], given["context"], given["kubeconfig"]).jobs()
    except DsjobError:
        return []
    return [job.name for job in jobs if job.name.startswith(incomplete)]


def strip_kind(name: str) -> str:
    """Remove the `kind/` prefix that `-o name` prints, here and in kubectl."""
    kind, _, rest = name.partition("/")
    return rest if rest and kind.lower().startswith(("dsjob", "deepspeedjob")) else name


Namespace = Annotated[
    str | None, typer.Option("--namespace", "-n", help="Namespace. Defaults to the context's.")
]
Context = Annotated[str | None, typer.Option(help="The kubeconfig context to use.")]
Kubeconfig = Annotated[
    str | None, typer.Option(help="Path of a kubeconfig, instead of KUBECONFIG or ~/.kube/config.")
]

JobName = Annotated[
    str, typer.Argument(metavar="JOB", autocompletion=_complete_job_names, parser=strip_kind)
]
JobNames = Annotated[
    list[str],
    typer.Argument(metavar="JOB...", autocompletion=_complete_job_names, parser=strip_kind),
]
AnyJobNames = Annotated[
    list[str] | None,
    typer.Argument(metavar="[JOB]...", autocompletion=_complete_job_names, parser=strip_kind),
]
Selector = Annotated[
    str, typer.Option("--selector", "-l", help="Label selector, such as sweep=lr.")
]
AllNamespaces = Annotated[
    bool, typer.Option("--all-namespaces", "-A", help="List jobs in all namespaces.")
]

Format = Literal["json", "yaml", "name"]
Output = Annotated[Format | None, typer.Option("--output", "-o", help="Output format.")]
DataOutput = Annotated[
    Literal["json", "yaml"] | None, typer.Option("--output", "-o", help="Output format.")
]
DryRun = Annotated[
    Literal["none", "client", "server"],
    typer.Option(help="Change nothing. With server, or no value, the cluster validates it too."),
]

Name = Annotated[str | None, typer.Option(help="Override metadata.name.")]
Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="PATH=VALUE", help="Override a field, such as train.optimizer.lr=1e-3."
    ),
]
