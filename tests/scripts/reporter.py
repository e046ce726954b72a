"""A script with no DeepSpeed, which tells its own figures until a file says to finish."""

import multiprocessing
import os
import time
from pathlib import Path

from dsjob_runtime import job

output, step = Path(os.environ["DSJOB_OUTPUT_DIR"]), 0
job.set_total_steps(100_000)
while not ((output / "finish").exists() or job.should_stop()):
    time.sleep(0.05)
    step += 1
    job.report(step=step, loss=1 / step, samples=10, flops=1e9, reward=0.5)
(helper := multiprocessing.Process(target=time.sleep, args=[1000])).start()
time.sleep(0.5)
helper.terminate()
helper.join()
print("stopped at", step)
