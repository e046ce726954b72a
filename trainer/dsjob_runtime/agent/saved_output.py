"""Find out whether a job saved anything in its run directory."""

import os

from dsjob_runtime.wire import segments
from dsjob_runtime.wire.report import RUN_LOG_FILE
from dsjob_runtime.wire.step_log import STEP_LOG_FILE
from dsjob_runtime.wire.urls import is_url

_OWN_PREFIXES = (RUN_LOG_FILE, STEP_LOG_FILE, ".dsjob-")  # the last are markers


def has_saved_output(folder: str) -> bool:
    """Return whether the folder holds a file, at any depth, that is not dsjob's own."""
    if is_url(folder):  # only the trainer writes straight to one, and it always saves
        return True
    unreadable: list[OSError] = []
    for parent, folders, files in os.walk(folder, onerror=unreadable.append):
        folders[:] = [name for name in folders if name != segments.FOLDER]
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        if links or any(not name.startswith(_OWN_PREFIXES) for name in files):
            return True
    return any(not isinstance(error, FileNotFoundError) for error in unreadable)
