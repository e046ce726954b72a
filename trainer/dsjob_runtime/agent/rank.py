"""One rank: its last words, and what its end means."""

import collections
import dataclasses
from collections.abc import Iterable

from dsjob_runtime import failures
from dsjob_runtime.failures import Failure
from dsjob_runtime.processes import Child

_TAIL_LINES = 20
_TAIL_CHARACTERS = 2000


class Tail:
    def __init__(self) -> None:
        self._lines: collections.deque[str] = collections.deque(maxlen=_TAIL_LINES)

    def extend(self, lines: Iterable[str]) -> None:
        self._lines.extend(filter(str.strip, lines))

    def __str__(self) -> str:
        return "\n".join(self._lines)[-_TAIL_CHARACTERS:]


@dataclasses.dataclass
class Rank:
    number: int
    worker: int
    child: Child | None = None
    tail: Tail = dataclasses.field(default_factory=Tail)
    own_account: Failure | None = None  # what it said was wrong before it ended
    ended: bool = False

    def failure(self, status: int) -> Failure | None:
        if status == 0:
            return None
        plain = f"Rank {self.number} on worker {self.worker} {failures.describe_exit(status)}"
        return dataclasses.replace(
            self.own_account or Failure(failures.PROGRAM_ERROR, plain),
            worker=self.worker,
            rank=self.number,
            exit_code=failures.exit_code(status),
            log_tail=str(self.tail),
        )
