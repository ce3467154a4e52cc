"""The three named likelihoods: their losses, and the output gradients for their Fisher matrix.

The Fisher matrix is the mean of Jᵀ H J, where J is the Jacobian of the net's output and H is the
Hessian of the negative log-likelihood in that output. With p the softmax or the sigmoid:

| Likelihood | H |
|---|---|
| categorical | diag(p) − p pᵀ |
| bernoulli | p (1 − p) |
| gaussian | I |

Backward passes from output gradients v estimate that matrix if the sum of v vᵀ has the mean H.
`Prediction` makes such gradients in three ways: `sampled`, `signed` and `exact`.
"""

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
        values: The logits or means, with any classes on the last axis.
        live: The mask of positions that have a target, or None if all do. It covers the leading
            axes of `values`.
        labels: The batch's labels, lined up with `values`.
    """

    likelihood: str
    values: Tensor
    live: Tensor | None = None
    labels: Any = None

    def with_labels(self, labels: Any, ignore_index: int) -> "Prediction":
        """Returns a copy with labels. A label of `ignore_index` or NaN masks its position."""
        if not isinstance(labels, Tensor):
            return replace(self, labels=labels)
        is_soft = labels.is_floating_point()  # For classes, these are probabilities.
        sizes = self.values.shape if is_soft else self.targets
        if [n for n in labels.shape if n != 1] != [n for n in sizes if n != 1]:
            return replace(self, labels=labels)
        labels = labels.to(self.values.device).view(sizes)
        if not is_soft and self.likelihood == "gaussian":
            return replace(self, labels=labels)
        missing = labels.isnan() if is_soft else labels.long() == ignore_index
        if is_soft and self.likelihood == "bernoulli":
            missing |= labels == ignore_index
        if missing.is_cpu and not missing.any():  # On a CPU this needs no host sync.
            return replace(self, labels=labels)
        labels = labels.masked_fill(missing, 0)
        live = ~(missing.any(-1) if missing.shape != self.targets else missing)
        return Prediction(self.likelihood, self.values, self.live_among(live), labels)

    def with_valid_labels(self) -> "Prediction":
        """Raises for a label that is out of range and not masked. It makes a host sync."""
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
        """Returns the positions in the mask `chosen` that have a target."""
        return chosen if self.live is None else chosen & along(self.live, chosen)

    @property
    def targets(self) -> torch.Size:
        """The shape of the targets, which is that of `values` without any class axis."""
        return self.values.shape[: -1 if self.likelihood == "categorical" else None]

    def means(self) -> Tensor:
        """Returns the probabilities or the means, detached and in float32 or wider."""
        values = self.values.detach().to(working_dtype(self.values.dtype))
        if self.likelihood == "gaussian":
            return values
        return values.softmax(-1) if self.likelihood == "categorical" else values.sigmoid()

    def masked(self, tensor: Tensor) -> Tensor:
        """Returns the tensor with zeros at the positions that have no target."""
        return tensor if self.live is None else tensor.where(along(self.live, tensor), 0)

    def sampled(self, generator: torch.Generator, samples: int = 1) -> Iterator[Tensor]:
        """Yields the loss's gradient for each of `samples` drawn targets, divided by √samples."""
        means = self.means()
        bounds = means.cumsum(-1) if self.likelihood == "categorical" else means
        for uniform in self._uniform(generator, samples, means).unbind(-1):
            if self.likelihood == "categorical":
                drawn = torch.searchsorted(
                    bounds, uniform[..., None] * bounds[..., -1:], right=True
                )
                drawn.clamp_(max=means.shape[-1] - 1)
                grad = means.scatter_add(-1, drawn, -torch.ones_like(uniform)[..., None])
            elif self.likelihood == "bernoulli":
                grad = means - (uniform < means).to(means.dtype)
            else:  # This is the normal quantile function. MPS has no `ndtri`.
                grad = (2 * uniform.clamp(min=torch.finfo(means.dtype).eps) - 1).erfinv_() * 2**0.5
            yield self.masked(grad if samples == 1 else grad.div_(samples**0.5))

    def signed(self, generator: torch.Generator) -> Tensor:
        """Returns the sum of the gradients of `exact`, each with a random sign.

        Like a sampled target's gradient, its outer product has the mean H. But its variance is far
        lower: a confident net seldom samples any class but one, while here every class counts in
        every draw.
        """
        means = self.means()
        if self.likelihood != "categorical":
            signs = self._signs(generator, 1, means)[..., 0]
            is_gaussian = self.likelihood == "gaussian"
            return self.masked(signs if is_gaussian else signs * (means * (1 - means)).sqrt())
        # The signs need only be pairwise independent, so products of 2√classes draws will do.
        side = math.ceil(means.shape[-1] ** 0.5)
        rows, columns = self._signs(generator, 2 * side, means).split(side, -1)
        signs = (rows[..., None] * columns[..., None, :]).flatten(-2)[..., : means.shape[-1]]
        grad = means.sqrt().mul_(signs)
        return self.masked(grad.addcmul_(means, grad.sum(-1, keepdim=True), value=-1))

    def _signs(self, generator: torch.Generator, count: int, like: Tensor) -> Tensor:
        return (self._uniform(generator, count, like) < 0.5).to(like.dtype).mul_(2).sub_(1)

    def exact(self) -> Iterator[Tensor]:
        """Yields one gradient for each output of an example. Their outer products sum to H."""
        means = self.means()
        for index in product(*map(range, means.shape[1:])):
            grad = torch.zeros_like(means)
            place: tuple[slice | int, ...] = (slice(None), *index)
            if self.likelihood == "categorical":
                root = means[place].sqrt()
                grad[place[:-1]] = -root[:, None] * means[place[:-1]]
                grad[place] += root
            elif self.likelihood == "bernoulli":
                grad[place] = (means[place] * (1 - means[place])).sqrt()
            else:
                grad[place] = 1
            yield self.masked(grad)

    def losses(self) -> Tensor:
        """Returns each label's negative log-likelihood, without the constant of a Gaussian."""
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
        """Whether the labels are a tensor of the shape that `losses` needs."""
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
        """Returns uniform draws, (*targets, sample).

        Only live targets consume random numbers, so padding and batching change no draw.
        """
        total, places = math.prod(self.targets), None
        if self.live is not None:
            places = along(self.live, like)[(...,) + (0,) * (like.ndim - len(self.targets))]
            places = places.expand(self.targets).flatten().cumsum(0)
            if generator.device.type == "cpu":  # On a device, this would be a host sync.
                total = int(places[-1])
        sizes = total, samples
        drawn = torch.rand(sizes, generator=generator, dtype=like.dtype, device=generator.device)
        drawn = drawn.to(like.device)
        drawn = drawn if places is None else F.pad(drawn, (0, 0, 1, 0))[places]
        return drawn.view(*self.targets, samples)


def along(mask: Tensor, tensor: Tensor) -> Tensor:
    """Appends axes to a mask of the tensor's leading axes, so that it broadcasts over the rest."""
    return mask[(...,) + (None,) * (tensor.ndim - mask.ndim)]


def values_of(likelihood: str, output: Any, is_single: bool = False) -> Tensor:
    """Returns the logits or means in a net's output, or raises if it has none.

    Args:
        is_single: Whether the batch has one example, whose axis `squeeze()` may have removed.
    """
    values = output.get("logits") if isinstance(output, Mapping) and "logits" in output else output
    values = getattr(values, "logits", values)
    if isinstance(values, Tensor) and (found := unwrap_vmap(values)) is not None and found[1]:
        values = found[0].movedim(found[1], list(range(len(found[1]))))
    if is_single and isinstance(values, Tensor) and 1 not in values.shape:
        values = values[None]
    if not (isinstance(values, Tensor) and values.is_floating_point() and values.ndim):
        raise unsuitable(likelihood, values)
    return values


def unsuitable(likelihood: str, value: Any) -> ValueError:
    """Returns the error for an output that does not suit the likelihood."""
    return ValueError(
        f"likelihood={likelihood!r} expects {_EXPECTED[likelihood]}, as a tensor or as `logits`, "
        f"but the net returned {describe(value)}. For any other output, wrap the net in a module "
        "that returns those alone, or pass a callable as likelihood"
    )


def checked_loss(loss: Any, source: str, per_example: bool = False) -> Tensor:
    """Returns the loss, or raises unless it is differentiable and has an allowed shape."""
    fits = isinstance(loss, Tensor) and (loss.numel() == 1 or (per_example and loss.ndim == 1))
    if not (fits and loss.requires_grad):
        raise ValueError(
            f"{source} must return a loss of shape (){' or (N,)' * per_example} that depends on "
            f"trainable parameters, but it returned {describe(loss)}"
        )
    return loss


def describe(value: Any) -> str:
    """Describes a value for an error message."""
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"
