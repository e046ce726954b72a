"""`dsjob predict`: an export's answers, as rows on standard output.

As a program it takes a request as JSON.
"""

import csv
import importlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from deepspeed_trainer.checkpoint import formats
from deepspeed_trainer.checkpoint.export import RECEIPT
from deepspeed_trainer.config.predicting import Request
from deepspeed_trainer.config.train import BUILT_IN
from deepspeed_trainer.engines.devices import keep_fp32_whole
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError


@torch.no_grad()
def predict(request: Request) -> Iterator[dict[str, Any]]:
    folder = Path(request.model)
    if not (folder / RECEIPT).exists() and (folder / "model").is_dir():  # a run's folder
        folder /= "model"
    if not (receipt := formats.read(folder / RECEIPT)):
        raise _refusal(f"{folder} has no {RECEIPT}: it is no export of dsjob, or an unfinished one")
    # An export that names no workload is of gpt or a custom one.
    name = receipt.get("workload") or ("gpt" if (folder / "config.json").exists() else "custom")
    if name not in BUILT_IN:
        raise _refusal(f"{folder} is of a {name} workload, whose own code must load it")
    module = importlib.import_module(f"deepspeed_trainer.workloads.{name}.predict")
    given = request.model_dump(exclude_none=True, exclude={"model", "input", "output"})
    for option in given.keys() - set(module.OPTIONS):
        raise _refusal(f"--{option.replace('_', '-')} does not apply to a model of {name}")
    keep_fp32_whole()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    yield from module.predict(folder, request, device)


def _refusal(problem: str) -> JobError:
    return JobError(failures.INVALID_DATA, problem)


def main(request: Request) -> None:
    table = csv.writer(sys.stdout, lineterminator="\n")
    try:
        for number, row in enumerate(predict(request)):
            if request.output == "json":
                print(json.dumps(row, ensure_ascii=False))
            else:
                table.writerows([row.values()] if number else [row, row.values()])
        sys.stdout.flush()
    except BrokenPipeError:  # its reader has had enough
        os._exit(0)
    except (JobError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(Request.model_validate_json(sys.argv[1]))
