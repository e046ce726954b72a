"""The exit codes of the launcher and the agents, which the operator reads from their pods."""

SUCCEEDED = 0
UNUSABLE_IMAGE = 78
JOB_FAILED = 80  # The process itself did its work: the job is what failed.
INTERRUPTED = 143  # 128 + SIGTERM
