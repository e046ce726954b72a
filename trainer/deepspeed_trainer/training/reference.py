"""Scores every sample once with the initial weights, and keeps the scores with the run.

A loss that compares the model with a reference, as DPO's does, then needs no second model.
"""

import dataclasses
import hashlib
import io
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from deepspeed_trainer.checkpoint import formats
from deepspeed_trainer.contracts import REFERENCE, Batch, Samples
from deepspeed_trainer.data.loader import given_workers, micro_batches, prefetch
from deepspeed_trainer.data.splits import Subset
from deepspeed_trainer.engines.base import Engine
from deepspeed_trainer.storage import transfer
from deepspeed_trainer.training import forward_only, oom_backoff
from deepspeed_trainer.training.run import Run
from dsjob_runtime.rank import heartbeat

SAMPLES_PER_FILE = 16384  # an interrupted pass keeps its complete files
_MANIFEST = "reference.json"

Scores = NDArray[np.float64]  # a row for each sample


@dataclass(frozen=True)
class _Scored(Subset):
    """Samples whose batches have their scores."""

    scores: Scores

    def batch(self, indices: Sequence[int], epoch: int) -> Batch:
        scores = torch.from_numpy(self.scores[list(indices)])
        return super().batch(indices, epoch).with_tensors({REFERENCE: scores})


def with_reference(run: Run, engine: Engine) -> Run:
    """Return the run with the scores in its batches, if its workload needs them.

    Every rank calls this, before any saved state is loaded into the engine.
    """
    if not run.workload.reference_scores:
        return run
    if added := run.workload.data_fingerprints().keys() - run.identity.data.keys():
        raise run.directory.conflict(
            f"began without train.{min(added)}, so it has no reference log-probabilities for that"
        )
    if not (run.checkpoints.latest or run.state.position.step):
        run.comm.run_on_rank_zero(lambda: _remove_outdated(run))
    return dataclasses.replace(
        run,
        training=_scored(run, engine, "training", run.training),
        validation=run.validation and _scored(run, engine, "validation", run.validation),
    )


def _remove_outdated(run: Run) -> None:
    """Remove the scores of another model or other data. A job may change until it has a step."""
    folder, identity = run.directory.reference, run.identity
    described = json.dumps([identity.train, identity.data, identity.pins], sort_keys=True)
    digest = hashlib.sha256(described.encode()).hexdigest()
    # No digest covers the weights in `initFrom`.
    if run.config.init_from or (formats.load(folder, _MANIFEST) or {}).get("digest") != digest:
        transfer.clear(folder, run.fence.check, marker=_MANIFEST)
        folder.make_folder()
        formats.save(folder, _MANIFEST, {"digest": digest}, run.fence.check)


def _scored(run: Run, engine: Engine, split: str, samples: Samples) -> Samples:
    lengths = samples.lengths()
    parts = []
    for start in range(0, len(samples), SAMPLES_PER_FILE):
        indices = np.arange(start, min(start + SAMPLES_PER_FILE, len(samples)))
        name = f"{split}-{start:09d}.npy"
        if (scores := _load(run, name, len(indices))) is None:
            # Longest first: the ranks' batches are then alike, and lack of memory shows at once.
            order = (
                indices if lengths is None else start + np.argsort(-lengths[indices], kind="stable")
            )
            scores = _compute(run, engine, samples, order.tolist())
            _save(run, name, scores)
            if run.comm.rank == 0:
                done = f"{start + len(indices):,} of {len(samples):,} {split} samples"
                print(f"Computed the reference's log-probabilities for {done}")
        parts.append(scores)
    view = samples if isinstance(samples, Subset) else Subset(samples, len(samples), int)
    return _Scored(view.source, view.count, view.source_index, np.concatenate(parts))


def _load(run: Run, name: str, count: int) -> Scores | None:
    """Return a file's scores, or None if they are yet to be computed."""
    folder = run.directory.reference

    def read() -> Scores | None:
        heartbeat.heart.pulse()
        formats.load(folder, _MANIFEST)  # raises if its format is newer
        try:
            scores: Scores = np.load(io.BytesIO(folder.read(name)))
            if len(scores) == count:
                return scores
        except (FileNotFoundError, EOFError, ValueError):
            pass
        if run.checkpoints.latest:  # so the engine was not given the initial weights
            raise run.directory.conflict(
                f"can't be resumed, because {folder.name}/{name} is missing or damaged. It has the "
                "log-probabilities under the initial weights, so restore it from a copy"
            )
        return None

    return run.comm.run_on_rank_zero(read)


def _save(run: Run, name: str, scores: Scores) -> None:
    def write() -> None:
        np.save(file := io.BytesIO(), scores)
        run.directory.reference.make_folder()
        run.directory.reference.commit(name, file.getvalue(), run.fence.check)

    run.comm.run_on_rank_zero(write)


def _compute(run: Run, engine: Engine, samples: Samples, order: list[int]) -> Scores:
    """Share these samples among the ranks, and return their scores, ordered by index."""
    assert run.workload.reference_scores
    size, _ = run.config.micro_batches(run.comm.size)
    own = order[engine.data_rank :: engine.data_ranks]
    count = math.ceil(len(order) / (size * engine.data_ranks))

    def load(number: int) -> Batch:
        return micro_batches(samples, own[number * size : (number + 1) * size], size, count=1)[0]

    def batches() -> Iterator[Batch]:
        for batch in prefetch(load, range(count), given_workers(run.config.loader)):
            heartbeat.beat(heartbeat.VALIDATING)
            yield batch

    with oom_backoff.halve_on_oom(run, oom_backoff.TRAINING, size):
        results = forward_only.collect(engine, run.workload.reference_scores, batches())
    rows = torch.cat(results)[: len(own)].double().cpu().numpy()  # the others are padding
    heartbeat.beat(heartbeat.STARTING)
    scores, first = np.empty((len(order), *rows.shape[1:])), min(order)
    for indices, values in run.comm.all_gather((own, rows)):
        scores[np.array(indices, np.int64) - first] = values
    return scores
