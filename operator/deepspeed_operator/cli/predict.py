"""`dsjob predict`."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer

from deepspeed_operator.cli.trainer import call_trainer, folder_or_url

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def predict(
    model: Annotated[
        str,
        typer.Argument(
            callback=folder_or_url, help="An exported model or a run directory. It may be a URL."
        ),
    ],
    inputs: Annotated[
        str,
        typer.Argument(metavar="INPUT", help="A table, texts or images, depending on the model."),
    ],
    output: Annotated[
        Literal["csv", "json"],
        typer.Option("--output", "-o", help="Output format. json writes JSON Lines."),
    ] = "csv",
    top: Annotated[
        int | None, typer.Option(min=1, help="bert, vit: number of predictions per input.")
    ] = None,
    tokens: Annotated[
        int | None, typer.Option(min=1, help="gpt, vlm: maximum tokens to generate.")
    ] = None,
    storage: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            file_okay=False,
            help="gpt: storage root with an adapter's base model. Defaults to a parent of MODEL.",
        ),
    ] = None,
    question: Annotated[str | None, typer.Option(help="vlm: the prompt for each image.")] = None,
    plot: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="forecast: write a plot to this PNG, SVG or PDF."),
    ] = None,
    date_order: Annotated[
        Literal["dayFirst", "monthFirst", "yearFirst"] | None,
        typer.Option(help="forecast: how to read dates such as 01/02/24."),
    ] = None,
    decimal: Annotated[
        Literal["point", "comma"] | None,
        typer.Option(help="forecast: the decimal mark in numbers such as 1,234."),
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(help="Encoding of a text input or a table, such as cp1251.")
    ] = None,
) -> None:
    """Run a trained model, and print its forecasts, labels or answers."""
    from pydantic import TypeAdapter, ValidationError

    from deepspeed_trainer.config.base import Encoding

    if plot and plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise typer.BadParameter(f"it must end in {', '.join(_PLOT_SUFFIXES)}", param_hint="--plot")
    try:
        TypeAdapter(Encoding | None).validate_python(encoding)
    except ValidationError as error:
        raise typer.BadParameter(error.errors()[0]["msg"], param_hint="--encoding") from error
    request = {
        "model": model,
        "input": inputs,
        "output": output,
        "top": top,
        "tokens": tokens,
        "storage": storage,
        "question": question,
        "plot": plot,
        "date_order": date_order,
        "decimal": decimal,
        "encoding": encoding,
    }
    raise typer.Exit(call_trainer("predict", json.dumps(request, default=str)))
