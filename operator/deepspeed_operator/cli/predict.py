"""`dsjob predict`."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer

from deepspeed_operator.cli.trainer import call_trainer

_PICTURES = (".png", ".svg", ".pdf")


def predict(
    model: Annotated[
        Path, typer.Argument(exists=True, file_okay=False, help="An export, or a run's folder.")
    ],
    given: Annotated[
        str, typer.Argument(metavar="INPUT", help="A table, texts or images, as the model takes.")
    ],
    output: Annotated[
        Literal["csv", "json"], typer.Option("--output", "-o", help="json is JSON Lines.")
    ] = "csv",
    top: Annotated[int | None, typer.Option(min=1, help="bert, vit: answers for each.")] = None,
    tokens: Annotated[int | None, typer.Option(min=1, help="gpt, vlm: the most to write.")] = None,
    question: Annotated[str | None, typer.Option(help="vlm: what to ask of each image.")] = None,
    plot: Annotated[
        Path | None, typer.Option(dir_okay=False, help="forecast: a PNG, SVG or PDF to draw.")
    ] = None,
    date_order: Annotated[
        Literal["dayFirst", "monthFirst", "yearFirst"] | None,
        typer.Option(help="forecast: for dates such as 01/02/24."),
    ] = None,
    decimal: Annotated[
        Literal["point", "comma"] | None, typer.Option(help="forecast: for numbers such as 1,234.")
    ] = None,
) -> None:
    """Print a trained model's forecasts, labels or answers."""
    if plot and plot.suffix.lower() not in _PICTURES:
        raise typer.BadParameter(f"it must end in {', '.join(_PICTURES)}", param_hint="--plot")
    request = {
        "model": model,
        "input": given,
        "output": output,
        "top": top,
        "tokens": tokens,
        "question": question,
        "plot": plot,
        "date_order": date_order,
        "decimal": decimal,
    }
    raise typer.Exit(call_trainer("predict", json.dumps(request, default=str)))
