"""How the ranks agree on their collectives.

Each says what it needs next, and all then serve every need. So a rank may take another path through
the model than its peers, or have evicted other chunks, and still none hangs or gets a wrong chunk.
"""

import time
from collections.abc import Callable

import torch

from deepspeed_trainer.engines.devices import PATIENCE

_NOTHING = -1

Service = Callable[[int], None]  # a collective, for a chunk


class Exchange:
    def __init__(self, device: torch.device) -> None:
        self.waited = 0.0  # seconds, for the other ranks
        self._ranks = torch.distributed.get_world_size()
        self._services: list[Service] = []
        self._group = None
        if device.type == "cuda" and self._ranks > 1:  # an answer by NCCL would wait for the GPU
            self._group = torch.distributed.new_group(backend="gloo", timeout=PATIENCE)

    def offer(self, service: Service) -> None:
        self._services.append(service)

    def ask(self, service: Service, chunk: int) -> None:
        self._round(self._services.index(service), chunk)

    def finish(self) -> None:
        """After a pass: serve the others until they are done too."""
        while self._ranks > 1 and self._round(_NOTHING, _NOTHING):
            pass

    def _round(self, service: int, chunk: int) -> bool:
        began, asked = time.perf_counter(), torch.empty(2 * self._ranks, dtype=torch.int64)
        torch.distributed.all_gather_single(asked, torch.tensor([service, chunk]), self._group)
        self.waited += time.perf_counter() - began
        needs = sorted({(s, c) for s, c in asked.view(-1, 2).tolist() if s != _NOTHING})
        for number, wanted in needs:
            self._services[number](wanted)
        return bool(needs)
