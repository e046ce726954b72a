"""Lightning's Trainer with DDP, gradient accumulation and validation."""

import lightning
import torch
from common import OUTPUT, RATE, ROWS, STEPS, language_model, save_losses, token_rows
from torch.utils.data import DataLoader

losses = []


class Module(lightning.LightningModule):
    def __init__(self, rate=RATE):
        super().__init__()
        self.save_hyperparameters()
        self.model = language_model().train()

    def training_step(self, tokens, _):
        output = self.model(input_ids=tokens, labels=tokens)
        self.log("accuracy", (output.logits[:, :-1].argmax(-1) == tokens[:, 1:]).float().mean())
        losses.append(output.loss.item())
        return output.loss

    def validation_step(self, tokens, _):
        self.log("val_loss", self.model(input_ids=tokens, labels=tokens).loss, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.hparams.rate)


trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_epochs=1,
    accumulate_grad_batches=2,
    default_root_dir=OUTPUT,
    enable_progress_bar=False,
    num_sanity_val_steps=1,
)
trainer.fit(Module(), DataLoader(token_rows(4 * ROWS * STEPS), ROWS), DataLoader(token_rows(2)))
save_losses([(first + second) / 2 for first, second in zip(losses[::2], losses[1::2], strict=True)])
