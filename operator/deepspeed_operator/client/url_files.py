"""Copy files of a run from its URL, with this machine's fsspec and credentials."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import BinaryIO, cast

from deepspeed_operator.client.run_files import RunSource, receive_files
from deepspeed_operator.errors import BadInput, DsjobError
from dsjob_runtime.wire.urls import missing_package, package_for, url_problem


class UrlFiles(RunSource):
    """The files under a URL. `variables` add to this process's, to reach the store."""

    def __init__(self, url: str, variables: Mapping[str, str] | None = None) -> None:
        if problem := url_problem(url):
            raise BadInput(f"The URL {problem}")
        if not importlib.util.find_spec(package_for(url)):
            raise BadInput(
                f"Reading {url} on this machine {missing_package(url)}\n"
                "With the name of a job instead of its URL, a pod reads it."
            )
        super().__init__(url)
        self._environment = {**os.environ, **(variables or {})}

    def read(self, name: str) -> bytes | None:
        """Return the contents of a small file, or None if the run has none of that name."""
        with tempfile.TemporaryDirectory(prefix="dsjob-") as folder:
            self.fetch(self.output, [name], Path(folder), live=True)
            return copy.read_bytes() if (copy := Path(folder, name)).is_file() else None

    def fetch(
        self, root: PurePosixPath, patterns: Sequence[str], target: Path, *, live: bool
    ) -> None:
        command = [sys.executable, "-P", *self._sender(root, patterns, live)]
        with (
            tempfile.TemporaryFile("w+") as errors,
            subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=self._environment,
            ) as sender,
        ):
            try:
                receive_files(cast(BinaryIO, sender.stdout), target)
            except EOFError:
                sender.wait()
                errors.seek(0)
                *_, cause = "the transfer was cut off", *errors.read().strip().splitlines()
                raise DsjobError(f"Can't read {self.location}: {cause.rstrip('.')}.") from None
            except OSError as error:
                raise DsjobError(f"Can't write to {target}: {error.strerror}") from error
            finally:
                sender.kill()
