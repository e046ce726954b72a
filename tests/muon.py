"""Muon as a user of plain PyTorch would set it up."""

import torch


class PlainMuon:
    """PyTorch's Muon for the given matrices, and its AdamW for the other weights of the groups."""

    def __init__(self, groups, lr, is_hidden):
        def selected(wanted):
            parts = (
                g | {"params": [p for p in g["params"] if is_hidden(p) == wanted]} for g in groups
            )
            return [group for group in parts if group["params"]]

        self.muon = torch.optim.Muon(selected(True), lr, adjust_lr_fn="match_rms_adamw")
        self.adamw = torch.optim.AdamW(selected(False), lr)

    def zero_grad(self):
        self.muon.zero_grad()
        self.adamw.zero_grad()

    def step(self):
        self.muon.step()
        self.adamw.step()
