"""Each workload is a model, its data, its loss, and the steps that AdamW is given."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.workloads import held_back as held
from benchmarks.workloads import larger_jobs as larger
from benchmarks.workloads import models, readers
from benchmarks.workloads import other_models as other
from benchmarks.workloads import set_aside as aside


def pixel_loss(logits, pixels):
    return F.binary_cross_entropy_with_logits(logits, pixels, reduction="sum") / len(pixels)


def class_loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten())


@dataclass(frozen=True)
class Workload:
    model: Callable
    batch: int
    budget: int
    read: Callable = readers.clothes
    loss: Callable = class_loss  # of the net's output and the targets
    own_loss: Callable | None = None  # of the net, inputs and targets, where that will not do
    score: Callable | None = None  # the same, where the held-out measure is not the loss
    clip: float | None = None  # the script's own clipping, which every optimiser gets
    weight_decay: float = 0.01  # for the baselines that have decoupled decay

    def load(self, folder, device):
        """Returns the training pair and the held-out pair of (inputs, targets)."""
        return [(x.to(device), y.to(device)) for x, y in self.read(folder)]

    def objective(self, net, x, y):
        return self.loss(net(x), y) if self.own_loss is None else self.own_loss(net, x, y)

    def random_batch(self, device, scale=1):
        """For the main workloads, whose step cost is measured without data."""
        size = self.batch * scale
        if self.read is readers.pixels:
            return (torch.rand(size, 784, device=device),) * 2
        if self.read is readers.characters:
            return tuple(torch.randint(65, (2, size, readers.POSITIONS), device=device))
        images = torch.randn(size, 1, 28, 28, device=device)
        return images, torch.randint(10, (size,), device=device)


def tabular(standardised):
    model = partial(other.perceptron, [8, 128, 128, 1], nn.ReLU)
    read = partial(readers.table, standardised=standardised)
    return Workload(model, 256, 1000, read, F.mse_loss)


MAIN = {
    "autoencoder": Workload(models.autoencoder, 500, 1500, readers.pixels, pixel_loss),
    "resnet": Workload(models.resnet, 128, 550),
    "gpt": Workload(models.GPT, 32, 700, readers.characters),
}
TUNED_ON = MAIN | {
    "mlp": Workload(models.mlp, 256, 1500),
    "mobilenet": Workload(models.mobilenet, 128, 600),
    "long": Workload(
        partial(models.GPT, width=64, depth=2), 8, 5000, readers.characters, weight_decay=0.1
    ),
    "finetune": Workload(partial(other.PooledEncoder, 3), 32, 300, readers.banking_tokens),
    "vae": Workload(
        other.vae, 128, 1500, readers.pixels, own_loss=other.negative_elbo, weight_decay=0
    ),
    "lstm": Workload(other.WordLSTM, 20, 1000, readers.words, clip=0.25),
    "pinn": Workload(
        partial(other.perceptron, [2, 32, 32, 32, 1], nn.Tanh),
        1,
        2000,
        readers.poisson,
        own_loss=other.poisson_residual,
        score=other.relative_error,
        weight_decay=0,
    ),
    "tabular": tabular(standardised=True),
    "tabular-raw": tabular(standardised=False),
    "deep": Workload(other.deep_perceptron, 128, 1500),
    "siren": Workload(other.siren, 1024, 1000, readers.montage, F.mse_loss, weight_decay=0),
    "lora": Workload(partial(other.PooledEncoder, adapters=True), 32, 300, readers.banking_tokens),
    "intents": Workload(other.IntentGRU, 64, 600, readers.banking_words),
    "flow": Workload(other.flow, 128, 1000, readers.small_clothes, own_loss=other.flow_loss),
    "particles": Workload(other.MessagePassing, 64, 1500, readers.particles, F.mse_loss),
    "clicks": Workload(
        aside.recommender, 256, 1400, aside.clicks, F.binary_cross_entropy_with_logits
    ),
    "forecaster": Workload(aside.Forecaster, 128, 1500, aside.chaos, F.l1_loss),
    "cifar": Workload(
        larger.cifar_resnet, 128, 1200, larger.photographs, own_loss=larger.augmented_loss
    ),
    "gpt-batch": Workload(models.GPT, 200, 600, readers.characters),
    "gpt2": Workload(larger.PretrainedGPT, 16, 100, larger.subwords),
    "gpt2-lora": Workload(partial(larger.PretrainedGPT, adapters=True), 16, 100, larger.subwords),
    "picture": Workload(larger.FourierField, 4096, 600, larger.mosaic, F.mse_loss, weight_decay=0),
}
# No choice in AutoKFAC may rest on a run of these.
SET_ASIDE = {
    "vit": Workload(models.VisionTransformer, 128, 700),
    "gated": Workload(models.gated_convnet, 32, 600, readers.characters),
    "experts": Workload(other.expert_gpt, 16, 800, readers.characters),
    "denoiser": Workload(
        other.Denoiser, 64, 800, readers.small_clothes, own_loss=other.denoising_loss
    ),
    "points": Workload(aside.PointNet, 64, 1000, aside.point_clouds),
    "contrastive": Workload(
        aside.image_encoder, 64, 800, readers.small_clothes, own_loss=aside.contrastive_loss
    ),
    "vowels": Workload(
        aside.Translator, 32, 1000, aside.vowelless, own_loss=aside.translation_loss
    ),
    "mixer": Workload(aside.Mixer, 64, 1000),
}
# These are set aside too. They are newer, so no earlier recipe has met them either.
HELD_BACK = {
    "reader": Workload(held.LineReader, 64, 600, held.numbers, held.transcription_loss),
    "masked": Workload(held.masked_encoder, 32, 800, readers.characters, own_loss=held.masked_loss),
    "segmenter": Workload(held.segmenter, 32, 800, held.overlaps, F.cross_entropy),
    "upscaler": Workload(held.Upscaler, 32, 800, held.shrunken, F.l1_loss),
    "operator": Workload(held.FourierOperator, 64, 800, held.burgers, F.mse_loss),
}
SET_ASIDE |= HELD_BACK
WORKLOADS = TUNED_ON | SET_ASIDE
