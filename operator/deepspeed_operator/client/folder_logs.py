"""Read the stored logs of a run directory on this machine, or at a URL."""

import heapq
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from deepspeed_operator.client.history import history, note_missing_attempts
from deepspeed_operator.client.logs import line_selector
from deepspeed_operator.client.stored_logs import Line, Note, Stream, read_streams
from deepspeed_operator.client.url_files import UrlFiles
from deepspeed_operator.controller.observed import Slot
from deepspeed_operator.errors import BadInput
from dsjob_runtime.wire import segments


def url_logs(url: str, ranks: Sequence[int]) -> Iterator[Line]:
    """Do as `folder_logs`, for the run at `url`."""
    run = UrlFiles(url)
    sources = "worker-*" if ranks else segments.LAUNCHER
    with tempfile.TemporaryDirectory(prefix="dsjob-logs-") as folder:
        run.fetch(run.output, [f"{segments.FOLDER}/*/{sources}"], Path(folder), live=True)
        yield from folder_logs(Path(folder), ranks, shown_as=run.location)


def folder_logs(run: Path, ranks: Sequence[int], shown_as: str = "") -> Iterator[Line]:
    """Yield the launcher's log or the lines of `ranks`, for each job that has used `run`."""
    roots = segments.locations(run.resolve())
    uids = {folder.name for root in roots for folder in root.glob("*")}
    try:
        jobs = {uid: _streams([root / uid for root in roots], bool(ranks)) for uid in uids}
        starts = {uid: min(s[0].started for s in job.values()) for uid, job in jobs.items() if job}
        if not starts:
            advice = "Give a run directory, or the name of a job."
            raise BadInput(f"{shown_as or run} has no stored logs. {advice}")
        for uid in sorted(starts, key=starts.__getitem__):
            if len(starts) > 1:
                yield Note(starts[uid], f"Job {uid}, started {starts[uid]:%F %T %Z}:")
            histories = (_lines(slot, streams, ranks) for slot, streams in jobs[uid].items())
            yield from heapq.merge(*histories, key=lambda line: line.time)
    except OSError as error:
        raise BadInput(f"Can't read {error.filename}: {error.strerror}") from error


def _streams(folders: list[Path], of_workers: bool) -> dict[Slot, list[Stream]]:
    slots: set[Slot] = {None}
    if of_workers:
        indices = (path.name.partition("-")[2] for folder in folders for path in folder.glob("*"))
        slots = {int(index) for index in indices if index.isdecimal()}
    found = {s: read_streams(f / segments.source_name(s) for f in folders) for s in slots}
    return {slot: streams for slot, streams in found.items() if streams}


def _lines(slot: Slot, streams: list[Stream], ranks: Sequence[int]) -> Iterator[Line]:
    lines = history(slot, streams, [])
    if slot is None:
        return note_missing_attempts(lines, attempts=0)
    return filter(line_selector(slot, ranks), lines)
