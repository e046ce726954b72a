"""The steps that a run has skipped. They are stored apart, since a checkpoint may be older."""

from deepspeed_trainer.checkpoint import formats
from deepspeed_trainer.training.run import Run


class SkippedSteps:
    """The run directory's `skipped/`, with a file for each skip. Every rank makes each call."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._folder = run.directory.root.child("skipped")
        self._skips = run.comm.run_on_rank_zero(self._read)

    def __contains__(self, step: int) -> bool:
        return any(step in skip for skip in self._skips)

    def __len__(self) -> int:
        return len(self._skips)

    def add(self, steps: range, reason: str) -> None:
        self._run.comm.run_on_rank_zero(lambda: self._write(steps, reason))
        self._skips.append(steps)

    def _read(self) -> list[range]:
        # A torn file is from a skip that never took effect, and is written again.
        files = (formats.load(self._folder, name) for name in self._folder.list("step-*.json"))
        return [
            range(file["firstStep"], file["lastStep"] + 1)
            for file in files
            if file and file["run"] == self._run.identity.id
        ]

    def _write(self, steps: range, reason: str) -> None:
        self._run.fence.check()
        self._folder.make_folder()
        contents = {
            "run": self._run.identity.id,
            "firstStep": steps[0],
            "lastStep": steps[-1],
            "reason": reason,
        }
        formats.save(self._folder, f"step-{steps[0]:09d}.json", contents)
