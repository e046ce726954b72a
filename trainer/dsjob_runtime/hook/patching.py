"""Wrap a library's methods so that no error in the hook can reach the script."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Generator
from types import CodeType, ModuleType
from typing import Any

from torch.compiler import is_compiling  # before PyTorch 2.3 this fails, and nothing is wrapped

from dsjob_runtime.rank.outbox import outbox
from dsjob_runtime.rank.records import HOOK_OFF, Notice

# An observer is called with the method's arguments. It yields once, and is sent the result.
Observation = Generator[None, Any, None]
Observer = Callable[..., Observation]

_thread: int | None = None  # the training thread, once known; 0 if the hook is disabled
_wrappers: set[CodeType] = set()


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
        if not (observation := _attempt(_begin, observer, args, kwargs)):
            return method(*args, **kwargs)
        try:
            result = method(*args, **kwargs)
        except BaseException:
            _attempt(observation.close)
            raise
        _attempt(observation.send, result)
        return result

    keep_uncompiled(wrapper)
    return wrapper


def guarded(callback: Callable[..., None]) -> Callable[..., None]:
    """Return a callback for an optimizer's hook. An error in it disables the hook.

    Unlike an observer it also runs under torch.compile, whose graph ends around an update anyway.
    """

    def wrapper(*args: Any) -> None:
        _attempt(in_own_thread, *args)

    def in_own_thread(*args: Any) -> None:
        if _thread in (None, threading.get_ident()):
            callback(*args)

    keep_uncompiled(wrapper)
    return wrapper


def keep_uncompiled(wrapper: Callable[..., Any]) -> None:
    """Have torch.compile start at the function that a wrapper calls, as it would without it."""
    _wrappers.add(wrapper.__code__)


def hide_from_compiler(dynamo: ModuleType) -> None:
    """Keep the hook out of compiled code. site/_dsjob_imports.py calls this after its import."""
    global _attempt
    _attempt = dynamo.disable(_attempt)
    for code in _wrappers:
        dynamo.eval_frame.skip_code(code)


def _attempt(function: Callable[..., Any], *args: Any) -> Any:
    """Run the hook's own code. It has no result if it fails, or if an observer has finished."""
    try:
        return function(*args)
    except StopIteration:
        return None
    except Exception as error:
        disable_hook(error)


def _begin(observer: Observer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Observation:
    observation = observer(*args, **kwargs)
    next(observation)
    return observation


def _disable_after_fork() -> None:
    """Disable the hook in a fork: a DataLoader worker has copies of CUDA events it can't use."""
    global _thread
    if _thread is not None:
        _thread = 0


os.register_at_fork(after_in_child=_disable_after_fork)
