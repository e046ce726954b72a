"""Snapshots: checkpoints in memory that outlives the ranks, for a restart in the same pods."""

import collections
import copy
import json
import math
import os
import secrets
import socket
from collections.abc import Callable
from typing import NamedTuple

from deepspeed_trainer.checkpoint.run_directory import METRICS, RunDirectory, RunIdentity
from deepspeed_trainer.checkpoint.snapshot_file import Header, SnapshotFile
from deepspeed_trainer.checkpoint.state import RunState
from deepspeed_trainer.communicator import Communicator
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.engines.base import Engine, TensorShard
from deepspeed_trainer.engines.registry import ENGINES
from deepspeed_trainer.env import RankEnv
from deepspeed_trainer.memory import free_memory
from dsjob_runtime.rank import heartbeat, records

_SECONDS_BETWEEN_FAULTS = 3600  # assumed
_MAX_OVERHEAD = 1 / 60
_MIN_INTERVAL_SECONDS = 5
_SECONDS_PER_PARAMETER = 12 / 5e9  # until it is measured: 12 bytes at 5 GB/s
_LOG_TAIL_BYTES = 512


def interval(usual_cost: float, last_cost: float) -> float:
    """Return the seconds of training until the next snapshot.

    Young's formula minimizes the cost of snapshots plus the work that faults lose.
    """
    best = math.sqrt(2 * usual_cost * _SECONDS_BETWEEN_FAULTS)
    return max(best, last_cost / _MAX_OVERHEAD, _MIN_INTERVAL_SECONDS)


class Memory(NamedTuple):
    """A rank's host memory, in bytes."""

    host: str
    free: int  # shared by the host's ranks
    needed: int  # for all its snapshots
    held: int  # of that


def shortage(by_rank: list[Memory]) -> str | None:
    """Describe a host that has too little memory for its ranks' snapshots, if there is one.

    They take at most half of what is free, and give it back if little remains later.
    """
    hosts = collections.defaultdict(list)
    for memory in by_rank:
        hosts[memory.host].append(memory)
    for host, ranks in hosts.items():
        needed = sum(memory.needed for memory in ranks)
        held = sum(memory.held for memory in ranks)
        wanted = needed - held + (needed // 4 if held else needed)
        if (free := min(memory.free for memory in ranks)) < wanted:
            return f"{host} has {free >> 20:,} MiB of free memory, and needs {wanted >> 20:,} MiB"
    return None


class Snapshots:
    """Takes and restores snapshots. Every rank makes each call, and all get the same results."""

    def __init__(
        self,
        *,
        config: Train,
        env: RankEnv,
        comm: Communicator,
        directory: RunDirectory,
        identity: RunIdentity,
    ) -> None:
        self._config = config
        self._env = env
        self._comm = comm
        self._log_folder = directory.local
        owner = env.job_id, str(directory.root), identity.id, identity.train, comm.size, comm.rank
        self._owner = json.dumps(owner)
        paths = env.snapshots_dir.glob(f"{env.local_rank}-*") if env.snapshots_dir else ()
        # The oldest first, after `find`.
        self._files = [SnapshotFile(path) for path in sorted(paths) if os.access(path, os.W_OK)]
        self._is_on = config.checkpoint.memory
        self._size = 0
        self._costs = collections.deque[float](maxlen=3)
        self._due_at = math.inf

    @property
    def exists(self) -> bool:
        return bool(self._files and self._files[-1].header)

    @property
    def best_steps(self) -> list[int | None]:
        """The best step according to each snapshot that a restart might use."""
        return [file.header.state.scores.best_step for file in self._files if file.header]

    def find(self) -> RunState | None:
        """Return the state in the newest snapshot that all ranks have, and drop all others."""
        found = [file.header for file in self._files if file.header]
        usable = {header.id: header.state for header in found if self._is_usable(header)}
        by_rank = self._comm.all_gather((set(usable), bool(found)))
        common = set.intersection(*(ids for ids, _ in by_rank))
        newest = max(common, key=lambda id: usable[id].position.step, default=None)
        for file in self._files:
            if not (file.header and file.header.id == newest):
                file.clear()
        self._files.sort(key=lambda file: bool(file.header))
        if newest:
            return copy.deepcopy(usable[newest])
        if any(has_one for _, has_one in by_rank):
            self._notify("SnapshotUnusable", "Not all ranks have the same snapshot of this run.")
        return None

    def load(self, engine: Engine, state: RunState) -> bool:
        """Load what `find` found. If it doesn't fit, return False with the engine half loaded."""
        fits = True

        def fill(shard: TensorShard) -> None:  # it can't raise, since a load has collectives
            nonlocal fits
            fits = fits and self._files[-1].fill(shard)

        engine.load(fill, state.updates)
        if all(self._comm.all_gather(fits)):
            self._notify("SnapshotRestored", f"Restored step {state.position.step} from memory.")
            return True
        self._notify("SnapshotUnusable", "The snapshot has another layout than the ranks have now.")
        return False

    def discard(self) -> None:
        """Drop all snapshots, and free their memory."""
        for file in self._files:
            file.clear()

    def start(self, engine: Engine, state: RunState) -> None:
        """Schedule the first snapshot after this state."""
        if not self._costs:
            self._costs.append(engine.trained_count * _SECONDS_PER_PARAMETER / self._comm.size)
        self._due_at = state.position.seconds + interval(min(self._costs), last_cost=0)

    def is_due(self, state: RunState) -> bool:
        # Before the first update there is no optimizer state to size the memory by.
        return self._is_on and state.updates > 0 and state.position.seconds >= self._due_at

    def take(self, engine: Engine, state: RunState, flush_log: Callable[[], None]) -> None:
        """Overwrite the older snapshot, or turn snapshots off if there is too little memory."""
        start = self._env.clock()
        with heartbeat.during(heartbeat.SNAPSHOTTING):
            flush_log()
            problem = self._obstacle(engine) or self._write(engine, state)
        if problem:
            self._is_on = False
            self.discard()
            self._notify(
                "NoSnapshots",
                f"No snapshots are kept in memory, because {problem}. A crash loses the steps "
                "since the last checkpoint.",
            )
            return
        cost = max(self._comm.all_gather(self._env.clock() - start))
        self._costs.append(cost)  # a file's first use is slow, so the least of them is the usual
        seconds = interval(min(self._costs), cost)
        self._due_at = state.position.seconds + cost + seconds
        if self._comm.rank == 0:
            kept = f"Kept step {state.position.step} in memory, in {cost:.3f} s."
            print(f"{kept} The next snapshot is in {seconds:.0f} s.")

    def _obstacle(self, engine: Engine) -> str | None:
        if ENGINES[self._config.engine].uses_disk(self._config):
            return "the model's state is offloaded to disk"
        self._size = self._size or sum(shard.values.nbytes for shard in engine.shards())
        memory = None
        if len(self._files) > 1:
            held = sum(min(file.size, self._size) for file in self._files)
            needed = len(self._files) * self._size
            memory = Memory(socket.gethostname(), free_memory(), needed, held)
        by_rank = list(filter(None, self._comm.all_gather(memory)))
        if len(by_rank) < self._comm.size:
            return "a worker has run out of memory before, or can't create files in it"
        return shortage(by_rank)

    def _write(self, engine: Engine, state: RunState) -> str | None:
        """Write each rank's part, and return the first error."""
        log_size = self._log_folder.size(METRICS) if self._comm.rank == 0 else 0
        header = Header(
            id=self._comm.run_on_rank_zero(lambda: secrets.token_hex(8)),
            owner=self._owner,
            state=copy.deepcopy(state),
            log_size=log_size,
            log_tail=self._log_tail(log_size),
        )
        self._files.append(file := self._files.pop(0))
        problem = None
        try:
            file.write(header, engine.shards())
        except OSError as error:
            problem = f"rank {self._comm.rank} can't write one: {error.strerror}"
        # No rank overwrites its other snapshot until all have this one.
        return next(filter(None, self._comm.all_gather(problem)), None)

    def _is_usable(self, header: Header) -> bool:
        """Return whether a snapshot is ours, and metrics.jsonl still has the steps up to it."""
        is_ours = self._is_on and header.owner == self._owner
        return is_ours and header.log_tail == self._log_tail(header.log_size)

    def _log_tail(self, size: int) -> str:
        if not (size and self._log_folder.exists(METRICS)):
            return ""
        with self._log_folder.open(METRICS) as file:
            start = file.seek(max(size - _LOG_TAIL_BYTES, 0))
            return file.read(size - start).hex()

    def _notify(self, reason: str, message: str) -> None:
        if self._comm.rank == 0:
            records.send(records.Notice(reason, message))
