"""Wrapping a library's method so that no mistake of ours can reach the script."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Generator
from typing import Any

from torch.compiler import is_compiling  # before PyTorch 2.3 this fails, and nothing is wrapped

from dsjob_runtime.rank.outbox import outbox
from dsjob_runtime.rank.records import HOOK_OFF, Notice

# It is called with the method's arguments, and yields once: there it is sent the method's result.
Observation = Generator[None, Any, None]
Observer = Callable[..., Observation]

_thread: int | None = None  # the one that trains, once that is known. 0: we have stepped aside.


class UnsupportedScript(Exception):
    """The script is fine, but its figures would be wrong."""


def claim_thread() -> None:
    global _thread
    _thread = threading.get_ident()


def disable_hook(error: BaseException) -> None:
    global _thread
    if _thread != 0:
        _thread, outbox.is_hooked = 0, False
        cause = str(error) if isinstance(error, UnsupportedScript) else repr(error)
        message = f"The script goes on without metrics or hang detection: {cause}"
        with contextlib.suppress(Exception):
            outbox.heart.rest()
            outbox.put(Notice(HOOK_OFF, message, warning=True))
            print(f"dsjob: {message}", file=sys.stderr)


def observe(owner: Any, name: str, observer: Observer) -> None:
    setattr(owner, name, observed(getattr(owner, name), observer))


def observed(method: Callable[..., Any], observer: Observer) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(*arguments: Any, **named: Any) -> Any:
        if is_compiling() or _thread not in (None, threading.get_ident()):
            return method(*arguments, **named)
        observation = None
        try:
            observation = observer(*arguments, **named)
            _resume(observation.send, None)
        except Exception as error:
            disable_hook(error)
        try:
            result = method(*arguments, **named)
        except BaseException:
            _finish(observation, lambda unfinished: unfinished.close())
            raise
        _finish(observation, lambda unfinished: unfinished.send(result))
        return result

    return wrapper


def _resume(how: Callable[[Any], object], value: Any) -> None:
    with contextlib.suppress(StopIteration):  # it has seen enough
        how(value)


def _finish(observation: Observation | None, how: Callable[[Observation], object]) -> None:
    try:
        if observation:
            _resume(how, observation)
    except Exception as error:
        disable_hook(error)


def _stay_out_of_forks() -> None:
    """A data loader's worker has copies of our marks, and may not touch CUDA."""
    global _thread
    _thread = _thread and 0


os.register_at_fork(after_in_child=_stay_out_of_forks)
