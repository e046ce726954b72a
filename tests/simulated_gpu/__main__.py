"""Runs a rank's script on the simulated device: python -m tests.simulated_gpu SCRIPT ARGUMENT..."""

import runpy
import sys

# These come first, because they cache PyTorch's real functions, and a warm spare can import them.
import torch._dynamo
import transformers.models.llama.modeling_llama  # noqa: F401

from deepspeed_trainer.workloads.common import nf4
from tests.simulated_gpu import attention, collectives, operators, runtime, steps, tensors

nf4.import_bitsandbytes()  # with its CPU kernels
torch._dynamo.trace_rules.get_torch_obj_rule_map()
for part in (runtime, tensors, collectives, attention, steps, operators):
    part.install()
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
