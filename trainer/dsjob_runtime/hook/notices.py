"""What the job's owner is told about a script: its settings, and mistakes in how it is run."""

import functools
import os
import shlex
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from dsjob_runtime.rank.outbox import outbox
from dsjob_runtime.rank.records import Notice, Settings

_MAX_SETTINGS_SIZE = 24_000  # so that the record fits in a datagram
_MAX_VALUE_LENGTH = 4000
_MAX_DEPTH = 3
_OTHER_COMMUNICATORS = ("horovod", "mpi4py.MPI")


def check_first_step() -> None:
    """Warn of a script that trains in another way than its job asks for."""
    ranks = int(os.environ["DSJOB_WORLD_SIZE"])
    has_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    if ranks > 1 and not (has_group or any(map(sys.modules.get, _OTHER_COMMUNICATORS))):
        message = (
            f"The job's {ranks} ranks have formed no process group, so each trains its own copy of "
            "the model. Call torch.distributed.init_process_group and wrap the model in DDP or "
            "FSDP, choose your framework's distributed strategy, or run on one rank."
        )
        outbox.put(Notice("NoProcessGroup", message, warning=True))
    auto_resume = sys.modules.get("dsjob_runtime.frameworks.auto_resume")
    if os.environ.get("DSJOB_AUTO_RESUME") == "1" and not (auto_resume and auto_resume.is_used()):
        message = (
            "spec.autoResume has no effect, because the script does not train with transformers' "
            "Trainer.train. It must save and resume by itself."
        )
        outbox.put(Notice("AutoResumeUnused", message, warning=True))
    report_settings("", {"command": shlex.join(sys.argv)})


@functools.cache
def note_summed_losses() -> None:
    """Say once how the loss of a step with several backward passes is found."""
    message = (
        "The script's loss is the sum of what it calls backward on in a step. If it does not "
        "divide by the number of those calls, it can pass the mean to job.report."
    )
    if "accelerate" not in sys.modules:  # which divides
        outbox.put(Notice("SummedLoss", message))


def report_settings(section: str, values: Mapping[str, Any]) -> None:
    """Record rank 0's plain values in the run log, for `dsjob report` to compare runs by."""
    if os.environ.get("RANK", "0") != "0":
        return
    settings, size = {}, 0
    for name, text in _flatten(section, values, depth=0):
        size += len(ascii(name + text))
        if size > _MAX_SETTINGS_SIZE:
            break
        settings[name] = text
    outbox.put(Settings(settings))


def _flatten(path: str, value: Any, depth: int) -> Iterator[tuple[str, str]]:
    plain = str | int | float | None
    if isinstance(value, Mapping) and depth < _MAX_DEPTH:
        for name, inner in value.items():
            yield from _flatten(f"{path}.{name}".removeprefix("."), inner, depth + 1)
    elif isinstance(value, plain) or (
        isinstance(value, list | tuple) and all(isinstance(item, plain) for item in value)
    ):
        text = str(value)
        # The agent could not recognize a secret that had been cut.
        yield path, text if len(text) <= _MAX_VALUE_LENGTH else f"({len(text)} characters)"
