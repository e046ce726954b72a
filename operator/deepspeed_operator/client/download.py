"""Download a job's model, or another part of its run directory."""

import glob
import tempfile
from pathlib import Path, PurePosixPath

from deepspeed_operator.client.connection import Connection
from deepspeed_operator.client.job import Job
from deepspeed_operator.client.run_files import OnNote, RunFiles, RunSource
from deepspeed_operator.client.url_files import UrlFiles
from deepspeed_operator.errors import BadInput, DsjobError

# The file that the trainer writes last in each kind of directory.
_WRITTEN_LAST = {
    "model": "export.json",
    "exports/*": "export.json",
    "checkpoints/*": "manifest.json",
}


def download(connection: Connection, job: Job, path: str, target: Path, on_note: OnNote) -> None:
    """Copy `path` of the run directory to `target`, which appears only once it is complete."""
    run = RunFiles(connection, job, on_note)
    holder = f"{job.name} is {job.status.phase}, and its run directory"
    _copy(run, path, target, name=job.name, holder=holder, is_train="train" in job.spec)
    if path == "model" and job.status.phase != "Succeeded":
        on_note(f"{job.name} is {job.status.phase}, so this may not be its final model.")


def download_url(url: str, path: str, target: Path | None) -> Path:
    """Do as `download`, from the run at `url`, and return the target."""
    run = UrlFiles(url)
    is_train = b'"formatVersion"' in (run.read("run.json") or b"")  # a script's would lack that
    target = target or default_target(run.output.name, path)
    _copy(run, path, target, name=run.location, holder=run.location, is_train=is_train)
    return target


def default_target(name: str, path: str) -> Path:
    return Path(f"{name}-{PurePosixPath(path).name or 'run'}")


def _copy(run: RunSource, path: str, target: Path, name: str, holder: str, is_train: bool) -> None:
    """`name` and `holder` are what messages call the run and its directory."""
    wanted = PurePosixPath(path)
    if wanted.is_absolute() or ".." in wanted.parts:
        raise BadInput(f"{path} must be a path inside the run directory, such as model")
    source = run.output / wanted
    try:
        if target.exists():
            raise BadInput(f"{target} already exists. Remove it, or give another target.")
        target = target.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", f".{target.name}.", target.parent) as staging:
            run.fetch(source.parent, [glob.escape(source.name)], Path(staging), live=False)
            copy = Path(staging, source.name)
            if not copy.exists():
                advice = "Choose another path, such as `--path .` for all of it."
                raise DsjobError(f"{holder} has no {wanted}. {advice}")
            if is_train and (last := _missing_last_file(wanted, copy)):
                raise DsjobError(f"{wanted} of {name} is incomplete: it has no {last} yet.")
            copy.rename(target)
    except OSError as error:
        raise DsjobError(f"Can't write to {target}: {error.strerror}") from error


def _missing_last_file(wanted: PurePosixPath, copy: Path) -> str | None:
    for pattern, last in _WRITTEN_LAST.items():
        if (PurePosixPath("/") / wanted).match(f"/{pattern}") and not (copy / last).exists():
            return last
    return None
