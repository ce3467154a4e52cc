"""Workloads that are nearer to what users run: natural images, and a pretrained language model."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.workloads import readers
from benchmarks.workloads.models import Residual, normed_conv, pooled_classifier
from benchmarks.workloads.other_models import perceptron

LANGUAGE_MODEL = "distilbert/distilgpt2"
_SHIFT = 4  # The most pixels by which augmentation moves an image.


def photographs(folder):
    """Reads CIFAR-10 as (images, 3, 32, 32), with a mean near 0 and a variance near 1."""
    arrays = np.load(readers.find(folder, "cifar10_part.npz"))
    return [
        (
            (torch.tensor(arrays[f"{part}_x"]).permute(0, 3, 1, 2).contiguous() - 120.0) / 64,
            torch.tensor(arrays[f"{part}_y"]).long(),
        )
        for part in ("train", "test")
    ]


def cifar_resnet():
    """Builds the ResNet of 14 layers by He et al. 2016."""
    stages = [(16, 16, 1), (16, 16, 1), (16, 32, 2), (32, 32, 1), (32, 64, 2), (64, 64, 1)]
    blocks = [Residual(*stage) for stage in stages]
    return pooled_classifier([normed_conv(3, 16, 3), nn.ReLU(), *blocks], 64)


def augmented(images):
    """Shifts each image at random, and mirrors half of them."""
    count, side, device = len(images), images.shape[-1], images.device
    crops = F.pad(images, [_SHIFT] * 4).unfold(2, side, 1).unfold(3, side, 1)
    tops, lefts = torch.randint(2 * _SHIFT + 1, (2, count), device=device)
    chosen = crops[torch.arange(count, device=device), :, tops, lefts]
    return torch.where(torch.rand(count, 1, 1, 1, device=device) < 0.5, chosen.flip(-1), chosen)


def augmented_loss(net, images, labels):
    return F.cross_entropy(net(augmented(images) if net.training else images), labels)


def subwords(folder):
    """Reads Shakespeare as GPT-2's tokens. A quarter of the held-out passages are kept."""
    from transformers import AutoTokenizer

    text = readers.find(folder, "tinyshakespeare.txt").read_text("utf-8")
    tokens = AutoTokenizer.from_pretrained(LANGUAGE_MODEL)(text, verbose=False).input_ids
    train, held_out = readers.windows(torch.tensor(tokens), readers.POSITIONS)
    return train, [part[::4] for part in held_out]


class PretrainedGPT(nn.Module):
    """distilgpt2, to be trained in full or through adapters of rank 16 on every linear layer."""

    def __init__(self, adapters=False):
        import transformers

        super().__init__()
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL)
        for parameter in self.parameters():  # They are mapped from the file until written to.
            parameter.data = parameter.data.clone()
        if adapters:
            import peft

            config = peft.LoraConfig(r=16, target_modules="all-linear", fan_in_fan_out=True)
            self.model = peft.get_peft_model(self.model, config)
        self.train()

    def forward(self, tokens):
        return self.model(input_ids=tokens, use_cache=False).logits


def mosaic(folder):
    """Returns the colour at each point of a picture of 4 photographs. No point is held out."""
    tiles = photographs(folder)[1][0][:4].view(2, 2, 3, 32, 32)
    colours = tiles.permute(0, 3, 1, 4, 2).reshape(-1, 3)
    return [(torch.cartesian_prod(*[torch.linspace(-1, 1, 64)] * 2), colours)] * 2


class FourierField(nn.Module):
    """A perceptron on fixed random waves of a point's coordinates (Tancik et al. 2020)."""

    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", 15 * torch.randn(2, 64))
        self.layers = perceptron([128, 128, 128, 128, 3], nn.ReLU)

    def forward(self, points):
        phases = points @ self.frequencies
        return self.layers(torch.cat([phases.sin(), phases.cos()], -1))
