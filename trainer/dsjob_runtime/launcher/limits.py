"""The retry policy and the timeouts, which a user may edit while the job runs."""

import contextlib
from pathlib import Path

from dsjob_runtime.host.container import log_event
from dsjob_runtime.wire import codec
from dsjob_runtime.wire.plan import LauncherPlan, Limits


class EditableLimits:
    """Follows the file that the kubelet writes from an annotation of the launcher's pod."""

    def __init__(self, plan: LauncherPlan) -> None:
        self._path = plan.limits_path
        self._limits = codec.loads(Limits, codec.dumps(plan))

    def current(self) -> Limits:
        if self._path:
            with contextlib.suppress(OSError, ValueError, TypeError):  # somebody else edited it
                edited = codec.loads(Limits, Path(self._path).read_bytes())
                if edited != self._limits:
                    self._limits = edited
                    log_event("Applied the edited runPolicy")
        return self._limits
