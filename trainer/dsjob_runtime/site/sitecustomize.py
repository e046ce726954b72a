"""Runs at the start of every Python process of a rank: the agent puts this folder on PYTHONPATH.

It makes a failing rank's end prompt and its blame right. Left alone, a rank with mpi4py would wait
in MPI_Finalize for peers that wait for it; and peers that fail of its closed connections might be
heard of first. It runs on whatever Python the rank has, so it imports nothing of the runtime.
"""

import atexit
import builtins
import contextlib
import gc
import importlib.machinery
import importlib.util
import io
import os
import sys
import threading
import time
from typing import Any, NoReturn

import _dsjob_imports

_WRITERS = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_plain_exit = sys.exit


def _may_have_peers() -> bool:
    return "mpi4py.MPI" in sys.modules or "torch.distributed" in sys.modules


class _FailingExit(SystemExit):
    uncaught = 0

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        # With no caller in Python it is the interpreter that asks: nothing caught this exit.
        if name == "code" and sys._getframe().f_back is None:
            _FailingExit.uncaught = value & 0xFF if isinstance(value, int) else 1
        return value


def _exit(code: Any = None) -> NoReturn:
    if code and threading.current_thread() is threading.main_thread() and _may_have_peers():
        raise _FailingExit(code)
    _plain_exit(code)


def _after_a_failure() -> None:
    """The last of the exit handlers, as it was the first to be registered."""
    # The interpreter sets last_traceback for an uncaught exception, and pytest for a caught one.
    traceback = getattr(sys, "last_traceback", None)
    status = 1 if traceback and traceback.tb_frame.f_back is None else _FailingExit.uncaught
    if not (status and _may_have_peers()):
        return
    for thing in gc.get_objects():
        if issubclass(type(thing), _WRITERS):
            with contextlib.suppress(OSError, ValueError):
                thing.flush()
    is_inner = os.environ.get("DSJOB_AGENT_PID") != str(os.getppid())
    _tell_the_agent(status, is_inner)
    if not is_inner:
        time.sleep(1)  # with our connections open. The launcher's order to kill comes sooner.
    if "mpi4py.MPI" in sys.modules:
        os._exit(status)  # not MPI_Abort: MPICH's returns, and the rank ends with another code


def _tell_the_agent(status: int, is_inner: bool) -> None:
    import socket

    with (
        contextlib.suppress(OSError, KeyError),
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as out,
    ):
        fields = f'"code": {status}, "is_inner": {str(is_inner).lower()}'
        record = f"{os.environ['RANK']} Exiting {{{fields}}}"
        out.settimeout(1)
        out.sendto(record.encode(), os.environ["DSJOB_RECORDS_SOCKET"])


def _run_the_images_own() -> None:
    here = os.path.dirname(__file__)
    others = [folder for folder in sys.path if folder != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


sys.exit = _exit
vars(builtins).update(exit=_exit, quit=_exit)
atexit.register(_after_a_failure)
_dsjob_imports.install()
_run_the_images_own()
