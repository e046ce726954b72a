"""Report torch.compile's work, which can take minutes at any step and is not a hang."""

import contextlib

from dsjob_runtime.rank.heartbeat import COMPILING, Heartbeat


def report_compilation(heart: Heartbeat) -> None:
    """Switch the heartbeat to the compiling phase during each compilation."""
    from torch._dynamo import callback

    phases = contextlib.ExitStack()
    callback.on_compile_start(lambda *_: phases.enter_context(heart.during(COMPILING)))
    callback.on_compile_end(lambda *_: phases.close())
