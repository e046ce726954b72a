"""Fencing: only the newest attempt may write to a run directory.

An older attempt can still be running on a node that was given up as lost. So each attempt writes a
fencing token before it reads a checkpoint, and checks the token before each write that matters.
"""

import contextlib
import json
import secrets
from typing import NamedTuple

from deepspeed_trainer.env import RankEnv
from deepspeed_trainer.storage.base import Storage
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError

_FILE = ".dsjob-writer"
_FILE_BYTES = 200  # padded, so that a new token covers the old one


class _Token(NamedTuple):
    job: str
    attempt: list[int]  # with the generation first: a new launcher may not know the last count
    nonce: str


class Fence:
    """An attempt's right to write. Rank 0 acquires it, and any rank may check it."""

    def __init__(self, storage: Storage, env: RankEnv, nonce: str | None = None) -> None:
        """The ranks of an attempt share a `nonce`."""
        self._storage = storage
        self._token = _Token(env.job_id, [env.generation, env.attempt], nonce or new_nonce())

    def acquire(self) -> None:
        """Write this attempt's token. Raises JobError if a later attempt already has."""

        def take_over(stored: bytes | None) -> bytes:
            holder = _parse(stored)
            if holder.job == self._token.job and holder.attempt > self._token.attempt:
                raise self._lost_to(holder)
            return json.dumps(self._token).ljust(_FILE_BYTES).encode()

        self._storage.update(_FILE, take_over)

    def check(self) -> None:
        """Raise JobError if another attempt or job has taken over."""
        stored = None
        with contextlib.suppress(FileNotFoundError):
            stored = self._storage.read(_FILE)
        if (holder := _parse(stored)) != self._token:
            raise self._lost_to(holder)

    def _lost_to(self, holder: _Token) -> JobError:
        if holder.job == self._token.job:
            message = f"A later attempt has taken over {self._storage}."
        else:
            message = (
                f"Another job has taken over {self._storage}, or it was deleted. Set spec.output."
            )
        return JobError(failures.OUTPUT_CONFLICT, message)


def new_nonce() -> str:
    return secrets.token_hex(8)


def _parse(stored: bytes | None) -> _Token:
    try:
        return _Token._make(json.loads(stored or b""))
    except (ValueError, TypeError):
        return _Token(job="", attempt=[], nonce="")
