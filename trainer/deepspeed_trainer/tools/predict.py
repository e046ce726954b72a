"""`dsjob predict`: prints an export's predictions to stdout, one row each.

Its argument is a request as JSON.
"""

import csv
import importlib
import json
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch

from deepspeed_trainer.checkpoint import formats
from deepspeed_trainer.checkpoint.export import EXPORT_MANIFEST
from deepspeed_trainer.config.predict import Request
from deepspeed_trainer.config.train import BUILT_IN
from deepspeed_trainer.engines.devices import disable_cudnn_attention, disable_tf32
from deepspeed_trainer.storage import transfer
from deepspeed_trainer.storage.locations import open_input
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError


@torch.no_grad()
def predict(request: Request) -> Iterator[dict[str, Any]]:
    """Load an export with its workload's code, and yield a row for each input."""
    source = open_input("MODEL", request.model)
    if not source.exists(EXPORT_MANIFEST) and source.exists("model"):  # a run directory
        source = source.child("model")
    if not (manifest := formats.load(source, EXPORT_MANIFEST)):
        raise _invalid(f"{source} is not a complete dsjob export: it has no {EXPORT_MANIFEST}")
    # Older exports name no workload. They come from gpt or from a custom one.
    name = manifest.get("workload") or ("gpt" if source.exists("config.json") else "custom")
    if name not in BUILT_IN:
        raise _invalid(f"{source} comes from a {name} workload. Load it with that workload's code")
    module = importlib.import_module(f"deepspeed_trainer.workloads.{name}.predict")
    options = request.model_dump(exclude_none=True, exclude={"model", "input", "output"})
    if unsupported := options.keys() - set(module.OPTIONS):
        option = unsupported.pop()
        raise _invalid(f"--{option.replace('_', '-')} does not apply to a model of {name}")
    disable_tf32()
    disable_cudnn_attention()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with transfer.reading(source) as folder:
        yield from module.predict(folder, request, device)


def _invalid(problem: str) -> JobError:
    return JobError(failures.INVALID_DATA, problem)


def main(request: Request) -> None:
    table = csv.writer(sys.stdout, lineterminator="\n")
    try:
        for number, row in enumerate(predict(request)):
            if request.output == "json":
                print(json.dumps(row, ensure_ascii=False))
            else:
                if number == 0:
                    table.writerow(row.keys())
                table.writerow(row.values())
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has closed the pipe, as `head` does
        os._exit(0)
    except (JobError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(Request.model_validate_json(sys.argv[1]))
