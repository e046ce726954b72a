"""Wrap a library's methods so that no error in the hook can reach the script."""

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

# An observer is called with the method's arguments. It yields once, and is sent the result.
Observation = Generator[None, Any, None]
Observer = Callable[..., Observation]

_thread: int | None = None  # the training thread, once known; 0 if the hook is disabled


class UnsupportedScript(Exception):
    """The script is valid, but the hook's metrics for it would be wrong."""


def claim_thread() -> None:
    """Observe only calls from the current thread from now on."""
    global _thread
    _thread = threading.get_ident()


def disable_hook(error: BaseException) -> None:
    """Turn the hook off for the rest of the process, and warn once."""
    global _thread
    if _thread != 0:
        _thread = 0
        outbox.is_hooked = False
        cause = str(error) if isinstance(error, UnsupportedScript) else repr(error)
        message = f"The script continues without metrics or hang detection: {cause}"
        with contextlib.suppress(Exception):
            outbox.heart.stop()
            outbox.put(Notice(HOOK_OFF, message, warning=True))
            print(f"dsjob: {message}", file=sys.stderr)


def observe(owner: Any, name: str, observer: Observer) -> None:
    """Replace `owner.name` with its observed version."""
    setattr(owner, name, observed(getattr(owner, name), observer))


def observed(method: Callable[..., Any], observer: Observer) -> Callable[..., Any]:
    """Return `method` wrapped in `observer`. An error in the observer disables the hook."""

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or _thread not in (None, threading.get_ident()):
            return method(*args, **kwargs)
        observation = None
        try:
            observation = observer(*args, **kwargs)
            _resume(observation.send, None)
        except Exception as error:
            disable_hook(error)
        try:
            result = method(*args, **kwargs)
        except BaseException:
            _finish(observation, lambda unfinished: unfinished.close())
            raise
        _finish(observation, lambda unfinished: unfinished.send(result))
        return result

    return wrapper


def _resume(advance: Callable[[Any], object], value: Any) -> None:
    with contextlib.suppress(StopIteration):  # the observer has finished
        advance(value)


def _finish(observation: Observation | None, advance: Callable[[Observation], object]) -> None:
    try:
        if observation:
            _resume(advance, observation)
    except Exception as error:
        disable_hook(error)


def _disable_after_fork() -> None:
    """Disable the hook in a fork: a DataLoader worker has copies of CUDA events it can't use."""
    global _thread
    if _thread is not None:
        _thread = 0


os.register_at_fork(after_in_child=_disable_after_fork)
