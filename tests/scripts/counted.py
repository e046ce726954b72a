"""Runs a script under PyTorch's FLOP counter, and prints the total."""

import os
import runpy
import sys

from torch.utils.flop_counter import FlopCounterMode

del sys.argv[0]
sys.path[0] = os.path.dirname(sys.argv[0])
with FlopCounterMode(display=False) as counter:
    runpy.run_path(sys.argv[0], run_name="__main__")
print(f"counted {counter.get_total_flops()} FLOPs")
