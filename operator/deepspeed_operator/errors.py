"""Errors that are reported as a message, without a traceback."""

# Once dsjob is installed, pip resolves the extra from that copy, wherever it came from.
NEEDS_TRAINER = "needs the extra `trainer`: pip install 'dsjob[trainer]'"


class DsjobError(Exception):
    """The base class of dsjob's errors. The CLI exits with `exit_code`."""

    exit_code = 1


class BadInput(DsjobError):
    """A file or an argument is invalid. Nothing was changed."""

    exit_code = 2
