"""`dsjob suspend`, `resume`, `scale` and `delete`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from deepspeed_operator.cli import options
from deepspeed_operator.cli.printing import print_jobs

if TYPE_CHECKING:
    from deepspeed_operator.client import Client, Job


def suspend(
    jobs: options.JobNames,
    dry_run: options.DryRun = "none",
    output: options.Output = None,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Have jobs save, stop and give up their pods."""
    client = options.connect(namespace, context, kubeconfig)
    _Each(client, jobs, dry_run, output).do(client.suspend, "suspended")


def resume(
    jobs: options.JobNames,
    dry_run: options.DryRun = "none",
    output: options.Output = None,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Let suspended jobs go on."""
    client = options.connect(namespace, context, kubeconfig)
    _Each(client, jobs, dry_run, output).do(client.resume, "resumed")


def scale(
    job: options.JobName,
    workers: Annotated[int, typer.Option("--workers", "--replicas", min=1, help="How many.")],
    dry_run: options.DryRun = "none",
    output: options.Output = None,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Have a job save, and go on with another number of workers."""
    client = options.connect(namespace, context, kubeconfig)
    each = _Each(client, [job], dry_run, output)
    each.do(lambda name, dry: client.scale(name, workers, dry), "scaled")


def delete(
    jobs: options.JobNames,
    wait: Annotated[bool, typer.Option(help="Until their pods have gone.")] = True,
    dry_run: options.DryRun = "none",
    output: options.Output = None,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Delete jobs, with their pods and their code. What is on their storage stays."""
    client = options.connect(namespace, context, kubeconfig)
    each = _Each(client, jobs, dry_run, output)
    deleted = each.do(lambda name, dry: client.delete(name, False, dry), "deleted")
    for job in deleted if wait and dry_run == "none" else ():
        client.wait_until_gone(job)


@dataclass(frozen=True)
class _Each:
    client: "Client"
    names: list[str]
    dry_run: str
    output: str | None

    def do(self, change: Callable[[str, bool], "Job"], word: str) -> list["Job"]:
        """As in kubectl, one that is refused does not hold up the others."""
        from deepspeed_operator.client import ClusterError

        done, note = [], f" ({self.dry_run} dry run)" * (self.dry_run != "none")
        for name in self.names:
            try:
                only_look = self.dry_run == "client"
                done.append(self.client.get(name) if only_look else change(name, bool(note)))
                if not self.output:
                    typer.echo(f"{name} {word}{note}")
            except ClusterError as error:
                typer.echo(str(error), err=True)
        if self.output:
            print_jobs([job.body for job in done], self.output)
        if len(done) < len(self.names):
            raise typer.Exit(1)
        return done
