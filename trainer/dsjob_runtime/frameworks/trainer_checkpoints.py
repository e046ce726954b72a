"""Find the complete checkpoints among those that transformers' Trainer has written."""

import contextlib
import json
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from dsjob_runtime.failures import OUTPUT_CONFLICT, JobError

STATE_FILE = "trainer_state.json"  # the Trainer writes it last
ORIGIN_FILE = "dsjob-origin.json"
FORMAT_VERSION = 1

_NAME = re.compile(r"checkpoint-(\d+)")
# Where each part may be: as usual, under FSDP, or under DeepSpeed.
_PARTS = {
    "weights": ("**/*.safetensors", "*model*.bin", "pytorch_model_fsdp*/*", "global_step*/*"),
    "optimizer state": ("optimizer.pt", "optimizer.bin", "optimizer_*/*", "global_step*/*"),
}


@dataclass(frozen=True)
class Origin:
    """Which call of `Trainer.train` wrote a checkpoint. A script may make several in one folder."""

    trainer: str
    call: int
    job_id: str
    ranks: int

    def write(self, checkpoint: Path) -> None:
        fields = {"trainer": self.trainer, "call": self.call, "jobId": self.job_id}
        text = json.dumps({"formatVersion": FORMAT_VERSION, **fields, "ranks": self.ranks})
        (checkpoint / ORIGIN_FILE).write_text(text)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    origin: Origin
    problem: str | None  # why it can't be resumed from


def find_checkpoints(folder: Path, own: Origin, rank: int) -> Iterator[Checkpoint]:
    """Yield the checkpoints of the same call, newest first, as one rank sees them."""
    found = (_NAME.fullmatch(path.name) for path in folder.glob("checkpoint-*") if path.is_dir())
    for step, name in sorted(((int(match[1]), match[0]) for match in found if match), reverse=True):
        path = folder / name
        origin = _read_origin(path) or Origin(own.trainer, 1, "", _saved_ranks(path))
        if (origin.trainer, origin.call) == (own.trainer, own.call):
            yield Checkpoint(path, step, origin, _problem(path, step, origin.ranks, rank))


def _read_origin(checkpoint: Path) -> Origin | None:
    """Return None for a checkpoint that was saved without autoResume."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        stored = json.loads((checkpoint / ORIGIN_FILE).read_bytes())
        if stored["formatVersion"] > FORMAT_VERSION:
            raise JobError(OUTPUT_CONFLICT, f"{checkpoint} is from a newer release of dsjob")
        return Origin(stored["trainer"], stored["call"], stored["jobId"], stored["ranks"])
    return None


def _saved_ranks(checkpoint: Path) -> int:
    numbers = (file.stem.rpartition("_")[2] for file in checkpoint.glob("rng_state_*.pth"))
    return 1 + max(map(int, filter(str.isdigit, numbers)), default=0)


def _problem(checkpoint: Path, step: int, ranks: int, rank: int) -> str | None:
    try:
        if json.loads((checkpoint / STATE_FILE).read_bytes())["global_step"] != step:
            return f"its {STATE_FILE} is of another step"
    except (FileNotFoundError, ValueError):
        return f"it has no complete {STATE_FILE}"
    rng_file = "rng_state.pth" if ranks == 1 else f"rng_state_{rank}.pth"
    if rank < ranks and not (checkpoint / rng_file).exists():
        return f"it has no {rng_file}"
    if rank:
        return None
    for part, patterns in _PARTS.items():
        if not any(any(checkpoint.glob(pattern)) for pattern in patterns):
            return f"it has no {part}"
    cut = next((file for file in sorted(checkpoint.rglob("*")) if _is_truncated(file)), None)
    return f"its {cut.relative_to(checkpoint)} is truncated" if cut else None


def _is_truncated(file: Path) -> bool:
    """Check a file's structure. A node's crash can lose the end of a file that was closed."""
    if file.suffix not in (".pt", ".pth", ".bin", ".safetensors") or not file.is_file():
        return False
    with file.open("rb") as stream:
        start = stream.read(8)
        if file.suffix != ".safetensors":  # torch.save writes a ZIP archive, with its index last
            return len(start) < 8 or (start.startswith(b"PK") and not zipfile.is_zipfile(stream))
        header_size, size = int.from_bytes(start, "little"), file.stat().st_size
        try:
            header = json.loads(stream.read(min(header_size, size)))
        except ValueError:
            return True
    ends = (entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__")
    return bool(size < 8 + header_size + max(ends, default=0))
