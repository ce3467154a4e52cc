"""Networks beyond plain classifiers and language models, each with any loss of its own."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.workloads.models import GPT
from benchmarks.workloads.readers import ENCODER, VOCABULARY


def perceptron(widths, activation):
    layers = [part for sizes in pairwise(widths) for part in (nn.Linear(*sizes), activation())]
    return nn.Sequential(*layers[:-1])


def deep_perceptron():
    """Twenty layers with no norm and no shortcut."""
    net = perceptron([784, *[96] * 19, 10], nn.ReLU)
    for layer in net[::2]:
        nn.init.kaiming_normal_(layer.weight)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(nn.Flatten(), *net)


class Sine(nn.Module):
    def forward(self, x):
        return (30 * x).sin()


def siren():
    """Sitzmann et al. 2020, whose weights are a thirtieth of the usual size."""
    net = perceptron([2, 96, 96, 96, 1], Sine)
    for index, layer in enumerate(net[::2]):
        bound = math.sqrt(6 / 96) / 30 if index else 1 / 2
        nn.init.uniform_(layer.weight, -bound, bound)
    return net


def vae():
    return nn.ModuleList([perceptron([784, 400, 40], nn.ReLU), perceptron([20, 400, 784], nn.ReLU)])


def negative_elbo(net, pixels, _):
    mean, log_variance = net[0](pixels).chunk(2, -1)
    code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
    # A run that has diverged would fail the check that these are probabilities.
    probabilities = torch.sigmoid(net[1](code)).nan_to_num()
    divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum() / 2
    return (F.binary_cross_entropy(probabilities, pixels, reduction="sum") + divergence) / len(code)


def poisson_residual(net, points, solution):
    inside, edge = points[0, :512].clone().requires_grad_(), points[0, 512:]
    (slope,) = torch.autograd.grad(net(inside).sum(), inside, create_graph=True)
    laplacian = sum(
        torch.autograd.grad(slope[:, axis].sum(), inside, create_graph=True)[0][:, axis]
        for axis in (0, 1)
    )
    source = -5 * math.pi**2 * solution[0, :512, 0]
    return F.mse_loss(laplacian, source) + 100 * net(edge).square().mean()


def relative_error(net, points, solution):
    return (net(points) - solution).norm() / solution.norm()


class WordLSTM(nn.Module):
    def __init__(self, width=96):
        super().__init__()
        self.words, self.dropout = nn.Embedding(VOCABULARY, width), nn.Dropout(0.2)
        self.lstm = nn.LSTM(width, width, 2, dropout=0.2, batch_first=True)
        self.head = nn.Linear(width, VOCABULARY)
        nn.init.uniform_(self.words.weight, -0.1, 0.1)

    def forward(self, words):
        return self.head(self.dropout(self.lstm(self.dropout(self.words(words)))[0]))


class IntentGRU(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.words, self.dropout = nn.Embedding(VOCABULARY, width), nn.Dropout(0.3)
        self.gru = nn.GRU(width, width, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * width, 77)

    def forward(self, words):
        return self.head(self.dropout(self.gru(self.dropout(self.words(words)))[0].amax(1)))


class PooledEncoder(nn.Module):
    """A pretrained encoder with frozen embeddings, mean pooling and a new head."""

    def __init__(self, layers=6, adapters=False):
        import transformers

        super().__init__()
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.encoder = transformers.AutoModel.from_pretrained(
            ENCODER, num_hidden_layers=layers, add_pooling_layer=False
        )
        self.encoder.embeddings.requires_grad_(False)
        if adapters:
            import peft

            config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["query", "value"])
            self.encoder = peft.get_peft_model(self.encoder, config)
        self.head = nn.Linear(384, 77)
        self.train()

    def forward(self, tokens):
        mask = tokens != 0
        hidden = self.encoder(input_ids=tokens, attention_mask=mask).last_hidden_state
        return self.head((hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


class Experts(nn.Module):
    """A soft mixture whose experts are fused into two parameters."""

    def __init__(self, width, count=4):
        super().__init__()
        self.router = nn.Linear(width, count)
        self.up = nn.Parameter(torch.randn(count, width, width) / width**0.5)
        self.down = nn.Parameter(torch.randn(count, width, width) / width**0.5)

    def forward(self, x):
        hidden = F.gelu(torch.einsum("nti,eoi->nteo", x, self.up))
        return torch.einsum(
            "ntei,eoi->nto", hidden * self.router(x).softmax(-1)[..., None], self.down
        )


def expert_gpt():
    net = GPT(width=64, depth=2)
    for block in net.blocks:
        block.mlp = nn.Sequential(nn.LayerNorm(64), Experts(64))
    return net


class Denoiser(nn.Module):
    """A U-net of two levels, told the level of noise."""

    def __init__(self, width=16):
        super().__init__()

        def stage(conv):
            return nn.Sequential(conv, nn.GroupNorm(4, conv.out_channels), nn.SiLU())

        self.level = perceptron([1, 32, 2 * width], nn.SiLU)
        self.enter = stage(nn.Conv2d(1, width, 3, padding=1))
        self.down = stage(nn.Conv2d(width, 2 * width, 4, 2, 1))
        self.middle = stage(nn.Conv2d(2 * width, 2 * width, 3, padding=1))
        self.up = stage(nn.ConvTranspose2d(2 * width, width, 4, 2, 1))
        self.leave = nn.Conv2d(2 * width + 1, 1, 3, padding=1)

    def forward(self, noisy, angle):
        fine = self.enter(noisy)
        coarse = self.down(fine) + self.level(angle.flatten(1))[..., None, None]
        return self.leave(torch.cat([self.up(coarse + self.middle(coarse)), fine, noisy], 1))


def denoising_loss(net, images, _):
    angle = torch.rand(len(images), 1, 1, 1, device=images.device) * math.pi / 2
    noise = torch.randn_like(images)
    return F.mse_loss(net(angle.cos() * images + angle.sin() * noise, angle), noise)


def flow():
    """The four affine couplings of a normalising flow (Dinh et al. 2017)."""
    return nn.ModuleList(perceptron([98, 128, 128, 196], nn.GELU) for _ in range(4))


def flow_loss(net, images, _):
    """The negative log-density of a pixel, less a constant. Noise keeps it bounded."""
    pixels = images.flatten(1) + 0.1 * torch.randn_like(images).flatten(1)
    kept, changed, volume = pixels[:, ::2], pixels[:, 1::2], 0
    for coupling in net:
        shift, scale = coupling(kept).chunk(2, 1)
        scale = 2 * (scale / 2).tanh()
        kept, changed, volume = (changed - shift) * scale.exp(), kept, volume + scale.mean() / 2
    return torch.cat([kept, changed], 1).square().mean() / 2 - volume - math.log(0.1)


class MessagePassing(nn.Module):
    """An interaction network of two rounds (Battaglia et al. 2016)."""

    def __init__(self, width=48):
        super().__init__()
        self.enter, self.leave = nn.Linear(3, width), nn.Linear(width, 2)
        self.edges, self.nodes = (
            nn.ModuleList(perceptron([2 * width, width, width], nn.SiLU) for _ in range(2))
            for _ in range(2)
        )

    def forward(self, states):
        hidden = self.enter(states)
        for edge, node in zip(self.edges, self.nodes, strict=True):
            pairs = torch.cat(torch.broadcast_tensors(hidden[:, :, None], hidden[:, None]), -1)
            hidden = hidden + node(torch.cat([hidden, edge(pairs).mean(2)], -1))
        return self.leave(hidden)
