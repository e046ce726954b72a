"""What goes wrong for a reason that can be told in words, with no traceback."""

# With dsjob installed, pip takes the extra's list from that copy, wherever it came from.
NEEDS_TRAINER = "needs the extra `trainer`: pip install 'dsjob[trainer]'"


class DsjobError(Exception):
    exit_code = 1


class BadInput(DsjobError):
    """A file or an argument was refused, and nothing was done."""

    exit_code = 2
