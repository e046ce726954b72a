"""The verbs of `dsjob`. Each imports what it needs when it runs, so that --help is quick."""

from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from deepspeed_operator.cli import changing
from deepspeed_operator.cli.check import check
from deepspeed_operator.cli.convert import convert
from deepspeed_operator.cli.estimate import estimate
from deepspeed_operator.cli.export import export
from deepspeed_operator.cli.init import init
from deepspeed_operator.cli.listing import list_jobs
from deepspeed_operator.cli.logs import logs
from deepspeed_operator.cli.operator import operator
from deepspeed_operator.cli.options import Context, Kubeconfig, Namespace
from deepspeed_operator.cli.predict import predict
from deepspeed_operator.cli.report import report
from deepspeed_operator.cli.run import run
from deepspeed_operator.cli.submit import COMMAND, submit
from deepspeed_operator.cli.top import top
from deepspeed_operator.cli.validate import validate
from deepspeed_operator.cli.wait import wait
from deepspeed_operator.cli.why import why
from deepspeed_operator.errors import DsjobError


class _Verbs(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except DsjobError as error:
            typer.echo(str(error), err=True)
            raise typer.Exit(error.exit_code) from error


class _Changing(TyperCommand):
    """--dry-run needs no value, and what follows -- is a job's command."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--" in args and self.name == "submit":
            args, ctx.meta[COMMAND] = args[: args.index("--")], args[args.index("--") + 1 :]
        values = ("none", "client", "server")
        words = [
            "--dry-run=server" if word == "--dry-run" and following not in values else word
            for word, following in zip(args, [*args[1:], None], strict=False)
        ]
        return super().parse_args(ctx, words)


app = typer.Typer(
    cls=_Verbs,
    help="Train with DeepSpeed, on Kubernetes or on this machine.",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # importing rich would take most of the time of --help
)


@app.callback()
def _before_the_verb(
    ctx: typer.Context,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    given = {"namespace": namespace, "context": context, "kubeconfig": kubeconfig}
    ctx.default_map = {str(ctx.invoked_subcommand): {k: v for k, v in given.items() if v}}


app.command()(init)
app.command()(validate)
app.command()(estimate)
app.command()(convert)
app.command()(run)
app.command()(check)
app.command(cls=_Changing)(submit)
app.command("list")(list_jobs)
app.command()(logs)
app.command()(top)
app.command()(why)
app.command()(wait)
for _verb in (changing.suspend, changing.resume, changing.scale, changing.delete):
    app.command(cls=_Changing)(_verb)
app.command()(export)
app.command()(predict)
app.command()(report)
app.command()(operator)
