"""What a likelihood makes of the net's output: its loss, and gradients for its Fisher matrix."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ekfac._torch import unwrap_vmap
from ekfac.linalg.precision import read_together, working_dtype

_EXPECTED = {
    "categorical": "logits of shape (N, ..., classes), with two or more classes",
    "bernoulli": "logits of shape (N, ...)",
    "gaussian": "means of shape (N, ...)",
}


@dataclass(frozen=True)
class Prediction:
    """The net's output, as the parameters of a distribution for each target.

    Attributes:
        values: With any classes last.
        live: Which positions have a target, if not all do. It spans the first axes of `values`.
        labels: The batch's, as they line up with `values`.
    """

    likelihood: str
    values: Tensor
    live: Tensor | None = None
    labels: Any = None

    def with_labels(self, labels: Any, ignore_index: int) -> "Prediction":
        """A label of `ignore_index` or NaN is missing, and its position has no target."""
        if not isinstance(labels, Tensor):
            return replace(self, labels=labels)
        is_soft = labels.is_floating_point()  # for classes, their probabilities
        sizes = self.values.shape if is_soft else self.targets
        if [n for n in labels.shape if n != 1] != [n for n in sizes if n != 1]:
            return replace(self, labels=labels)
        labels = labels.to(self.values.device).view(sizes)
        if not is_soft and self.likelihood == "gaussian":
            return replace(self, labels=labels)
        missing = labels.isnan() if is_soft else labels.long() == ignore_index
        if is_soft and self.likelihood == "bernoulli":
            missing |= labels == ignore_index
        if missing.is_cpu and not missing.any():  # looking costs a CPU nothing
            return replace(self, labels=labels)
        labels = labels.masked_fill(missing, 0)
        live = ~(missing.any(-1) if missing.shape != self.targets else missing)
        return Prediction(self.likelihood, self.values, self.live_among(live), labels)

    def with_valid_labels(self) -> "Prediction":
        """Refuses a label that is out of range, unless it is masked. It waits for the device."""
        labels, is_categorical = self.labels, self.likelihood == "categorical"
        if self.likelihood == "gaussian" or not self.is_labelled or labels.shape != self.targets:
            return self
        labels = self.masked(labels if labels.is_floating_point() else labels.long())
        most = self.values.shape[-1] - 1 if is_categorical else 1
        low, high = read_together(labels.aminmax()) if labels.numel() else (0, 0)
        if low < 0 or high > most:
            label = low if low < 0 else high
            raise ValueError(
                f"a batch has the label {label:g}, but those of likelihood={self.likelihood!r} "
                f"run from 0 to {most} for this net. If it marks a missing target, pass "
                f"ignore_index={label:g}"
            )
        return replace(self, labels=labels)

    def live_among(self, chosen: Tensor) -> Tensor:
        """Of the positions that a mask chooses, those that have a target."""
        return chosen if self.live is None else chosen & along(self.live, chosen)

    @property
    def targets(self) -> torch.Size:
        """The shape that they have."""
        return self.values.shape[: -1 if self.likelihood == "categorical" else None]

    def means(self) -> Tensor:
        values = self.values.detach().to(working_dtype(self.values.dtype))
        if self.likelihood == "gaussian":
            return values
        return values.softmax(-1) if self.likelihood == "categorical" else values.sigmoid()

    def masked(self, tensor: Tensor) -> Tensor:
        return tensor if self.live is None else tensor.where(along(self.live, tensor), 0)

    def sampled(self, generator: torch.Generator, samples: int = 1) -> Iterator[Tensor]:
        """Gradients of the negative log-likelihood of drawn targets, over the root of `samples`."""
        means = self.means()
        bounds = means.cumsum(-1) if self.likelihood == "categorical" else means
        for uniform in self._uniform(generator, samples, means).unbind(-1):
            if self.likelihood == "categorical":
                drawn = torch.searchsorted(
                    bounds, uniform[..., None] * bounds[..., -1:], right=True
                )
                drawn.clamp_(max=means.shape[-1] - 1)
                slope = means.scatter_add(-1, drawn, -torch.ones_like(uniform)[..., None])
            elif self.likelihood == "bernoulli":
                slope = means - (uniform < means).to(means.dtype)
            else:  # the normal distribution's quantile, since MPS has no ndtri
                slope = (2 * uniform.clamp(min=torch.finfo(means.dtype).eps) - 1).erfinv_() * 2**0.5
            yield self.masked(slope if samples == 1 else slope.div_(samples**0.5))

    def signed(self, generator: torch.Generator) -> Tensor:
        """The sum of `exact`'s gradients, each with a random sign.

        Its square has the Hessian for its mean, as a drawn target's has. But a confident net
        seldom draws any class but one, and here every class counts every time.
        """
        means = self.means()
        if self.likelihood != "categorical":
            signs = self._signs(generator, 1, means)[..., 0]
            is_gaussian = self.likelihood == "gaussian"
            return self.masked(signs if is_gaussian else signs * (means * (1 - means)).sqrt())
        # Signs need only be independent in pairs, so a vocabulary's are the products of a few.
        side = math.ceil(means.shape[-1] ** 0.5)
        rows, columns = self._signs(generator, 2 * side, means).split(side, -1)
        signs = (rows[..., None] * columns[..., None, :]).flatten(-2)[..., : means.shape[-1]]
        slope = means.sqrt().mul_(signs)
        return self.masked(slope.addcmul_(means, slope.sum(-1, keepdim=True), value=-1))

    def _signs(self, generator: torch.Generator, count: int, like: Tensor) -> Tensor:
        return (self._uniform(generator, count, like) < 0.5).to(like.dtype).mul_(2).sub_(1)

    def exact(self) -> Iterator[Tensor]:
        """One gradient for each of an example's outputs. Their squares sum to the Hessian."""
        means = self.means()
        for index in product(*map(range, means.shape[1:])):
            slope = torch.zeros_like(means)
            place: tuple[slice | int, ...] = (slice(None), *index)
            if self.likelihood == "categorical":
                root = means[place].sqrt()
                slope[place[:-1]] = -root[:, None] * means[place[:-1]]
                slope[place] += root
            elif self.likelihood == "bernoulli":
                slope[place] = (means[place] * (1 - means[place])).sqrt()
            else:
                slope[place] = 1
            yield self.masked(slope)

    def losses(self) -> Tensor:
        """The negative log-likelihood of each label, without a Gaussian's constant."""
        values, labels = self.values.to(working_dtype(self.values.dtype)), self._fitted_labels()
        if self.likelihood == "gaussian":
            found = (values - labels).square() / 2
        elif self.likelihood == "bernoulli":
            found = F.binary_cross_entropy_with_logits(values, labels.to(values), reduction="none")
        else:
            flat = labels.flatten(0, -2) if labels.is_floating_point() else labels.flatten().long()
            found = F.cross_entropy(values.flatten(0, -2), flat, reduction="none").view(
                self.targets
            )
        return self.masked(found)

    @property
    def is_labelled(self) -> bool:
        if not isinstance(labels := self.labels, Tensor):
            return False
        return labels.shape == (self.values.shape if labels.is_floating_point() else self.targets)

    def _fitted_labels(self) -> Tensor:
        if self.is_labelled:
            return self.labels
        raise ValueError(
            f"likelihood={self.likelihood!r} needs targets of shape {tuple(self.targets)} for the "
            f"net's output of shape {tuple(self.values.shape)}, but the batch has "
            f"{describe(self.labels)}. Reshape the targets, or pass a loss_fn"
        )

    def _uniform(self, generator: torch.Generator, samples: int, like: Tensor) -> Tensor:
        """(*targets, sample). Only live targets use up numbers, so batching changes no draw."""
        total, places = math.prod(self.targets), None
        if self.live is not None:
            places = along(self.live, like)[(...,) + (0,) * (like.ndim - len(self.targets))]
            places = places.expand(self.targets).flatten().cumsum(0)
            if generator.device.type == "cpu":  # Training draws on the device, and must not wait.
                total = int(places[-1])
        sizes = total, samples
        drawn = torch.rand(sizes, generator=generator, dtype=like.dtype, device=generator.device)
        drawn = drawn.to(like.device)
        drawn = drawn if places is None else F.pad(drawn, (0, 0, 1, 0))[places]
        return drawn.view(*self.targets, samples)


def along(mask: Tensor, tensor: Tensor) -> Tensor:
    """A mask of the tensor's first axes, ready to be broadcast over the rest."""
    return mask[(...,) + (None,) * (tensor.ndim - mask.ndim)]


def values_of(likelihood: str, output: Any, is_lone: bool = False) -> Tensor:
    """With `is_lone` they are of one example, whose axis `squeeze()` may have taken."""
    values = output.get("logits") if isinstance(output, Mapping) and "logits" in output else output
    values = getattr(values, "logits", values)
    if isinstance(values, Tensor) and (found := unwrap_vmap(values)) is not None and found[1]:
        values = found[0].movedim(found[1], list(range(len(found[1]))))
    if is_lone and isinstance(values, Tensor) and 1 not in values.shape:
        values = values[None]
    if not (isinstance(values, Tensor) and values.is_floating_point() and values.ndim):
        raise unsuitable(likelihood, values)
    return values


def unsuitable(likelihood: str, value: Any) -> ValueError:
    return ValueError(
        f"likelihood={likelihood!r} expects {_EXPECTED[likelihood]}, as a tensor or as `logits`, "
        f"but the net returned {describe(value)}. For any other output, wrap the net in a module "
        "that returns those alone, or pass a callable as likelihood"
    )


def checked_loss(loss: Any, source: str, per_example: bool = False) -> Tensor:
    fits = isinstance(loss, Tensor) and (loss.numel() == 1 or (per_example and loss.ndim == 1))
    if not (fits and loss.requires_grad):
        raise ValueError(
            f"{source} must return a loss of shape (){' or (N,)' * per_example} that depends on "
            f"trainable parameters, but it returned {describe(loss)}"
        )
    return loss


def describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"
