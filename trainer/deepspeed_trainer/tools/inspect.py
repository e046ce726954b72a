"""`python -m deepspeed_trainer.tools.inspect REQUEST.json ANSWER.json`, for `dsjob inspect`."""

import contextlib
import json
import os
import sys
from pathlib import Path
from typing import Any

from deepspeed_trainer.__main__ import report_adjustments
from deepspeed_trainer.config.deepspeed.translation import translate
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.contracts import CacheGroup, Context
from deepspeed_trainer.data.preview import token_counts
from deepspeed_trainer.data.splits import split, training_order
from deepspeed_trainer.job import TOKEN_CACHE
from deepspeed_trainer.registry import make_workload
from dsjob_runtime.failures import JobError
from dsjob_runtime.host.cpus import usable_cpus
from dsjob_runtime.rank import records


def inspect(train: Train, context: Context, count: int) -> dict[str, Any]:
    """Open a workload's data as the job would, and return its statistics and first samples."""
    workload = make_workload(train, context)
    workload.prepare()
    workload.open()
    training, validation = split(train, workload)
    order = training_order(train, training)
    steps = range(1, min(order.steps_per_epoch, -(-count // train.global_batch_size)) + 1)
    shown = []
    for index in [index for step in steps for index in order.share(step)][:count]:
        batch = training.batch([index], 0)
        if segments := workload.show_sample(batch.tensors):
            sizes = dict(zip(("tokens", "trainedTokens"), token_counts(batch), strict=True))
            shown.append({"index": index, **sizes, "segments": [s._asdict() for s in segments]})
    return {
        "trainingSamples": len(training),
        "validationSamples": len(validation or ()),
        "stepsPerEpoch": order.steps_per_epoch,
        "data": workload.describe_data(),
        "samples": shown,
    }


def main(request_file: Path, answer_file: Path) -> None:
    request = json.loads(request_file.read_bytes())
    train, storage = Train.model_validate(request["train"]), Path(request["storage"])
    scratch = request_file.parent
    if not os.access(storage, os.W_OK):
        os.environ.setdefault("HF_HUB_CACHE", str(scratch / "hub"))
    group = CacheGroup()
    group.cores = usable_cpus()
    answer: dict[str, Any] = {}
    with records.collect_notices() as notices, contextlib.redirect_stdout(sys.stderr):
        if request["deepspeed"]:
            translation = translate(train, json.loads(request["deepspeed"]), request["ranks"])
            report_adjustments(translation)
            train = translation.train
        context = Context(
            seed=train.seed,
            storage=storage,
            cache=scratch / "cache",
            init_from=train.init_from,
            needs_weights=False,
            shared_cache=storage / TOKEN_CACHE,
            group=group,
        )
        try:
            answer = inspect(train, context, request["samples"])
        except JobError as error:
            answer = {"error": {"reason": error.failure.reason, "message": str(error)}}
        except OSError as error:
            sys.exit(str(error))
    warnings = [
        {"reason": n.reason, "message": n.message} for n in dict.fromkeys(notices) if n.warning
    ]
    answer_file.write_text(json.dumps(answer | {"warnings": warnings}))


if __name__ == "__main__":
    main(request_file=Path(sys.argv[1]), answer_file=Path(sys.argv[2]))
