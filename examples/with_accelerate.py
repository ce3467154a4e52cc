"""AutoKFAC under Accelerate, on one process or several. Needs accelerate."""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ekfac.optim import AutoKFAC

torch.manual_seed(0)
x = torch.randn(4096, 8)
loader = DataLoader(TensorDataset(x, (x[:, 0] * x[:, 1] > 0).long()), 32, shuffle=True)
net = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))

accelerator = Accelerator(gradient_accumulation_steps=2)
net, optimizer, loader = accelerator.prepare(net, AutoKFAC(net.parameters()), loader)
losses = []
for _ in range(3):
    for inputs, labels in loader:
        with accelerator.accumulate(net):
            loss = F.cross_entropy(net(inputs), labels)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
accelerator.print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
