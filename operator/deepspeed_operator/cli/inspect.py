"""`dsjob inspect`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from deepspeed_operator.cli import options
from deepspeed_operator.cli.formatting import print_data
from deepspeed_operator.cli.trainer import ask_trainer
from deepspeed_operator.errors import BadInput

_BAR_WIDTH = 40


def inspect(
    file: Annotated[Path, typer.Argument(help="A DeepSpeedJob manifest with spec.train.")],
    storage: Annotated[
        Path,
        typer.Option(exists=True, file_okay=False, help="Local directory to use as /storage."),
    ] = Path(),
    samples: Annotated[int, typer.Option(min=0, help="Number of samples to show.")] = 3,
    settings: options.Settings = None,
    output: options.DataOutput = None,
) -> None:
    """Show a job's samples as the model sees them, their lengths, and the job's warnings.

    It needs no GPU and no weights. The exit code is 1 if the job would be refused.
    """
    from deepspeed_operator.api import manifest

    spec = manifest.load(file, manifest.parse_changes(settings or [])).spec
    if not spec.train:
        raise BadInput("spec.command: can't be inspected, since only spec.train names the data")
    request = {
        "train": spec.train.as_given(),
        "deepspeed": spec.deepspeed_config(),
        "ranks": spec.workers * spec.ranks_on_a_worker,
        "storage": str(storage.resolve()),
        "samples": samples,
    }
    answer = ask_trainer("inspect", request)
    if output:
        print_data(answer, output)
    else:
        for line in _describe(answer):
            typer.echo(line)
    if error := answer.get("error"):
        typer.echo(
            f"The job would fail with {error['reason']}: {_plain(error['message'])}", err=True
        )
        raise typer.Exit(1)


def _describe(answer: dict[str, Any]) -> Iterator[str]:
    for sample in answer.get("samples", ()):
        yield typer.style(
            f"Sample {sample['index']}: {sample['tokens']:,} tokens, of which the "
            f"{sample['trainedTokens']:,} in ⟦ ⟧ are trained on",
            bold=True,
        )
        yield "".join(map(_mark, sample["segments"])) + "\n"
    for setting, data in answer.get("data", {}).items():
        yield from _describe_data(setting, data)
        yield ""
    if "error" not in answer:
        yield (
            f"{answer['trainingSamples']:,} training samples in {answer['stepsPerEpoch']:,} "
            f"step(s) an epoch, and {answer['validationSamples']:,} validation samples"
        )
    for warning in answer["warnings"]:
        yield typer.style("Warning: ", fg="yellow") + _plain(warning["message"])
    if not answer["warnings"] and "error" not in answer:
        yield "No warnings."


def _describe_data(setting: str, data: dict[str, Any]) -> Iterator[str]:
    yield typer.style(
        f"{setting}: {data['records']:,} record(s), {data['tokens']:,} tokens, "
        f"{data['trainedTokens'] / data['tokens']:.0%} of them trained on",
        bold=True,
    )
    yield (
        f"  {data['truncated']:,} truncated and {data['dropped']:,} dropped at sequenceLength, "
        f"which cuts {data['trainedTokensCut']:,} tokens of answers; {data['skipped']:,} skipped"
    )
    if passes := data.get("passesPerEpoch"):
        yield f"  An epoch takes it {passes:.3g} time(s)"
    if lengths := dict(data["lengths"] or {}):
        histogram = lengths.pop("histogram")
        yield "  Tokens per record: " + ", ".join(f"{name} {n:,}" for name, n in lengths.items())
        largest = max(row["count"] for row in histogram)
        for row in histogram:
            bar = "█" * -(-_BAR_WIDTH * row["count"] // largest)
            yield f"  ≤ {row['upTo']:>9,} {row['count']:>11,} {bar}".rstrip()


def _mark(segment: dict[str, Any]) -> str:
    text = _plain(segment["text"])
    return typer.style(f"⟦{text}⟧", fg="green") if segment["trained"] else text


def _plain(text: str) -> str:
    """Escape control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)
