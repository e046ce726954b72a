"""Custom workloads that miscalculate on request. It needs spirals.py beside it.

Use `flipped:Spirals` or `flipped:Gpt` (with the `gpt` section as its options), and add the option
`flips`, a folder in the storage. To flip a value, create an empty file there, also while the job
runs, with a name such as `rank=1,step=7,where=gradient`. The rank removes the file when it flips.

  rank    the rank that miscalculates
  step    by default the next
  where   `forward` (the default), `gradient`, `weight`, `validation`, or `kill` for a SIGKILL
  factor  what the value is multiplied by, nan by default
  keep    keeps the file, so that the step is bad each time, as with bad data
  pass    flips only when the rank takes the step for this time, counting from 1
"""

import collections
import os
import signal
import weakref

import spirals
import torch

from deepspeed_trainer.config.gpt import Gpt as GptSettings
from deepspeed_trainer.workloads.gpt.workload import GptWorkload
from dsjob_runtime.rank import heartbeat


class Flipper:
    """Flips a value in the first linear layer that a rank runs in a step."""

    def __init__(self, folder):
        self._folder = folder
        self._seen = None
        self._weight = lambda: None
        self._passes = collections.Counter()

    def watch(self, model):
        for module in model.modules():
            # Tensor parallelism replaces the linear layers.
            if isinstance(module, torch.nn.Linear) or type(module).__name__ == "LlamaMLP":
                module.register_forward_hook(self._after_layer)
        return model

    def _after_layer(self, layer, _, output):
        heart = heartbeat.heart
        if heart._phase not in (heartbeat.TRAINING, heartbeat.VALIDATING):
            return output
        if self._seen == heart._entered_at:
            return output
        self._seen = heart._entered_at
        self._passes[heart._step] += layer.training
        weight, earlier = next(layer.parameters()), self._weight()
        assert earlier is None or earlier is weight, "a GPU would have no memory for both models"
        self._weight = weakref.ref(weight)
        for file in sorted(self._folder.glob("rank=*")):
            flip = dict(part.partition("=")[::2] for part in file.name.split(","))
            where = flip.get("where", "forward")
            now = {"rank": int(os.environ["RANK"]), "step": heart._step}
            now |= {"pass": self._passes[heart._step]}
            is_now = all(int(flip.get(name, value)) == value for name, value in now.items())
            if is_now and layer.training != (where == "validation"):
                if "keep" not in flip:
                    file.unlink()
                return _flip(layer, output, where, float(flip.get("factor", "nan")))
        return output


def _flip(layer, output, where, factor):
    def once(gradient):
        handle.remove()
        return gradient * factor

    if where == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif where == "gradient":
        handle = layer.weight.register_hook(once)
    elif where == "weight":  # after its use in the first micro-batch
        layer.weight.data[0, 0] *= factor
    else:
        return output * factor
    return output


class Spirals(spirals.Spirals):
    def __init__(self, options, context):
        super().__init__(options, context)
        self._flipper = Flipper(context.storage / options["flips"])

    def build_model(self):
        return self._flipper.watch(super().build_model())


class Gpt(GptWorkload):
    def __init__(self, options, context):
        settings = {name: value for name, value in options.items() if name != "flips"}
        super().__init__(GptSettings.model_validate(settings), context)
        self._flipper = Flipper(context.storage / options["flips"])

    def build_model(self):
        return self._flipper.watch(super().build_model())
