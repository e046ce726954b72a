"""The exit codes of the launcher and the agents, which the operator reads from their pods."""

SUCCEEDED = 0
UNUSABLE_IMAGE = 78
JOB_FAILED = 80  # the job failed; the launcher or agent itself worked
INTERRUPTED = 143  # 128 + SIGTERM
