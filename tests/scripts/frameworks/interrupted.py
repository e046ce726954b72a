"""Runs a Trainer script, and holds rank 1 in a given step of each attempt until it is signalled.

PAUSE_AT lists those steps by attempt. The script itself stays free of anything for the test.
"""

import json
import os
import runpy
import signal
import sys
import time

import transformers

pause_at = json.loads(os.environ["PAUSE_AT"]).get(os.environ["DSJOB_ATTEMPT"])


def pause(self, args, state, control, **_):
    if state.global_step + 1 == pause_at and args.process_index == 1:
        received, handler = [], signal.getsignal(signal.SIGTERM)
        signal.signal(signal.SIGTERM, lambda *arguments: received.append(handler(*arguments)))
        print(f"paused in step {pause_at} as process {os.getpid()}.")
        while not received:
            time.sleep(0.01)


transformers.trainer_callback.DefaultFlowCallback.on_step_begin = pause
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
