"""`spec.autoResume`: transformers' Trainer saves when the job is asked to stop, and resumes."""

import collections
import contextlib
import functools
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import distributed

from dsjob_runtime import failures, job
from dsjob_runtime.failures import JobError
from dsjob_runtime.frameworks.trainer_checkpoints import (
    STATE_FILE,
    Checkpoint,
    Origin,
    find_checkpoints,
)
from dsjob_runtime.rank import records
from dsjob_runtime.wire import exits

_LAST_PRIORITY = 1000

_calls: collections.Counter[Path] = collections.Counter()  # of `train`, by output directory


def is_used() -> bool:
    return bool(_calls)


def install(transformers_trainer: ModuleType) -> None:
    """Wrap `Trainer.train`. site/_dsjob_imports.py calls this after its import."""
    plain_train = transformers_trainer.Trainer.train
    # On CPU ranks, transformers 5.6 loads its optimizer to "cpu:0", which torch.load rejects.
    torch.serialization.register_package(
        _LAST_PRIORITY, lambda _: None, lambda storage, to: storage if to == "cpu:0" else None
    )

    class Callback(_SaveWhenStopped, transformers_trainer.TrainerCallback):  # type: ignore[misc,name-defined]
        pass

    @functools.wraps(plain_train)
    def train(
        self: Any, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if trial is not None:  # a hyperparameter search manages its own checkpoints
            return plain_train(self, resume_from_checkpoint, trial, *args, **kwargs)
        try:
            origin = _prepare(self)
            start, resumed = _choose(Path(self.args.output_dir), origin, resume_from_checkpoint)
        except JobError as error:
            records.send(error.failure)
            sys.exit(str(error))
        with contextlib.ExitStack() as undo:
            self.add_callback(callback := Callback(self, origin, resumed, undo))
            undo.callback(self.remove_callback, callback)
            return plain_train(self, start, None, *args, **kwargs)

    transformers_trainer.Trainer.train = train


class _SaveWhenStopped:
    """A TrainerCallback. After the save it exits, so that no later code takes the model as done."""

    def __init__(
        self, trainer: Any, origin: Origin, resumed: Checkpoint | None, undo: contextlib.ExitStack
    ) -> None:
        self._trainer, self._origin, self._undo = trainer, origin, undo
        self._continues_own_job = resumed and resumed.origin.job_id == origin.job_id
        self._is_stopping = self._exits_after_save = False
        self._plain_save = trainer._save_checkpoint
        self._plain_save_rng = trainer._save_rng_state
        self._override("_save_checkpoint", self._save)
        self._override("_save_rng_state", self._save_last_file)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        job.should_stop()  # from now on, SIGTERM waits for the end of a step
        saved = state.stateful_callbacks.get("TrainerControl", {}).get("args", {})
        # A new job may give a finished run more steps.
        has_stopped = self._continues_own_job and saved.get("should_training_stop")
        if state.global_step and (state.global_step >= state.max_steps or has_stopped):
            # The Trainer would take another step before it noticed.
            control.should_training_stop = True
            self._override("get_batch_samples", lambda *_, **__: ([], None))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_stopping = job.should_stop()
        if not float(state.epoch).is_integer():  # or the epoch's validation would be lost
            self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._is_stopping:
            control.should_save = self._exits_after_save = True

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._exits_after_save:
            _gather(None)  # a launcher such as torchrun stops all ranks when one exits
            _notify("SavedOnStop", f"Saved checkpoint-{state.global_step} before stopping.")
            sys.exit(exits.INTERRUPTED)

    def _save(self, *args: Any, **kwargs: Any) -> Any:
        """Mark a checkpoint that is about to be overwritten as incomplete, and then save it."""
        trainer = self._trainer
        if trainer.args.should_save:
            folder = Path(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / STATE_FILE).unlink(missing_ok=True)
            self._origin.write(folder)
        return self._plain_save(*args, **kwargs)

    def _save_last_file(self, *args: Any, **kwargs: Any) -> None:
        """Wait for every rank's files, before rank 0 completes the checkpoint and prunes others."""
        self._plain_save_rng(*args, **kwargs)
        _gather(None)

    def _override(self, name: str, method: Any) -> None:
        self._undo.enter_context(mock.patch.object(self._trainer, name, method))


def _prepare(trainer: Any) -> Origin:
    """Check the Trainer's settings, and return what identifies this call of `train`."""
    args = trainer.args
    if args.save_only_model:
        raise JobError(
            failures.INVALID_SPEC,
            "spec.autoResume needs the optimizer's state, which the script's save_only_model "
            "leaves out of its checkpoints. Turn one of them off.",
        )
    folder = Path(args.output_dir).resolve()
    roots = (os.environ.get(name) for name in ("DSJOB_OUTPUT_DIR", "DSJOB_STORAGE_DIR"))
    if not any(folder.is_relative_to(Path(root).resolve()) for root in roots if root):
        message = (
            f"The Trainer saves in {folder}, outside the job's storage. Unless that is a volume, "
            "its checkpoints are lost with the pod. Set its output_dir to $(DSJOB_OUTPUT_DIR)."
        )
        _notify("CheckpointsOutsideStorage", message, warning=True)
    if os.environ.get("DSJOB_OUTPUT_URL") and os.environ["DSJOB_OUTPUT_SHARED"] == "0":
        args.save_on_each_node = True  # each worker must prune its own folder
    _calls[folder] += 1
    return Origin(type(trainer).__name__, _calls[folder], os.environ["DSJOB_JOB_ID"], _ranks())


def _choose(folder: Path, own: Origin, asked: Any) -> tuple[Any, Checkpoint | None]:
    """Return `resume_from_checkpoint`, and the newest checkpoint that is complete on every rank.

    `asked` is the script's argument. It applies until this call has saved a checkpoint of its own.
    """
    given = Path(asked).resolve() if isinstance(asked, str | os.PathLike) else None
    rank = int(os.environ.get("RANK", 0))
    candidates = list(find_checkpoints(folder.resolve(), own, rank))
    problems = _gather({found.step: found.problem for found in candidates})

    def problem(found: Checkpoint) -> str | None:
        return next(filter(None, (p.get(found.step, "a worker lacks it") for p in problems)), None)

    complete = [found for found in candidates if not problem(found)]
    if named := [found for found in complete if found.path == given]:
        # The script goes back to an older checkpoint, so only this job's own ones come after it.
        complete = [found for found in complete if found.origin.job_id == own.job_id] + named
    newest = max(complete, key=lambda found: found.step, default=None)
    for found in candidates:
        if (cause := problem(found)) and not (newest and newest.step > found.step):
            _set_aside(found, cause)
    _gather(None)
    if not newest:
        passed_over = {found.path for found in candidates}
        others = set(folder.resolve().glob("checkpoint-[0-9]*")) - passed_over
        is_usable = given not in passed_over if given else others
        return asked if is_usable else None, None
    _notify("Resumed", f"Resumed from {newest.path}.")
    if newest.origin.ranks != own.ranks:
        message = (
            f"{newest.path.name} was saved by {newest.origin.ranks} rank(s), and the job now has "
            f"{own.ranks}. The Trainer's batch size and its place in the data change with that."
        )
        _notify("ResumedAtAnotherSize", message, warning=True)
    return str(newest.path), newest


def _set_aside(checkpoint: Checkpoint, cause: str) -> None:
    """Rename an incomplete checkpoint, which the Trainer would count against save_total_limit."""
    _notify("CheckpointSkipped", f"Passed over {checkpoint.path}: {cause}.", warning=True)
    with contextlib.suppress(OSError):  # another rank was first, or a bucket has no renames
        checkpoint.path.rename(checkpoint.path.with_name(f"incomplete-{checkpoint.path.name}"))


def _ranks() -> int:
    has_group = distributed.is_available() and distributed.is_initialized()
    return distributed.get_world_size() if has_group else 1


def _gather(value: Any) -> list[Any]:
    """Return every rank's value, once all ranks have got here."""
    values = [value] * _ranks()
    if len(values) > 1:
        distributed.all_gather_object(values, value)
    return values


def _notify(reason: str, message: str, warning: bool = False) -> None:
    if os.environ.get("RANK", "0") == "0":
        records.send(records.Notice(reason, message, warning))
