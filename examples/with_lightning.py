"""EKFAC in a Lightning Trainer, with accumulation and clipping. Needs the [lightning] extra."""

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ekfac import EKFAC
from ekfac.integrations.lightning import PreconditionerCallback


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))

    def training_step(self, batch):
        return F.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


torch.manual_seed(0)
x = torch.randn(2048, 8)
y = x[:, :1].sin() + x[:, 1:2] * x[:, 2:3]
model = Regression()
before = F.mse_loss(model.net(x), y)
trainer = lightning.Trainer(
    max_epochs=8,
    accumulate_grad_batches=2,
    gradient_clip_val=10.0,
    callbacks=[PreconditionerCallback(EKFAC, 0.01, update_freq=10)],
    logger=False,
    enable_checkpointing=False,
)
trainer.fit(model, DataLoader(TensorDataset(x, y), 32, shuffle=True))
print(f"loss {before:.3f} -> {F.mse_loss(model.net(x), y):.3f}")
