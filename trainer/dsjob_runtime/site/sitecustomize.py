"""Runs at the start of every Python process of a rank: the agent puts this folder on PYTHONPATH.

mpi4py calls MPI_Finalize at exit, which waits for all other ranks. So a rank that fails while its
peers wait for it would hang for ever, with its exit code unseen. We make it abort instead.
"""

import atexit
import importlib.machinery
import importlib.util
import os
import sys
import threading
from typing import Any, NoReturn

_plain_exit = sys.exit


def _abort_mpi_at_exit(status: object) -> None:
    if "mpi4py.MPI" in sys.modules:
        from mpi4py.run import set_abort_status

        set_abort_status(status if isinstance(status, int) else 1)


class _FailingExit(SystemExit):
    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        # With no caller in Python it is the interpreter that asks: nothing caught this exit.
        if name == "code" and sys._getframe().f_back is None:
            _abort_mpi_at_exit(value)
        return value


def _exit(status: Any = None, /) -> NoReturn:
    in_main_thread = threading.current_thread() is threading.main_thread()
    if status and in_main_thread and "mpi4py.MPI" in sys.modules:
        raise _FailingExit(status)
    _plain_exit(status)


def _after_an_uncaught_exception() -> None:
    # The interpreter sets last_traceback for one, and so does pytest for a failure that it caught.
    traceback = getattr(sys, "last_traceback", None)
    if traceback and traceback.tb_frame.f_back is None:
        _abort_mpi_at_exit(1)


def _run_the_images_own() -> None:
    here = os.path.dirname(__file__)
    others = [folder for folder in sys.path if folder != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


sys.exit = _exit
atexit.register(_after_an_uncaught_exception)
_run_the_images_own()
