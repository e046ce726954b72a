"""`dsjob estimate`."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from deepspeed_operator.cli import options
from deepspeed_operator.cli.printing import duration, print_data, size, table
from deepspeed_operator.cli.trainer import call_trainer
from deepspeed_operator.errors import BadInput
from deepspeed_trainer.tools.estimate.gpus import GPUS

if TYPE_CHECKING:
    from deepspeed_operator.api.spec import Spec
    from deepspeed_trainer.config.train import Train

_PARTS = ("weights", "gradients", "optimizer", "activations", "buffers", "total")


def estimate(
    file: Annotated[Path, typer.Argument(help="A DeepSpeedJob with spec.train.")],
    gpu: Annotated[str, typer.Option(help=", ".join(GPUS), autocompletion=lambda: list(GPUS))],
    gib: Annotated[
        float | None, typer.Option("--gpu-memory", min=3, help="In GiB, if not that GPU's usual.")
    ] = None,
    mfu: Annotated[
        float, typer.Option(min=0.001, max=1, help="The part of its peak speed to assume.")
    ] = 0.4,
    storage: Annotated[
        Path,
        typer.Option(exists=True, file_okay=False, help="The folder that stands for /storage."),
    ] = Path(),
    settings: options.Settings = None,
    output: options.DataOutput = None,
) -> None:
    """Work out a job's memory and time, and the settings that fit."""
    from deepspeed_operator.api import manifest

    if (gpu := gpu.lower()) not in GPUS:
        raise typer.BadParameter(f"it must be one of {', '.join(GPUS)}", param_hint="--gpu")
    spec = manifest.load(file, manifest.parse_changes(settings or [])).spec
    ranks = spec.workers * spec.ranks_on_a_worker
    asked = {"train": _train(spec, ranks).as_given(), "storage": str(storage.resolve())}
    with tempfile.TemporaryDirectory() as folder:
        request, reply = Path(folder, "request.json"), Path(folder, "answer.json")
        request.write_text(json.dumps(asked | {"ranks": ranks, "gpu": gpu, "gib": gib, "mfu": mfu}))
        if code := call_trainer("estimate", request, reply):
            raise typer.Exit(code)
        answer = json.loads(reply.read_bytes())
    if output:
        print_data(answer, output)
    else:
        typer.echo("\n".join(_in_words(answer)))


def _train(spec: "Spec", ranks: int) -> "Train":
    from deepspeed_trainer.config.deepspeed.adopting import adopt

    if not (train := spec.train):
        raise BadInput("spec.command: can't be estimated, since only spec.train tells its model")
    if config := spec.deepspeed_config():
        train = adopt(train, json.loads(config), ranks).train
    if train.engine not in ("deepspeed", "torch"):
        raise BadInput(f"spec.train.engine: {train.engine} can't be estimated")
    return train


def _in_words(answer: dict[str, Any]) -> Iterator[str]:
    given, best, gpu, time = (answer[part] for part in ("asGiven", "cheapest", "gpu", "time"))
    count, trained = answer["parameters"], answer["trainedParameters"]
    some = f", {trained:,} of them trained" * (trained < count)
    yield f"{count:,} parameters{some}, in {answer['precision']}\n"
    columns = {"AS GIVEN": _column(given)} | ({"CHEAPEST": _column(best)} if best else {})
    rows = [{"": row} | {n: c[row] for n, c in columns.items()} for row in _column(given)]
    yield table(rows) + "\n"
    room = f"{size(gpu['usableBytes'])} left for tensors of each {gpu['name']}'s {gpu['gib']:g}Gi"
    yield f"As given it {'fits' if given['fits'] else 'does not fit'} in the {room}."
    if not best or best["gpus"] > given["gpus"]:
        yield f"No setting fits on {given['gpus']} GPU(s)."
    if not time:
        yield "Its time is not known: that takes 16 bits, and a workload that tells its FLOPs."
    else:
        whole = f", and {time['steps']:,} take {duration(time['seconds'])}" if time["steps"] else ""
        yield f"At an MFU of {answer['mfu']:.0%} a step takes {time['stepSeconds']:.3g} s{whole}."
    if best and best["memoryBytes"]["offloaded"]:
        yield "A worker's host needs what is offloaded from all of its GPUs."
    yield from answer["notes"]


def _column(setting: dict[str, Any]) -> dict[str, str]:
    return {
        "GPUs": str(setting["gpus"]),
        "parallel.zero": str(setting["zero"]),
        **{f"offload.{what}": where for what, where in setting["offload"].items()},
        "activationCheckpointing": json.dumps(setting["activationCheckpointing"]),
        "microBatchSize": str(setting["microBatchSize"]),
        "Memory of each GPU:": "",
        **{f"  {part}": size(setting["memoryBytes"][part]) for part in _PARTS},
        "Offloaded from each": size(setting["memoryBytes"]["offloaded"]),
    }
