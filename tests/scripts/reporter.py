"""A script without DeepSpeed that reports its own metrics until a file named `finish` exists.

With an argument, it takes no more than that many steps, and then waits.
"""

import multiprocessing
import os
import sys
import time
from pathlib import Path

from dsjob_runtime import job

output = Path(os.environ["DSJOB_OUTPUT_DIR"])
last_step = int(sys.argv[1]) if sys.argv[1:] else 100_000
step = 0
job.set_total_steps(100_000)
while not ((output / "finish").exists() or job.should_stop()):
    time.sleep(0.05)
    if step < last_step:
        step += 1
        job.report(step=step, loss=1 / step, samples=10, flops=1e9, reward=0.5)

# A forked helper must not inherit the handler with which should_stop() survives SIGTERM.
started = multiprocessing.Event()
helper = multiprocessing.Process(target=lambda: (started.set(), time.sleep(1000)))
helper.start()
started.wait()
helper.terminate()
helper.join()
print("stopped at", step)
