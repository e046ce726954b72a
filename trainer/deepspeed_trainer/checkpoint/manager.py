"""Finds, loads, commits and prunes a run's checkpoints. Writing the manifest commits one."""

import functools
from collections.abc import Iterable

from deepspeed_trainer.budget import Position
from deepspeed_trainer.checkpoint import manifest
from deepspeed_trainer.checkpoint.fence import Fence
from deepspeed_trainer.checkpoint.index import ShardIndex
from deepspeed_trainer.checkpoint.manifest import MANIFEST, Manifest, remove_checkpoint
from deepspeed_trainer.checkpoint.reader import ShardReader, Slice
from deepspeed_trainer.checkpoint.run_directory import (
    CHECKPOINTS,
    SAVED_MARKER,
    RunDirectory,
    RunIdentity,
)
from deepspeed_trainer.checkpoint.shards import Files, WrittenFiles
from deepspeed_trainer.checkpoint.state import RunState
from deepspeed_trainer.communicator import Communicator
from deepspeed_trainer.engines.base import Engine, TensorShard
from deepspeed_trainer.memory import fit_buffer_size
from deepspeed_trainer.storage.base import Storage
from dsjob_runtime.rank import heartbeat, records

_READ_AHEAD_BYTES = 256 << 20


class CheckpointManager:
    """The checkpoints in one run directory."""

    def __init__(
        self,
        directory: RunDirectory,
        identity: RunIdentity,
        comm: Communicator,
        fence: Fence,
        keep: int,
        local_ranks: int = 1,
    ) -> None:
        self._directory = directory
        self._identity = identity
        self._comm = comm
        self._fence = fence
        self._keep = keep
        self._local_ranks = local_ranks
        self._indexed: tuple[str, ShardIndex] | None = None  # by a checkpoint's name
        self._damaged: set[str] = set()
        self.folder = directory.checkpoints
        self.latest: Storage | None = None
        self.best_step: int | None = None  # according to the latest committed checkpoint
        self.found_at = Position()  # of what `find_latest` found

    def find_latest(self, verify: bool = True) -> RunState | None:
        """Return the state in the latest complete checkpoint. The ranks divide its checksums.

        Without `verify`, only its manifest is read, and it must not be loaded.
        """
        comm, directory = self._comm, self._directory
        self.latest, self.found_at = None, Position()
        comm.run_on_rank_zero(self._remove_uncommitted)
        for name in comm.run_on_rank_zero(self._committed_names):
            checkpoint = self.folder.child(name)
            found, files = comm.run_on_rank_zero(functools.partial(_inspect, checkpoint, verify))
            check = functools.partial(manifest.find_damage, checkpoint, files, comm.rank, comm.size)
            problems = comm.run_on_all(check) if found else [f"{MANIFEST} is damaged"]
            if found and not any(problems):
                self.latest, self.found_at = checkpoint, found.state.position
                self._indexed = (name, found.index) if found.index else None
                self.best_step = found.state.scores.best_step
                return found.state
            self._damaged.add(name)
            if comm.rank == 0:
                message = f"Skipping {checkpoint}: {next(filter(None, problems))}."
                records.send(records.Notice("DamagedCheckpoint", message, warning=True))
        if comm.run_on_rank_zero(lambda: directory.root.exists(SAVED_MARKER)):
            raise directory.conflict("has no complete checkpoint to resume from")
        return None

    def open_latest(self) -> ShardReader:
        """Return a reader of the latest checkpoint, once it is committed. All ranks call this."""
        checkpoint = self.latest
        assert checkpoint
        if not (self._indexed and self._indexed[0] == checkpoint.name):
            self._indexed = checkpoint.name, self._comm.run_on_rank_zero(lambda: _index(checkpoint))
        return ShardReader(checkpoint, self._indexed[1])

    def load(self, engine: Engine, state: RunState) -> None:
        """Load the checkpoint that `find_latest` found into the engine."""
        reader = self.open_latest()
        if not self.folder.is_posix:  # a request is slow, so a first pass lists what is needed
            wanted: list[Slice] = []
            engine.load(lambda shard: wanted.append(Slice.of(shard)), state.updates)
            reader.expect(wanted, fit_buffer_size(_READ_AHEAD_BYTES, self._local_ranks))

        def fill(shard: TensorShard) -> None:
            heartbeat.heart.pulse()
            reader.fill(shard)

        try:
            engine.load(fill, state.updates)
        except KeyError as error:
            problem = f"holds a checkpoint of another model: it lacks {error.args[0]}"
            raise self._directory.conflict(problem) from error

    def commit(self, checkpoint: Storage, state: RunState, parts: Iterable[WrittenFiles]) -> None:
        """Write a checkpoint's manifest, and prune older checkpoints. Only rank 0 calls this."""
        # Listed before the fence is checked, so that none of them can be a later attempt's.
        older = set(self.folder.list("step-*")) - {checkpoint.name}
        usable = [name for name in self._committed_names() if name in older - self._damaged]
        described = manifest.describe(self._identity, state, parts)
        manifest.write_manifest(checkpoint, described, self._fence.check)
        # An attempt that takes over after this check finds the manifest, so the older ones may go.
        self._fence.check()
        if not self._directory.root.exists(SAVED_MARKER):
            self._directory.root.write(SAVED_MARKER, b"")
        self.best_step = state.scores.best_step
        for name in older - set(usable[: self._keep - 1]):
            remove_checkpoint(self.folder.child(name))

    def _committed_names(self) -> list[str]:
        return [checkpoint.name for checkpoint in committed_checkpoints(self._directory.root)]

    def _remove_uncommitted(self) -> None:
        """Remove interrupted saves, so that a stale attempt has nowhere to write a manifest."""
        if uncommitted := set(self.folder.list("step-*")) - set(self._committed_names()):
            self._fence.check()  # so that none of them is a later attempt's
        for name in uncommitted:
            remove_checkpoint(self.folder.child(name))


def committed_checkpoints(run: Storage) -> list[Storage]:
    """Return a run's checkpoints that have a manifest, newest first."""
    folder = run.child(CHECKPOINTS)
    manifests = folder.list(f"step-*/{MANIFEST}")
    return [folder.child(name.partition("/")[0]) for name in reversed(manifests)]


def _inspect(checkpoint: Storage, verify: bool) -> tuple[Manifest | None, Files]:
    """Return a checkpoint's manifest, and the files whose checksums must be computed."""
    found = manifest.read_manifest(checkpoint)
    return found, manifest.unverified_files(checkpoint, found) if found and verify else {}


def _index(checkpoint: Storage) -> ShardIndex:
    found = manifest.read_manifest(checkpoint)
    return (found and found.index) or ShardIndex.scan(checkpoint)
