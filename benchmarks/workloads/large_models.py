"""GPT-2 and ResNet-50, at full size by default, each with a loss on random data."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.workloads.models import normed_conv


class Blocks(nn.ModuleList):
    """Blocks in a loop, each of which may be checkpointed."""

    checkpointed = False

    def forward(self, x):
        for block in self:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
        return x


class GPT2Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.heads = max(width // 64, 1)
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        parts = self.attend(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*parts, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT2(nn.Module):
    def __init__(self, width=768, depth=12, vocabulary=50257, positions=1024):
        super().__init__()
        self.tokens, self.positions = (nn.Embedding(n, width) for n in (vocabulary, positions))
        self.blocks = Blocks(GPT2Block(width) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)
        self.tokens.weight = self.head.weight

    def forward(self, tokens):
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        return self.head(self.norm(self.blocks(self.tokens(tokens) + self.positions(positions))))

    def random_loss(self, call, examples=8):
        sizes = 2, examples, len(self.positions.weight)
        tokens, targets = torch.randint(
            len(self.head.weight), sizes, device=self.head.weight.device
        )
        return F.cross_entropy(call(tokens).flatten(0, 1), targets.flatten())


class Bottleneck(nn.Module):
    def __init__(self, fan_in, width, stride):
        super().__init__()
        self.body = nn.Sequential(
            *(normed_conv(fan_in, width, 1), nn.ReLU(inplace=True)),
            *(normed_conv(width, width, 3, stride), nn.ReLU(inplace=True)),
            normed_conv(width, 4 * width, 1),
        )
        same = fan_in == 4 * width
        self.shortcut = nn.Identity() if same else normed_conv(fan_in, 4 * width, 1, stride)

    def forward(self, x):
        return F.relu(self.body(x) + self.shortcut(x))


class ResNet50(nn.Module):
    def __init__(self, width=64, pixels=224, depths=(3, 4, 6, 3)):
        super().__init__()
        self.pixels = pixels
        self.stem = nn.Sequential(normed_conv(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.blocks, fan_in = Blocks(), width
        for stage, count in enumerate(depths):
            for index in range(count):
                stride = 2 if stage and not index else 1
                self.blocks.append(Bottleneck(fan_in, width << stage, stride))
                fan_in = 4 * width << stage
        self.head = nn.Linear(fan_in, 1000)

    def forward(self, images):
        return self.head(self.blocks(self.stem(images)).mean((2, 3)))

    def random_loss(self, call, examples=32):
        device = self.head.weight.device
        images = torch.randn(examples, 3, self.pixels, self.pixels, device=device)
        return F.cross_entropy(call(images), torch.randint(1000, (examples,), device=device))
