"""`dsjob report`."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from deepspeed_operator.cli import options
from deepspeed_operator.cli.logs import is_path, print_note
from deepspeed_operator.errors import BadInput, DsjobError
from dsjob_runtime.wire.urls import is_url

if TYPE_CHECKING:
    from deepspeed_operator.client import Client
    from deepspeed_operator.client.run_files import RunSource


@dataclass(frozen=True)
class _Source:
    """A run's files on this machine."""

    folder: Path
    location: str  # where they really are
    default_target: Path


def report(
    folder: Annotated[
        str,
        typer.Argument(
            metavar="DIRECTORY|JOB", help="A run directory or its URL, or else a job's name."
        ),
    ],
    target: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[DIRECTORY|JOB]... [FILE]",
            help="More runs to compare, and the page to write. That defaults to report.html in the "
            "run directory, to JOB.html, or to comparison.html.",
        ),
    ] = None,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Write the charts of a run, or a comparison of several, as a self-contained HTML page."""
    from deepspeed_operator.report.comparison import MAX_RUNS

    connect = functools.cache(lambda: options.connect(namespace, context, kubeconfig))
    names = [folder, *(target or ())]
    page = Path(names.pop()) if target and _ends_with_a_page(names, connect) else None
    if len(names) > MAX_RUNS:
        raise BadInput(f"at most {MAX_RUNS} runs can be compared, not {len(names)}")
    with contextlib.ExitStack() as copies:
        sources = [copies.enter_context(_open(name, connect)) for name in names]
        text = _render(sources)
    page = page or (Path("comparison.html") if sources[1:] else sources[0].default_target)
    try:
        page.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise BadInput(str(error)) from error
    typer.echo(f"Wrote {page}")


def _ends_with_a_page(names: list[str], connect: Callable[[], "Client"]) -> bool:
    """Return whether the last argument is the page. After one run, that may have any name."""
    first, *between, last = names
    if _is_folder(last) or options.strip_kind(last) != last:
        return False
    if last.lower().endswith((".html", ".htm")):
        return True
    if between:
        return False
    with contextlib.suppress(DsjobError):
        return _is_folder(first) or is_path(last) or not connect().get(last)
    return True


def _is_folder(name: str) -> bool:
    return is_url(name) or Path(name).is_dir()


@contextlib.contextmanager
def _open(given: str, connect: Callable[[], "Client"]) -> Iterator[_Source]:
    from deepspeed_operator.report.run_data import FILES

    if not is_url(given) and Path(given).is_dir():
        yield _Source(Path(given), given, Path(given, "report.html"))
        return
    name, run = _remote_run(given, connect)
    with tempfile.TemporaryDirectory(prefix="dsjob-report-") as scratch:
        (copy := Path(scratch, name)).mkdir()
        run.fetch(run.output, FILES, copy, live=True)
        yield _Source(copy, run.location, Path(f"{name}.html"))


def _remote_run(given: str, connect: Callable[[], "Client"]) -> tuple[str, "RunSource"]:
    if is_url(given):
        from deepspeed_operator.client.url_files import UrlFiles

        files = UrlFiles(given)
        return files.output.name, files
    if is_path(name := options.strip_kind(given)):
        raise BadInput(f"{given} is not a directory")

    from deepspeed_operator.client.run_files import RunFiles

    try:
        return name, RunFiles(connect().connection, connect().get(name), print_note)
    except DsjobError as error:
        raise BadInput(f"{given} is not a directory, nor a job that was found: {error}") from error


def _render(sources: list[_Source]) -> str:
    from deepspeed_operator.report.comparison import comparison
    from deepspeed_operator.report.page import page
    from deepspeed_operator.report.profiles import profiles
    from deepspeed_operator.report.run_data import UnreadableRun, read_run

    runs = []
    for source in sources:
        try:
            runs.append(read_run(source.folder))
            if len(sources) == 1:
                return page(runs[0], profiles(source.folder))
        except (UnreadableRun, OSError) as error:
            raise BadInput(str(error).replace(str(source.folder), source.location)) from error
    names = [run.name for run in runs]
    if len(set(names)) < len(names):
        names = [source.location.rstrip(os.sep) for source in sources]
    if len(set(names)) < len(names):
        raise BadInput(f"{max(names, key=names.count)} is given twice")
    return comparison(dict(zip(names, runs, strict=True)))
