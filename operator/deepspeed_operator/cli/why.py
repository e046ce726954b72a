"""`dsjob why`."""

import dataclasses
import textwrap

import typer

from deepspeed_operator.cli import options
from deepspeed_operator.cli.formatting import print_data


def why(
    job: options.JobName,
    output: options.DataOutput = None,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Explain why a job is pending, slow or failed, and what to do."""
    from deepspeed_operator.client.diagnosis import diagnose

    client = options.connect(namespace, context, kubeconfig)
    findings = diagnose(client.connection, client.get(job))
    if output:
        print_data([dataclasses.asdict(finding) for finding in findings], output)
        return
    for number, finding in enumerate(findings):
        if number:
            typer.echo()
        typer.echo(finding.what)
        if finding.evidence:
            typer.echo(textwrap.indent(finding.evidence, "    "))
        if finding.advice:
            typer.echo(f"What to do: {finding.advice}")
