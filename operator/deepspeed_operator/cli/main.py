"""The verbs of `dsjob`. Each imports what it needs when it runs, so that --help is quick."""

import typer

from deepspeed_operator.cli.export import export
from deepspeed_operator.cli.operator import operator
from deepspeed_operator.cli.predict import predict
from deepspeed_operator.cli.report import report
from deepspeed_operator.cli.run import run

app = typer.Typer(
    help="Train with DeepSpeed, on Kubernetes or on this machine.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command()(run)
app.command()(export)
app.command()(predict)
app.command()(report)
app.command()(operator)
