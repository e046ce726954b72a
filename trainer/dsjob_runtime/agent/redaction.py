"""Redact the values of a job's Secrets from its ranks' output."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from dsjob_runtime.wire.plan import AgentPlan
from dsjob_runtime.wire.urls import CREDENTIALS

_MIN_SECRET_LENGTH = 8  # redacting "true" or "admin" would hide ordinary words


class Redactor:
    """A callable that replaces each line of each secret with `***`."""

    def __init__(self, secrets: Iterable[str]) -> None:
        lines = {line.strip() for secret in secrets for line in secret.splitlines()}
        self._secrets = sorted(
            (s for s in lines if len(s) >= _MIN_SECRET_LENGTH), key=len, reverse=True
        )

    @classmethod
    def from_plan(cls, plan: AgentPlan) -> "Redactor":
        """Read the secrets from the plan's environment variables and mounted files."""
        secrets = [os.environ.get(name, "") for name in (*plan.secret_variables, *CREDENTIALS)]
        for path in map(Path, plan.secret_folders):
            for file in path.glob("*") if path.is_dir() else [path]:
                with contextlib.suppress(OSError, UnicodeError):
                    secrets.append(file.read_text())
        return cls(secrets)

    def __call__(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text
