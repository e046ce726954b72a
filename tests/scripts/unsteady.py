"""The chaos benchmark's workload. Files in the folder of the option `flips` disturb it.

Beside those of flipped.py: a file named after the rank's node holds an error to raise, and while
`slow` exists a step takes longer, so that few steps pass between two faults.
"""

import contextlib
import os
import time

import flipped


class Gpt(flipped.Gpt):
    def __init__(self, options, context):
        super().__init__(options, context)
        self._faults = context.storage / options["flips"]

    def summed_loss(self, model, tensors):
        with contextlib.suppress(FileNotFoundError):
            if error := (self._faults / os.environ["DSJOB_NODE_NAME"]).read_text():
                raise RuntimeError(error)
        if (self._faults / "slow").exists():
            time.sleep(0.1)
        return super().summed_loss(model, tensors)
