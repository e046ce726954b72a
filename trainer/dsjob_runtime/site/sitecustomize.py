"""Runs at the start of every Python process of a rank: the agent puts this folder on PYTHONPATH.

mpi4py calls MPI_Finalize at exit, which waits for all other ranks. So a rank that fails while its
peers wait for it would hang for ever, with its exit code unseen. We make it leave without that.
MPI_Abort would not do: MPICH's returns, and the rank then ends with some other code.
"""

import atexit
import contextlib
import gc
import importlib.machinery
import importlib.util
import io
import os
import sys
import threading
from typing import Any, NoReturn

_WRITERS = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_plain_exit = sys.exit


class _FailingExit(SystemExit):
    uncaught = 0

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        # With no caller in Python it is the interpreter that asks: nothing caught this exit.
        if name == "code" and sys._getframe().f_back is None:
            _FailingExit.uncaught = value & 0xFF if isinstance(value, int) else 1
        return value


def _exit(status: Any = None, /) -> NoReturn:
    in_main_thread = threading.current_thread() is threading.main_thread()
    if status and in_main_thread and "mpi4py.MPI" in sys.modules:
        raise _FailingExit(status)
    _plain_exit(status)


def _leave_at_once_if_failed() -> None:
    """The last of the exit handlers, as it was the first to be registered."""
    # The interpreter sets last_traceback for an uncaught exception, and pytest for a caught one.
    traceback = getattr(sys, "last_traceback", None)
    status = 1 if traceback and traceback.tb_frame.f_back is None else _FailingExit.uncaught
    if status and "mpi4py.MPI" in sys.modules:
        for thing in gc.get_objects():
            if issubclass(type(thing), _WRITERS):
                with contextlib.suppress(OSError, ValueError):
                    thing.flush()
        os._exit(status)


def _run_the_images_own() -> None:
    here = os.path.dirname(__file__)
    others = [folder for folder in sys.path if folder != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


sys.exit = _exit
atexit.register(_leave_at_once_if_failed)
_run_the_images_own()
