"""An ordinary Lightning script: 4 steps of 2 batches each, and 2 evaluations of 2 batches each."""

import json

import lightning
import torch
from torch.utils.data import DataLoader

losses = []


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))

    def training_step(self, x):
        loss = (self.net(x) - x.sum(1, keepdim=True)).square().mean()
        losses.append(loss.item())
        return loss

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


lightning.seed_everything(0)
data = torch.randn(8, 4)
trainer = lightning.Trainer(
    accelerator="cpu",
    max_epochs=2,
    accumulate_grad_batches=2,
    num_sanity_val_steps=0,
    enable_progress_bar=False,
    logger=False,
)
trainer.fit(Regression(), DataLoader(data, 2, shuffle=True), DataLoader(data[:4], 2))
print(json.dumps(losses))
