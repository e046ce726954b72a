"""Runs at the start of each Python process of a rank: the agent puts this on PYTHONPATH.

It makes a failing rank exit promptly and be reported first. Otherwise a rank with mpi4py would
block in MPI_Finalize on peers that are waiting for it, and peers that fail on its closed
connections might be reported before it. This runs on whatever Python the rank has, so it imports
nothing from the runtime.
"""

import atexit
import contextlib
import gc
import importlib.machinery
import importlib.util
import io
import os
import sys
import time
from typing import Any, NoReturn

import _dsjob_imports
import _dsjob_stacks  # type: ignore[import-not-found]

_WRITERS = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_STORED_CODE = vars(SystemExit)["code"]
_exit_status = 0  # of a SystemExit that nothing caught


def _may_have_peers() -> bool:
    return "mpi4py.MPI" in sys.modules or "torch.distributed" in sys.modules


def _read_exit_code(error: SystemExit) -> Any:
    """Return `SystemExit.code`, and record the status if the process is exiting with it."""
    global _exit_status
    code = _STORED_CODE.__get__(error)
    if sys._getframe().f_back is None:  # with no Python caller, the interpreter is reading it
        _exit_status = code & 0xFF if isinstance(code, int) else int(code is not None)
    return code


def _exit(*code: Any) -> NoReturn:
    """Do what `sys.exit` does. Before Python 3.12, its own exception may never be instantiated."""
    raise SystemExit(*code)


def _watch_exits() -> None:
    # Python shows an uncaught SystemExit to no hook. Putting a subclass in its place would change
    # what `except SystemExit` catches, so the built-in class itself gets the property.
    attributes = gc.get_referents(vars(SystemExit))[0]
    attributes["code"] = property(_read_exit_code, _STORED_CODE.__set__)
    sys.exit = _exit


def _report_failure() -> None:
    """Report an uncaught failure to the agent. Registered first, this exit handler runs last."""
    # The interpreter sets last_traceback for an uncaught exception, and pytest for a caught one.
    traceback = getattr(sys, "last_traceback", None)
    status = 1 if traceback and traceback.tb_frame.f_back is None else _exit_status
    if not (status and _may_have_peers()):
        return
    for candidate in gc.get_objects():
        if issubclass(type(candidate), _WRITERS):
            with contextlib.suppress(OSError, ValueError):
                candidate.flush()
    is_inner = os.environ.get("DSJOB_AGENT_PID") != str(os.getppid())
    _notify_agent(status, is_inner)
    if not is_inner:
        time.sleep(1)  # keep the connections open; the launcher's kill normally comes sooner
    if "mpi4py.MPI" in sys.modules:
        os._exit(status)  # not MPI_Abort: MPICH's returns, and the rank ends with another code


def _notify_agent(status: int, is_inner: bool) -> None:
    import socket

    with (
        contextlib.suppress(OSError, KeyError),
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as out,
    ):
        fields = f'"code": {status}, "is_inner": {str(is_inner).lower()}'
        record = f"{os.environ['RANK']} Exiting {{{fields}}}"
        out.settimeout(1)
        out.sendto(record.encode(), os.environ["DSJOB_RECORDS_SOCKET"])


def _run_image_sitecustomize() -> None:
    here = os.path.dirname(__file__)
    others = [folder for folder in sys.path if folder != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


_watch_exits()
atexit.register(_report_failure)
_dsjob_imports.install()
_dsjob_stacks.enable()
_run_image_sitecustomize()
