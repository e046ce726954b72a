"""Show a local run in the terminal: its output, a progress bar and a final summary."""

import contextlib
import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.text import Text

from deepspeed_operator.errors import DsjobError
from deepspeed_trainer.checkpoint import formats
from dsjob_runtime.host.container import log_lines
from dsjob_runtime.rank.records import NO_IMPROVEMENT
from dsjob_runtime.wire.report import Report
from dsjob_runtime.wire.urls import is_url


class Display:
    """Prints a run's output, with a progress bar if stdout is a terminal."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._start_time = time.monotonic()
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            TimeElapsedColumn(),
            TimeRemainingColumn(),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("starting", total=None)

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            with contextlib.suppress(OSError):  # the terminal was closed
                self._bar.stop()

    def lines(self, lines: list[str]) -> None:
        if not self._console.is_terminal:
            log_lines(*lines)
        elif lines:
            with contextlib.suppress(OSError):
                self._console.print(Text.from_ansi("\n".join(lines)))

    def report(self, report: Report) -> None:
        if not (progress := report.progress):
            self._bar.update(self._task, description=report.state)
            return
        step = f"step {progress.step}" + (
            f"/{progress.total_steps}" if progress.total_steps else ""
        )
        description = "  ".join(
            [step, *_format_metrics(progress.loss, progress.tflops, progress.samples_per_second)]
        )
        self._bar.update(
            self._task, description=description, completed=progress.step, total=progress.total_steps
        )

    def summary(self, report: Report, output: str, variables: Mapping[str, str]) -> None:
        """Show how the run ended. `output` may be a URL, with credentials in `variables`."""
        show = self._console.print
        restarts = f", after {report.restarts} restart(s)" if report.restarts else ""
        headline = (
            f"{self._name} {report.state} in {time.monotonic() - self._start_time:.0f} s{restarts}"
        )
        show("\n" + headline, style="bold green" if report.state == "succeeded" else "bold red")
        if report.state == "failed" and (failure := report.failure):
            show(f"{failure.reason}: {failure.message}")
            if failure.log_tail and not failure.log_tail.endswith(failure.message):
                show(_indented(failure.log_tail))
            return
        if result := report.result:
            metrics = _format_metrics(result.loss, result.tflops, result.samples_per_second)
            if result.validation_loss is not None:
                metrics.append(f"validation loss {result.validation_loss:.4f}")
            early = " (stopped early: NoImprovement)" if result.reason == NO_IMPROVEMENT else ""
            show(", ".join([f"{result.steps} steps{early}", *metrics]))
            # Only `train` sets a reason. Otherwise a result.json would be the user's script's.
            written = _read_result(output, variables) if result.reason else {}
            if (best := written.get("best", {})).get("step") is not None:
                show(formats.describe_best(best, output))
            if sample := written.get("sample"):
                show("Sample output:")
                show(_indented(sample))
        if report.saved_output is not False:
            show(f"Output: {output}")


def _read_result(output: str, variables: Mapping[str, str]) -> Any:
    if not is_url(output):
        return json.loads(Path(output, "result.json").read_bytes())
    from deepspeed_operator.client.url_files import UrlFiles

    with contextlib.suppress(DsjobError):  # the job has succeeded all the same
        return json.loads(UrlFiles(output, variables).read("result.json") or "{}")
    return {}


def _format_metrics(loss: float | None, tflops: float | None, samples: float | None) -> list[str]:
    formats = ((loss, "loss {:.4f}"), (tflops, "{:.3g} TFLOPS"), (samples, "{:.1f} samples/s"))
    return [template.format(value) for value, template in formats if value is not None]


def _indented(text: str) -> Text:
    lines = ["    " + "".join(filter(str.isprintable, line)) for line in text.splitlines()]
    return Text("\n".join(lines), style="dim")
