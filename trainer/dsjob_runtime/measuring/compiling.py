"""A new shape can make torch.compile work for minutes at any step, and that is no hang."""

import contextlib

from dsjob_runtime.rank.heartbeat import COMPILING, Heartbeat


def tell_of_compiling(heart: Heartbeat) -> None:
    from torch._dynamo import callback

    phases = contextlib.ExitStack()
    callback.on_compile_start(lambda *_: phases.enter_context(heart.during(COMPILING)))
    callback.on_compile_end(lambda *_: phases.close())
